"""What decoding asks of a GPU and of its host, counted on a fake device with the 1.5B recipe's model."""

from dataclasses import replace
from unittest import mock

import pytest
from transformers import AutoConfig

from pawl.components.engines.base import Request
from pawl.components.engines.native import decoding, state_cache
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import Sampling
from tests.fake_device import fake_device, in_fresh_process, module_on

LAYERS, PASSES = 2, 16
SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}


def _count(family, samplings, passes=PASSES, records_routes=False, **changes):
    """The host reads and the operators of one step in which no sequence joins or leaves."""
    with fake_device() as monitor:
        config = AutoConfig.for_model(family, num_hidden_layers=LAYERS, vocab_size=151_936, **SHAPE | changes)
        # Whatever is read from this device is 1, which the checks at start-up would take for an error.
        with mock.patch("pawl.components.kernels.admission.largest_error", return_value=0):
            engine = BuiltinEngine(LanguageModel(module_on(monitor.device, config)), str, 64)
        assert engine.model.slow_reason is None and not engine.model.kernels.notes
        prompts = [tuple(range(2, 100 + n)) for n in range(4)]
        asked = [Request(prompts[n % 4], n, 100, samplings[n % len(samplings)], frozenset({0})) for n in range(64)]
        engine.submit({n: replace(x, records_routes=records_routes) for n, x in enumerate(asked)})
        monitor.reset()
        engine.step()
        assert monitor.reads.total() == 1 + records_routes, monitor.reads
        steps = 2 if engine.model.recurrent_shapes else 1  # The second begins with a fold of the states.
        for _ in range(steps):
            monitor.reset()
            engine.step()
        assert {len(sequence.token_ids) for sequence in engine._running} == {1 + steps * passes}
        return monitor.reads, monitor.operators


def _check():
    for family, samplings, for_each_pass, for_each_layer in [
        ("qwen2", [Sampling()], 115, 46),
        ("qwen2", [Sampling(0.7, top_p=0.9)], 135, 46),
        ("qwen2", [Sampling(0), Sampling(0.7, 50, 0.9)], 150, 46),
        ("qwen2", [Sampling(banned_ids=(3, 4))], 125, 46),
        ("gemma2", [Sampling()], 135, 78),  # Through the model's own layers, with a window and caps.
    ]:
        reads, operators = _count(family, samplings)
        assert reads.total() == 1, reads
        assert operators.total() <= PASSES * (for_each_pass + LAYERS * for_each_layer), operators


def _check_special_layers():
    passes = decoding.PASSES_PER_READ["cuda"] = state_cache.RECENT_TOKENS = 4
    hybrid = {"layer_types": ["linear_attention", "full_attention"]}
    for family, changes, records_routes, for_each_pass in [
        ("qwen3_5_moe_text", hybrid, True, 410),
        ("nemotron_h", hybrid, False, 240),
        ("gpt_oss", {}, True, 310),
        ("llama4_text", {"no_rope_layers": [1, 0]}, False, 290),
    ]:
        reads, operators = _count(family, [Sampling()], passes, records_routes, **changes)
        assert reads.total() == 1 + records_routes, reads  # The routes are read right after the tokens.
        assert operators.total() <= passes * for_each_pass, (family, operators.total() / passes)


@pytest.mark.gpu_path
def test_the_host_reads_once_for_sixteen_tokens_and_a_pass_has_few_operators():
    in_fresh_process(_check)


@pytest.mark.gpu_path
def test_recurrent_layers_sinks_chunks_and_routes_add_no_waits():
    in_fresh_process(_check_special_layers)
