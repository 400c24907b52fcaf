"""Decoding from graphs. Without a GPU, Triton interprets the kernel and a tape stands in for a CUDA graph."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from pawl.components.config.engine import SpeculationSettings
from pawl.components.engines.base import Request
from pawl.components.engines.native import (
    decoding,
    drafting,
    graphs,
    kv_cache,
    paged_attention,
    recurrent_step,
    state_cache,
    token_loop,
)
from pawl.components.engines.native.builtin import BuiltinEngine, SharedWeightsEngine
from pawl.components.engines.native.token_loop import padded_size
from pawl.components.kernels import distribution
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import Sampling
from tests.engine_contract import PROMPTS, assert_exact, assert_routes, changed, install, requests, tokens
from tests.fake_device import in_fresh_process
from tests.tiny import tiny_module, tiny_tokenizer

# One begins on a second page and one crosses to it. One ends early and leaves its lane idle.
ASKED = [Request(PROMPTS[0] * 2, 1, 6), Request(PROMPTS[0] * 2, 2, 3), Request(PROMPTS[1], 3, 6)]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats operators on the memory that they first had, and runs none of their Python."""

    recording = None

    def __init__(self, device):
        super().__init__()

    def record(self, work):
        work()
        steps = self._steps = []
        with mock.patch.object(Tape, "recording", self), self:
            outputs = work()

        def replay():
            for function, args, kwargs, results in steps:
                for old, new in zip(results, tree_leaves(function(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay, outputs

    def add(self, function, args, kwargs):
        with _disable_current_modes():
            result = function(*args, **kwargs)
            pinned = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, tree_leaves(result)))
        self._steps.append((function, *pinned))
        return result

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("item", "is_nonzero", "_local_scalar_dense", "nonzero"):
            raise RuntimeError("a host read during a capture")
        return self.add(operator, args, kwargs or {})


def check_that_graphs_follow_the_weights(module, device):
    model, expected = LanguageModel(changed(module, 0).to(device)), changed(module, 0)
    engine = SharedWeightsEngine(model, tiny_tokenizer().decode, 4)
    assert {token_loop.GRAPHS_KERNEL, paged_attention.KERNEL} <= model.kernels.errors.keys(), model.kernels.notes
    assert (recurrent_step.KERNEL in model.kernels.errors) == bool(model.recurrent_shapes)

    def captures(asked=ASKED):
        with mock.patch.object(graphs.Recorder, "record", autospec=True, side_effect=graphs.Recorder.record) as record:
            assert_exact(expected, asked, engine.generate(asked))
        return record.call_count

    assert captures() == 1
    expected = changed(module, 1)
    for own, new in zip(model.module.parameters(), expected.parameters(), strict=True):
        own.data.copy_(new)
    engine.commit_weights(1)
    assert captures([replace(x, prompt_ids=x.prompt_ids + PROMPTS[0] * 3) for x in ASKED]) == 0  # In a larger cache.

    expected = changed(module, 2)
    for own, new in zip(model.module.parameters(), expected.parameters(), strict=True):
        own.data = new.data.to(device, copy=True)
    engine.commit_weights(2)
    assert captures(ASKED[1:2] * 3) == 1
    engine.sleep()
    engine.wake()
    assert captures(ASKED[1:2] * 3) == 1


def check_that_a_model_with_a_host_read_gets_no_graphs(module, device):
    model = LanguageModel(changed(module, 0).to(device))
    model.module.model.norm.register_forward_hook(lambda _, __, output: output if output.any() else None)
    engine = BuiltinEngine(model, tiny_tokenizer().decode, 4)
    (note,) = model.kernels.notes
    assert "CUDA graphs is not used, because it cannot run" in note
    assert_exact(changed(module, 0), ASKED[1:2], engine.generate(ASKED[1:2]))


def check_that_graphs_give_routes(module, device):
    asked = [replace(request, records_routes=True) for request in ASKED[:2]]
    engine = BuiltinEngine(LanguageModel(changed(module, 0).to(device)), str, 4)
    assert token_loop.GRAPHS_KERNEL in engine.model.kernels.errors, engine.model.kernels.notes
    engine.generate(ASKED[1:2])  # This graph records no routes.
    assert_routes(changed(module, 0), asked, engine.generate(asked))


def _use_tapes():
    from pawl.components.kernels import paged_decoding, recurrent_decoding

    def on_the_tape(launch, *arguments):
        return Tape.recording.add(launch, arguments, {}) if Tape.recording else launch(*arguments)

    filtered = distribution._filtered
    paged_decoding.store_and_attend = partial(on_the_tape, paged_decoding.store_and_attend)
    recurrent_decoding.list_and_read = partial(on_the_tape, recurrent_decoding.list_and_read)
    paged_decoding._MOST_SPLITS, kv_cache.PAGE_TOKENS, decoding.PASSES_PER_READ["cpu"] = 1, 16, 3
    graphs.Recorder, paged_attention.has_kernels, token_loop.padded_size = Tape, lambda _: True, lambda _: 4
    distribution._filtered = lambda logits, sampling, *_, **__: filtered(logits, sampling, may_read=False)
    state_cache.RECENT_TOKENS = 4


def _check_a_hybrid_on_tapes():
    _use_tapes()
    token_loop._CHECKED_LANES = 2
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    check_that_graphs_follow_the_weights(tiny_module("qwen3_5_text", **heads, **layers), torch.device("cpu"))
    module = tiny_module("gpt_oss", num_attention_heads=2, num_key_value_heads=1)
    check_that_graphs_give_routes(module, torch.device("cpu"))


def _check_on_tapes():
    def deaf(self, work):
        return lambda: None, work()

    _use_tapes()
    module, cpu = tiny_module(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), torch.device("cpu")
    check_that_graphs_follow_the_weights(module, cpu)
    check_that_a_model_with_a_host_read_gets_no_graphs(module, cpu)
    with mock.patch.object(Tape, "record", deaf):
        (note,) = BuiltinEngine(LanguageModel(module), str, 4).model.kernels.notes
    assert "CUDA graphs is not used, because its result differs" in note


@pytest.mark.gpu_path
def test_graphs_outlive_caches_and_updates_but_not_a_move_and_a_wrong_one_is_not_used(monkeypatch):
    pytest.importorskip("triton", "3.7", "an older interpreter cannot run a loop whose bounds are computed")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    in_fresh_process(_check_on_tapes)


@pytest.mark.gpu_path
def test_graphs_hold_recurrent_layers_sinks_and_routes(monkeypatch):
    pytest.importorskip("triton", "3.7", "an older interpreter cannot run a loop whose bounds are computed")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    in_fresh_process(_check_a_hybrid_on_tapes)


def test_a_few_batch_sizes_serve_all():
    assert sorted({padded_size(lanes) for lanes in range(1, 513)}) == [8, 16, 32, 64, 96, 128, 192, 256, 384, 512]
    assert all(padded_size(lanes) >= lanes for lanes in range(1, 513))


@needs_cuda
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_cuda_graphs_follow_the_weights(family):
    check_that_graphs_follow_the_weights(tiny_module(family), torch.device("cuda"))


@needs_cuda
def test_a_model_with_a_host_read_gets_no_cuda_graphs():
    check_that_a_model_with_a_host_read_gets_no_graphs(tiny_module(), torch.device("cuda"))


@needs_cuda
@pytest.mark.parametrize("speculation", [None, SpeculationSettings(ngram_min=1)])
@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(0.3), Sampling(0.8, 12, 0.8), Sampling(top_p=0.6)])
def test_cuda_graphs_give_the_tokens_of_a_cpu_after_a_sleep(sampling, speculation, monkeypatch):
    monkeypatch.setattr(drafting, "break_even", lambda width, device: 0)
    module, asked = tiny_module("gemma2"), [*requests(sampling), Request(PROMPTS[0] * 9, 0, 100, sampling)]
    engine = BuiltinEngine(LanguageModel(changed(module, 1).cuda()), str, 9, speculation)
    assert token_loop.GRAPHS_KERNEL in engine.model.kernels.errors, engine.model.kernels.notes
    engine.generate(asked)
    engine.sleep()
    engine.wake()
    install(engine, module)
    completions = engine.generate(asked)
    assert_exact(module, asked, completions, 5e-4)
    assert tokens(completions) == tokens(BuiltinEngine(LanguageModel(tiny_module("gemma2")), str, 9).generate(asked))
