"""NeMo RL's recipes. Those written here are small; the tests of its real ones need NEMO_RL_EXAMPLES."""

import io
import json
import os
import re
import textwrap
import zipfile
from functools import reduce
from itertools import chain
from operator import attrgetter
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
import transformers
import yaml

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.config.data import DataSource
from pawl.components.config.episodes import GymPenalties, GymSettings, LowEffortSettings
from pawl.components.config.logging import LoggingSettings
from pawl.components.config.optimisation import Phase, ScheduleSettings
from pawl.components.data.tables import open_table
from pawl.components.errors import InputError
from pawl.components.packing.updates import rate_factor
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.inputs import open_inputs
from pawl.infra.cluster.placement import plan_placement, stated_hardware
from pawl.pipelines.launch.recipe_source import shipped_recipes, short_text
from pawl.pipelines.nemo import unmapped
from pawl.pipelines.nemo.config import Config
from pawl.pipelines.nemo.draft import Facts, RecipeDraft
from pawl.pipelines.nemo.inspection import inspect_model
from pawl.pipelines.nemo.rewards import boxed_answer, tagged_answer
from pawl.pipelines.nemo.training import torch_phases
from pawl.pipelines.nemo.translation import translate
from pawl.pipelines.nemo.unmapped import account
from tests import golden
from tests.hub import hub  # noqa: F401
from tests.runs import pawl, untimed_metrics
from tests.tiny import write_rows

EXAMPLES = Path(
    os.environ.get("NEMO_RL_EXAMPLES") or Path(__file__).parents[3] / "shared/data/nemo-rl-recipes/examples"
)
with_examples = pytest.mark.skipif(not EXAMPLES.is_dir(), reason="set NEMO_RL_EXAMPLES to NeMo RL's folder examples")
BASE = """
    grpo: {num_prompts_per_step: 4, num_generations_per_prompt: 2, max_num_steps: 5, max_num_epochs: 1, val_period: 0}
    loss_fn: {reference_policy_kl_penalty: 0.01}
    policy:
      model_name: some/model
      max_total_sequence_length: 64
      train_global_batch_size: ${mul:${grpo.num_prompts_per_step}, ${grpo.num_generations_per_prompt}}
      optimizer: {name: torch.optim.AdamW, kwargs: {lr: 1e-5}}
      generation: {backend: vllm, max_new_tokens: "${..max_total_sequence_length}", temperature: 1.0}
    data:
      train: {dataset_name: gsm8k}
    cluster: {num_nodes: 1, gpus_per_node: 1}
"""


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base.yaml").write_text(textwrap.dedent(BASE))
    return tmp_path / "base.yaml"


