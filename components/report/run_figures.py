"""All that the page shows of one run's files, with statements of what those files lack."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from pawl.components.config.derived import environments, ungraded_datasets
from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping, flatten
from pawl.components.errors import InputError
from pawl.components.metrics.sample_scores import correct_components
from pawl.components.recipe.load import typed_recipe
from pawl.components.report.curves import Line, clock, curves, stage_seconds
from pawl.components.report.groups import GroupReader
from pawl.components.report.lengths import reward_by_length
from pawl.components.report.passing import PassRule
from pawl.components.report.prompts import Prompts, never_solved, outcomes, pass_rates
from pawl.components.report.scan import Scan, scan
from pawl.components.report.tokens import find_speller
from pawl.components.runs.forks import as_ranges
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage

_DATA = "training data"
_EXAMPLES = 8  # The samples on which a tokenizer is tried.


@dataclass(frozen=True)
class Limits:
    """How much of one run the page holds. The defaults are for a page with that run alone."""

    points: int = 500  # Of each curve.
    mapped_prompts: int = 200
    unsolved_prompts: int = 1000
    training_bytes: int = 6_000_000
    held_out_bytes: int = 2_000_000

    def shared_by(self, runs: int) -> "Limits":
        """Return each run's part, so that a sweep's page is not much larger than one run's."""
        points, mapped = (max(4 * limit // max(runs, 4), 40) for limit in (self.points, self.mapped_prompts))
        unsolved = max(self.unsolved_prompts // runs, 40)
        return Limits(points, mapped, unsolved, self.training_bytes // runs, self.held_out_bytes // runs)


def run_figures(
    directory: RunDirectory, limits: Limits, solved: str | float | None = None, match: str | None = None
) -> dict[str, Any]:
    """Return a run's figures. `solved` replaces its rule for a pass, and `match` limits the browser's groups."""
    recipe, lineage = typed_recipe(stored_recipe(directory), str(directory.recipe_file)), directory.read_lineage()
    lines, reward_steps = directory.metrics.read(), [reward.from_step for reward in lineage.rewards] or [1]
    with_lists = {name for name, used in environments(recipe).items() if len(used.single_rewards()) > 1}
    rule = PassRule(correct_components(recipe), ungraded_datasets(recipe), with_lists, reward_steps[-1], solved)
    splits = {}
    for name, held_out in (("training", False), ("held_out", True)) if recipe.on_policy else ():
        found = scan(directory.rollouts_files(held_out), rule, match)
        if isinstance(solved, str) and not found.deciding and not np.isnan(found.rewards).all():
            problem = f"no sample in {directory.rollouts_file(0, held_out).parent} has a component named {solved}"
            raise InputError(problem, key="--solved", hint="Give a component of the reward, or a reward to reach.")
        if len(found.samples):
            budget = limits.held_out_bytes if held_out else limits.training_bytes
            splits[name] = _split_figures(directory, recipe, found, rule, limits, budget)
            splits[name]["gaps"] = list(_gaps(found, lines, lineage, held_out))
    return {
        "model": "/".join(Path(recipe.model.name).parts[-2:]),
        "algorithm": flatten(as_mapping(recipe))["algorithm.type"],
        "is_on_policy": bool(recipe.on_policy),
        "history": list(_history(lineage)),
        "reward_changes": reward_steps[1:],
        "curves": curves(lines, limits.points),
        "clock": clock(lines, limits.points),
        "stages": stage_seconds(lines),
        "splits": splits,
    }


def _split_figures(
    directory: RunDirectory, recipe: Recipe, found: Scan, rule: PassRule, limits: Limits, budget: int
) -> dict[str, Any]:
    prompts, judged = Prompts.of(found), int(found.samples["is_judged"].sum())
    examples = chain.from_iterable(islice(found.rows(group), 1) for group in range(len(found.groups))[:_EXAMPLES])
    speller = find_speller(directory, recipe.model, list(examples))
    masks_truncated = flatten(as_mapping(recipe)).get("algorithm.shaping.truncated", "train") != "train"
    sentence, is_definite = rule.describe(found.deciding, found.has_other_rewards)
    return {
        "samples": len(found.samples),
        "graded": int((~np.isnan(found.rewards)).sum()),
        "judged": judged,
        "groups": len(found.groups),
        "steps": [min(found.files), max(found.files)],
        "rule": sentence,
        "is_definite": is_definite,
        "has_tokens": speller is not None,
        "outcomes": outcomes(prompts),
        "pass_rates": pass_rates(prompts, limits.mapped_prompts) if judged else None,
        "unsolved": never_solved(prompts, limits.unsolved_prompts) if judged else None,
        "lengths": reward_by_length(found),
        "browser": GroupReader(prompts, rule, speller, masks_truncated).choose(budget),
    }


def _gaps(found: Scan, lines: Sequence[Line], lineage: Lineage, held_out: bool) -> Iterator[str]:
    """Describe the samples that the run made and that could not be read. Any of them may have solved a prompt."""
    counter = "validation/samples" if held_out else "train/generated_samples"  # The former counts groups.
    expected = {line["step"]: line for line in lines if counter in line}
    if missing := sorted(expected.keys() - found.files.keys()):
        steps = as_ranges(missing) if len(as_ranges(missing)) < 100 else f"from {missing[0]} to {missing[-1]}, in part,"
        yield f"The samples of step{'s' * (len(missing) > 1)} {steps} are no longer stored."
    if found.damaged_lines:
        yield f"Damaged lines could not be read: {found.damaged_lines:,}."
    data = (lineage.parent.hashes if lineage.inherited_steps and lineage.parent else lineage.hashes).get(_DATA)
    if data != lineage.hashes.get(_DATA) and not found.by_content:
        yield "The parent had other data, and its samples cannot be matched with a prompt that is now in another row."
    sizes = None if held_out else found.by_group(np.ones(len(found.samples)))
    stored = np.bincount(found.groups["step"], sizes, max(found.files) + 1)
    lacking = {step: expected[step][counter] - int(stored[step]) for step in expected.keys() & found.files.keys()}
    dropped = sum(count for step, count in lacking.items() if count > 0 and "train/kept_groups" in expected[step])
    if dropped and not held_out:
        yield f"Dynamic sampling dropped {dropped:,} samples, which are not stored, such as groups that all passed."
    elif not found.damaged_lines and (short := sorted(step for step, count in lacking.items() if count > 0)):
        yield f"Some files have fewer samples than their steps made, the first being that of step {short[0]}."


def _history(lineage: Lineage) -> Iterator[str]:
    """Describe the changes in a run after which its figures mean something else."""
    if (parent := lineage.parent) and parent.step:
        name = parent.run_dir.rstrip("/").rpartition("/")[2]
        yield f"It was forked from {name} after step {parent.step}, and its figures include those steps."
    for reward in lineage.rewards[1:]:
        yield f"The reward changed at step {reward.from_step}. Each sample has the grade that it was given then."
