"""Router replay and load balancing in the torch trainer, against plain transformers in float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from pawl.components.algorithms.base import build_algorithm
from pawl.components.config.parallelism import TorchSettings
from pawl.components.losses.base import sum_counts
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.structure import routers_of
from pawl.components.packing.microbatches import Packing, pack_samples, shared_prefix
from pawl.components.records import ADVANTAGES, SAMPLER_LOGPROBS, Sampling
from pawl.components.trainers.base import LogprobQuery
from pawl.components.trainers.checkpoint_export import export_checkpoint
from pawl.components.trainers.torch_building import ModelSpec
from tests.mixtures import MIXTURES, plain_routing, with_made_up_routes
from tests.parity import BALANCING, BIAS, LORA, Case, assert_same, saved_model, train
from tests.reference import uneven_samples

_RECOMPUTE, _SIGMOID = "train.activation_checkpointing=true", ("glm4_moe", "deepseek_v3", "nemotron_h", "llama4")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def _samples(opening=0):
    """Return samples with unequal weights, of which the last has two contexts."""
    start = np.random.default_rng(0).integers(3, 40, opening)
    *samples, first, second = (
        replace(
            x, token_ids=np.append(start, x.token_ids), loss_mask=np.pad(x.loss_mask, (opening, 0)), weight=1 + n % 3
        )
        for n, x in enumerate(uneven_samples(1, 3, 2))
    )
    ids, mask = (np.append(getattr(first, name), getattr(second, name)) for name in ("token_ids", "loss_mask"))
    return [*samples, replace(first, token_ids=ids, loss_mask=mask, context_starts=((len(first.token_ids), 0),))]


def _plain_pass(stock, context):
    """Return the logprobs of the trained tokens, and each router's probabilities, own experts and used experts."""
    scores, kind, trained = [], stock.config.model_type, np.flatnonzero(context.loss_mask)

    def keep(router, inputs, output):
        values = output[kind == "llama4_text"].double()
        values = values.sigmoid() if kind.startswith(_SIGMOID) else values if kind == "gemma4_text" else values.exp()
        scores.append(values / values.sum(-1, keepdim=True))

    hooks, ids = [x.register_forward_hook(keep) for x in routers_of(stock)], torch.as_tensor(context.token_ids)
    with plain_routing(context.routes) as choices:
        logits = stock(input_ids=ids[None, : trained[-1]], use_cache=False).logits[0, trained - 1]
    for hook in hooks:
        hook.remove()
    own, used = (torch.stack(x) for x in zip(*choices, strict=True))
    return logits.double().log_softmax(-1).gather(1, ids[trained, None])[:, 0], torch.stack(scores), own, used


def _plain_sft(folder, samples, coef):
    """Return SFT's loss with the balancing loss, its gradients, the share of changed routes, and the experts' load."""
    stock = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    ).double()
    tokens, weights = sum(x.weight * x.num_trained for x in samples), sum(x.weight for x in samples)
    loss = changed = load = 0
    for sample in samples:
        passes = [_plain_pass(stock, context) for context in sample.contexts()]
        scores, used = (torch.cat([each[index] for each in passes], 1) for index in (1, 3))
        counts = torch.nn.functional.one_hot(used, scores.shape[-1]).sum((1, 2))
        imbalance = scores.shape[-1] * (counts / used[0].numel() * scores.mean(1)).sum()
        loss += sample.weight * (coef * imbalance / weights - sum(x[0].sum() for x in passes) / tokens)
        load += sample.weight * counts
        for context, (*_, own, taken) in zip(sample.contexts(), passes, strict=True):
            differs = (own.sort().values != taken.sort().values).any(-1)[:, np.flatnonzero(context.loss_mask) - 1]
            changed += sample.weight * differs.double().mean(0).sum().item() / tokens
    loss.backward()
    return loss.item(), {name: x.grad for name, x in stock.named_parameters()}, changed, load


def _check_against_plain(folder, samples, budget, *overrides):
    case = Case("sft", folder, overrides)
    trainer, loss = case.trainer(), build_algorithm(case.recipe()).loss_of(["policy"])
    microbatches = pack_samples(samples, Packing(budget, trainer.slow_reason is None))
    tally = trainer.accumulate(microbatches, loss, sum_counts(loss, samples), Sampling(), ["policy"])
    expected, gradients, changed, _ = _plain_sft(folder, samples, case.recipe().model.load_balancing_coef)
    assert tally.loss == pytest.approx(expected, abs=1e-5)
    assert tally.metrics().get("router_mismatch", 0) == pytest.approx(changed, abs=1e-6)
    for name, parameter in trainer.model.module.named_parameters():
        wanted = torch.zeros_like(parameter) if gradients[name] is None else gradients[name].float()
        torch.testing.assert_close(parameter.grad, wanted, atol=1e-4, rtol=0, msg=lambda x, name=name: f"{name}: {x}")
    assert all(next(x.parameters()).grad.abs().max() > 1e-4 for x in routers_of(trainer.model.module))
    return microbatches, changed


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=() if x == "deepseek_v3" else pytest.mark.families) for x in MIXTURES]
)
def test_replay_and_balancing_match_a_stock_model_that_is_forced_to_the_routes(models, family):
    folder = saved_model(models, family)
    samples = with_made_up_routes(_samples(), folder)
    microbatches, changed = _check_against_plain(folder, samples, 64, BALANCING, _RECOMPUTE)
    assert len(microbatches) > 1 and changed > 0.3


