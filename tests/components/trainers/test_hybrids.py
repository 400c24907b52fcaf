"""Training models with recurrent layers, attention sinks or chunked attention, against unshared stock passes."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from pawl.components.config.parallelism import TorchSettings
from pawl.components.errors import InputError
from pawl.components.kernels.admission import largest_error
from pawl.components.models import fast_path_probe
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.recompute import recomputing_layers
from pawl.components.models.score_model import ScoreModel
from pawl.components.packing.microbatches import Packing, lay_out
from pawl.components.records import Sampling
from pawl.components.trainers.base import TrainerSettings
from pawl.components.trainers.kernels import compile_layers
from pawl.components.trainers.sharding.plan import make_plan
from tests.components.trainers.test_trainers import ADAM, LOSS, after_opening, batch, trainer_of
from tests.fake_device import fake_device, in_fresh_process, module_on
from tests.parity import BF16, LORA, Case, assert_same, saved_model, train
from tests.reference import plain_logprobs
from tests.tiny import HYBRIDS, SPECIAL_LAYERS, VOCAB_SIZE, tiny_module

families, parallel = pytest.mark.families, pytest.mark.parallel
_RECOMPUTE, _CP = "train.activation_checkpointing=true", "context_parallel=2"
_ALL_LINEAR = (LORA, "model.lora.target_modules=all-linear")
_BOTH_RULES = ("qwen3_5_text", "nemotron_h")


def steady(family):
    """Return changes that keep a tiny model from magnifying rounding, as a norm over a narrow head's output does."""
    wider = {"linear_key_head_dim": 32, "linear_value_head_dim": 32} if "qwen" in family else {}
    return wider | {"initializer_range": 0.04}


def shared_gradients(module, dtype, recompute=False):
    """Return the trainer's gradients for samples whose microbatches all share an opening."""
    samples, rows = [*map(after_opening, batch())], []
    trainer = trainer_of(module, TrainerSettings({"policy": ADAM}, 1.0, recompute), dtype)
    module.get_input_embeddings().register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].numel()))
    layout, by_id = lay_out(samples, LOSS, Packing(120), 1), {sample.id: sample for sample in samples}
    microbatches = [[by_id[id] for id in ids] for ids in layout.microbatches[0]]
    trainer.accumulate(microbatches, LOSS, layout.totals, Sampling(), ["policy"])
    assert trainer.slow_reason is None and sum(rows) == layout.computed_tokens and rows[0] >= 70 > max(rows[1:])
    return [x.grad.cpu() for x in module.parameters()]


def stock_gradients(module):
    samples = [*map(after_opening, batch())]
    for x in samples:
        advantages = torch.tensor(x.columns["advantages"][x.loss_mask])
        logprobs = plain_logprobs(module, x.token_ids, x.loss_mask, Sampling())
        (-(advantages * logprobs).sum() / sum(each.num_trained for each in samples)).backward()
    return [x.grad for x in module.parameters()]


@pytest.mark.parametrize(
    ("family", "recompute"),
    [pytest.param(x, True, marks=[] if x == "qwen3_5_text" else families) for x in SPECIAL_LAYERS]
    + [pytest.param(x, False, marks=families) for x in _BOTH_RULES],
)
def test_gradients_flow_back_into_an_opening_that_all_microbatches_share(family, recompute, device):
    got = shared_gradients(tiny_module(family).to(device), torch.float32, recompute)
    assert largest_error(got, stock_gradients(tiny_module(family))) < 1e-4


@families
@pytest.mark.parametrize("family", [*HYBRIDS, "gpt_oss", "llama4_text", "nemotron"])
def test_gradients_in_bfloat16_are_near_those_in_float32(family, device):
    """A mixture chooses every expert here, since rounding would send a few tokens to others."""
    changes = steady(family) | {x: 4 for x in ("num_experts_per_tok",) if x in SPECIAL_LAYERS[family]}
    module, plain = (tiny_module(family, **changes).bfloat16().float() for _ in "ab")
    gradients = shared_gradients(module.to(device), torch.bfloat16), stock_gradients(plain)
    error = largest_error(*([torch.cat([x.flatten() for x in each])] for each in gradients))
    assert 1e-3 < error < 0.1


@families
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "gpt_oss", "nemotron"])
def test_a_score_model_reads_a_tree_as_transformers_reads_each_sequence(family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SPECIAL_LAYERS[family], num_labels=1)
    module = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager").eval()
    sequences = [after_opening(x).token_ids for x in batch()[:5]]
    expected = torch.cat([module(input_ids=torch.tensor(x)[None], use_cache=False).logits[0] for x in sequences])
    model = ScoreModel(module)
    features, paths = model.features(sequences)
    assert model.slow_reason is None
    torch.testing.assert_close(model.values(features)[[path[-1] for path in paths]], expected, atol=1e-4, rtol=0)