def test_inheritance_interpolation_and_overrides(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("x: {a: 1, list: [1, 2], twice: '${mul:${.a}, 2}'}\ny: {old: 1}")
    (tmp_path / "b.yaml").write_text("x: {a: 2, list: [{v: 3}], gone: 1, env: '${oc.env:SOME_VALUE,none}'}")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/c.yaml").write_text(
        "defaults: [../a.yaml, ../b.yaml]\ny: {_override_: true, new: '${div:${max:3,1},2}'}"
    )
    monkeypatch.setenv("SOME_VALUE", "here")
    config = Config(tmp_path / "sub/c.yaml", ["x.a=5", "x.list.0.v=1e-3", "+x.b='a,b'", "++z.q=[1]", "~x.gone"])
    assert config.peek("x") == {"a": 5, "list": [{"v": 0.001}], "twice": 10, "env": "here", "b": "a,b"}
    assert (config.peek("y"), config.peek("z.q"), config.peek("x.a.b", 7)) == ({"new": 1.5}, [1], 7)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.new=1", r"no such key. Write \+grpo.new"),
        ("+grpo.val_period=1", "has that key already"),
        ("+grpo.wisdom=1", "grpo.wisdom: Pawl does not know this key"),
        ("+loss_fn.extra={depth: 1}", "loss_fn.extra.depth: Pawl does not know"),
        ("policy.generation.backend=trtllm", "policy.generation.backend: Pawl does not sample with TensorRT-LLM"),
        ("+grpo.invalid_tool_call_advantage=-5", "invalid_tool_call_advantage: .* only with the servers of NeMo Gym"),
        ("+env={should_use_nemo_gym: true, nemo_gym: {num_gpu_nodes: 2}}", "num_gpu_nodes: Pawl gives Gym no GPUs"),
        ("+policy.hf_config_overrides.router_aux_loss_coef=0.1", "router_aux_loss_coef: .* another scale"),
        ("+policy.megatron_cfg={enabled: true, mtp_loss_scaling_factor: 0.3}", "multi-token prediction"),
        ("+policy.megatron_cfg={enabled: true, mtp_num_layers: 1}", "mtp_num_layers: .* multi-token prediction"),
        ("+policy.generation.vllm_cfg.kv_cache_dtype=fp8", "kv_cache_dtype: .* only beside FP8 weights"),
        ("+policy.scheduler={name: torch.optim.lr_scheduler.StepLR}", "policy.scheduler: .* not StepLR"),
        ("data.train.dataset_name=avqa", "data.train: Pawl has no dataset avqa"),
        ("+data.train.prompt_file=absent.txt", "data.train.prompt_file: there is no file"),
        ("policy.model_name=${absent}", "policy.model_name: .*absent"),
        ("policy.train_global_batch_size=3", "policy.train_global_batch_size.*in Pawl's terms, train.batch_size"),
        ("+env.math.verifier_type=other", "env.math.verifier_type: Pawl does not have this verifier"),
        ("+data.default.wisdom=1", "data.default.wisdom: Pawl does not know"),
        ("+policy.generation.vllm_kwargs.quantization=fp8", "quantization: it changes what the engine samples from"),
        ("+policy.generation.vllm_cfg.precision=float16", "precision: in Pawl the engine has policy.precision"),
        ("+policy.scheduler={name: LinearLR, kwargs: {totl_iters: 3}}", "LinearLR's totl_iters"),
        ("+policy.generation.vllm_cfg.tensor_paralel_size=2", "tensor_paralel_size: Pawl does not know"),
        ("+logger={wandb_enabled: true, wandb: {projet: a}}", "logger.wandb.projet: Pawl does not know"),
        ("+logger={wandb_enabled: true, wandb: {entity: '${absent}'}}", "logger.wandb.entity: .*absent"),
        ("+policy.scheduler={name: LinearLR, kwarg: {total_iters: 3}}", "does not know its key kwarg"),
        ("grpo.max_num_steps=0", "nothing would be trained"),
        ("grpo.val_period=ten", "grpo.val_period.*wrong kind"),
        ("grpo.max_num_steps=many", "wrong kind"),
        ("+sft.seed=1", "exactly one of the sections"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(base, override, message):
    with pytest.raises(InputError, match=message):
        translate(base, [override])


def keys_of(patterns):
    """A key for each pattern, in sections that a GRPO recipe on vLLM uses."""
    keys = (x.replace("teacher*", "teacher") for x in unmapped.expanded(patterns))
    keys = (re.sub(r"^\*\.(?=megatron_cfg)", "value.", x) for x in keys)
    return [re.sub(r"^\*", "policy.extra", x).replace("*", "x") for x in keys]


def accounted(tmp_path, keys, value):
    """What the tables alone make of these keys. One that is also a section of others is passed over."""
    keys = [key for key in dict.fromkeys(keys) if not any(other.startswith(f"{key}.") for other in keys)]
    tree = {}
    for key in keys:
        *parents, last = key.split(".")
        reduce(lambda section, name: section.setdefault(name, {}), parents, tree)[last] = value
    (tmp_path / "keys.yaml").write_text(yaml.safe_dump(tree))
    draft = RecipeDraft(Config(tmp_path / "keys.yaml", []), "grpo", Facts(has_experts=True), False)
    account(draft)
    return sorted(keys), draft


def named(lines):
    return sorted(line.partition(":")[0] for line in lines)


def test_no_key_of_the_whole_table_is_dropped_in_silence(tmp_path):
    def all_of(*tables):
        return [key for table in tables for rows in table.values() for patterns in rows for key in keys_of(patterns)]

    keys, draft = accounted(tmp_path, all_of(unmapped.REFUSED), "odd")
    assert named(draft.refusals) == keys
    keys, draft = accounted(tmp_path, all_of(unmapped.REPORTED), "odd")
    assert (named(draft.differences), draft.refusals) == (keys, [])

    harmless = [key for patterns in unmapped.NO_EFFECT.values() for key in keys_of(patterns)]
    keys, draft = accounted(tmp_path, harmless, "odd")
    assert (sorted(draft.unused), draft.refusals) == (keys, [])
    # Beside every listed key, one that is misspelt is refused. Only variables and a template's arguments have any name.
    listed = [key for key in (*harmless, *all_of(unmapped.REPORTED)) if not key.endswith(".x")]
    keys, draft = accounted(tmp_path, [f"{key}z" for key in listed], "odd")
    assert named(draft.refusals) == keys and len(keys) > 300


def test_the_logger_s_settings_are_honoured_or_get_a_line(base):
    wandb = "{project: p, entity: team, name: 7, group: g, job_type: j, tags: [a, 2], notes: n, mode: offline}"
    mlflow = "{experiment_name: e, run_name: r, tracking_uri: 'http://127.0.0.1:9', artifact_location: /art}"
    logger = f"wandb_enabled: true, mlflow_enabled: true, swanlab_enabled: true, wandb: {wandb}, mlflow: {mlflow}"
    translation = translate(base, [given := f"+logger={{{logger}, log_dir: logs, monitor_gpus: false}}"])
    assert translation.recipe.logging == LoggingSettings(
        experiment="e",
        mlflow_run_name="r",
        mlflow_tracking_uri="http://127.0.0.1:9",
        mlflow_artifact_location="/art",
        wandb=True,
        wandb_project="p",
        wandb_entity="team",
        wandb_name="7",
        wandb_group="g",
        wandb_job_type="j",
        wandb_tags=("a", "2"),
        wandb_notes="n",
        wandb_mode="offline",
    )
    assert named(translation.differences) == ["logger.log_dir", "logger.swanlab_enabled"]
    off = translate(base, [given, "logger.mlflow_enabled=false"])
    assert off.recipe.logging.mlflow_tracking_uri is None and "logger.mlflow_enabled" in named(off.differences)


def test_an_engine_s_keys_get_lines_only_at_values_that_matter(base):
    engine = "pipeline_parallel_size: 2, expert_parallel_size: 1, env_vars: {A: b}"
    overrides = [f"+policy.generation.vllm_cfg={{{engine}, http_server_serving_chat_kwargs: {{tool_parser: t}}}}"]
    lines = named(translate(base, [*overrides, "+policy.generation.sglang_cfg.pp_size=2"]).differences)
    ends = ["A", "tool_parser", "pipeline_parallel_size"]
    assert [line.rpartition(".")[2] for line in lines] == ends


def test_validation_samples_are_honoured_and_a_fallback_checkpoint_is_kept(base):
    overrides = ["+grpo.num_val_generations_per_prompt=4", "grpo.val_period=2", "+data.validation.dataset_name=gsm8k"]
    translation = translate(base, [*overrides, "+checkpointing.keep_top_k=1"])
    assert (translation.recipe.validation.samples_per_prompt, translation.recipe.checkpoint.keep) == (4, 2)
    assert "checkpointing.keep_top_k" in named(translation.differences)
    best = translate(base, [*overrides, "+checkpointing={keep_top_k: 1, metric_name: 'val:accuracy'}"]).recipe
    assert best.checkpoint.keep_best == 1 and best.checkpoint.keep > 1


def test_gym_gets_its_config_with_the_penalties_and_the_endpoint_s_template(base, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "a-key-for-the-test")
    judge = "{api_key: '${oc.env:JUDGE_KEY}', steps: '${mul:2,${cluster.num_nodes}}'}"
    effort = "{low_weight: 0.2, low_string: brief}"
    gym = (
        f"{{config_paths: [a.yaml], port_range_low: 1, thinking_tags: [a, b], judge: {judge}, effort_levels: {effort}}}"
    )
    serving = "{chat_template: '{{ x }}', default_chat_template_kwargs: {thinks: true}, reasoning_parser: r}"
    overrides = [f"+env={{should_use_nemo_gym: true, nemo_gym: {gym}}}", "+grpo.malformed_thinking_advantage=-5"]
    overrides += [f"+policy.generation.vllm_cfg.http_server_serving_chat_kwargs={serving}"]
    overrides += ["+reward_penalties.penalize_empty_final_answer=true", "+policy.generation.stop_strings=[x]"]
    recipe = translate(base, overrides).recipe
    assert recipe.environment == GymSettings(
        config_paths=("a.yaml",),
        mask_flagged=True,
        config={"judge": {"api_key": "${oc.env:JUDGE_KEY}", "steps": 2}},
        penalties=GymPenalties(malformed_thinking=-5, thinking_tags=("a", "b"), zero_reward=("empty_answer",)),
        low_effort=LowEffortSettings(marker="brief", bonus=0.2),
    )
    assert (recipe.model.chat_template, recipe.model.chat_template_kwargs) == ("{{ x }}", {"thinks": True})
    assert recipe.rollout.stop_strings == ()
    with pytest.raises(InputError, match="penalize_malformed_thinking: only some versions"):
        translate(base, [*overrides, "+grpo.penalize_malformed_thinking=false"])


_FP8 = "+policy.generation.vllm_cfg={precision: fp8, is_mx: true, kv_cache_dtype: fp8}"
_CORRECTED = "+loss_fn.use_importance_sampling_correction=true"
_APART = "+policy.generation.colocated.enabled=false"
_LORA = "+policy.dtensor_cfg.lora_cfg={enabled: true, dropout: 0.1, exclude_modules: ['*out_proj*']}"
_BALANCED = "{enabled: true, moe_router_load_balancing_type: seq_aux_loss, moe_aux_loss_coeff: 0.01}"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["+policy.generation.bad_words=[a]"], {"rollout.banned_tokens": ("a",)}),
        (["+policy.router_replay.enabled=true"], {"model.router_replay": True}),
        (
            [f"+policy.megatron_cfg={_BALANCED}"],
            {"model.load_balancing_coef": 0.01, "train.optimizer.decay_vectors": False},
        ),
        ([_FP8, _CORRECTED], {"rollout.engine.fp8.scaling": "mx", "rollout.engine.fp8.kv_cache": True}),
        ([_LORA], {"model.lora.dropout_on": "output", "model.lora.exclude_modules": ("out_proj",)}),
        (
            ["+async_rl.sampler={name: in_order, max_lookahead_versions: 2}", _APART],
            {"rollout.allow_uncorrected": True},
        ),
        (["+env.math.math_verify_impl=dapo_math_verify"], {"environment.verifier": "dapo"}),
        (["+data.train.env_name=math_multi_reward"], {"environment.verifier": "answer_tags"}),
        (
            ["+policy.hf_config_overrides={a: 1, text_config: {router_aux_loss_coef: 0.0}}"],
            {"model.config_overrides": {"a": 1}},
        ),
        (
            ["+policy.generation.vllm_kwargs.mm_processor_kwargs.max_pixels=9", "data.train.dataset_name=geometry3k"],
            {"model.vision.processor": {"max_pixels": 9}},
        ),
        (
            ["+policy.is_vlm=true", "+policy.dtensor_cfg.automodel_kwargs.freeze_config.freeze_vision_tower=true"],
            {"model.vision.freeze": ("tower",)},
        ),
        (
            ["+policy.automodel_cfg.cpu_offload=true", "+checkpointing.save.save_period=7"],
            {"train.backend.cpu_offload": True, "checkpoint.every": 7},
        ),
    ],
)
def test_a_feature_s_keys_reach_the_recipe(base, overrides, expected):
    recipe = translate(base, [*overrides, "cluster.gpus_per_node=2"], lambda name: Facts(has_experts=True)).recipe
    assert {key: attrgetter(key)(recipe) for key in expected} == expected


