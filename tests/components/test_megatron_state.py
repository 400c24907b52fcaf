"""What the Megatron trainer saves, exports and keeps between calls."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from pawl.components.algorithm import build_algorithm
from pawl.components.backends import trainer_settings
from pawl.components.errors import InputError
from pawl.components.losses.base import sum_counts
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.records import Sampling
from pawl.components.trainers.base import LogprobQuery
from tests.parity import Case, assert_same, batch, exported_weights, saved_model, train, update

pytestmark = pytest.mark.megatron
_SP, _PP = "tensor_parallel=2 sequence_parallel=true", "pipeline_parallel=2"
_LORA, _BF16 = "model.lora.rank=3", "model.precision=bfloat16"
_RATE = {"policy": 0.01}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return lambda family="qwen2": saved_model(folder, family, vocab_size=45)


def megatron(case, layout=""):
    return replace(case, layout=f"type=megatron {layout}")


def weights_of(trainer):
    return {name: x.float().numpy().copy() for bucket in trainer.weight_buckets(1 << 20) for name, x in bucket.items()}


@pytest.mark.parametrize(
    ("scenario", "family", "size", "layout", "overrides"),
    [
        ("value_head", "qwen2", 2, "overlap=true bucket_size=2000", (_BF16,)),
        ("grpo", "mixtral", 2, "expert_parallel=2", (_LORA,)),
        ("sft", "qwen2", 4, f"{_SP} {_PP}", ()),
    ],
)
def test_under_the_same_layout_it_continues_bit_for_bit(
    ranks, model, tmp_path, scenario, family, size, layout, overrides
):
    case, run = megatron(Case(scenario, model(family), overrides), layout), ranks(size).run
    unbroken = run(train, case, (0, 1, 2, 3))[0]
    run(train, case, (0, 1), None, tmp_path)
    continued = run(train, case, (2, 3), tmp_path)[0]
    assert (continued.losses, continued.norms) == (unbroken.losses[2:], unbroken.norms[2:])
    np.testing.assert_equal(continued.weights, unbroken.weights)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("scenario", "family", "overrides", "first", "second"),
    [
        ("grpo", "qwen2", (), f"type=megatron {_SP}", f"type=megatron {_PP}"),
        ("value_head", "qwen3_moe", (), "type=megatron expert_parallel=2", "type=megatron expert_tensor_parallel=2"),
        ("critic", "mixtral", (_LORA,), "type=megatron expert_parallel=2", "type=torch"),
        ("value_head", "qwen2", (), "type=torch", f"type=megatron {_PP}"),
    ],
)
def test_it_continues_under_another_layout_and_on_the_other_back_end(
    ranks, model, tmp_path, scenario, family, overrides, first, second
):
    """With a value head the first update is the critic's alone, so the two parts have taken unequal steps."""
    case, (early, late) = Case(scenario, model(family), overrides), (tmp_path / "early", tmp_path / "late")
    ranks(2).run(train, replace(case, layout=first), (0,), None, early)
    ranks(4).run(train, replace(case, layout=second), (1, 2), early, late)
    got, expected = ranks(2).run(train, replace(case, layout=first), (3,), late)[0], train(case, (0, 1, 2, 3))
    columns = {name: expected.columns[name] for name in got.columns}
    assert_same(got, replace(expected, losses=expected.losses[3:], norms=expected.norms[3:], columns=columns))


def _failure_of(case, load=None):
    with pytest.raises(InputError) as caught:
        train(case, (), load)
    return str(caught.value)


def test_the_state_of_another_optimiser_is_refused(ranks, model, tmp_path):
    train(Case("sft", model(), ("train.optimizer.name=muon",)), save=tmp_path)
    assert "muon" in ranks(2).run(_failure_of, megatron(Case("sft", model())), tmp_path)[0]


@pytest.mark.parametrize(("damage", "message"), [(None, "lacks some"), (torch.ones(31), "config.json implies")])
def test_a_folder_with_a_missing_or_misshapen_weight_is_refused(ranks, tmp_path, damage, message):
    folder = saved_model(tmp_path)
    tensors = load_file(folder / "model.safetensors") | {"model.norm.weight": damage}
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
    assert message in ranks(2).run(_failure_of, megatron(Case("sft", folder)))[0]


@pytest.mark.parametrize(
    ("scenario", "family", "layout", "overrides"),
    [
        ("sft", "qwen2", _PP, (_BF16,)),
        ("sft", "mixtral", f"{_SP} expert_parallel=2", ()),
        ("sft", "qwen3_moe", "expert_parallel=2", (_LORA, "model.freeze_router=true", _BF16)),
        ("critic", "llama", "tensor_parallel=2", (_LORA,)),
    ],
)
def test_exports_are_the_checkpoint_and_start_a_run_on_the_other_back_end(
    ranks, model, tmp_path, scenario, family, layout, overrides
):
    case, (saved, folder) = Case(scenario, model(family), overrides), (tmp_path / "saved", tmp_path / "model")
    ranks(2).run(train, megatron(case, layout), (0, 1), None, saved, folder)
    plain = megatron(replace(case, overrides=tuple(set(overrides) - {_BF16})), layout).trainer(to_train=False)
    before = weights_of(plain)
    plain.load(saved, with_optimizer=False)
    expected = weights_of(plain)
    assert max(np.abs(expected[name] - x).max() for name, x in before.items()) > 1e-3
    torch.testing.assert_close(exported_weights(case, folder), expected, atol=1e-7, rtol=0)
    torch.testing.assert_close(train(Case(scenario, folder), ()).weights, expected, atol=1e-7, rtol=0)
    if _LORA in overrides:
        kind = AutoModelForCausalLM if scenario == "sft" else AutoModelForSequenceClassification
        base = kind.from_pretrained(case.model, num_labels=1)
        merged = PeftModel.from_pretrained(base, tmp_path / "model-adapter").merge_and_unload()
        got = {name: x.detach().numpy() for name, x in merged.named_parameters()}
        torch.testing.assert_close(got, expected, atol=1e-6, rtol=0)


