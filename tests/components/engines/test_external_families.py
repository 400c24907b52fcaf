"""Each family on the real vLLM and SGLang, on a CPU: after an update, they compute what transformers does."""

import json

import numpy as np
import pytest
import torch

from pawl.components.engines.base import Request
from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.routers import find_routers, recording_routes
from pawl.components.trainers.model_writer import write_model
from tests.engine_contract import PROMPTS, assert_exact, drain
from tests.engine_families import FAMILIES, moved, save_family, send
from tests.external_engines import started
from tests.tiny import tiny_tokenizer

ENGINES = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang")]
# The first is longer than a block of the cache, so that its prefix or its recurrent state may be kept.
LONG_AND_SHORT = [PROMPTS[0] * 7, PROMPTS[1], PROMPTS[3]]
DENSE = ("qwen3_5_text", "qwen3_5_release", "gemma4_edge_release")
LATENT = ("glm4_moe_lite", "deepseek_v3")


def plain_routes(module, request, completion):
    ids = torch.tensor([[*request.prompt_ids, *completion.token_ids[:-1]]])
    with torch.no_grad(), recording_routes(find_routers(module)) as routes:
        module(ids)
    return torch.stack(routes, 1).sort().values.numpy()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("engine_type", ENGINES)
def test_logprobs_and_routes_follow_each_update(tmp_path, engine_type, family):
    module = save_family(tmp_path, family)
    if (engine_type, family) == ("sglang", "llama4_text"):
        with pytest.raises(InputError, match="only from a multimodal release"):
            started(tmp_path, engine_type)
        return
    # vLLM keeps routes in its prefix cache, which latent attention lacks on a CPU.
    replays = family not in DENSE and not (engine_type == "vllm" and family in LATENT)
    # SGLang gives Gemma 4's experts the exact GELU, where the model has the approximation by tanh.
    tolerance = 5e-3 if engine_type == "sglang" and "gemma4" in family and family not in DENSE else 5e-4
    asked = [Request(prompt, seed, 3, records_routes=replays) for seed, prompt in enumerate(LONG_AND_SHORT)]
    with started(tmp_path, engine_type, router_replay=replays) as engine:
        for version, rounds in ((1, 1), (2, 2)):  # The last round finds the prompts cached.
            send(engine, tmp_path, newer := moved(module, version), version)
            for _ in range(rounds):
                assert_exact(newer, asked, completions := engine.generate(asked), tolerance)
                for request, completion in zip(asked, completions, strict=True) if replays else ():
                    np.testing.assert_array_equal(np.sort(completion.routes), plain_routes(newer, request, completion))


@pytest.mark.parametrize(
    ("engine_type", "family"),
    [
        pytest.param("vllm", "gpt_oss", marks=pytest.mark.vllm),
        pytest.param("sglang", "glm4_moe_lite", marks=pytest.mark.sglang),
    ],
)
def test_weights_that_pawl_helps_to_load_are_divided_among_ranks(tmp_path, engine_type, family):
    module = moved(save_family(tmp_path, family, intermediate_size=128, moe_intermediate_size=64), 1)
    request = Request(PROMPTS[0], 0, 3, records_routes=True)
    with started(tmp_path, engine_type, router_replay=True, tensor_parallel=2) as engine:
        send(engine, tmp_path, module, 1)
        (completion,) = engine.generate([request])
    assert_exact(module, [request], [completion], 5e-4)
    np.testing.assert_array_equal(np.sort(completion.routes), plain_routes(module, request, completion))


@pytest.mark.parametrize("engine_type", ENGINES)
def test_routes_outlast_an_update_and_end_at_a_stop_string(tmp_path, engine_type):
    older = save_family(tmp_path, "glm4_moe")
    newer, request = moved(older, 1), Request(PROMPTS[0], 0, 60, records_routes=True)
    with started(tmp_path, engine_type, router_replay=True) as engine:
        send(engine, tmp_path, older, 1)
        stopping = Request(PROMPTS[0], 0, 60, stop_strings=tuple("abcdefgh"), records_routes=True)
        (stopped,) = engine.generate([stopping])
        engine.submit({0: request})
        engine.step()
        send(engine, tmp_path, newer, 2)
        (completion,) = drain(engine).values()
    assert stopped.finish_reason == "stop"
    np.testing.assert_array_equal(np.sort(stopped.routes), plain_routes(older, stopping, stopped))
    assert set(completion.weight_versions) == {1, 2}
    kept = len(request.prompt_ids) + (completion.weight_versions == 1).sum() - 1
    before, after = (plain_routes(module, request, completion) for module in (older, newer))
    assert (before[:kept] != after[:kept]).any()
    np.testing.assert_array_equal(np.sort(completion.routes), np.concatenate([before[:kept], after[kept:]]))


@pytest.mark.parametrize("family", ["qwen3_5_moe_release", "gemma4_edge_release", "nemotron_h"])
@pytest.mark.parametrize("engine_type", ENGINES)
def test_an_engine_reads_an_export_by_itself(tmp_path, engine_type, family):
    trained = moved(save_family(release := tmp_path / "release", family), 1)
    blank = LanguageModel.blank(release)
    tensors = {name: trained.state_dict()[name] for name in blank.weights()}
    write_model(export := tmp_path / "export", blank.module, tensors, tensors.items())
    tiny_tokenizer().save_pretrained(export)
    with started(export, engine_type, blank=False) as engine:
        assert_exact(trained, asked := [Request(PROMPTS[0], 0, 3)], engine.generate(asked), 5e-4)


@pytest.mark.parametrize("engine_type", ENGINES)
def test_a_quantised_release_takes_unrounded_weights(tmp_path, engine_type):
    module = moved(save_family(tmp_path, "gpt_oss"), 1)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    with pytest.raises(InputError, match="cannot read a quantised release"):
        started(tmp_path, engine_type, options={"load_format": "auto"})
    with started(tmp_path, engine_type) as engine:
        send(engine, tmp_path, module, 1)
        assert_exact(module, asked := [Request(PROMPTS[0], 0, 3)], engine.generate(asked), 5e-4)
