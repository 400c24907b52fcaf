"""Every algorithm learns, with and without LoRA, and each of its options changes the weights."""

import functools
import statistics

import pytest

from pawl.components.errors import InputError, PawlError
from pawl.components.recipe.keys import sections, walk
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.inputs import open_inputs
from tests.family import OFFLINE, ON_POLICY, OWN_CODE, family_recipe
from tests.plain_loop import plain_steps
from tests.tiny import save_tiny_model

tunings = pytest.mark.parametrize("tuning", ["model.lora=null", "model.lora={rank: 8}"], ids=["full", "lora"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("family")


@pytest.fixture(scope="module")
def recipe_of(toy, folder):
    return lambda name, *overrides: load_recipe(*family_recipe(name, toy, folder, *overrides))


@tunings
@pytest.mark.parametrize("name", [name for name in ON_POLICY if name != "ppo-ranks"])
def test_reward_rises(recipe_of, name, tuning):
    rewards = [
        statistics.fmean(sample.grade.components.get("digits", sample.grade.reward) for sample in samples)
        for samples, _, _ in plain_steps(recipe_of(name, tuning, "train.steps=24"))
    ]
    assert statistics.fmean(rewards[-4:]) > statistics.fmean(rewards[:4]) + 0.1


@tunings
@pytest.mark.parametrize("name", OFFLINE)
def test_loss_falls(recipe_of, name, tuning):
    first, *_, last = (loss for _, loss, _ in plain_steps(recipe_of(name, tuning)))
    assert last < first / 2


def test_the_example_in_the_manual_is_short():
    assert len(OWN_CODE.splitlines()) < 30


# By algorithm and the settings that the options need. A leading dot stands for `algorithm.`
OPTIONS = {
    "dr_grpo .type=grpo train.batch_size=16": """
        .type=rloo .advantage.baseline=mean .advantage.scale=peer_std .advantage.whiten=true .advantage.clip=[-1,1]
        .loss.objective=cispo .loss.average=sequence .loss.clip_low=0.01 .loss.clip_high=0.01 .loss.dual_clip=1.01
        .loss.entropy_coef=0.1 .loss.positive_nll_coef=0.1 .kl_coef=0.1 .shaping.truncated=mask
        .shaping.truncated=exclude .shaping.overlong_buffer=2 .shaping.max_prob_error=1
        .advantage.function={folder}/own.py:advantage .loss.function={folder}/own.py:loss
        train.optimizer.name=muon train.optimizer.lr=0.1 train.optimizer.betas=[0.5,0.9] train.optimizer.eps=0.1
        train.optimizer.weight_decay=0.1 train.schedule.warmup=2 train.schedule.decay=linear train.passes=2""",
    "dr_grpo train.schedule.final_weight_decay=0.5": """
        train.schedule.final_weight_decay=0.1 train.schedule.weight_decay_shape=cosine""",
    "gspo": ".loss.ratio=token",
    "dr_grpo .kl_coef=0.5": """.kl.estimator=k2 .kl.applied_to=reward .kl.applied_to=advantage .kl.input_clamp=0.01""",
    "dr_grpo .kl_coef=0.5 .kl.clamped_gradient=zero train.passes=2": ".kl.output_clamp=1e-4 .kl.sampler_weighted=true",
    "dr_grpo .kl_coef=0.5 .kl.input_clamp=0.01": ".kl.clamped_gradient=zero",
    "dr_grpo .shaping.scale_to=[-1,1] .shaping.truncated_factor=0.5 .shaping.overlong_buffer=2": """
        .shaping.scale_from=[0,0.5] .shaping.scale_to=[-2,1] .shaping.truncated_factor=0
        .shaping.truncated_negative=scale .shaping.overlong_penalty=0.5 .shaping.overlong_limit=3""",
    "dr_grpo .loss.correction.type=tis .loss.correction.low=0.1 .loss.correction.high=0.5": """
        .loss.correction.type=icepop .loss.correction.high=2""",
    "dr_grpo .loss.correction.type=tis .loss.correction.high=9": ".loss.correction.low=2",
    "gdpo": ".advantage.per_component=false .advantage.weights.loud=3 train.optimizer.options.momentum=0.5",
    "ppo .critic.warmup_steps=0": """
        .advantage.gamma=0.5 .advantage.lam=0.5 .advantage.value_lam=0.5 .advantage.length_alpha=0.5
        .advantage.whiten=false .advantage.clip=[-1,1] .critic.kind=head .critic.model={folder}/sharp
        .critic.warmup_steps=1 .critic.clip=0.001 .critic.optimizer.lr=0.1 .critic.schedule.warmup=3""",
    "ppo-head": ".critic.loss_coef=0.1",
    "sft": """.turns=last train.schedule.final_factor=0 model.lora.rank=2 .loss.function={folder}/offline.py:sft
        train.max_grad_norm=0.01""",
    "sft model.lora.dropout=0.5": """
        model.lora.dropout=0.1 model.lora.dropout_on=output model.lora.init=xavier model.lora.base=nf4""",
    "dpo .sft_coef=0.1": """
        .beta=0.2 .length_normalised=true .preference_coef=0.1 .sft_coef=0.2 .sft_length_normalised=true
        .loss.function={folder}/offline.py:pair model.lora.alpha=2 model.lora.target_modules=[q_proj]
        model.lora.exclude_modules=[q_proj]""",
    "dr_grpo train.optimizer.weight_decay=0.5": "train.optimizer.decay_vectors=false",
    "kto": ".desirable_weight=2 .undesirable_weight=2",
    "kto .undesirable_weight=0": ".reference_point=zero",
    "orpo": ".sft_on_prompt=true",
    "simpo": ".gamma=2 .label_smoothing=0.1 .alpha=0.5",
    "reward_model": ".loss.function={folder}/offline.py:pair",
}
OFFLINE_CODE = (
    "sft = lambda logprobs, batch: -logprobs.exp()\npair = lambda chosen, rejected: (chosen - rejected - 1) ** 2"
)
# Those that need a whole run or a sampler that differs, and the keys that the critic has in common with `train`.
TESTED_ELSEWHERE = (
    *("algorithm.dynamic_sampling.", "algorithm.critic.workers", "algorithm.loss.correction.sequence_weight"),
    *("algorithm.critic.optimizer.", "algorithm.critic.schedule.", "train.schedule.phases."),
)
# In test_lora.py.
TESTED_ELSEWHERE += tuple(f"model.lora.{x}" for x in ("train_embeddings", "new_tokens", "adapter", "export_merged"))
# In test_distillation.py, test_teacher_rules.py and the golden cases.
_OF_TEACHERS = "teachers. divergence. reward_coef ce_coef cache alignment exact_chunks_only balance combine weigh_by"
TESTED_ELSEWHERE += tuple(f"algorithm.{x}" for x in (*_OF_TEACHERS.split(), "sharpness", "scale_by_vocabulary"))


def spelt_out(word):
    return f"algorithm{word}" if word.startswith(".") else word


@pytest.fixture(scope="module")
def weights_after(recipe_of, folder):
    (folder / "offline.py").write_text(OFFLINE_CODE)

    @functools.cache
    def run(settings):
        name, *words = settings.format(folder=folder).split()
        sizes = ["train.steps=3", *["rollout.max_new_tokens=4"] * (name in ON_POLICY)]
        *_, (_, _, trainer) = plain_steps(recipe_of(name, *sizes, *map(spelt_out, words)))
        return b"".join(x.numpy().tobytes() for bucket in trainer.weight_buckets(1 << 20) for x in bucket.values())

    return run


@pytest.mark.parametrize(("base", "option"), [(base, x) for base, text in OPTIONS.items() for x in text.split()])
def test_an_option_changes_the_weights(weights_after, base, option):
    assert weights_after(f"{base} {option}") != weights_after(base)


def test_one_that_is_not_maths_does_not_and_no_option_is_left_out(weights_after):
    assert weights_after("sft checkpoint.every=9") == weights_after("sft")
    tried = {spelt_out(word).partition("=")[0] for text in OPTIONS.values() for word in text.split()}
    own = ("algorithm.", "model.lora.", "train.optimizer.", "train.schedule.")
    keys = {key for key, field in walk() if key.startswith(own) and not sections(field)}
    left_out = {key for key in keys if not any(f"{x}.".startswith(f"{key}.") for x in tried)}
    assert {key for key in left_out if not key.startswith(TESTED_ELSEWHERE)} == set()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.loss.function={folder}/absent.py:loss", "absent.py:loss: no such file"),
        ("algorithm.loss.function={folder}/own.py:advantage", r"must take \(logprobs, old_logprobs, batch\)"),
        ("train.optimizer.name=torch.optim.Absent", "train.optimizer: torch.optim.Absent cannot be built"),
        ("train.optimizer.name=torch.optim.LBFGS", "cannot be built or take a step"),
        ("model.lora.target_modules=[query]", "no layer whose name ends in query"),
        ("model.lora.target_modules=[lm_head]", "cannot have adapters"),
        ("algorithm.critic.model=./absent", "algorithm.critic.model: ./absent is not a folder"),
        ("algorithm.critic.model={folder}/short", "context of 64 tokens"),
        ("model.name={folder}/mamba", "algorithm.critic.kind=head"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(recipe_of, folder, override, message):
    save_tiny_model(folder / "short", max_position_embeddings=64)
    save_tiny_model(folder / "mamba", "mamba")
    with pytest.raises(InputError, match=message):
        open_inputs(recipe_of("ppo", override.format(folder=folder)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("logprobs.sum()", r"a value for each token \(\d+\), not shape \(\)"),
        ("logprobs.detach()", "no gradient"),
        ("1 / 0", "wrong.py:loss failed: ZeroDivisionError"),
    ],
)
def test_a_loss_that_misbehaves_is_named(recipe_of, tmp_path, body, message):
    (tmp_path / "wrong.py").write_text(f"def loss(logprobs, old_logprobs, batch):\n    return {body}\n")
    with pytest.raises(PawlError, match=message):
        next(plain_steps(recipe_of("own", f"algorithm.loss.function={tmp_path}/wrong.py:loss")))