@pytest.mark.gpu_path
@pytest.mark.parametrize("family", _BOTH_RULES)
def test_compiled_layers_leave_the_scan_out_and_give_the_same_gradients(family, monkeypatch):
    """Only the tracing is tried, since generating code takes a minute."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    layers = {"layers_block_type": ["linear_attention", "full_attention"]} if family == "nemotron_h" else {}
    compiled, plain = (LanguageModel(tiny_module(family, **layers)) for _ in "ab")
    compile_layers(compiled.module)
    for model in (compiled, plain):
        with recomputing_layers(model.module):
            features, _ = model.features([after_opening(x).token_ids for x in batch()[:3]])
        model.logits(features).square().mean().backward()
    assert largest_error(*([x.grad for x in model.parameters()] for model in (compiled, plain))) < 1e-4


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@families
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "nemotron_h"])
def test_adapters_learn_what_they_learn_on_the_slow_path(models, family, monkeypatch):
    case = Case("sft", saved_model(models, family, **steady(family)), (*_ALL_LINEAR, _RECOMPUTE))
    shared = train(case)
    monkeypatch.setattr(fast_path_probe, "known_obstacle", lambda *_: "this test asks for it")
    assert_same(shared, train(case))
    start = train(case, ()).weights
    assert all(np.abs(x - start[name]).max() > 0 for name, x in shared.weights.items() if "in_proj" in name)


@pytest.mark.parametrize(
    ("scenario", "family", "changes", "overrides", "size", "layout"),
    [
        *(pytest.param("grpo", x, {}, (), 2, _CP, marks=parallel) for x in HYBRIDS),
        *(pytest.param("sft", x, {}, (_RECOMPUTE, *_ALL_LINEAR), 2, _CP, marks=parallel) for x in _BOTH_RULES),
        pytest.param("critic", "qwen3_5_text", {}, (), 2, _CP, marks=parallel),
        pytest.param("dpo", "nemotron_h", {"n_groups": 1}, (), 2, _CP, marks=parallel),
        pytest.param("sft", "nemotron_h", {}, (_RECOMPUTE,), 2, "", marks=parallel),
        pytest.param("sft", "qwen3_5_text", {}, (), 4, "context_parallel=4", marks=parallel),
    ],
)
def test_ranks_compute_what_one_process_does(ranks, models, scenario, family, changes, overrides, size, layout):
    case = Case(scenario, saved_model(models, family, **changes), overrides)
    assert_same(ranks(size).run(train, replace(case, layout=layout))[0], train(case))


@parallel
@pytest.mark.parametrize(("overrides", "layout"), [((BF16,), _CP), ((), f"{_CP} fp8=tensorwise")])
@pytest.mark.parametrize("family", _BOTH_RULES)
def test_a_lower_precision_on_two_ranks_is_near_float32(ranks, models, family, overrides, layout):
    sizes = {"linear_value_head_dim": 8} if family == "qwen3_5_text" else {"mamba_num_heads": 16}  # Multiples of 16.
    case = Case("sft", saved_model(models, family, **sizes))
    got, expected = ranks(2).run(train, replace(case, overrides=overrides, layout=layout), (0,))[0], train(case, (0,))
    np.testing.assert_allclose([*got.losses, *got.norms], [*expected.losses, *expected.norms], rtol=0.15)
    assert got.norms != pytest.approx(expected.norms, rel=1e-6)


def test_a_context_that_the_recurrent_heads_cannot_follow_is_refused():
    model = LanguageModel(tiny_module("qwen3_5_text").to("meta"))
    make_plan(model, TorchSettings(context_parallel=4))
    with pytest.raises(InputError, match="8 cannot take equal parts of 4 heads with 2 key heads"):
        make_plan(model, TorchSettings(context_parallel=8))


def _costs_of_passes():
    """Return the host reads and the operators of a training pass over 2 and over 32 samples, for each rule."""
    costs, random = [], np.random.default_rng(0)
    fast_path_probe.excess_error = lambda *_: torch.zeros(())
    dense = {"layers_block_type": ["linear_attention", "full_attention", "mlp"]}
    with fake_device() as watch:
        for family, changes in zip(_BOTH_RULES, ({}, dense), strict=True):
            model = LanguageModel(module_on(watch.device, AutoConfig.for_model(family, **HYBRIDS[family] | changes)))
            assert model.slow_reason is None
            for count in (2, 32):
                watch.reset()
                sequences = [np.append(np.arange(30), random.integers(VOCAB_SIZE, size=24)) for _ in range(count)]
                model.features(sequences)[0].sum().backward()
                costs.append((dict(watch.reads), watch.operators.total()))
                model.zero_grad()
    return costs


@pytest.mark.gpu_path
def test_a_pass_never_makes_the_host_wait_and_its_operators_do_not_grow_with_the_branches():
    reads, operators = zip(*in_fresh_process(_costs_of_passes), strict=True)
    assert not any(reads), reads
    assert all(many < 1.1 * few for few, many in zip(operators[::2], operators[1::2], strict=True)), operators