def test_an_unset_hub_home_is_the_hub_s_default(base, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    monkeypatch.delenv("HF_HOME", raising=False)
    assert Config(base, ["+a='${oc.env:HF_HOME}/b'"]).peek("a") == "/caches/huggingface/b"
    monkeypatch.setenv("HF_HOME", "/own")
    assert Config(base, ["+a='${oc.env:HF_HOME}/b'"]).peek("a") == "/own/b"


def test_mmpr_s_rows_get_their_images_and_their_reward(hub, base, tmp_path):  # noqa: F811
    row = {"images": [{"path": "MMPR-Tiny/images/a.png"}], "extra_info": {"question": "<image>\nHalf?"}}
    table = pyarrow.Table.from_pylist([row | {"reward_model": {"ground_truth": r"\frac{1}{2}"}}])
    pyarrow.parquet.write_table(table, parquet := io.BytesIO())
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as images:
        images.writestr("images/a.png", "pixels")
    hub.push(
        "OpenGVLab/MMPR-Tiny", {"mmpr_tiny.parquet": parquet.getvalue(), "images.zip": archive.getvalue()}, "dataset"
    )
    overrides = [f"++data.train={{dataset_name: mmpr-tiny, env_name: mmpr, download_dir: {tmp_path}}}"]
    overrides += ["+env.mmpr.reward_functions=[{name: geo3k, weight: 2, kwargs: {format_score: 0.25}}]"]
    recipe = translate(base, overrides).recipe
    (row,) = open_table(recipe.data.train, False)
    assert (row["prompt"], Path(row["images"]).read_text()) == ("Half?", "pixels")
    replies = [r"a</think>\boxed{\frac{2}{4}}", r"\boxed{1} or \boxed{0.5}", r"</think>\boxed{3}", r"\boxed{0.5"]
    rewards = [sum(boxed_answer("", reply, row, **recipe.environment.options).values()) for reply in replies]
    assert rewards == [1, 0.75, 0.25, 0]


def test_a_file_that_inherits_from_itself_is_refused(tmp_path):
    (tmp_path / "loop.yaml").write_text("defaults: loop.yaml")
    assert main(["check", str(tmp_path / "loop.yaml"), "--recipe-only"]) == 2


def test_every_golden_policy_loss_comes_out_of_its_translated_recipe(base, monkeypatch):
    from pawl.components.algorithms.base import build_algorithm

    def translated(settings):
        overrides = [f"++loss_fn.{name}={json.dumps(value)}" for name, value in settings.items()]
        return build_algorithm(translate(base, overrides).recipe).loss

    monkeypatch.setattr(golden, "_clipped_loss", translated)
    stored = json.loads(golden.OWN_FILE.read_text())
    cases = [case for case in stored["cases"] if case["kind"] == "clipped_pg_loss"]
    for case in cases:  # Some metrics follow settings that have no effect on the loss, and so are left out.
        expected = {name: value for name, value in case["expected"].items() if name != "metrics"}
        assert golden.mismatches(case | {"expected": expected}, stored["conventions"]) == [], case["name"]
    assert len(cases) == 23


def test_questionable_choices_are_kept(base):
    shaping = "+grpo.reward_shaping={enabled: true, stop_properly_penalty_coef: 0.5, overlong_buffer_length: 8}"
    translation = translate(base, [shaping, "+grpo.use_dynamic_sampling=true", "+data.max_input_seq_length=20"])
    algorithm = translation.recipe.algorithm
    assert (algorithm.advantage.scale, algorithm.kl.clamped_gradient, algorithm.dynamic_sampling.shortfall) == (
        "peer_std",
        "zero",
        "stop",
    )
    assert (algorithm.shaping.truncated_negative, algorithm.shaping.overlong_buffer) == ("scale", None)
    assert translation.recipe.data.max_prompt_length == 19
    assert any("overlong_buffer_length" in key for keys in translation.no_effect.values() for key in keys)
    assert any(text.startswith("grpo.use_dynamic_sampling") for text in translation.differences)


def test_an_override_of_pawl_s_keeps_the_reward_unless_it_names_another(base):
    scorer = ["+data.train.env_name=reward_model", "+env.reward_model={model_name: a/b, precision: float32}"]
    assert translate(base, [*scorer, "pawl.environment.workers=2"]).recipe.environment.model == "a/b"
    game = translate(base, ["+grpo.max_rollout_turns=50", "pawl.environment={type: episode, episode: 'a.py:B'}"])
    assert game.recipe.rollout.episodes.max_turns == 50
    assert translate(base, ["+policy.generation.vllm_cfg.max_model_len=32"]).recipe.model.max_length == 32


def test_a_job_is_refused_if_its_model_cannot_decide_a_key_and_is_told_of_differences(base, capsys):
    command = ["slurm", "run", str(base), "policy.model_name=./absent", "+logger.log_dir=logs", "--dry-run"]
    assert main(command) == 0 and "Unlike NeMo RL, logger.log_dir" in capsys.readouterr().err
    assert main([*command, "+policy.megatron_cfg={enabled: true, freeze_moe_router: true}"]) == 2


def test_the_model_and_the_machine_decide_a_few_keys(base):
    megatron = ["+policy.megatron_cfg={enabled: true, freeze_moe_router: true, moe_router_bias_update_rate: 0.001}"]
    assert not translate(base, megatron, lambda name: Facts(has_experts=False)).recipe.model.freeze_router
    plain, biased = (translate(base, megatron, lambda name, x=x: Facts(True, x)).recipe for x in (False, True))
    assert (plain.model.router_bias_update_rate, biased.model.router_bias_update_rate) == (0, 0.001)
    other = translate(base, megatron, lambda name: Facts(has_experts=True, megatron_problem=lambda recipe: "why"))
    assert other.recipe.model.freeze_router and other.recipe.train.backend.type == "torch"
    assert "policy.megatron_cfg.enabled: FSDP2 trains the model (why)" in other.differences
    laptop = translate(base, ["pawl.train.steps=2"], lambda name: Facts(lacks=frozenset({"gpu", "vllm"})))
    assert (laptop.recipe.resources.gpus_per_node, laptop.recipe.rollout.engine.type, laptop.recipe.train.steps) == (
        0,
        "builtin",
        2,
    )
    assert len(laptop.differences) == len(translate(base, []).differences) + 2


@pytest.mark.parametrize(
    ("schedulers", "milestones"),
    [
        (
            [
                ("LinearLR", {"start_factor": 0.1, "total_iters": 5}),
                ("ConstantLR", {"factor": 1.0, "total_iters": 10**9}),
            ],
            [5],
        ),
        (
            [("LinearLR", {"start_factor": 0.1, "total_iters": 8}), ("ConstantLR", {"factor": 0.5, "total_iters": 3})],
            [4],
        ),
        (
            [("LinearLR", {"total_iters": 2, "end_factor": 0.8}), ("CosineAnnealingLR", {"T_max": 14, "eta_min": 0.2})],
            [6],
        ),
        ([("ConstantLR", {})], []),
    ],
)
def test_a_schedule_is_torch_s(schedulers, milestones):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2.0)
    parts = [getattr(torch.optim.lr_scheduler, name)(optimizer, **options) for name, options in schedulers]
    theirs = torch.optim.lr_scheduler.SequentialLR(optimizer, parts, milestones)
    given = [{"name": f"torch.optim.lr_scheduler.{name}", "kwargs": options} for name, options in schedulers]
    ours = ScheduleSettings(phases=tuple(Phase(**x) for x in torch_phases([*given, {"milestones": milestones}], 2.0)))
    for done in range(20):
        assert 2 * rate_factor(ours, done, 20) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        theirs.step()


