"""Comparing a stored step of a run with a replay of that step, exactly or within a tolerance."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pawl.components.config.derived import single_rewards
from pawl.components.config.schema import Recipe
from pawl.components.records import ADVANTAGES, samples_of
from pawl.components.rewards.settings import ScorerSettings
from pawl.components.storage.logs import Lines
from pawl.components.storage.run_directory import RunDirectory

Findings = dict[str, str | None]  # For each thing compared: None if it agrees, or else details, which may be "".

_STATE = "weights and optimiser state"
# Rounding can move these far: they depend on the packing, on a threshold or on a single token.
_UNSTEADY = (
    *("computed_samples", "computed_tokens", "accuracy", "clipped_share", "filtered_share", "is_oob_ratio"),
    *("probs_ratio_min", "probs_ratio_max", "max_seq_mult_prob_error", "critic/vf_clipfrac", "critic/explained_var"),
    "router_mismatch",
)
_ROUNDING = 2.0**-23  # The relative precision of a float32 weight. A small learning rate moves it by little more.


@dataclass(frozen=True)
class ZeroSignalUpdates:
    """The updates that a run with a KL penalty makes before any of its rewards differ.

    Policy and reference still agree then, so the gradient is nothing but rounding. Adam has seen no larger gradient
    and makes a whole step of it, in a direction that other arithmetic does not repeat.
    """

    rate: float = 0.0  # The sum of the updates' learning rates, which is about how far they move a weight.
    are_all: bool = False  # Whether the run has had only such updates.


def zero_signal_updates(recipe: Recipe, directory: RunDirectory, steps: range) -> ZeroSignalUpdates:
    """Find the updates without a reward signal among these steps, which must be in the journal."""
    if not recipe.on_policy or not recipe.on_policy.kl_coef or recipe.teachers or recipe.critic:
        return ZeroSignalUpdates()
    earlier = directory.metrics.through(steps[0] - 1)
    if any(line.get("train/advantages/max") or line.get("train/advantages/min") for line in earlier):
        return ZeroSignalUpdates()
    rate = 0.0
    for record in filter(None, map(directory.journal.trained, steps)):
        samples = samples_of(directory.journal.read(record.trained.batch, with_routes=False))
        with_signal = {sample.id for sample in samples if sample.weight and sample.columns[ADVANTAGES].any()}
        for update in record.updates:
            if not with_signal.isdisjoint(update.sample_ids):
                return ZeroSignalUpdates(rate)
            rate += update.rates["policy"]
    return ZeroSignalUpdates(rate, are_all=True)


@dataclass(frozen=True)
class Tolerance:
    """The largest differences that are accepted between a step and its replay under other arithmetic."""

    metrics: float  # For a metric or an advantage, as a fraction of its size or of 1, whichever is larger.
    rewards: float  # The same for a reward.
    weights: float  # For the distance between the weights, as a fraction of how far training moved them.
    optimiser: float  # For the distance between the optimiser states, as a fraction of their size.
    zero_signal: ZeroSignalUpdates  # These updates widen the limits for the weights and the optimiser.

    @classmethod
    def of(cls, recipe: Recipe, zero_signal: ZeroSignalUpdates) -> "Tolerance":
        """Choose a recipe's limits. The weights get the widest, as Adam gives even a tiny gradient a whole step."""
        scorers = [used for used in single_rewards(recipe) if isinstance(used, ScorerSettings)]
        precisions = {recipe.model.precision, *(scorer.precision for scorer in scorers)}
        precisions |= {teacher.precision for teacher in recipe.teachers if teacher.precision}
        metrics, weights, optimiser = (1e-3, 0.02, 0.01) if precisions == {"float32"} else (0.1, 0.75, 0.25)
        return cls(metrics, metrics if scorers else 1e-9, weights, optimiser, zero_signal)

    def as_json(self) -> dict[str, Any]:
        """Return the `tolerance` of `pawl verify --json`."""
        blind = {"rate": self.zero_signal.rate, "are_all": self.zero_signal.are_all}
        state = {"weights": self.weights, "optimiser": self.optimiser}
        return {"figures": self.metrics, "rewards": self.rewards, **state, "blind": blind}


def compare_exactly(stored: RunDirectory, replay: RunDirectory, step: int) -> Findings:
    theirs, ours = _results(stored, step), _results(replay, step)
    return {name: None if value == ours.get(name) else "" for name, value in theirs.items()}


def compare_within(stored: RunDirectory, replay: RunDirectory, step: int, start: int, tolerance: Tolerance) -> Findings:
    """Compare within the tolerance. `replay` was trained on the stored samples from its checkpoint of `start`."""
    found = {"metrics": _metric_differences(_metrics(stored, step), _metrics(replay, step), tolerance)}
    if stored.rollouts_file(step).exists():
        found["rollouts"] = _rollout_differences(stored.rollouts_file(step), replay.rollouts_file(step), tolerance)
    if step in stored.checkpoints.steps():
        folders = stored.checkpoints.path(step), replay.checkpoints.path(step), replay.checkpoints.path(start)
        found[_STATE] = _state_differences(*folders, tolerance)
    return {name: next(differences, None) for name, differences in found.items()}


def _results(directory: RunDirectory, step: int) -> dict[str, Any]:
    results: dict[str, Any] = {"metrics": _metrics(directory, step)}
    if directory.rollouts_file(step).exists():
        results["rollouts"] = directory.rollouts_file(step).read_bytes()
    if step in directory.checkpoints.steps():
        results[_STATE] = directory.checkpoints.manifest(step).files
    return results


