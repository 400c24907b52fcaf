"""Sampling from the Megatron trainer's own weights, against plain transformers with the weights that it exports."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from pawl.components.config.engine import EngineSettings, SpeculationSettings
from pawl.components.engines.base import Engine, Request
from pawl.components.records import Sampling
from tests.engine_contract import PROMPTS, SamplingContract, Subject, assert_exact, expected_logprobs, requests, tokens
from tests.megatron_families import saved_family
from tests.mixtures import plain_routing
from tests.parity import BF16, LORA, OVERLAP, PP, SP, Case, assert_same, exported_weights, saved_model, train, update
from tests.tiny import tiny_tokenizer

_RECOMPUTE, _CP, _EP = "train.activation_checkpointing=true", "context_parallel=2", "expert_parallel=2"
DENSE = {"family": "qwen2", "vocab_size": 45}  # No number of ranks here divides it.
SPARSE = {"family": "qwen3_moe", "vocab_size": 45}
SETTINGS = EngineSettings(type="megatron", max_sequences=6)
ASKED = [*requests(samples=2), *requests(Sampling(0.8, 12, 0.8), samples=1)]
LAYOUTS = [
    ("grpo", DENSE, (), 1, ""),
    *(("grpo", DENSE, (), 2, x) for x in ("", OVERLAP, "tensor_parallel=2", SP, PP, _CP)),
    *(("grpo", SPARSE, (), 2, x) for x in ("", _EP, "expert_tensor_parallel=2", f"{SP} {_EP}")),
    ("grpo", {"family": "mistral"}, (), 2, SP),
    ("grpo", {"family": "mixtral"}, (), 2, _EP),
    ("grpo", {"family": "llama", "num_key_value_heads": 1}, (), 2, SP),
    ("grpo", {"family": "qwen3"}, (LORA, _RECOMPUTE), 2, "tensor_parallel=2"),
    ("value_head", DENSE, (_RECOMPUTE,), 2, OVERLAP),
    ("grpo", DENSE, (), 4, f"{SP} {_CP}"),
    ("grpo", DENSE, (), 4, f"{PP} {OVERLAP}"),
    ("grpo", DENSE, (LORA,), 4, f"{PP} {_CP}"),
    ("grpo", DENSE, (), 4, f"{PP} tensor_parallel=2"),
    ("grpo", DENSE | {"num_hidden_layers": 5}, (), 4, "pipeline_parallel=4 first_stage_layers=2"),
    ("grpo", SPARSE, (), 4, f"{SP} {PP} {_EP}"),
    ("grpo", SPARSE, (_RECOMPUTE,), 4, f"{_CP} {_EP} {OVERLAP}"),
    ("value_head", SPARSE, (LORA,), 4, f"{SP} {_EP} expert_tensor_parallel=2"),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def _engine_of(trainer, settings):
    from pawl.components.trainers.megatron.sampling import build_megatron_engine

    return build_megatron_engine(trainer, tiny_tokenizer().decode, settings)


def _merged_weights(case, trainer):
    """Return the weights of the whole model, which with LoRA only an export has."""
    if LORA not in case.overrides:
        return _weights_of(trainer)
    with TemporaryDirectory() as folder:
        trainer.export(Path(folder))
        return {} if dist.get_rank() else {name: x.copy() for name, x in exported_weights(case, folder).items()}


def _weights_of(trainer):
    return {name: x.float().numpy().copy() for bucket in trainer.weight_buckets(5000) for name, x in bucket.items()}


def _plain(case, weights):
    module = AutoModelForCausalLM.from_pretrained(case.model)
    for name, parameter in module.named_parameters():
        parameter.data = torch.from_numpy(weights[name])
    return module


@dataclass
class Round:
    """What one rank saw after an update."""

    asked: list
    completions: list
    steps: int
    counts: Counter
    weights: dict
    merged: dict


def _train_and_sample(case, settings):
    """Sample with unequal work on all data-parallel shards, then with work on only the first, then only the last."""
    trainer, rounds = case.trainer(), []
    engine, dp_shard = _engine_of(trainer, settings), trainer.dp_shard
    dealt = [*ASKED[dp_shard.index :: dp_shard.count], Request(PROMPTS[1], 0, 20 + 4 * dp_shard.index, Sampling(0.3))]
    for number, asked in enumerate(
        [dealt, ASKED * (dp_shard.index == 0), ASKED[:1] * (dp_shard.index == dp_shard.count - 1)]
    ):
        update(case, trainer, number)
        engine.commit_weights(number + 1)
        engine.submit(dict(enumerate(asked)))
        finished, steps = {}, 0
        while engine.is_busy:
            time.sleep(0.01 * (steps % 8 == dist.get_rank()))
            finished, steps = finished | engine.step(), steps + 1
        completions = [finished[index] for index in range(len(asked))]
        rounds.append(
            Round(asked, completions, steps, engine.take_counts(), _weights_of(trainer), _merged_weights(case, trainer))
        )
    return rounds


def _check(group, case, settings=SETTINGS):
    by_rank = group.run(_train_and_sample, case, settings)
    for version, of_ranks in enumerate(zip(*by_rank, strict=True), 1):
        module = _plain(case, of_ranks[0].merged)
        for seen in of_ranks:
            assert_exact(module, seen.asked, seen.completions)
            assert all((x.weight_versions == version).all() for x in seen.completions)
        if "expert" in case.layout:
            assert len({seen.steps for seen in of_ranks}) == 1
    last = by_rank[-1][-1]
    stale = expected_logprobs(_plain(case, by_rank[0][0].merged), last.asked[0], last.completions[0])
    assert np.abs(last.completions[0].logprobs - stale.numpy()).max() > 1e-3  # Old weights would have shown.
    return by_rank


@pytest.mark.megatron
@pytest.mark.parametrize(("scenario", "model", "overrides", "size", "layout"), LAYOUTS)
def test_a_layout_samples_from_its_newest_weights_and_trains_as_without_sampling(
    ranks, models, scenario, model, overrides, size, layout
):
    case = Case(scenario, saved_model(models, **model), overrides, f"type=megatron {layout}")
    sampled, undisturbed = _check(ranks(size), case)[0][-1], ranks(size).run(train, case, (0, 1, 2))[0]
    assert_same(replace(undisturbed, weights=sampled.weights), undisturbed, tolerance=0)


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, f"{SP} {_EP}") for name in ("deepseek_v3", "gemma4_moe", "gpt_oss", "qwen3_next", "nemotron_h")),
        *((name, _EP) for name in ("glm4_moe_lite", "qwen3_5_moe_text")),  # An idle replica serves the other.
        *((name, f"{PP} first_stage_layers=1") for name in ("qwen3_5_text", "nemotron_h")),  # One has no attention.
        ("gemma3_text", "tensor_parallel=2"),
    ],
)
def test_a_family_samples_as_transformers_does(ranks, models, name, layout):
    _check(ranks(2), Case("grpo", saved_family(models, name), layout=f"type=megatron {layout}"))


def _with_routes(case):
    asked = [replace(request, records_routes=True) for request in ASKED]
    return _engine_of(case.trainer(), SETTINGS).generate(asked)


@pytest.mark.megatron
@pytest.mark.parametrize("layout", [f"{SP} {_EP}", f"{PP} first_stage_layers=2"])
def test_the_routes_are_those_of_the_stock_routers(ranks, models, layout):
    case = Case("grpo", saved_family(models, "qwen3_5_moe_text"), layout=f"type=megatron {layout}")
    module = AutoModelForCausalLM.from_pretrained(case.model)
    for completions in ranks(2).run(_with_routes, case):
        for request, completion in zip(ASKED, completions, strict=True):
            with plain_routing() as seen, torch.no_grad():
                module(torch.tensor([[*request.prompt_ids, *completion.token_ids[:-1]]]))
            expected = torch.stack([own for own, _ in seen], 1).numpy()
            np.testing.assert_array_equal(np.sort(completion.routes), np.sort(expected))


def test_the_default_suite_samples_from_two_dp_shards_of_experts(ranks, models):
    _check(ranks(2), Case("grpo", saved_model(models, **SPARSE), layout=f"type=megatron {_EP} {OVERLAP}"))


@pytest.mark.megatron
@pytest.mark.parametrize(("model", "layout"), [(DENSE, f"{PP} {OVERLAP}"), (SPARSE, f"{SP} {_EP}")])
def test_bfloat16_is_near_float32(ranks, models, model, layout):
    case = Case("grpo", saved_model(models, **model), (BF16,), f"type=megatron {layout}")
    seen = ranks(2).run(_train_and_sample, case, SETTINGS)[0][0]
    module, pairs = _plain(case, seen.weights), zip(seen.asked, seen.completions, strict=True)
    errors = [x.logprobs - expected_logprobs(module, r, x).numpy() for r, x in pairs if not r.sampling.filters]
    assert 1e-4 < np.abs(np.concatenate(errors)).mean() < 0.05


@pytest.mark.megatron
@pytest.mark.parametrize(("model", "size", "layout"), [(DENSE, 2, _CP), (SPARSE, 4, f"{SP} {PP} {_EP}")])
def test_speculation_gives_the_same_tokens(ranks, models, model, size, layout):
    case = Case("grpo", saved_model(models, **model), layout=f"type=megatron {layout}")
    by_rank = ranks(size).run(_with_and_without_drafts, case)
    for plain, drafted, counts in by_rank:
        assert tokens(drafted) == tokens(plain)
        np.testing.assert_allclose(drafted[0].logprobs, plain[0].logprobs, atol=1e-4)
        assert counts == by_rank[0][2]
        assert 0 < counts["accepted_tokens"] < counts["drafted_tokens"]


def _with_and_without_drafts(case):
    trainer, asked = case.trainer(), [Request(PROMPTS[1], seed, 30, Sampling(0.1)) for seed in range(8)]
    plain = _engine_of(trainer, SETTINGS)
    drafting = _engine_of(trainer, replace(SETTINGS, max_sequences=2, speculation=SpeculationSettings()))
    return plain.generate(asked), drafting.generate(asked), drafting.take_counts()


_kept = {}


def _start(case):
    trainer = case.trainer()
    update(case, trainer, 0)
    _kept["engine"] = _engine_of(trainer, SETTINGS)
    return _weights_of(trainer)


def _call(name, *arguments):
    engine = _kept["engine"]
    return getattr(engine, name)(*arguments), engine.is_busy


class _OnRanks(Engine):
    """Drives the engines of one data-parallel shard as a single engine."""

    is_busy = False

    def __init__(self, group):
        self._group = group

    def submit(self, requests):
        self._on_all("submit", requests)

    def step(self):
        first, *others = self._on_all("step")
        assert all(tokens(other.values()) == tokens(first.values()) for other in others)
        return first

    def _on_all(self, *call):
        results, busy = zip(*self._group.run(_call, *call), strict=True)
        (self.is_busy,) = set(busy)
        return results


@pytest.mark.megatron
class TestContract(SamplingContract):
    @pytest.fixture(scope="class", params=[(1, ""), (2, _CP), (4, f"{SP} {PP}")], ids=str)
    def subject(self, request, ranks, models):
        size, layout = request.param
        case = Case("grpo", saved_model(models, "qwen2"), layout=f"type=megatron {layout}")
        return Subject(_OnRanks(ranks(size)), _plain(case, ranks(size).run(_start, case)[0]))
