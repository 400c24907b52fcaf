"""The recipe's keys for an optimiser and its learning rate."""

from dataclasses import dataclass
from typing import Any, Literal

from pawl.components.config.section import STATE, Section, key

Shape = Literal["constant", "linear", "cosine"]


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Section):
    name: str = key(
        "adamw",
        "`adamw`, `muon`, or a class such as `torch.optim.SGD`.",
        resume=STATE,
        min_length=1,
    )
    lr: float = key(1e-6, "The learning rate, before the schedule's factor.", ge=0)
    betas: tuple[float, float] = key((0.9, 0.999), "The decay of AdamW's first and second moments.")
    eps: float = key(1e-8, "The term added to AdamW's divisor.", gt=0)
    weight_decay: float = key(0.0, "The decoupled weight decay of AdamW and Muon.", ge=0)
    decay_vectors: bool = key(True, "Apply weight decay to biases, norms and other vectors too.", if_absent=True)
    options: dict[str, Any] = key(dict, "Further arguments for Muon or the named class, such as `{momentum: 0.9}`.")


@dataclass(frozen=True, kw_only=True)
class Phase(Section):
    until: int | None = key(None, "The number of updates at which the phase ends. Unset: the run's end.", ge=1)
    shape: Shape = key("linear", "How the factor goes from `start` to `end`.")
    start: float | None = key(None, "The first factor. Unset: where the previous phase ended, or 1.", ge=0)
    end: float | None = key(None, "The last factor, which stays after the last phase. Unset: `start`.", ge=0)


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(Section):
    warmup: int = key(0, "Updates over which the rate rises linearly, starting above 0.", ge=0)
    decay: Shape = key("constant", "How the rate falls after the warm-up.")
    final_factor: float = key(0.0, "The fraction of the rate at which the decay ends.", ge=0, le=1)
    phases: tuple[Phase, ...] = key((), "A chain of phases, instead of the three keys above.")
    final_weight_decay: float | None = key(None, "The weight decay moves to this by the run's end.", ge=0)
    weight_decay_shape: Literal["linear", "cosine"] = key("linear", "How the weight decay moves.")

    @property
    def follows_length(self) -> bool:
        """Whether the schedule depends on the run's total number of updates."""
        open_ended = any(phase.until is None and phase.end is not None for phase in self.phases)
        return self.decay != "constant" or open_ended or self.final_weight_decay is not None
