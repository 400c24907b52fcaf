"""What a trainer of several ranks saves, exports and keeps between calls."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from pawl.components.algorithms.base import build_algorithm
from pawl.components.config.parallelism import TorchSettings
from pawl.components.errors import InputError
from pawl.components.losses.base import sum_counts
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.models.shards import on_device
from pawl.components.records import Sampling
from pawl.components.runs.backends import trainer_settings
from pawl.components.trainers.base import LogprobQuery
from pawl.components.trainers.checkpoint_export import export_checkpoint
from pawl.components.trainers.torch_building import ModelSpec
from tests.parity import (
    BF16,
    LORA,
    OVERLAP,
    PP,
    SP,
    Case,
    assert_same,
    batch,
    exported_weights,
    on,
    saved_model,
    train,
    update,
)

_EP, _MEGATRON = "expert_parallel=2", "type=megatron"
_OTHER_OPTIMISERS = "muon", "torch.optim.NAdam"
_RATE = {"policy": 0.01}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return lambda family="qwen2": saved_model(folder, family, vocab_size=46)  # Four ranks do not divide it.


def _either(torch_layout, megatron_layout):
    return [*on("torch", (torch_layout,)), *on("megatron", (megatron_layout,))]


def weights_of(trainer):
    return {name: x.float().numpy().copy() for bucket in trainer.weight_buckets(1 << 20) for name, x in bucket.items()}


@pytest.mark.parametrize(
    ("scenario", "family", "overrides", "size", "layout"),
    [
        *on("megatron", ("value_head", "qwen2", (BF16,), 2, OVERLAP), ("grpo", "mixtral", (LORA,), 2, _EP)),
        *on("megatron", ("sft", "qwen2", (), 4, f"{SP} {PP}")),
        *on("torch", ("value_head", "mixtral", (BF16,), 4, f"{SP} {_EP}"), ("grpo", "qwen2", (LORA,), 4, SP)),
        *on("torch", *(("sft", "qwen2", (f"train.optimizer={{name: {x}}}",), 2, "") for x in _OTHER_OPTIMISERS)),
    ],
)
def test_under_the_same_layout_it_continues_bit_for_bit(
    ranks, model, tmp_path, scenario, family, overrides, size, layout
):
    case, run = Case(scenario, model(family), overrides, layout), ranks(size).run
    unbroken = run(train, case, (0, 1, 2, 3))[0]
    run(train, case, (0, 1), None, tmp_path)
    continued = run(train, case, (2, 3), tmp_path)[0]
    assert (continued.losses, continued.norms) == (unbroken.losses[2:], unbroken.norms[2:])
    np.testing.assert_equal(continued.weights, unbroken.weights)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("scenario", "family", "overrides", "first", "second"),
    [
        *on("torch", ("grpo", "qwen2", (), SP, "replicas=2"), ("dpo", "qwen2", (LORA,), "", SP)),
        *on("torch", ("value_head", "qwen3_moe", (), "cpu_offload=true", "expert_parallel=4 tensor_parallel=2")),
        *on(
            "megatron",
            ("grpo", "qwen2", (), f"{_MEGATRON} {SP}", PP),
            ("value_head", "qwen3_moe", (), f"{_MEGATRON} {_EP}", "expert_tensor_parallel=2"),
            ("critic", "mixtral", (LORA,), "type=torch", _EP),
            ("value_head", "qwen2", (), f"type=torch {SP}", PP),
        ),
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


@pytest.mark.megatron
def test_the_state_of_another_optimiser_is_refused(ranks, model, tmp_path):
    train(Case("sft", model(), ("train.optimizer.name=muon",)), save=tmp_path)
    assert "muon" in ranks(2).run(_failure_of, Case("sft", model(), (), _MEGATRON), tmp_path)[0]


@pytest.mark.parallel
def test_an_optimiser_that_cannot_step_sharded_weights_is_refused(ranks, model):
    case = Case("sft", model(), ("train.optimizer={name: torch.optim.Adafactor}",))
    assert "on sharded weights" in ranks(2).run(_failure_of, case)[0]


@pytest.mark.parametrize("layout", _either("", ""))
@pytest.mark.parametrize("damage", [None, torch.ones(31), torch.ones(33)])
def test_a_folder_with_a_missing_or_misshapen_weight_is_refused(ranks, tmp_path, damage, layout):
    folder = saved_model(tmp_path)
    tensors = load_file(folder / "model.safetensors") | {"model.norm.weight": damage}
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
    assert "model.norm.weight" in ranks(2).run(_failure_of, Case("sft", folder, (), layout))[0]


@pytest.mark.parametrize("layout", _either(SP, PP))
@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embeddings(ranks, tmp_path, factor, layout):
    folder = saved_model(tmp_path, tie_word_embeddings=True)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, folder / "model.safetensors")
    expected = train(Case("sft", folder))
    assert ("lm_head.weight" in expected.weights) == (factor != 1)
    assert_same(ranks(2).run(train, Case("sft", folder, (), layout))[0], expected)


@pytest.mark.parametrize(
    ("scenario", "family", "overrides", "layout"),
    [
        *on("megatron", ("sft", "qwen2", (BF16,), PP), ("sft", "mixtral", (), f"{SP} {_EP}")),
        *on("megatron", ("sft", "qwen3_moe", (LORA, "model.freeze_router=true", BF16), _EP)),
        *on("megatron", ("critic", "llama", (LORA,), "tensor_parallel=2")),
        *on("torch", ("sft", "qwen2", (BF16,), SP), ("sft", "mixtral", (), f"{SP} {_EP}")),
        *on("torch", ("sft", "qwen3_moe", (LORA,), ""), ("critic", "llama", (LORA,), "tensor_parallel=2")),
    ],
)
def test_exports_are_the_checkpoint_and_start_a_run_on_the_other_back_end(
    ranks, model, tmp_path, scenario, family, layout, overrides
):
    case, (saved, folder) = Case(scenario, model(family), overrides), (tmp_path / "saved", tmp_path / "model")
    ranks(2).run(train, replace(case, layout=layout), (0, 1), None, saved, folder)
    plain = replace(case, overrides=tuple(set(overrides) - {BF16}), layout=layout).trainer(to_train=False)

    def policy(name):
        if LORA not in overrides:
            return weights_of(plain)
        plain.export(tmp_path / name)  # The buckets hold only the adapters. peft checks this merge below.
        return exported_weights(case, tmp_path / name)

    before = policy("before")
    plain.load(saved, with_optimizer=False)
    expected = policy("expected")
    assert max(np.abs(expected[name] - x).max() for name, x in before.items()) > 1e-3
    torch.testing.assert_close(exported_weights(case, folder), expected, atol=1e-7, rtol=0)
    other = Case(scenario, folder, (), "type=torch" if _MEGATRON in layout else _MEGATRON)
    torch.testing.assert_close(ranks(2).run(train, other, ())[0].weights, expected, atol=1e-7, rtol=0)
    model_spec = ModelSpec(type(plain.model), case.files, case.recipe().model, TorchSettings(), torch.device("cpu"))
    export_checkpoint(model_spec, saved, tmp_path / "later")
    torch.testing.assert_close(exported_weights(case, tmp_path / "later"), expected, atol=1e-7, rtol=0)
    for adapter in ("model-adapter", "later/adapter") if LORA in overrides else ():
        kind = AutoModelForCausalLM if scenario == "sft" else AutoModelForSequenceClassification
        base = kind.from_pretrained(case.model, num_labels=1)
        merged = PeftModel.from_pretrained(base, tmp_path / adapter).merge_and_unload()
        got = {name: x.detach().numpy() for name, x in merged.named_parameters()}
        torch.testing.assert_close(got, expected, atol=1e-6, rtol=0)


def _interrupted(case, folder):
    """Sleep between updates, and write the snapshots only after training has gone on."""
    trainer = case.trainer()
    update(case, trainer, 0)
    writers = {"awake": trainer.snapshot()}
    update(case, trainer, 1)
    trainer.sleep()
    writers["asleep"] = trainer.snapshot()
    trainer.wake()
    update(case, trainer, 2)
    for name, write in writers.items():
        (folder / name).mkdir(exist_ok=True)
        write(folder / name)
    return weights_of(trainer)


@pytest.mark.parametrize("overrides", [(), (BF16,)])
@pytest.mark.parametrize("layout", _either(SP, "overlap=true"))
def test_sleep_changes_nothing_and_a_snapshot_keeps_its_moment(ranks, model, tmp_path, overrides, layout):
    case, run = Case("grpo", model(), overrides, layout), ranks(2).run
    weights = run(_interrupted, case, tmp_path)[0]
    np.testing.assert_equal(weights, run(train, case, (0, 1, 2))[0].weights)
    np.testing.assert_equal(weights, run(train, case, (1, 2), tmp_path / "awake")[0].weights)
    np.testing.assert_equal(weights, run(train, case, (2,), tmp_path / "asleep")[0].weights)


def _step(case, trainer, samples, totals):
    return trainer.update([samples] if samples else [], build_algorithm(case.recipe()).loss, totals, Sampling(), _RATE)


def _after_a_bad_gradient(case):
    trainer, samples = case.trainer(), batch(case, 0)
    bad = [replace(samples[0], weight=np.inf)] if trainer.dp_shard.index == 1 else samples[:1]
    applied = _step(case, trainer, bad, {"tokens": 1.0}).applied
    update(case, trainer, 0)
    return applied, weights_of(trainer)


@pytest.mark.parametrize("layout", _either("replicas=2", "overlap=true"))
def test_a_gradient_that_is_not_finite_on_one_rank_changes_nothing_on_any(ranks, model, layout):
    case = Case("sft", model(), (), layout)
    (first, weights), (second, _) = ranks(2).run(_after_a_bad_gradient, case)
    assert (first, second) == (False, False)
    np.testing.assert_equal(weights, ranks(2).run(train, case, (0,))[0].weights)


def _without_the_critic(case):
    trainer, samples = case.trainer(), batch(case, 0)
    for number in (1, 2):
        update(case, trainer, number)
    own = samples[trainer.dp_shard.index :: trainer.dp_shard.count]
    norm = trainer.update([own], LikelihoodLoss(None), {"tokens": 100.0}, Sampling(), _RATE).grad_norm
    return norm, trainer.logprobs([samples], LogprobQuery("critic", Sampling(), "values"))


@pytest.mark.parametrize("layout", _either("", "overlap=true"))
def test_the_policy_can_learn_while_its_value_head_rests(ranks, model, layout):
    case = Case("value_head", model())
    got = ranks(2).run(_without_the_critic, replace(case, layout=layout))[0]
    torch.testing.assert_close(got, _without_the_critic(case), atol=1e-4, rtol=0, check_dtype=False)


def _decayed(case):
    trainer = case.trainer()
    before = weights_of(trainer)
    for decay in (2.0, 0.0, 5.0):
        trainer.configure(trainer_settings(case.recipe()).with_weight_decays({"policy": decay}))
        _step(case, trainer, [], {"tokens": 1.0})
    return before, weights_of(trainer)


@pytest.mark.parametrize("layout", _either(_EP, _EP))
def test_a_new_weight_decay_reaches_every_weight_at_once(ranks, model, layout):
    before, after = ranks(2).run(_decayed, Case("sft", model("qwen3_moe"), (), layout))[0]
    torch.testing.assert_close(after, {name: x * 0.98 * 0.95 for name, x in before.items()})


def _asked(case):
    trainer, samples, loss = case.trainer(), batch(case, 0), build_algorithm(case.recipe()).loss
    microbatches = [samples[:3], samples[3:]]
    columns = trainer.logprobs(microbatches, LogprobQuery("policy", Sampling()))
    return trainer.evaluate(microbatches, loss, sum_counts(loss, samples), Sampling()).loss, columns


@pytest.mark.parametrize("layout", _either("context_parallel=2", PP))
def test_every_rank_of_a_share_gets_the_logprobs_and_the_held_out_loss(ranks, model, layout):
    case = Case("sft", model())
    for got in ranks(2).run(_asked, replace(case, layout=layout)):
        torch.testing.assert_close(got, _asked(case), atol=1e-4, rtol=0, check_dtype=False)


def _held(case, folder):
    """Return the bytes of this rank's weights, awake and asleep, and save a snapshot."""

    def stored_bytes():
        parts = (x.untyped_storage() for x in on_device(model.parameters()))
        return sum({part.data_ptr(): part.nbytes() for part in parts}.values())

    trainer = case.trainer()
    model = trainer._stage if _MEGATRON in case.layout else trainer.model
    update(case, trainer, 0)
    trainer.snapshot()(folder)
    awake = stored_bytes()
    trainer.sleep()
    return awake, stored_bytes()


@pytest.mark.parametrize(
    ("share", "layout"),
    [
        *on("megatron", (1.0, ""), (0.5, PP), (0.5, f"{SP} {_EP}")),
        *on("torch", (0.5, ""), (1.0, "replicas=2"), (0.5, f"{SP} {_EP}")),
    ],
)
def test_a_rank_holds_only_its_part_and_each_number_is_saved_once(ranks, model, tmp_path, share, layout):
    case = Case("sft", model("mixtral"))
    whole = sum(x.size for x in train(case, ()).weights.values())
    awake, asleep = zip(*ranks(2).run(_held, replace(case, layout=layout), tmp_path), strict=True)
    assert awake == pytest.approx([share * 4 * whole] * 2, rel=0.05)
    saved = (x.numel() for path in tmp_path.glob("*.safetensors") for x in load_file(path).values())
    assert sum(saved) == pytest.approx(3 * whole, rel=0.01)
    assert asleep == (0, 0)
