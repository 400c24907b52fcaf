"""LoRA adapters that vLLM and SGLang apply themselves."""

import copy

import pytest
import torch

from pawl.components.engines.base import Request
from pawl.components.engines.external.adapters import EngineAdapter
from pawl.components.errors import PawlError
from tests.engine_contract import PROMPTS, assert_exact, drain, expected_logprobs, install
from tests.external_engines import started
from tests.tiny import save_tiny_model, tiny_module


def ranks_of(module, *kinds):
    """Return adapters for these kinds of layer, with ranks that differ and that the engines have no kernels for."""
    names = [name for name, _ in module.named_parameters() if name.endswith(tuple(f"{x}.weight" for x in kinds))]
    return {name: 2 + number % 3 for number, name in enumerate(names)}


def adapted(module, ranks, seed):
    """Return random factors, and a copy of the module that has their products added."""
    merged, random, factors = copy.deepcopy(module), torch.Generator().manual_seed(seed), {}
    for name, rank in ranks.items():
        weight = merged.get_parameter(name).data
        a, b = (0.3 * torch.randn(x, generator=random) for x in ((rank, weight.shape[1]), (len(weight), rank)))
        weight += b @ a
        factors[name] = a, b
    return factors, merged


def test_heads_and_large_ranks_are_left_to_be_merged():
    module = tiny_module()
    shapes = {name: x.shape for name, x in module.named_parameters()}
    ranks = ranks_of(module, "v_proj", "lm_head") | {"model.layers.0.self_attn.o_proj.weight": 512}
    adapter = EngineAdapter.of(ranks, shapes)
    assert adapter.unmerged == ranks_of(module, "v_proj").keys()
    assert (adapter.rank, adapter.targets) == (8, ("q_proj", "k_proj", "v_proj"))
    assert EngineAdapter.of(ranks_of(module, "lm_head"), shapes) is None


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("qwen2", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("qwen3", "v_proj up_proj"),
        ("llama", "k_proj down_proj"),
    ],
)
@pytest.mark.parametrize("engine_type", [pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("vllm", "sglang")])
def test_a_version_may_be_an_adapter_alone(tmp_path, engine_type, family, kinds):
    base = tiny_module(family, intermediate_size=64)  # On a CPU, SGLang would pad other sizes.
    ranks, asked = ranks_of(base, *kinds.split()), [Request(PROMPTS[0] * 7, 0, 3)]
    save_tiny_model(tmp_path, family, intermediate_size=64)
    with started(tmp_path, engine_type, adapter_ranks=ranks) as engine:
        assert engine.unmerged == ranks.keys()
        with pytest.raises(PawlError, match="lacks"):
            install(engine, base)
        factors, older = adapted(base, ranks, 1)
        engine.load_adapter(factors)
        install(engine, base)
        assert_exact(older, asked, engine.generate(asked))
        engine.sleep()
        engine.wake()
        engine.submit({0: (request := Request(PROMPTS[0] * 7, 1, 12))})
        finished = engine.step()
        factors, newer = adapted(base, ranks, 2)
        engine.load_adapter(factors)
        engine.commit_weights(1000)
        (completion,) = (finished | drain(engine)).values()
    is_new = torch.tensor(completion.weight_versions == 1000)
    assert 0 < is_new.sum() < len(is_new)
    expected = torch.where(is_new, *(expected_logprobs(x, request, completion) for x in (newer, older)))
    assert completion.logprobs == pytest.approx(expected.numpy(), abs=2e-4)