@pytest.mark.megatron
@pytest.mark.parametrize("style", ["constant", "linear", "cosine"])
def test_a_schedule_is_megatron_s(base, style):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    scheduler = f"{{lr_warmup_iters: 4, lr_warmup_init: 0.1, lr_decay_style: {style}, lr_decay_iters: 12}}"
    train = translate(
        base, [f"+policy.megatron_cfg={{enabled: true, optimizer: {{lr: 2.0, min_lr: 0.5}}, scheduler: {scheduler}}}"]
    ).recipe.train
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    theirs = OptimizerParamScheduler(optimizer, 0.1, 2.0, 0.5, 4, 12, style, 0, 0, 20, "constant")
    for done in range(20):
        assert 2 * rate_factor(train.schedule, done, 20) == pytest.approx(optimizer.param_groups[0]["lr"])
        theirs.step(1)


def test_a_token_in_a_key_goes_nowhere(base, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", token := "a-token-for-the-test")
    assert (
        main(
            ["check", str(base), "+policy.dtensor_cfg.env_vars.HF_TOKEN=${oc.env:HF_TOKEN}", "--recipe-only", "--json"]
        )
        == 0
    )
    assert main(["import", str(base), "policy.model_name=${oc.env:HF_TOKEN}", "--recipe-only"]) == 2
    assert token not in "".join(capsys.readouterr())


def test_rows_of_the_built_in_datasets_take_the_usual_shapes(tmp_path):
    def shaped(name, rows, **options):
        source = DataSource(
            name=str(write_rows(tmp_path / "rows.jsonl", rows)),
            transform=f"pawl.pipelines.nemo.rows:{name}",
            options=options,
        )
        return list(open_table(source, False))

    (row,) = shaped("squad", [{"context": "c", "question": "q", "answers": {"text": ["a", "b"]}}])
    assert [(x["role"], x["content"]) for x in row["messages"]] == [("system", "c"), ("user", "q"), ("assistant", "a")]
    pairs = [{"context": [], "response1": "x", "response2": "y", "overall_preference": n} for n in (-2, 0, 1)]
    assert [row["chosen"] for row in shaped("helpsteer3", pairs)] == ["x", "y"]
    assert shaped("running_text", [{"t": x} for x in ("ab", "cd", "e")], text_key="t", characters=3) == [
        {"text": "ab\ncd"},
        {"text": "e"},
    ]
    (row,) = shaped("responses", [{"input": "q", "output": 7, "answer": "B", "system": "s"}])
    assert row == {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}]}
    weights = {"format": 0.2, "exact_alnum": 0.5, "math_expr": 0.3}
    (row,) = shaped(
        "picture_problems",
        [{"problem": "<image>n?", "image": "a", "solution": "<answer> 2 </answer>"}],
        rewards=weights,
    )
    assert tagged_answer("", "<think>a</think><answer>2</answer>", row) == weights
    assert tagged_answer("", "<answer>4/2</answer>", row) == pytest.approx(
        {"format": 0.15, "exact_alnum": 0, "math_expr": 0.3}
    )
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: the transform .* failed.*answers"):
        shaped("squad", [{"context": "c", "question": "q", "answers": {"text": ["a"]}}, {}])


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_arrow_files_are_read(tmp_path, writer):
    table = pyarrow.table({"text": ["a", "b"]})
    with writer(str(path := tmp_path / "rows.arrow"), table.schema) as file:
        file.write(table)
    assert list(open_table(DataSource(name=str(path)), False)) == table.to_pylist()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="not readable as Arrow"):
        open_table(DataSource(name=str(path)), False)


