"""Adding up what a loss reports over microbatches, ranks and updates."""

from dataclasses import dataclass, field

from pawl.components.losses.base import LossOutput


@dataclass
class Tally:
    loss: float = 0.0
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    minima: dict[str, float] = field(default_factory=dict)
    maxima: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, output: LossOutput) -> "Tally":
        return cls(
            output.loss.item(),
            {name: (mean.total.item(), mean.weight.item()) for name, mean in output.means.items()},
            {name: value.item() for name, value in output.minima.items()},
            {name: value.item() for name, value in output.maxima.items()},
        )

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
