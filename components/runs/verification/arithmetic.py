"""Recording the arithmetic of a run's steps: the software, hardware and layout that decide how results are rounded.

The lineage lists the arithmetic by span of steps. Spans overlap where a step was begun under one arithmetic and was
finished or replayed under another.
"""

import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.core import files
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import ArithmeticSpan

# Raise this in any release that changes the bits of a step, so that `pawl verify` stops expecting the earlier ones.
NUMERICS = 1

Arithmetic = dict[str, Any]
Spans = tuple[ArithmeticSpan, ...]

_NAMES = {
    "numerics": "Pawl's numerics version",
    "torch": "torch",
    "transformers": "transformers",
    "processor": "the processor",
    "threads": "the number of threads",
    "gpu": "the GPU",
    "ranks": "the number of trainer ranks",
    "layout": "the hash of token budgets, packing, back end and engine",
}
# Libraries choose their kernels by these flags. A cloud's processors of several generations may share one name.
_VECTOR_UNITS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


def software() -> Arithmetic:
    """Return the part of the arithmetic that is known without a worker."""
    return {"numerics": NUMERICS, "torch": version("torch"), "transformers": version("transformers")}


def of_worker(_: object, on_gpu: bool) -> Arithmetic:
    """Return the calling process's arithmetic. Call this in a worker, as the driver may have other hardware."""
    import torch

    if on_gpu:
        return software() | {"gpu": torch.cuda.get_device_name()}
    return software() | {"processor": _processor(), "threads": torch.get_num_threads()}


def of_layout(recipe: Recipe, ranks: int) -> Arithmetic:
    """Describe the settings that decide the order of sums and that a continued run may change."""
    train = recipe.train
    settings = train.microbatch_tokens, train.logprob_tokens, train.packing, train.backend, recipe.rollout.engine
    return {"ranks": ranks, "layout": files.digest_of(settings)[:12]}


def record(directory: RunDirectory, current: Arithmetic, checkpoint_step: int) -> None:
    """Record in the lineage that the steps after this checkpoint are computed under `current` from now on."""
    spans, journal = directory.read_lineage().arithmetic, directory.journal
    last_begun = max([directory.last_trained_step(), *filter(journal.entries, journal.steps())])
    directory.update_lineage(arithmetic=extend_spans(spans, current, checkpoint_step + 1, last_begun))


def extend_spans(spans: Spans, current: Arithmetic, first_step: int, last_begun: int) -> Spans:
    """Return the spans with `current` in use from `first_step`. Results up to `last_begun` exist and may be reused."""
    if spans[-1].arithmetic == current:
        spans, first_step = spans[:-1], min(first_step, spans[-1].from_step)
    # A run that was taken back has lost the steps after `last_begun`.
    ended = [replace(x, through_step=min(x.through_step or last_begun, last_begun)) for x in spans]
    return (*(x for x in ended if x.from_step <= last_begun), ArithmeticSpan(first_step, None, current))


def why_inexact(spans: Spans, steps: range, current: Arithmetic) -> str | None:
    """Return why these steps may give other bits under `current`, or None. Only the keys of `current` are compared."""
    for span in spans:
        if span.from_step > steps[-1] or (span.through_step or steps[-1]) < steps[0]:
            continue
        before = span.arithmetic
        if before is None:
            return "an earlier Pawl, which did not record its arithmetic, had a part in the step"
        if "gpu" in before or "gpu" in current:
            return "a GPU's kernels do not add in a fixed order"
        if changed := [name for name in current if before.get(name) != current[name]]:
            return ", ".join(f"{_NAMES[name]} was {before.get(name)} and is now {current[name]}" for name in changed)
    return None


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    first = cpuinfo.read_text().partition("\n\n")[0] if cpuinfo.exists() else ""
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}
    flags = facts.get("flags", facts.get("Features", "")).split()
    model = [f"{name} {facts[name]}" for name in ("cpu family", "model", "CPU part") if name in facts]
    details = ", ".join([*model, *(unit for unit in _VECTOR_UNITS if unit in flags)])
    return f"{facts.get('model name', platform.machine())} ({details})"