def test_the_first_limit_ends_a_run_and_a_long_prompt_is_dropped(toy, tmp_path):
    from pawl.components.core.handles import Progress

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a" * n, "digit": "1"} for n in range(1, 21)])
    for steps, expected in ((2, 2), (9, 3)):
        recipe = load_recipe(
            toy | {"train": {"steps": steps, "epochs": 1}}, [f"data.train={rows}", "data.max_prompt_length=14"]
        )
        assert (len((inputs := open_inputs(recipe)).train), inputs.total_steps(Progress())) == (10, expected)


@pytest.mark.parametrize("name", shipped_recipes())
def test_the_short_form_of_a_recipe_loads_as_the_same(name):
    recipe = load_recipe(shipped_recipes()[name])
    assert load_recipe(yaml.safe_load(short_text(recipe))) == recipe
    if recipe.on_policy:  # What a preset switches on stays off.
        recipe = load_recipe(
            shipped_recipes()[name], ["algorithm.dynamic_sampling=null", "algorithm.loss.dual_clip=null"]
        )
        assert load_recipe(yaml.safe_load(short_text(recipe))) == recipe


# The architecture of each model that the real recipes name, by the first pattern that its name or its recipe's has.
ARCHITECTURES = {
    "nemotron.*omni": "nemotron_h_omni",
    "nemotron|nano|stage[12]": "nemotron_h",
    r"qwen2\.5-vl": "qwen2_5_vl",
    r"qwen2\.5|distill-qwen": "qwen2",
    r"qwen3\.[5-9].*-a\d+b": "qwen3_5_moe",
    r"qwen3\.[5-9]": "qwen3_5",
    r"qwen3.*-a\d+b": "qwen3_moe",
    "qwen3": "qwen3",
    "deepseek|moonlight": "deepseek_v3",
    "gemma-3": "gemma3_text",
    "gemma-4": "gemma4",
    "glm-4.7-flash": "glm4_moe_lite",
    "glm-5": "glm_moe_dsa",
    "gpt-oss": "gpt_oss",
    "mistral": "mistral",
    "llama": "llama",
}


