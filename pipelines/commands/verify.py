"""`pawl verify`: check a run's files against their hashes, and that a replayed step gives the same result."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.core import callables
from pawl.components.core.handles import STAGES, Listener
from pawl.components.core.pins import pinned
from pawl.components.engines.capabilities import sampling_is_deterministic
from pawl.components.errors import InputError
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.runs.forks import as_ranges, checkpoint_before, create_fork, forkable_steps
from pawl.components.runs.inputs import Inputs, open_inputs
from pawl.components.runs.lineage import describe_lineage, differences, reward_changes
from pawl.components.runs.stored_recipes import stored_pins, stored_recipe
from pawl.components.runs.verification import arithmetic
from pawl.components.runs.verification.comparison import (
    Findings,
    Tolerance,
    compare_exactly,
    compare_within,
    zero_signal_updates,
)
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.environment import prepare_environment
from pawl.infra.remote.dvc_data import read_repository
from pawl.pipelines.commands.fork import forked_recipe
from pawl.pipelines.launch.launcher import launch

_FOR_A_TRIAL = ("validation.max_rows=1", "checkpoint={}", "logging={}")


def verify(
    run_dir: str | os.PathLike[str],
    *overrides: Override,
    step: int | None = None,
    replay: bool = True,
    listener: Listener = lambda event: None,
) -> dict[str, Any]:
    """Verify a run. Return the `faults` found and what was `compared` in the `replayed_step`.

    The `check` is `exact` under the arithmetic that computed the step. Otherwise it is `tolerance`, and the result
    also has the `reason` and the `tolerance`. If that needs samples that were pruned, it is None, with a `reason`.
    `overrides` say where inputs have moved.
    """
    directory, texts = RunDirectory.existing(Path(run_dir)), override_texts(overrides)
    prepare_environment()
    with directory.owned():
        errors = [*_file_errors(directory), *_input_errors(directory, texts, replay, listener)]
        result: dict[str, Any] = {"faults": errors, "replayed_step": None, "compared": [], "check": None}
        if replay and not errors and directory.metrics.last_step() > 0:
            chosen = _chosen_step(directory, step)
            listener(f"The files match their hashes. Doing step {chosen} again.")
            findings, kind = _replay(directory, chosen, texts, listener)
            if step is not None and not findings:
                raise InputError(f"Step {step} of {directory.path} cannot be done again, because {kind['reason']}.")
            for name, detail in findings.items():
                if detail is not None:
                    errors.append(f"step {chosen} gives other {name} now" + (f": {detail}" if detail else ""))
            result |= {"replayed_step": chosen if findings else None, "compared": list(findings), **kind}
    return result


def _file_errors(directory: RunDirectory) -> Iterator[str]:
    yield from directory.checksums.find_errors()
    yield from directory.pass_rates.find_errors()
    yield from filter(None, map(directory.checkpoints.find_error, directory.checkpoints.steps()))
    for step in directory.journal.steps():
        yield from dict.fromkeys(error for _, error in directory.journal.find_errors(step))
        yield from dict.fromkeys(error for _, error in directory.image_errors(step))


def _input_errors(directory: RunDirectory, overrides: tuple[str, ...], replay: bool, note: Listener) -> Iterator[str]:
    try:
        recipe = forked_recipe(stored_recipe(directory), overrides)
    except InputError as error:
        yield f"its inputs cannot be opened: {error}"
        return
    has_code = not callables.absent_from(recipe)
    if not has_code and replay:
        raise InputError(
            f"{directory.path} was given code as a Python object, which is needed to do a step again",
            hint="Check the rest with --no-replay. Or call pipelines.verify from Python, and pass the callable again "
            "in a dict of overrides, such as {'environment.function': score}.",
        )
    if callables.absent_from([source.transform for source in recipe.data.sources().values()]):
        note("A transform was given from Python and is not here, so only the run's own files are checked.")
        return
    try:
        with pinned(stored_pins(directory)):
            inputs = open_inputs(recipe, read_repository, loads_code=has_code)
    except InputError as error:
        yield f"its inputs cannot be opened: {error}"
        return
    stored, current = directory.read_lineage(), describe_lineage(inputs)
    if not has_code:
        note("The run was given code from Python that is not here, so no code is compared with its hash.")
        stored = replace(stored, hashes={name: x for name, x in stored.hashes.items() if not name.endswith(" code")})
        current = replace(current, rewards=(replace(current.rewards[-1], sha256=stored.rewards[-1].sha256),))
    yield from differences(stored, current)
    if stored.validation_data != current.validation_data:
        yield "the validation data differs"
    if stored.rewards[-1].sha256 != current.rewards[-1].sha256:
        yield "the reward code differs"
    elif changes := reward_changes(stored.rewards[-1], current.rewards[-1]):
        yield f"the reward differs: {'; '.join(changes)}"


def _chosen_step(directory: RunDirectory, wanted: int | None) -> int:
    """Return the step to replay: by default the newest with a checkpoint, so that weights can be compared too."""
    lineage, last = directory.read_lineage(), directory.metrics.last_step()
    # Earlier steps had another decay, another rule for failed gradings, another reward or another recipe.
    changes = lineage.schedule_from_step, lineage.on_error_from_step, lineage.rewards[-1].from_step
    first = max(*changes, lineage.inherited_steps + 1)
    possible = [step + 1 for step in forkable_steps(directory) if first <= step + 1 <= last]
    if not possible or (wanted is not None and wanted not in possible):
        listed = as_ranges(possible) or "none, so use --no-replay"
        raise InputError(f"The steps of {directory.path} that can be done again: {listed}.")
    return wanted or max(possible, key=lambda step: (step in directory.checkpoints.steps(), step))


def _replay(
    directory: RunDirectory, step: int, overrides: tuple[str, ...], listener: Listener
) -> tuple[Findings, dict[str, Any]]:
    """Replay a step. Return the findings, and the keys of the result that say which kind of check was made."""
    recipe = forked_recipe(stored_recipe(directory), [*overrides, *_FOR_A_TRIAL, f"checkpoint.every={step}"])
    start = checkpoint_before(directory, step - 1)
    steps, lacks_samples = range(start + 1, step + 1), recipe.on_policy and not directory.journal.trained(step)
    pruned = f"the samples of step {step} have been pruned from the journal, and sampling would not repeat them"
    if lacks_samples and not sampling_is_deterministic(recipe):
        return {}, {"reason": pruned}
    why_inexact = partial(arithmetic.why_inexact, directory.read_lineage().arithmetic, steps)
    if not (reason := why_inexact(arithmetic.software())):
        # Only a worker can tell which hardware it has, so the rest of the arithmetic is known after the trial.
        with _trial(directory, step, recipe, exact=True) as again:
            if not (reason := why_inexact(again.read_lineage().arithmetic[-1].arithmetic or {})):
                return compare_exactly(directory, again, step), {"check": "exact"}
    if lacks_samples:
        return {}, {"reason": f"{pruned}: {reason}"}
    listener(f"The same bits cannot be expected, because {reason}. Training on the step's stored samples.")
    with _trial(directory, step, recipe, exact=False) as again:
        tolerance = Tolerance.of(recipe, zero_signal_updates(recipe, again, steps))
        findings = compare_within(directory, again, step, start, tolerance)
    return findings, {"check": "tolerance", "reason": reason, "tolerance": tolerance.as_json()}


@contextmanager
def _trial(directory: RunDirectory, step: int, recipe: Recipe, exact: bool) -> Iterator[RunDirectory]:
    """Yield a temporary fork that has trained the step again."""
    # Unless sampling repeats bit for bit, new samples would prove nothing.
    keeps_samples = recipe.on_policy and not (exact and sampling_is_deterministic(recipe))
    with tempfile.TemporaryDirectory(prefix=".verifying-", dir=directory.path) as scratch:
        path = Path(scratch, f"verify-{directory.path.name}")

        def create(inputs: Inputs) -> RunDirectory:
            trial = create_fork(directory, step - 1, inputs, path, "score" if keeps_samples else STAGES[0])
            # The tolerance is relative to how far the weights moved, so it needs the weights before step 1 too.
            trial.update_state(saves_step_0=not exact and step in directory.checkpoints.steps())
            return trial

        yield launch(recipe, create, lambda _: None, stored_pins(directory), trial_of=step)
