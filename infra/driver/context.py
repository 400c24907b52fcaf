"""The facts about a run that stay fixed while it executes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pawl.components.algorithms.base import Algorithm, build_algorithm
from pawl.components.config.schema import Recipe
from pawl.components.core.handles import Batch
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.forks import require_unchanged_losses
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.stored_recipes import inherited_recipes
from pawl.components.storage.journal import Journal
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import InheritedRecipe
from pawl.infra.process.stop import Stop


@dataclass(frozen=True)
class RunContext:
    """A run's inputs, directory and journal, its stop signal, and which of its steps save and validate."""

    inputs: Inputs
    recipe: Recipe
    algorithm: Algorithm
    directory: RunDirectory
    journal: Journal
    total_steps: int
    model_hash: str  # Stands for the base model's weights in the names of journal entries.
    critic_hash: str | None
    parents: list[tuple[InheritedRecipe, Recipe]]  # For a fork: the recipes of its inherited steps, stored and loaded.
    stop: Stop = field(default_factory=Stop)

    @classmethod
    def load(cls, inputs: Inputs, directory: RunDirectory) -> "RunContext":
        recipe, lineage, steps = inputs.recipe, directory.read_lineage(), directory.read_state().total_steps
        assert steps is not None
        hashes = lineage.hashes["model"], lineage.hashes.get("critic model")
        parents = [(record, load_recipe(record.recipe)) for record in inherited_recipes(directory)]
        return cls(inputs, recipe, build_algorithm(recipe), directory, directory.journal, steps, *hashes, parents)

    def recipe_at(self, step: int) -> Recipe:
        """Return the recipe that trains a step. A fork replays its inherited steps with their original recipe."""
        return next((recipe for record, recipe in self.parents if step <= record.through_step), self.recipe)

    def batches_to_replay(self, after_step: int, last_step: int) -> Iterator[Batch]:
        """Yield the batches of finished steps. A step without updates is skipped, unless it is the last one."""
        require_unchanged_losses([record for record, _ in self.parents], after_step)
        for step in range(after_step + 1, last_step + 1):
            record = self.journal.trained(step)
            assert record is not None
            if record.updates or step == last_step:
                yield record.trained.batch

    def validates(self, step: int) -> bool:
        is_due = step % self.recipe.validation.every == 0 or step == self.total_steps
        return is_due and self.inputs.validation is not None

    def saves(self, step: int) -> bool:
        is_due = step % self.recipe.checkpoint.every == 0 or step == self.total_steps
        return is_due and self.recipe.mode == "train"