def with_architectures(file, folder, known):
    """Translate a file as `pawl check` would with its model, for which transformers' default config stands in."""

    def inspect(name):
        text = (file.name if name.startswith("/") else name).lower()
        kind = next((kind for pattern, kind in ARCHITECTURES.items() if re.search(pattern, text)), None)
        if kind and kind not in known:
            transformers.AutoConfig.for_model(kind).save_pretrained(folder / kind)
            known[kind] = inspect_model(str(folder / kind))
            assert known[kind].has_experts is not None
        return known.get(kind, Facts())

    translation = translate(file, [], inspect)
    plan_placement(translation.recipe, stated_hardware(translation.recipe.resources))
    return translation


@pytest.mark.nemo
@with_examples
def test_most_real_recipes_load_with_every_key_accounted_for_and_the_rest_name_a_key(tmp_path):
    files, loaded, known = sorted(EXAMPLES.rglob("*.yaml")), 0, {}
    for file in files:
        keys = sorted(Config(file, []).leaves())
        try:
            translation = with_architectures(file, tmp_path, known)
        except InputError as error:
            for line in str(error).splitlines():
                named = line.removeprefix(f"{file}: ").partition(":")[0].partition(",")[0]
                assert any(f"{key}.".startswith(f"{named}.") for key in keys) and "does not know" not in line, line
            continue
        loaded += 1
        assert not translation.undecided
        assert sorted([*translation.mapped, *chain(*translation.no_effect.values())]) == keys
        assert load_recipe(yaml.safe_load(short_text(translation.recipe))) == translation.recipe
    assert loaded >= 170 / 187 * len(files)


