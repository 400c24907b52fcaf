"""A Pawl recipe in the making, with what is known of where each of its values came from."""

from collections.abc import Mapping, MutableSet
from dataclasses import dataclass, field
from typing import Any

from pawl.pipelines.nemo.config import Config
from pawl.pipelines.nemo.table import DEFAULTS, SWITCHED_OFF, WITH_IMAGES


@dataclass(frozen=True)
class Facts:
    """Of the model and of this machine. None and empty stand for not having looked."""

    has_experts: bool | None = None
    reads_images: bool | None = None
    suits_megatron: bool | None = None
    lacks: frozenset[str] = frozenset()  # Among `gpu`, `vllm`, `sglang`, `wandb` and `tensorboard`.


@dataclass
class Draft:
    config: Config
    algorithm: str  # A key of `table.BY_ALGORITHM`.
    facts: Facts
    has_own_reward: bool  # Whether an override gives one of Pawl's environments.
    values: dict[str, Any] = field(default_factory=dict)  # By Pawl's dotted key.
    sources: dict[str, str] = field(default_factory=dict)  # NeMo RL's key, by Pawl's.
    unused: dict[str, str] = field(default_factory=dict)  # Why, by NeMo RL's key or section.
    idle: MutableSet[str] = field(default_factory=set)  # Keys that were mapped to one that does nothing.
    undecided: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    @property
    def section(self) -> str:
        return "distillation" if self.algorithm == "xtoken" else self.algorithm

    @property
    def samples(self) -> bool:
        return self.algorithm in ("grpo", "ppo", "distillation")

    @property
    def reads_images(self) -> bool:
        """Where the model has not been opened, its datasets tell."""
        names = (str(self.config.peek(f"{key}.dataset_name")).lower() for key in self.config.items("data.train"))
        return (
            any(name in WITH_IMAGES for name in names) if self.facts.reads_images is None else self.facts.reads_images
        )

    def take(self, key: str, default: Any = None) -> Any:
        """Here null stands for the default too."""
        value = self.config.take(key.replace("ALGO", self.section))
        return default if value is None else value

    def set(self, key: str, value: Any, source: str = "") -> None:
        self.values[key] = value
        self.sources |= {key: source.replace("ALGO", self.section)} if source else {}

    def copy(self, rows: Mapping[str, str], theirs: str = "", ours: str = "") -> None:
        """Rows of the table, within these sections."""
        for source, key in rows.items():
            if (value := self.take(theirs + source, DEFAULTS.get(source))) is not None:
                self.set(ours + key, value, theirs + source)

    def is_on(self, section: str) -> bool:
        """For a section with the key `enabled`. If it is off, its other keys have no effect."""
        if not (enabled := bool(self.take(f"{section}.enabled"))):
            self.leave(SWITCHED_OFF, section)
        return enabled

    def leave(self, reason: str, *keys: str) -> None:
        self.unused |= {key.replace("ALGO", self.section): reason for key in keys}

    def refuse(self, key: str, reason: str) -> None:
        """Nothing within the key is reported again."""
        self.config.read.add(key := key.replace("ALGO", self.section))
        self.refusals.append(f"{key}: {reason}")

    def differ(self, key: str, how: str) -> None:
        self.differences.append(f"{key.replace('ALGO', self.section)}: {how}")

    def mapping(self) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for dotted, value in self.values.items():
            *parents, last = dotted.split(".")
            section = nested
            for name in parents:
                section = section.setdefault(name, {})
            section[last] = dict(value) if isinstance(value, dict) else value
        return nested
