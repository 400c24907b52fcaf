"""The torch trainer in one process, against plain transformers. `tests/parity.py` holds all others to this one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from pawl.components.config.algorithms import KlSettings, LossSettings
from pawl.components.config.optimisation import OptimizerSettings
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.losses.base import sum_counts
from pawl.components.losses.clipped import ClippedLoss
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.precision import round_parameters
from pawl.components.packing.microbatches import Packing, lay_out, pack_samples
from pawl.components.records import ADVANTAGES, SAMPLER_LOGPROBS, Annotation, Prompt, RolloutSpec, Sampling, samples_of
from pawl.components.rollout.generation import roll_out
from pawl.components.trainers import model_writer
from pawl.components.trainers.base import LogprobQuery, TrainerSettings
from pawl.components.trainers.torch_trainer import TorchTrainer
from tests.reference import plain_logprobs, uneven_samples
from tests.tiny import EOS, tiny_module

LOSS = ClippedLoss(LossSettings(), 0.0, KlSettings())
ADAM = OptimizerSettings(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
OPTIMIZERS = {
    "adamw": ADAM,
    "muon": replace(ADAM, name="muon"),
    "sgd": OptimizerSettings(name="torch.optim.SGD", options={"momentum": 0.9}),
    "adafactor": OptimizerSettings(name="torch.optim.Adafactor"),
    "nadam": OptimizerSettings(name="torch.optim.NAdam"),
}
LR = 0.01


def trainer_of(module, settings, dtype):
    unrounded = round_parameters(module, dtype)
    reference = LanguageModel(copy.deepcopy(module).requires_grad_(False))
    return TorchTrainer(LanguageModel(module), settings, reference, unrounded=unrounded)


@pytest.fixture
def build(device):
    def build(family="qwen2", dtype=torch.float32, optimizer=ADAM, **settings):
        return trainer_of(tiny_module(family).to(device), TrainerSettings({"policy": optimizer}, **settings), dtype)

    return build


def batch(seed=0, scale=1.0):
    random = np.random.default_rng(seed)
    return [
        replace(
            sample, columns={ADVANTAGES: sample.spread(random.normal() * scale), SAMPLER_LOGPROBS: sample.spread(-3)}
        )
        for sample in uneven_samples(seed)
    ]


def update(trainer, samples, budget=1000, sampling=Sampling()):  # noqa: B008
    microbatches = pack_samples(samples, Packing(budget))
    return trainer.update(microbatches, LOSS, sum_counts(LOSS, samples), sampling, {"policy": LR})


def weights(trainer):
    return {name: x.cpu().clone() for bucket in trainer.weight_buckets(1 << 20) for name, x in bucket.items()}


@pytest.mark.parametrize(("budget", "max_norm"), [(1, None), (50, 0.05), (1000, 100.0)])
def test_updates_equal_plain_adamw_under_any_microbatching(build, budget, max_norm):
    trainer, plain = build(max_grad_norm=max_norm), tiny_module("qwen2")
    optimizer = torch.optim.AdamW(plain.parameters(), LR, ADAM.betas, ADAM.eps, ADAM.weight_decay)
    for samples in (batch(0), batch(1, scale=0), batch(2)):  # The second has nothing to learn, but momentum goes on.
        logprobs = torch.cat([plain_logprobs(plain, s.token_ids, s.loss_mask, Sampling()) for s in samples])
        advantages = torch.tensor(np.concatenate([s.columns[ADVANTAGES][s.loss_mask] for s in samples]))
        loss = -(advantages * (logprobs - logprobs.detach()).exp()).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), max_norm or torch.inf)
        optimizer.step()
        result = update(trainer, samples, budget)
        assert (result.tally.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.testing.assert_close(weights(trainer), dict(plain.named_parameters()), atol=1e-5, rtol=0)


def after_opening(sample, shift=0):
    columns = {name: np.pad(column, (70, 0)) for name, column in sample.columns.items()}
    token_ids = np.concatenate([(np.arange(70) + shift) % 31 + 6, sample.token_ids])
    return replace(sample, token_ids=token_ids, loss_mask=np.pad(sample.loss_mask, (70, 0)), columns=columns)


def test_the_reference_keeps_its_opening_until_that_changes(device):
    plain, reference, rows = tiny_module(), tiny_module().to(device).requires_grad_(False), []
    policy, settings = LanguageModel(tiny_module().to(device)), TrainerSettings({"policy": ADAM})
    trainer = TorchTrainer(policy, settings, LanguageModel(reference))
    reference.get_input_embeddings().register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].numel()))
    for shift, is_computed in ((0, True), (0, False), (1, True)):
        samples = [after_opening(sample, shift) for sample in batch()]
        rows.clear()
        microbatches = pack_samples(samples, Packing(120))
        columns = trainer.logprobs(microbatches, LogprobQuery("reference", Sampling()))
        assert (max(rows) >= 70) == is_computed
        for sample in samples:
            expected = plain_logprobs(plain, sample.token_ids, sample.loss_mask, Sampling())
            np.testing.assert_allclose(columns[sample.id][sample.loss_mask], expected.detach(), atol=1e-4)
        update(trainer, samples, 120)
        trainer.logprobs(microbatches, LogprobQuery("policy", Sampling()))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2", "gemma3_text", "gpt2", "lfm2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_an_opening_that_all_microbatches_share_is_computed_once(family, recompute, device):
    samples, plain, module, rows = [*map(after_opening, batch())], tiny_module(family), tiny_module(family), []
    trainer = trainer_of(module.to(device), TrainerSettings({"policy": ADAM}, 1.0, recompute), torch.float32)
    module.get_input_embeddings().register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].numel()))
    shares = trainer.slow_reason is None
    layout, by_id = lay_out(samples, LOSS, Packing(120, shares), 1), {sample.id: sample for sample in samples}
    microbatches = [[by_id[id] for id in ids] for ids in layout.microbatches[0]]
    trainer.accumulate(microbatches, LOSS, layout.totals, Sampling(), ["policy"])
    assert sum(rows) == layout.computed_tokens
    assert not shares or (rows[0] >= 70 and max(rows[1:]) < 70)

    columns = trainer.logprobs(microbatches, LogprobQuery("reference", Sampling()))
    for sample in samples:
        expected = plain_logprobs(plain, sample.token_ids, sample.loss_mask, Sampling())
        np.testing.assert_allclose(columns[sample.id][sample.loss_mask], expected.detach(), atol=1e-4)
        advantages = torch.tensor(sample.columns[ADVANTAGES][sample.loss_mask])
        (-(advantages * expected).sum() / layout.totals["tokens"]).backward()
    for ours, theirs in zip(module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_gradient_leaves_no_trace(build, poison):
    trainer, unharmed = build(), build()
    assert not update(trainer, batch(1, scale=poison)).applied
    assert update(trainer, batch()).applied
    update(unharmed, batch())
    torch.testing.assert_close(weights(trainer), weights(unharmed))


def test_activation_checkpointing_keeps_less_for_the_backward_pass(build):
    def kept_bytes(trainer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            update(trainer, batch())
        return sum(sizes)

    assert kept_bytes(build(activation_checkpointing=True)) < kept_bytes(build()) / 3


def test_muon_takes_the_hidden_matrices_and_a_named_class_takes_everything(build):
    def plain_step(choose):
        plain, samples = tiny_module("qwen2"), batch()
        logprobs = torch.cat([plain_logprobs(plain, s.token_ids, s.loss_mask, Sampling()) for s in samples])
        advantages = torch.tensor(np.concatenate([s.columns[ADVANTAGES][s.loss_mask] for s in samples]))
        (-(advantages * logprobs).mean()).backward()
        for optimizer in choose(dict(plain.named_parameters())):
            optimizer.step()
        return dict(plain.named_parameters())

    def muon(named):
        hidden = [x for name, x in named.items() if name.endswith("proj.weight")]
        others = [x for name, x in named.items() if not name.endswith("proj.weight")]
        yield torch.optim.Muon(hidden, LR, 0.1, adjust_lr_fn="match_rms_adamw")
        yield torch.optim.AdamW(others, LR, ADAM.betas, ADAM.eps, 0.1)

    for settings, choose in (
        (OPTIMIZERS["muon"], muon),
        (OPTIMIZERS["sgd"], lambda named: [torch.optim.SGD(named.values(), LR, momentum=0.9)]),
    ):
        trainer = build(optimizer=settings, max_grad_norm=None)
        update(trainer, batch())
        # Muon orthogonalises in bfloat16.
        torch.testing.assert_close(weights(trainer), plain_step(choose), atol=2e-4 if choose is muon else 1e-6, rtol=0)


@pytest.mark.parametrize(
    ("family", "optimizer"), [("qwen3_moe", "adamw"), ("gpt2", "adamw"), *(("qwen2", name) for name in OPTIMIZERS)]
)
def test_a_loaded_trainer_goes_on_exactly_as_the_saved_one(build, family, optimizer, device, tmp_path):
    saved, loaded = (build(family, optimizer=OPTIMIZERS[optimizer]) for _ in range(2))
    update(saved, batch(0))
    write = saved.snapshot()
    update(saved, batch(1))  # Training does not wait for the write, and does not show in it.
    assert write(tmp_path)
    loaded.load(tmp_path)
    loaded.sleep()
    loaded.wake()
    update(loaded, batch(1))
    torch.testing.assert_close(weights(loaded), weights(saved), atol=0 if device.type == "cpu" else 1e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma3_text", "gpt2", "mamba"])
def test_the_export_is_the_policy_and_the_reference_is_the_start(build, family, tmp_path):
    trainer, samples = build(family), batch()
    update(trainer, samples)
    trainer.export(tmp_path)
    columns = {}
    for role, module in (
        ("policy", AutoModelForCausalLM.from_pretrained(tmp_path)),
        ("reference", tiny_module(family)),
    ):
        columns[role] = trainer.logprobs(pack_samples(samples, Packing(40)), LogprobQuery(role, Sampling()))
        for sample in samples:
            expected = plain_logprobs(module, sample.token_ids, sample.loss_mask, Sampling()).detach()
            np.testing.assert_allclose(columns[role][sample.id][sample.loss_mask], expected, atol=1e-4)
    assert not np.allclose(columns["policy"]["0-0"], columns["reference"]["0-0"], atol=1e-3)


def test_a_large_export_is_divided_into_files(build, tmp_path, monkeypatch):
    monkeypatch.setattr(model_writer, "FILE_BYTES", 20_000)
    trainer = build("mixtral")
    trainer.export(tmp_path)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 3
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), weights(trainer))


def test_buckets_are_bounded_and_hold_tied_weights_once(build):
    buckets = list(build().weight_buckets(5000))
    assert all(len(bucket) == 1 or sum(x.nbytes for x in bucket.values()) <= 5000 for bucket in buckets)
    assert [name for bucket in buckets for name in bucket] == [
        name for name, _ in tiny_module("qwen2").named_parameters()
    ]


@pytest.mark.parametrize(
    ("sampling", "dtype", "bound"),
    [
        (Sampling(), torch.float32, 1.001),
        (Sampling(0.01), torch.float32, 1.001),
        (Sampling(2.0, top_k=1), torch.float32, 1.001),
        (Sampling(0.6, 10, 0.7), torch.float32, 1.001),
        (Sampling(1.3, top_p=0.9), torch.float32, 1.001),
        (Sampling(), torch.bfloat16, 1.05),
    ],
)
def test_sampler_and_trainer_agree_after_updates(build, sampling, dtype, bound, device, tmp_path):
    tiny_module("qwen2").save_pretrained(tmp_path)
    trainer, engine = build(dtype=dtype), BuiltinEngine(LanguageModel.load(tmp_path, dtype, device), str, 16)
    update(trainer, batch())
    for bucket in trainer.weight_buckets(5000):
        engine.load_weights(bucket)
    engine.commit_weights(1)
    prompts = [Prompt(draw, 0, "", {}, (1, 9, 10 + draw)) for draw in range(4)]
    samples = samples_of(roll_out(engine, prompts, RolloutSpec(0, 8, 20, 100, sampling, (EOS,)), str))
    samples = [sample.annotated(Annotation({ADVANTAGES: sample.spread(1)})) for sample in samples]
    metrics = update(trainer, samples, 100, sampling).tally.metrics()
    assert 1 <= metrics["token_mult_prob_error"] < bound
    assert metrics["filtered_share"] == 0


def test_bfloat16_keeps_updates_too_small_for_it(build, tmp_path):
    trainer, samples = build(dtype=torch.bfloat16), batch()
    trainer.update([samples], LOSS, sum_counts(LOSS, samples), Sampling(), {"policy": 1e-6})
    trainer.export(tmp_path)
    change = AutoModelForCausalLM.from_pretrained(tmp_path).model.norm.weight - 1
    assert 0 < change.abs().max() < 1e-5