def test_replay_covers_the_prefix_that_microbatches_share(models):
    folder = saved_model(models, "qwen3_moe")
    microbatches, _ = _check_against_plain(folder, with_made_up_routes(_samples(70), folder), 100)
    assert len(shared_prefix(microbatches)) > 70


def test_replay_works_in_padded_microbatches(models, monkeypatch):
    monkeypatch.setattr("pawl.components.models.fast_path_probe.known_obstacle", lambda *_: "a test says so")
    folder = saved_model(models, "qwen3_moe")
    _check_against_plain(folder, with_made_up_routes(_samples(), folder), 200, BALANCING)


@pytest.mark.parametrize("budget", [1, 4096])
def test_balancing_does_not_depend_on_the_microbatches(models, budget):
    _check_against_plain(saved_model(models, "qwen3_moe"), _samples(), budget, BALANCING)


def test_one_routers_imbalance_in_one_sample_is_transformers_own_for_each_route(models):
    case, sample = Case("sft", saved_model(models, "qwen3_moe", num_hidden_layers=1), (BALANCING,)), _samples()[1]
    loss = build_algorithm(case.recipe()).loss_of(["policy"])
    metrics = case.trainer().evaluate([[sample]], loss, sum_counts(loss, [sample]), Sampling()).metrics()
    stock = AutoModelForCausalLM.from_pretrained(case.model)
    logits = stock(input_ids=torch.as_tensor(sample.token_ids[None, :-1]), output_router_logits=True).router_logits
    assert metrics["load_balancing_loss"] == pytest.approx(load_balancing_loss_func(logits, 4, 2).item() / 2, abs=1e-5)


def test_a_sample_without_an_advantage_is_still_balanced(models):
    sample = _samples()[0]
    sample = replace(sample, columns={name: sample.spread(0) for name in (ADVANTAGES, SAMPLER_LOGPROBS)})
    for overrides in ((), (BALANCING,)):
        recipe = Case("value_head", saved_model(models, "qwen3_moe"), overrides).recipe()
        assert build_algorithm(recipe).loss_of(["policy"]).contributes(sample) == bool(overrides)
        assert "imbalance" not in build_algorithm(recipe).loss_of(["critic"]).outputs


@pytest.mark.parametrize("overrides", [(), pytest.param((LORA,), marks=pytest.mark.families)])
def test_the_reference_routes_for_itself(models, overrides):
    case, samples = Case("grpo", saved_model(models, "qwen3_moe"), overrides), _samples()[:2]
    trainer, routed = case.trainer(), with_made_up_routes(samples, case.model)
    own, policy, reference = (
        trainer.logprobs([given], LogprobQuery(model, Sampling()))[samples[1].id]
        for given, model in ((samples, "policy"), (routed, "policy"), (routed, "reference"))
    )
    np.testing.assert_allclose(reference, own, atol=1e-5)
    assert np.abs(policy - own).max() > 0.01


def test_an_update_moves_each_bias_towards_the_idle_experts(models):
    case, samples = Case("sft", saved_model(models, "deepseek_v3"), (BIAS, "model.freeze_router=true")), _samples()
    trainer, loss = case.trainer(), build_algorithm(case.recipe()).loss_of(["policy"])
    routers = routers_of(trainer.model.module)
    before = torch.stack([router.e_score_correction_bias for router in routers])
    trainer.update(pack_samples(samples, Packing(64)), loss, sum_counts(loss, samples), Sampling(), {"policy": 0.01})
    load = _plain_sft(case.model, samples, 0)[3].float()
    moved = torch.stack([router.e_score_correction_bias for router in routers]) - before
    torch.testing.assert_close(moved, 0.05 * (load.mean(-1, keepdim=True) - load).sign())


@pytest.mark.families
def test_moved_biases_are_continued_and_exported(models, tmp_path):
    case = Case("sft", saved_model(models, "glm4_moe"), (BIAS,))
    first = train(case, (0,), save=tmp_path / "saved", export=tmp_path / "live")
    unbroken, continued = train(case, (0, 1)), train(case, (1,), load=tmp_path / "saved")
    assert_same(
        continued, replace(unbroken, losses=unbroken.losses[1:], norms=unbroken.norms[1:], columns=continued.columns), 0
    )
    (tmp_path / "later").mkdir()
    spec = ModelSpec(LanguageModel, case.files, case.recipe().model, TorchSettings(), torch.device("cpu"))
    export_checkpoint(spec, tmp_path / "saved", tmp_path / "later")
    name = next(name for name in first.weights if name.endswith("e_score_correction_bias"))
    start, live, later = (
        AutoModelForCausalLM.from_pretrained(x).state_dict()[name].numpy()
        for x in (case.model, tmp_path / "live", tmp_path / "later")
    )
    assert (live == first.weights[name]).all() and (later == live).all() and (start != live).any()


@pytest.mark.families
def test_compiled_layers_replay_after_a_pass_that_did_not(models, monkeypatch):
    monkeypatch.setattr("torch.compile", partial(torch.compile, backend="eager"))
    case, samples = Case("sft", saved_model(models, "qwen3_moe", num_hidden_layers=1)), _samples()[1:2]
    plain, compiled = case.trainer(), replace(case, layout="compile=true").trainer()
    for given in (samples, with_made_up_routes(samples, case.model)):
        expected, got = (
            x.logprobs([given], LogprobQuery("policy", Sampling()))[given[0].id] for x in (plain, compiled)
        )
        np.testing.assert_allclose(got, expected, atol=1e-5)
