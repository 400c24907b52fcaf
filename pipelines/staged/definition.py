"""The records of a loaded pipeline. Wherever they name a model, `stage:NAME` stands for an earlier stage's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from pawl.components.config.schema import Recipe
from pawl.components.errors import InputError
from pawl.components.recipe.named_models import named_models, with_models

REFERENCE = "stage:"
BASE = "base"  # The model that the pipeline's first training stage starts from.


def referred_stage(name: str) -> str | None:
    return name.removeprefix(REFERENCE) if name.startswith(REFERENCE) else None


@dataclass(frozen=True)
class PipelineStage:
    """A training run, or an evaluation on its recipe's held-out rows."""

    name: str
    recipe: Recipe
    scored: dict[str, str] = field(default_factory=dict)  # An evaluation's `model`, and perhaps its `against`.

    @property
    def is_evaluation(self) -> bool:
        return bool(self.scored)

    @property
    def makes_model(self) -> bool:
        return not self.is_evaluation and self.recipe.mode == "train"

    @property
    def makes_reward_model(self) -> bool:
        return self.makes_model and self.recipe.algorithm.spec.model_head == "score"

    @property
    def models(self) -> dict[str, str]:
        """The name of each model that the stage reads, by its key."""
        return named_models(self.recipe) | {f"evaluate.{key}": name for key, name in self.scored.items()}

    @property
    def needs(self) -> list[str]:
        """The stages whose models this one reads."""
        return list(dict.fromkeys(filter(None, map(referred_stage, self.models.values()))))

    def bound(self, model_of: Callable[[str], object]) -> "PipelineStage":
        """Return the stage with `model_of(NAME)` in place of each `stage:NAME`."""

        def rename(_: str, name: str) -> str:
            return str(model_of(stage)) if (stage := referred_stage(name)) else name

        scored = {key: rename(key, name) for key, name in self.scored.items()}
        return replace(self, recipe=with_models(self.recipe, rename), scored=scored)


@dataclass(frozen=True)
class Pipeline:
    name: str
    source: str  # What messages call it.
    stages: dict[str, PipelineStage]  # In the order in which they run.

    def leading_to(self, name: str) -> list[str]:
        """Return a stage's name, preceded by those of all the stages that it needs."""
        wanted = {name}
        for stage in reversed(self.stages.values()):
            wanted.update(stage.needs if stage.name in wanted else ())
        return [each for each in self.stages if each in wanted]

    def following(self, names: Iterable[str]) -> set[str]:
        """Return these names, and those of all the stages that need one of them."""
        found = set(names)
        for stage in self.stages.values():
            if not found.isdisjoint(stage.needs):
                found.add(stage.name)
        return found


@contextmanager
def naming_stage(source: str, stage: str) -> Iterator[None]:
    """Begin each line of an `InputError` from the block with the pipeline and the stage."""
    try:
        yield
    except InputError as error:
        lines = getattr(error, "problems", None) or [str(error)]
        raise InputError("\n".join(f"{source}, stage {stage}: {line}" for line in lines)) from None