def _metrics(directory: RunDirectory, step: int) -> dict[str, float | None]:
    return {name: value for name, value in directory.metrics.through(step)[-1].items() if name.startswith("train/")}


def _is_near(stored: Any, replay: Any, fraction: float) -> bool:
    """Return whether two JSON values agree. Only floats may differ, by at most this fraction."""
    if isinstance(stored, dict) and isinstance(replay, dict):
        return stored.keys() == replay.keys() and all(_is_near(x, replay[name], fraction) for name, x in stored.items())
    if isinstance(stored, float) and isinstance(replay, int | float):
        return math.isclose(stored, replay, rel_tol=fraction, abs_tol=fraction)
    return bool(stored == replay)


def _metric_differences(stored: dict[str, Any], replay: dict[str, Any], tolerance: Tolerance) -> Iterator[str]:
    for name, value in stored.items():
        short = name.removeprefix("train/")
        of_rewards = short in ("reward", "reward_range") or short.startswith("rewards/")
        fraction = 1e-15 if short.endswith("lr") else tolerance.rewards if of_rewards else tolerance.metrics
        if short not in _UNSTEADY and not _is_near(value, replay.get(name), fraction):
            yield f"{name} was {value} and is now {replay.get(name)}"


def _rollout_differences(stored: Path, replay: Path, tolerance: Tolerance) -> Iterator[str]:
    theirs, ours = Lines(stored).read(), Lines(replay).read()
    if len(theirs) != len(ours):
        yield f"there were {len(theirs)} samples and now there are {len(ours)}"
    allowed = {"reward": tolerance.rewards, "components": tolerance.rewards, "advantage": tolerance.metrics}
    for their_row, our_row in zip(theirs, ours, strict=False):
        for name, value in their_row.items():
            if not _is_near(value, our_row.get(name), allowed.get(name, 0.0)):
                yield f"sample {their_row['id']} differs in its {name}"


@dataclass
class _Magnitude:
    """The Euclidean norm and the largest element of many tensors, taken as one vector."""

    norm: float = 0.0
    peak: float = 0.0
    count: int = 0

    def add(self, values: Any) -> None:
        if values.numel():
            norm, peak = values.double().norm().item(), values.abs().max().item()
            self.norm = math.hypot(self.norm, math.inf if math.isnan(norm) else norm)
            self.peak = max(self.peak, math.inf if math.isnan(peak) else peak)
            self.count += values.numel()


def _state_differences(stored: Path, replay: Path, start: Path, tolerance: Tolerance) -> Iterator[str]:
    """Compare the policy's checkpoint, and the subfolder of a separate critic model if there is one."""
    for folder in sorted({index.parent.relative_to(replay) for index in replay.rglob("state-*.json")}):
        owner = f"the {folder.name}'s" if folder.name else "the"
        for difference in _model_differences(stored / folder, replay / folder, start / folder, tolerance):
            yield f"{owner} {difference}"


def _model_differences(stored: Path, replay: Path, start: Path, tolerance: Tolerance) -> Iterator[str]:
    """Compare each kind of tensor as one vector, since a tensor whose true gradient is 0 holds only rounding."""
    from pawl.components.trainers.snapshot import WEIGHTS, StoredSnapshot  # Imports torch.

    theirs, ours, first = StoredSnapshot(stored), StoredSnapshot(replay), StoredSnapshot(start)
    gaps, scales = defaultdict[str, _Magnitude](_Magnitude), defaultdict[str, _Magnitude](_Magnitude)
    weights = _Magnitude()
    for name in sorted(theirs.shapes.keys() | ours.shapes.keys()):
        role, kind = name.partition("/")[0], name.rpartition("/")[2]
        if name == f"{role}/rest":  # The optimiser's settings, as text.
            continue
        if theirs.shapes.get(name) != ours.shapes.get(name):
            yield f"tensor {name} had the shape {theirs.shapes.get(name)} and now has {ours.shapes.get(name)}"
            return
        # The scale comes from the replay alone, so that the checkpoint under test cannot widen its own tolerance.
        values, group = ours.read(name), WEIGHTS if role == WEIGHTS else f"{role} optimiser's {kind} values"
        gaps[group].add(theirs.read(name) - values)
        scales[group].add(values - first.read(name) if role == WEIGHTS else values)
        if role == WEIGHTS:
            weights.add(values)
    for group, gap in sorted(gaps.items(), key=lambda item: item[0] != WEIGHTS):
        fraction, slack = tolerance.optimiser, _Magnitude()
        if group == WEIGHTS:
            fraction, drift = tolerance.weights, tolerance.zero_signal.rate
            slack.norm = _ROUNDING * weights.norm + 1.5 * drift * math.sqrt(weights.count)
            slack.peak = _ROUNDING * weights.peak + 3 * drift
        elif group.endswith(" step values"):  # Counts of updates.
            fraction = 0.0
        elif tolerance.zero_signal.are_all:
            continue
        # Among a billion numbers one wrong one is lost in the norm. Rounding can at most reverse its updates.
        if gap.peak > (limit := 3 * scales[group].peak + slack.peak):
            yield f"{group} differ by {gap.peak:.3g} in one place, and the limit is {limit:.3g}"
        if gap.norm > (limit := fraction * scales[group].norm + slack.norm):
            yield f"{group} are {gap.norm:.3g} apart, and the limit is {limit:.3g}"
