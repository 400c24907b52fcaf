"""A rank's peak memory under each layout, beside the estimate of `pawl check`: `python -m benchmarks.memory`."""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from pawl.components.algorithm import build_algorithm
from pawl.components.dry_build import dry_build
from pawl.components.losses.base import sum_counts
from pawl.components.memory_estimate import Device, trainer_memory
from pawl.components.models.hardware import return_freed_memory
from pawl.components.records import Sample
from tests.parity import PP, SP, Case, saved_model
from tests.ranks import RankGroup

_SHAPE = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 16, "vocab_size": 2048}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "initializer_range": 0.02}
_TOKENS = 64
_LAYOUTS = [
    *((ranks, "type=torch") for ranks in (1, 2, 4)),
    (1, "type=megatron"),
    (4, f"type=megatron {SP} {PP}"),
]


def _private_bytes() -> int:
    """Without the pages of mapped files, which the system can drop."""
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
    return max(readings)


def _measure(warm_up: Case, case: Case, folder: Path) -> list[int]:
    """Above what a process has once it has built a tiny trainer, and so has made all its imports."""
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


def main() -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that the ranks' freed tensors leave, and only live ones count.
    with tempfile.TemporaryDirectory() as scratch:
        tiny, model = saved_model(Path(scratch)), saved_model(Path(scratch), **_SHAPE, **_HEADS)
        print("| Ranks | Layout | Loading | Training | Estimate | Saving, exporting and sending |")
        print("|---|---|---|---|---|---|")
        for ranks, layout in _LAYOUTS:
            case = Case("sft", model, (f"train.microbatch_tokens={_TOKENS}",), layout)
            with tempfile.TemporaryDirectory() as folder:
                group = RankGroup(ranks, Path(folder), seconds=1800)
                peaks = np.max(group.run(_measure, Case("sft", tiny, (), layout), case, Path(folder)), 0).tolist()
                group.close()
            blank = dry_build(case.recipe(), case.files, "policy")
            parts = trainer_memory(case.recipe(), blank, "policy", ranks, Device("cpu", 4), _TOKENS)
            sizes = (f"{size / 1e9:.2f}" for size in (*peaks[:2], sum(parts.values()), peaks[2]))
            print(f"| {ranks} | `{layout}` | {' | '.join(sizes)} |", flush=True)


if __name__ == "__main__":
    main()