def _interrupted(case, folder):
    """Sleep between updates, and write the snapshots only after training has gone on."""
    trainer = case.trainer()
    update(case, trainer, 0)
    writers = {"awake": trainer.snapshot()}
    update(case, trainer, 1)
    trainer.sleep()
    held = sum(x.untyped_storage().nbytes() for x in trainer._stage.parameters())
    writers["asleep"] = trainer.snapshot()
    trainer.wake()
    update(case, trainer, 2)
    for name, write in writers.items():
        (folder / name).mkdir(exist_ok=True)
        write(folder / name)
    return held, weights_of(trainer)


@pytest.mark.parametrize("overrides", [(), (_BF16,)])
def test_sleep_frees_the_weights_and_a_snapshot_keeps_its_moment(ranks, model, tmp_path, overrides):
    case, run = megatron(Case("grpo", model(), overrides), "overlap=true"), ranks(2).run
    held, weights = run(_interrupted, case, tmp_path)[0]
    assert held == 0
    np.testing.assert_equal(weights, run(train, case, (0, 1, 2))[0].weights)
    np.testing.assert_equal(weights, run(train, case, (1, 2), tmp_path / "awake")[0].weights)
    np.testing.assert_equal(weights, run(train, case, (2,), tmp_path / "asleep")[0].weights)


def _step(case, trainer, samples, totals):
    return trainer.update([samples] if samples else [], build_algorithm(case.recipe()).loss, totals, Sampling(), _RATE)


def _after_a_bad_gradient(case):
    trainer, samples = case.trainer(), batch(case, 0)
    bad = [replace(samples[0], weight=np.inf)] if trainer.share.index == 1 else samples[:1]
    applied = _step(case, trainer, bad, {"tokens": 1.0}).applied
    update(case, trainer, 0)
    return applied, weights_of(trainer)


def test_a_gradient_that_is_not_finite_on_one_rank_changes_nothing_on_any(ranks, model):
    case = megatron(Case("sft", model()), "overlap=true")
    (first, weights), (second, _) = ranks(2).run(_after_a_bad_gradient, case)
    assert (first, second) == (False, False)
    np.testing.assert_equal(weights, ranks(2).run(train, case, (0,))[0].weights)


def _without_the_critic(case):
    trainer, samples = case.trainer(), batch(case, 0)
    for number in (1, 2):
        update(case, trainer, number)
    own = samples[trainer.share.index :: trainer.share.count]
    norm = trainer.update([own], LikelihoodLoss(None), {"tokens": 100.0}, Sampling(), _RATE).grad_norm
    return norm, trainer.logprobs([samples], LogprobQuery("critic", Sampling(), "values"))


def test_the_policy_can_learn_while_its_value_head_rests(ranks, model):
    case = Case("value_head", model())
    got = ranks(2).run(_without_the_critic, megatron(case, "overlap=true"))[0]
    torch.testing.assert_close(got, _without_the_critic(case), atol=1e-4, rtol=0, check_dtype=False)


def _decayed(case):
    trainer = case.trainer()
    before = weights_of(trainer)
    for decay in (2.0, 0.0, 5.0):
        trainer.configure(trainer_settings(case.recipe()).with_weight_decays({"policy": decay}))
        _step(case, trainer, [], {"tokens": 1.0})
    return before, weights_of(trainer)


def test_a_new_weight_decay_reaches_every_weight_at_once(ranks, model):
    before, after = ranks(2).run(_decayed, megatron(Case("sft", model("qwen3_moe")), "expert_parallel=2"))[0]
    torch.testing.assert_close(after, {name: x * 0.98 * 0.95 for name, x in before.items()})


def _asked(case):
    trainer, samples, loss = case.trainer(), batch(case, 0), build_algorithm(case.recipe()).loss
    microbatches = [samples[:3], samples[3:]]
    columns = trainer.logprobs(microbatches, LogprobQuery("policy", Sampling()))
    return trainer.evaluate(microbatches, loss, sum_counts(loss, samples), Sampling()).loss, columns


def test_every_stage_gets_the_logprobs_and_the_held_out_loss(ranks, model):
    case = Case("sft", model())
    for got in ranks(2).run(_asked, megatron(case, _PP)):
        torch.testing.assert_close(got, _asked(case), atol=1e-4, rtol=0, check_dtype=False)


def _held(case):
    """The numbers of this rank's weights, and of its master weights."""
    trainer = case.trainer()
    weights, shards = trainer._stage.parameters(), trainer._optimizer.shards
    return sum(x.numel() for x in weights), sum(shard.master.numel() for shard in shards)


@pytest.mark.parametrize(("layout", "weights"), [("", 1.0), (_PP, 0.51), (f"{_SP} expert_parallel=2", 0.52)])
def test_a_rank_holds_only_its_part(ranks, model, layout, weights):
    case = Case("sft", model("mixtral"))
    whole = sum(x.size for x in train(case, ()).weights.values())
    for own, masters in ranks(2).run(_held, megatron(case, layout)):
        assert own <= weights * whole
        assert masters <= 0.52 * whole
