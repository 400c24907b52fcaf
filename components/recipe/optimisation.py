"""The recipe's keys for an optimiser and its learning rate."""

from dataclasses import dataclass
from typing import Any, Literal

from pawl.components.recipe.section import Section, key

Shape = Literal["constant", "linear", "cosine"]


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Section):
    name: str = key("adamw", "`adamw`, `muon`, or the import path of a class, such as `torch.optim.SGD`.", min_length=1)
    lr: float = key(1e-6, "Learning rate, before the schedule's factor.", ge=0)
    betas: tuple[float, float] = key((0.9, 0.999), "Decay of AdamW's first and second moments.")
    eps: float = key(1e-8, "Added to AdamW's divisor.", gt=0)
    weight_decay: float = key(0.0, "Decoupled weight decay, of AdamW and Muon.", ge=0)
    options: dict[str, Any] = key(dict, "Further arguments for Muon or the named class, such as `{momentum: 0.9}`.")


@dataclass(frozen=True, kw_only=True)
class Phase(Section):
    until: int | None = key(None, "The milestone: updates done when the next phase begins. Unset: the run's end.", ge=1)
    shape: Shape = key("linear", "How the factor goes from `start` to `end`.")
    start: float | None = key(None, "Unset: where the phase before ended, or 1.", ge=0)
    end: float | None = key(None, "Unset: `start`. After the last phase the factor stays here.", ge=0)


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(Section):
    warmup: int = key(0, "Updates over which the rate rises linearly. The first already has a rate above 0.", ge=0)
    decay: Shape = key("constant", "How the rate falls from then to the end of the run.")
    final_factor: float = key(0.0, "The share of the rate that the decay ends at.", ge=0, le=1)
    phases: tuple[Phase, ...] = key((), "In place of the above, a chain of phases.")
    final_weight_decay: float | None = key(None, "The weight decay moves to this by the run's end.", ge=0)
    weight_decay_shape: Literal["linear", "cosine"] = key("linear", "How it gets there.")

    @property
    def follows_length(self) -> bool:
        """Whether a run of another length would have had other rates."""
        open_ended = any(phase.until is None and phase.end is not None for phase in self.phases)
        return self.decay != "constant" or open_ended or self.final_weight_decay is not None
