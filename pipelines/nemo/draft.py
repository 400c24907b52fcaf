"""A Pawl recipe under construction, with the NeMo RL key that each of its values came from."""

from collections.abc import Callable, Mapping, MutableSet
from dataclasses import dataclass, field
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.pipelines.nemo.config import Config
from pawl.pipelines.nemo.table import DEFAULTS, SWITCHED_OFF, WITH_IMAGES


@dataclass(frozen=True)
class Facts:
    """What is known about the model and this machine. None, or an empty set, means that it was not inspected."""

    has_experts: bool | None = None
    has_router_bias: bool = False
    needs_tower: bool = False  # Whether the model holds its vision tower even without images.
    megatron_problem: Callable[[Recipe], str | None] = lambda recipe: None  # Why that back end cannot train a recipe.
    lacks: frozenset[str] = frozenset()  # What is missing: `gpu`, or the name of an engine or a tracker.


@dataclass
class RecipeDraft:
    """The state of a translation. In a NeMo RL key passed to a method, ALGO stands for the algorithm's section."""

    config: Config
    algorithm: str  # A key of `table.BY_ALGORITHM`.
    facts: Facts
    has_custom_reward: bool  # Whether a `pawl.` override sets the environment.
    megatron_problem: str | None = None  # Why an earlier translation could not use that back end.
    values: dict[str, Any] = field(default_factory=dict)  # The recipe's values, by Pawl's dotted key.
    sources: dict[str, str] = field(default_factory=dict)  # The NeMo RL key behind each Pawl key.
    unused: dict[str, str] = field(default_factory=dict)  # Why a NeMo RL key or section has no effect.
    idle: MutableSet[str] = field(default_factory=set)  # Keys that were mapped to a Pawl key without effect.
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
        """Whether the run holds a vision tower, because the model always does or the rows have images."""
        names = (str(self.config.peek(f"{key}.dataset_name")).lower() for key in self.config.items("data.train"))
        has_images = any(name in WITH_IMAGES for name in names) or self.config.peek("policy.is_vlm")
        return self.facts.needs_tower or bool(has_images)

    @property
    def uses_gym(self) -> bool:
        return self.samples and bool(self.config.peek("env.should_use_nemo_gym"))

    def take(self, key: str, default: Any = None) -> Any:
        """Read a NeMo RL key. `default` replaces both an absent key and a null."""
        value = self.config.take(key.replace("ALGO", self.section))
        return default if value is None else value

    def set(self, key: str, value: Any, source: str = "") -> None:
        self.values[key] = value
        if source:
            self.sources[key] = source.replace("ALGO", self.section)

    def move(self, source: str, key: str, default: Any = None) -> None:
        """Set a Pawl key to the value of the NeMo RL key `source`."""
        self.set(key, self.take(source, default), source)

    def copy(self, rows: Mapping[str, str], theirs: str = "", ours: str = "") -> None:
        """Copy values by a table from NeMo RL's keys to Pawl's. `theirs` and `ours` are prefixes for those keys."""
        for source, key in rows.items():
            if (value := self.take(theirs + source, DEFAULTS.get(source))) is not None:
                self.set(ours + key, value, theirs + source)

    def is_on(self, section: str) -> bool:
        """Return whether a section is `enabled`. If it is not, record that its other keys have no effect."""
        if not (enabled := bool(self.take(f"{section}.enabled"))):
            self.leave(SWITCHED_OFF, section)
        return enabled

    def leave(self, reason: str, *keys: str, within: str = "") -> None:
        """Record why keys or sections have no effect. `within` is a prefix for each of them."""
        self.unused |= {(within + key).replace("ALGO", self.section): reason for key in keys}

    def refuse(self, key: str, reason: str) -> None:
        """Record why a key cannot be translated. Nothing within the key is reported again."""
        self.config.read.add(key := key.replace("ALGO", self.section))
        self.refusals.append(f"{key}: {reason}")

    def differ(self, key: str, how: str) -> None:
        """Record how a key's effect differs from its effect in NeMo RL."""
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
