"""The device and the workload that every check is given."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.workload import Workload

if TYPE_CHECKING:
    import torch

    from pawl.components.kernels.admission import Kernels

Metrics = dict[str, Any]
# Prompts, samples of each, the most new tokens, and a microbatch's tokens. The last is the recipe grpo-1.5b-1gpu.
SIZES = {"tiny": (3, 4, 24, 256), "135m": (4, 8, 64, 1024), "1.5b": (32, 16, 512, 8192)}


@dataclass(frozen=True)
class Setting:
    device_name: str
    shape: str
    scratch: Path
    hybrid: str | None = None  # The type of a model with recurrent layers, in place of Qwen2.

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device("cuda", 0) if self.device_name == "cuda" else torch.device("cpu")

    def workload(self, shape: str | None = None) -> Workload:
        """Return the bfloat16 workload. The first call writes its random model."""
        from benchmarks.random_model import save_random_hybrid, save_random_model

        shape = shape or self.shape
        folder = self.scratch / f"{self.hybrid or 'qwen2'}-{shape}"
        if not folder.exists():
            save = partial(save_random_hybrid, self.hybrid) if self.hybrid else save_random_model
            own = save(shape, Path(tempfile.mkdtemp(dir=self.scratch)), self.device)
            with suppress(OSError):  # A check beside this one has written the same.
                own.rename(folder)
        return Workload(str(folder), "", 0, 0, "bfloat16", *SIZES[shape][:3], microbatch_tokens=SIZES[shape][3])


def ragged_step(workload: Workload, step: int) -> tuple[list[list[int]], list[int]]:
    """Return prompts with a shared prefix, and each sample's length. The lengths are spread like GSM8K's."""
    random, most = np.random.default_rng(step), workload.new_tokens
    opening = list(range(1, 2 + most // 20))
    sizes = random.integers(most // 10, most // 4, workload.prompts)
    lengths = random.lognormal(np.log(most / 2), 0.4, workload.prompts * workload.samples).clip(2, most)
    return [opening + random.integers(1, 500, size).tolist() for size in sizes], lengths.astype(int).tolist()


def refusals(kernels: "Kernels") -> list[str]:
    """Return the notes on kernels that failed their check. One whose optional package is absent is no failure."""
    return [note for note in kernels.notes if "is not used" in note]
