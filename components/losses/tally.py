"""Adding up a loss's metrics over microbatches, ranks and updates."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pawl.components.losses.base import LossOutput


@dataclass
class Tally:
    """Running totals of a loss and its metrics. `sums` holds each mean's numerator and denominator."""

    loss: float = 0.0
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    minima: dict[str, float] = field(default_factory=dict)
    maxima: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(output: LossOutput) -> "Tally":
        tally = DeviceTally()
        tally.add(output)
        return tally.read()

    def add(self, other: "Tally") -> None:
        self.loss += other.loss
        for name, (total, count) in other.sums.items():
            known_total, known_count = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = (known_total + total, known_count + count)
        self.minima |= {name: min(value, self.minima.get(name, value)) for name, value in other.minima.items()}
        self.maxima |= {name: max(value, self.maxima.get(name, value)) for name, value in other.maxima.items()}

    def metrics(self) -> dict[str, float]:
        means = {name: total / count if count else 0.0 for name, (total, count) in self.sums.items()}
        return means | self.minima | self.maxima


class DeviceTally:
    """The metrics of an update's microbatches, kept on the device so that the host waits for it only once."""

    def __init__(self) -> None:
        self._values: list[Tensor] = []
        self._names: list[tuple[list[str], list[str], list[str]]] = []

    def add(self, output: LossOutput) -> None:
        parts = (part for mean in output.means.values() for part in mean)
        values = [output.loss, *parts, *output.minima.values(), *output.maxima.values()]
        self._values.append(torch.stack([value.detach().double() for value in values]))
        self._names.append((list(output.means), list(output.minima), list(output.maxima)))

    def read(self) -> Tally:
        """Copy the totals to the host. A minimum or maximum over no tokens is infinite, and is left out."""
        tally, values = Tally(), iter(torch.cat(self._values).tolist() if self._values else ())
        for means, minima, maxima in self._names:
            loss, sums = next(values), {name: (next(values), next(values)) for name in means}
            least = {name: x for name in minima if (x := next(values)) != math.inf}
            most = {name: x for name in maxima if (x := next(values)) != -math.inf}
            tally.add(Tally(loss, sums, least, most))
        return tally
