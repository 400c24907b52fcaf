"""Recording what each of a run's validations measured, so that only comparable metrics are compared."""

from collections.abc import Sequence
from typing import Any

from pawl.components.core.files import digest_of
from pawl.components.metrics.sample_scores import correct_components
from pawl.components.records import Row
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.lineage import describe_reward
from pawl.components.storage.formats import encode_reward
from pawl.components.storage.logs import Lines
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage, ValidationBasis

_REWARD, ROWS, _SETTINGS = "reward", "held-out rows", "validation settings"


def record_basis(directory: RunDirectory, inputs: Inputs, step: int) -> None:
    """Record in the lineage what this step's validation measures, if the previous one measured something else.

    The history of rewards is not enough, since a reward may be fixed between a step's update and its validation.
    """
    lineage = directory.read_lineage()
    history, hashes = [basis for basis in lineage.validations if basis.from_step < step], _basis(inputs, lineage)
    if not history or history[-1].hashes != hashes:
        history.append(ValidationBasis(step, hashes))
    directory.update_lineage(validations=tuple(history))


def _basis(inputs: Inputs, lineage: Lineage) -> dict[str, str]:
    recipe, rows = inputs.recipe, inputs.validation
    assert rows is not None
    teachers = {name: digest for name, digest in lineage.hashes.items() if "teacher" in name}
    spec = inputs.rollout_spec(held_out=True)
    sampling = spec.sampling, spec.samples_per_prompt, spec.max_new_tokens, spec.stop_strings, spec.episodes
    framing = [part.encoder.source.row_settings() for part in rows.parts], recipe.model.chat_template_kwargs
    used = sorted((part.source, index) for part, index in rows.each_row())
    reward = encode_reward(describe_reward(inputs))
    return {
        _REWARD: digest_of(reward, sorted(set(correct_components(recipe).values()))),
        ROWS: digest_of(lineage.validation_data, used),
        _SETTINGS: digest_of(framing, teachers, sampling if recipe.on_policy else recipe.algorithm),
    }


class Validations:
    """A reader of a run's validations, which knows which of them can be compared."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._lineage = directory, directory.read_lineage()

    def rows(self, step: int) -> list[Row]:
        """Return the samples of this step's validation, or an empty list if it sampled nothing."""
        return Lines(self._directory.rollouts_file(step, held_out=True)).read()

    def changes(self, before: int, after: int) -> list[str]:
        """Name what differs between the validations of two steps: the reward, the rows or the settings."""
        ours, theirs = self._recorded(before), self._recorded(after)
        if ours is None or theirs is None:
            ours, theirs = self._inferred(before), self._inferred(after)
        return [name for name in ours if ours[name] != theirs[name]]

    def series(self, steps: Sequence[int]) -> list[list[int]]:
        """Split validated steps into series, within each of which the metrics can be compared."""
        found: list[list[int]] = []
        for step in steps:
            if (alike := next((x for x in found if not self.changes(x[0], step)), None)) is None:
                found.append(alike := [])
            alike.append(step)
        return found

    def training_reward(self, step: int) -> int:
        """Return the step from which this step's reward has been in use."""
        return self._lineage.reward_at(step).from_step if self._lineage.rewards else 1

    def _recorded(self, step: int) -> dict[str, Any] | None:
        return next((basis.hashes for basis in reversed(self._lineage.validations) if basis.from_step <= step), None)

    def _inferred(self, step: int) -> dict[str, Any]:
        """Infer the basis of a validation that recorded none, from the history of rewards and from its samples."""
        prompts = {(row["source"], row["row"], row["prompt"]) for row in self.rows(step)}
        return {_REWARD: self.training_reward(step), ROWS: prompts}
