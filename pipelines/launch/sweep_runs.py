"""The runs of a sweep: checking all of them, and training one of them up to a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pawl.components.config.schema import Recipe
from pawl.components.core.files import digest_of
from pawl.components.core.handles import Listener, Progress
from pawl.components.core.pins import pinned
from pawl.components.errors import InputError, PawlError, RunStoppedError, brief
from pawl.components.preflight.recipe import refuse_broken_code
from pawl.components.runs.callbacks import Callback, Step
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.lineage import describe_lineage, reward_changes
from pawl.components.runs.resume import refuse_other_run
from pawl.components.runs.stored_recipes import RecipeOrigin, recipe_text, refuse_takeover, stored_pins
from pawl.components.runs.sweeps.grid import Combination
from pawl.components.runs.sweeps.halving import Yardstick
from pawl.components.runs.sweeps.shared_journal import SharedJournal, SharedStages, kinship
from pawl.components.secrets import masked
from pawl.components.storage.outputs import OutputFolder
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.cluster.placement import plan_placement
from pawl.infra.process.stop import Stop
from pawl.pipelines.commands.check import checked_inputs
from pawl.pipelines.launch.launcher import launch
from pawl.pipelines.launch.watching import watching

if TYPE_CHECKING:
    from pawl.infra.driver.context import RunContext

_PAUSE = "its sweep compares the runs at this step"


@dataclass(frozen=True)
class Member:
    """One checked run of a sweep."""

    combination: Combination
    recipe: Recipe
    directory: RunDirectory
    origin: RecipeOrigin
    total_steps: int
    kinship: str
    yardstick: Yardstick
    text: bytes  # Its `recipe.yaml`, as a launch writes it.

    @property
    def name(self) -> str:
        return self.directory.path.name

    def is_done(self) -> bool:
        """Return whether it has finished under this very recipe, so that a launch would have nothing to do."""
        return self._has_this_recipe() and self.directory.is_finished() and self.directory.read_state().published

    def cannot_learn(self) -> bool:
        """Return whether a health rule ended it. Another launch would overrule that, which is for its user to do."""
        state = self.directory.read_state()
        return (
            self._has_this_recipe()
            and bool(state.error)
            and 0 < state.diagnosed_at == self.directory.metrics.last_step()
        )

    def _has_this_recipe(self) -> bool:
        return self.directory.recipe_file.exists() and self.directory.recipe_file.read_bytes() == self.text


@contextmanager
def naming(combination: Combination) -> Iterator[None]:
    """Say in an `InputError` which combination it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"With {combination}: {error}" if combination.values else str(error)) from None


def recipe_digests(combinations: Sequence[Combination], recipes: Sequence[Recipe]) -> list[str]:
    """Return a hash of each recipe, after checking that they make separate runs."""
    digests = [digest_of(recipe_text(recipe).decode()) for recipe in recipes]
    for index, digest in enumerate(digests):
        if (first := digests.index(digest)) != index:
            raise InputError(f"{combinations[first]} and {combinations[index]} are the same run.")
    mirrors = [x.checkpoint.mirror for x in recipes if x.checkpoint.mirror and "{name}" not in x.checkpoint.mirror]
    if len(set(mirrors)) < len(mirrors):
        raise InputError("the runs would overwrite each other", key="checkpoint.mirror", hint="Put {name} in it.")
    return digests


def checked_member(combination: Combination, recipe: Recipe, path: Path, origin: RecipeOrigin) -> Member:
    """Open a run's inputs, and raise `InputError` for whatever would keep it from starting or continuing."""
    directory = RunDirectory(path)
    with naming(combination):
        with pinned(stored_pins(directory)):
            inputs = checked_inputs(recipe)
        lineage, stored, trained = describe_lineage(inputs), directory.read_lineage(), directory.last_trained_step()
        total_steps = inputs.total_steps(Progress())
        if stored.run_id:
            changes = reward_changes(stored.rewards[-1], lineage.rewards[0])
            refuse_takeover(directory, origin, has_same_reward=not changes)
            refuse_other_run(directory, lineage)
            if changes and directory.is_finished():
                problem = f"{path} has finished with another reward ({'; '.join(changes)})"
                raise InputError(problem, hint="Choose another --run-dir.")
        elif any(path.glob("[!.]*")) or path.is_file():
            OutputFolder(path, "--run-dir").check()
        if trained > total_steps:
            raise InputError(f"{path} has {trained} steps already, more than the recipe asks for.")
        if not trained:
            with pinned(inputs.pins):
                refuse_broken_code(inputs)
    yardstick = inputs.reward_key, lineage.validation_data
    return Member(
        combination,
        recipe,
        directory,
        origin,
        total_steps,
        kinship(inputs, lineage),
        yardstick,
        recipe_text(inputs.recipe),
    )


@dataclass(frozen=True)
class Turns:
    """Trains the runs of a sweep, one at a time. `began` is the `time.monotonic()` of the command's start."""

    shared: SharedStages
    listener: Listener | None
    callback: Callback | None
    began: float

    def take(self, member: Member, heading: str, pause_at: int | None, has_kin: bool) -> str | None:
        """Train a run to its end, or save and stop it after step `pause_at`. Return its error if it fails."""
        stop, failure = Stop(), None

        def adapt(context: "RunContext") -> "RunContext":
            journal = SharedJournal(context.directory, context.inputs, self.shared, _placement(context.inputs), has_kin)
            return replace(context, journal=journal, stop=stop)

        def after_step(step: Step) -> None:
            if self.callback:
                self.callback(step)
            if pause_at and pause_at <= step.step < step.total_steps:
                stop.request(_PAUSE)

        watcher = None
        try:
            with watching(self.listener, after_step) as watcher:
                watcher(heading)
                pins = stored_pins(member.directory)
                launch(member.recipe, lambda _: member.directory, watcher, pins, member.origin, None, adapt, self.began)
        except Exception as error:
            is_stop = isinstance(error, RunStoppedError)
            if not watcher or error is watcher.error or (is_stop and _PAUSE not in str(error)):
                raise
            if not is_stop:
                failure = masked(str(error)) if isinstance(error, PawlError) else brief(error)
                if self.listener:
                    self.listener(f"{member.name} has failed: {failure}")
        if stop.was_signalled:  # The run was ending anyway, but the signal is for the whole sweep.
            raise KeyboardInterrupt
        return failure


def _placement(inputs: Inputs) -> tuple[object, ...]:
    """Return the facts of a run's placement that may change the bits of a sample."""
    from pawl.infra.cluster.ray_cluster import cluster_hardware

    x = plan_placement(inputs.recipe, cluster_hardware(), inputs.algorithm.teacher_hosts)
    return x.on_gpu, x.threads, len(x.trainers), len(x.engines), x.trainer_samples, x.shares_weights