@pytest.mark.nemo
@with_examples
@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize(
    "name", ["grpo_math_1B", "sft", "dpo", "ppo_math_1B", "distillation_math", "xtoken_off_policy_distillation"]
)
def test_a_base_recipe_trains_once_model_data_and_sizes_are_overridden(school, tmp_path, name):
    student, teachers = school[0]["model"]["name"], school[1]
    section = "distillation" if "distillation" in name else name.partition("_")[0]
    row = {"dpo": {"prompt": "a", "chosen": "b", "rejected": "c"}}.get(name, {"input": "copy 1", "output": "1"})
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"text": "the cats sat down"}] * 16)
    kind = {"dpo": "BinaryPreferenceDataset"}.get(name, "ResponseDataset")
    overrides = [
        f"policy.model_name={student}",
        f"policy.tokenizer.name={student}",
        "policy.max_total_sequence_length=200",
    ]
    overrides += [f"{section}.max_num_steps=2", "policy.train_global_batch_size=8", "logger.wandb_enabled=false"]
    if name.startswith("xtoken"):
        pipelines.build_projection(student, teachers["foreign"], matrix := tmp_path / "matrix")
        overrides += [
            f"data.train.data_files={rows}",
            "data.train.characters_per_sample=10",
            "distillation.num_prompts_per_step=8",
        ]
        overrides += [f"teachers.0.{key}={teachers['foreign']}" for key in ("model_name", "tokenizer.name")]
        overrides.append(f"teachers.0.projection_matrix_path={matrix}")
    else:
        overrides += [f"++data.{role}={{dataset_name: {kind}, data_path: {rows}}}" for role in ("train", "validation")]
    if name not in ("sft", "dpo", "xtoken_off_policy_distillation"):
        overrides += [
            f"{section}.num_prompts_per_step=4",
            f"{section}.num_generations_per_prompt=2",
            "env.math.num_workers=1",
        ]
        overrides.append("policy.generation.max_new_tokens=4")
    overrides += {
        "ppo_math_1B": [f"value.model_name={student}"],
        "distillation_math": [f"teacher.model_name={teachers['copy']}"],
    }.get(name, [])
    result = pawl("train", EXAMPLES / f"configs/{name}.yaml", *overrides, "--run-dir", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    last = untimed_metrics(tmp_path / "run")[-1]
    assert last["step"] == 2 and last["train/updates"] >= 1 and "NeMo RL recipe" in result.stdout
