"""Compares peak memory with its estimate: `python -m benchmarks.memory`, and `--lora` for LoRA and QLoRA."""

import argparse
import gc
import os
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from pawl.components.algorithms.base import build_algorithm
from pawl.components.core.hardware import return_freed_memory
from pawl.components.engines import engine_spec
from pawl.components.engines.base import Request
from pawl.components.engines.spec import EngineContext
from pawl.components.losses.base import sum_counts
from pawl.components.models import cpu_linear
from pawl.components.records import ADVANTAGES, REFERENCE_LOGPROBS, SAMPLER_LOGPROBS, Sample
from pawl.components.runs.dry_build import dry_build
from pawl.components.runs.memory_estimate import Device, engine_memory, trainer_memory
from tests.fake_device import in_fresh_process
from tests.parity import BF16, PP, SP, Case, saved_model
from tests.ranks import RankProcesses
from tests.tiny import tiny_module

_SHAPE = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 16, "vocab_size": 2048}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "initializer_range": 0.02}
_TOKENS = 64
_LAYOUTS = [
    *((ranks, "type=torch") for ranks in (1, 2, 4)),
    (1, "type=megatron"),
    (4, f"type=megatron {SP} {PP}"),
]
_ADAPTED_SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 16, "vocab_size": 8192}
_ADAPTED_TOKENS, _NEW_TOKENS, _SEQUENCES = 512, 64, 32
_GRPO = (
    *(BF16, "model.lora.rank=16", f"train.microbatch_tokens={_ADAPTED_TOKENS}"),
    f"rollout={{prompts_per_step: {_SEQUENCES // 8}, samples_per_prompt: 8, max_new_tokens: {_NEW_TOKENS}}}",
)


def _private_bytes() -> int:
    """Return the process's memory without the pages of mapped files, which the system can drop."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _peak_during(work: Callable[[], object]) -> int:
    def watch() -> None:
        while not done.wait(0.02):
            readings.append(_private_bytes())

    return_freed_memory()
    readings, done = [_private_bytes()], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    work()
    done.set()
    return max(*readings, _private_bytes())


def _measure(warm_up: Case, case: Case, folder: Path) -> list[int]:
    """Measure peaks above the memory of a process that has built a tiny trainer, and so has made all its imports."""
    warm_up.trainer()
    idle, algorithm, built = _peak_during(lambda: time.sleep(0.1)), build_algorithm(case.recipe()), []
    tokens = np.random.default_rng(0).integers(_SHAPE["vocab_size"], size=_TOKENS + 1)
    samples = [Sample("0", 0, tokens, np.arange(len(tokens)) > 0)]

    def train() -> None:
        for _ in range(2):  # In the first, the optimiser may have no state yet.
            totals = sum_counts(algorithm.loss, samples)
            built[0].update([samples] * 2, algorithm.loss, totals, algorithm.sampling, {"policy": 1e-5})

    def hand_out() -> None:
        built[0].snapshot()(folder)
        built[0].export(folder)
        for _ in built[0].weight_buckets(8 << 20):
            pass

    return [_peak_during(work) - idle for work in (lambda: built.append(case.trainer()), train, hand_out)]


def _measure_adapted(warm_up: Case, case: Case) -> list[int]:
    """Measure the peaks of loading and training, and then of an engine with its own copy: loading and sampling."""
    cpu_linear._MOST_PACKED_BYTES = 0  # A GPU makes no repacked copy of the weights.
    token_ids = np.random.default_rng(0).integers(1, 40, size=_ADAPTED_TOKENS + 1)
    sample = Sample("0", 0, token_ids, np.arange(len(token_ids)) > 0)
    sample = replace(
        sample, columns=dict.fromkeys((ADVANTAGES, SAMPLER_LOGPROBS, REFERENCE_LOGPROBS), sample.spread(1))
    )
    requests = [Request((1 + n // 8,) * _NEW_TOKENS, n, _NEW_TOKENS) for n in range(_SEQUENCES)]

    def peaks(case: Case) -> list[int]:
        recipe, algorithm, built = case.recipe(), build_algorithm(case.recipe()), list[Any]()
        context = EngineContext(case.files, 2 * _NEW_TOKENS, torch.device("cpu"), str)

        def train() -> None:
            for _ in range(2):
                totals = sum_counts(algorithm.loss, [sample])
                built[0].update([[sample]], algorithm.loss, totals, algorithm.sampling, {"policy": 1e-5})

        def sample_a_little() -> None:  # The first step takes all the cache that the requests may need.
            built[0].submit(dict(enumerate(requests)))
            built[0].step()

        found = []
        for build, work in (
            (case.trainer, train),
            (partial(engine_spec(recipe).build, recipe, context), sample_a_little),
        ):
            built.clear()
            gc.collect()
            idle = _peak_during(lambda: None)
            found += [_peak_during(x) - idle for x in (lambda build=build: built.append(build()), work)]
        return found

    peaks(warm_up)
    return peaks(case)


def _compare_adapted() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tiny, model = saved_model(Path(scratch)), Path(scratch, "model")
        tiny_module(**_ADAPTED_SHAPE, **_HEADS).bfloat16().save_pretrained(model)
        print("| Base | Trainer: loading | Training | Estimate | Engine: loading | Sampling | Estimate |")
        print("|---|---|---|---|---|---|---|")
        for base in ("compute", "nf4"):
            case, device = Case("grpo", model, (*_GRPO, f"model.lora.base={base}")), Device("cpu", 2)
            peaks = in_fresh_process(_measure_adapted, replace(case, model=tiny), case)
            blank = dry_build(recipe := case.recipe(), case.files, "policy")
            trainer = sum(trainer_memory(recipe, blank, "policy", 1, device, _ADAPTED_TOKENS).values())
            engine = sum(engine_memory(recipe, blank, device, 2 * _NEW_TOKENS).values())
            sizes = (f"{size / 1e9:.2f}" for size in (*peaks[:2], trainer, *peaks[2:], engine))
            print(f"| `{base}` | {' | '.join(sizes)} |", flush=True)


def _compare_layouts() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tiny, model = saved_model(Path(scratch)), saved_model(Path(scratch), **_SHAPE, **_HEADS)
        print("| Ranks | Layout | Loading | Training | Estimate | Saving, exporting and sending |")
        print("|---|---|---|---|---|---|")
        for ranks, layout in _LAYOUTS:
            case = Case("sft", model, (f"train.microbatch_tokens={_TOKENS}",), layout)
            with tempfile.TemporaryDirectory() as folder:
                group = RankProcesses(ranks, Path(folder), seconds=1800)
                peaks = np.max(group.run(_measure, Case("sft", tiny, (), layout), case, Path(folder)), 0).tolist()
                group.close()
            blank = dry_build(case.recipe(), case.files, "policy")
            parts = trainer_memory(case.recipe(), blank, "policy", ranks, Device("cpu", 4), _TOKENS)
            sizes = (f"{size / 1e9:.2f}" for size in (*peaks[:2], sum(parts.values()), peaks[2]))
            print(f"| {ranks} | `{layout}` | {' | '.join(sizes)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true")
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors leave, and only live ones count.
    (_compare_adapted if parser.parse_args().lora else _compare_layouts)()


if __name__ == "__main__":
    main()
