"""Names a collapse or a likely gamed reward, from a run's metrics and a few of its samples.

Every rule compares the run's end with its own past, and needs a change that is both large and beyond the noise.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median
from typing import Literal

from pawl.components.config.schema import DiagnosisKind
from pawl.components.metrics.curves import Line, Stretch, rise
from pawl.components.metrics.sample_signs import StepSamples, has_best_length
from pawl.components.records import Row

Category = Literal["collapse", "gamed reward"]
_MEANS_CORRECT = re.compile(r"(^|[/_.])(acc|accuracy|correct|correctness|exact|right|solved)($|[/_])")
_LEVEL_STEPS, _TREND_STEPS = 5, 20  # The most steps that are averaged for a level, and for a noisy reward.
_LIKELY, _CLEAR, _CERTAIN = 2.0, 3.0, 4.0  # In standard errors.
_SHOWN_CHARACTERS = 120
_IF_INTENDED = " If the task wants that, set health.expected=[{}]."


@dataclass(frozen=True)
class Diagnosis:
    kind: DiagnosisKind
    category: Category
    message: str  # A sentence with the figures and their steps.
    sample: dict[str, str] | None = None  # The end of a `prompt`, and the start of its `completion`.

    @property
    def title(self) -> str:
        return "Collapse" if self.category == "collapse" else "Likely gamed reward"

    @property
    def example(self) -> str:
        """A sentence that quotes the sample with its control characters escaped, or nothing."""
        return "For example, {prompt!r} gave {completion!r}.".format_map(self.sample) if self.sample else ""


@dataclass(frozen=True)
class _Evidence:
    lines: Sequence[Line]
    training: Sequence[StepSamples]
    held_out: Sequence[StepSamples]
    correct_names: Collection[str]

    def curve(self, name: str) -> Stretch:
        return Stretch.of(self.lines, name)

    def latest(self, name: str, steps: int = 3) -> float | None:
        return curve[-steps:].mean if (curve := self.curve(name)) else None

    @property
    def reward_spread(self) -> float:
        """An estimate of a reward's standard deviation, from the usual range of a step's rewards."""
        ranges = [x for x in self.curve("train/reward_range").values if x]
        return median(ranges) / 3 if ranges else 1.0

    def reward_gain(self) -> tuple[Stretch, Stretch] | None:
        """Return the training reward at the start and the end, if it rose."""
        if len(curve := self.curve("train/reward")) < 3:
            return None
        start, end = curve.ends(_TREND_STEPS)
        return (start, end) if rise(start, end, self.reward_spread) >= _LIKELY else None

    def correctness(self, section: str) -> tuple[str, Stretch]:
        """Return the name and values of the component that means a correct answer, which are empty if none does."""
        prefix, recent = f"{section}/rewards/", [x for x in self.lines if f"{section}/reward" in x][-_TREND_STEPS:]
        names = sorted({name.removeprefix(prefix) for line in recent for name in line if name.startswith(prefix)})
        named = [x for x in names if x in self.correct_names] or [x for x in names if _MEANS_CORRECT.search(x)]
        return (named[0], self.curve(prefix + named[0])) if named else ("", Stretch())

    def held_out_score(self) -> tuple[str, Stretch, float | None]:
        """Return the truest held-out score: its name, its values, and its spread unless it is a share."""
        if accuracy := Stretch.of([x for x in self.lines if "validation/correct_samples" in x], "validation/accuracy"):
            return "accuracy", accuracy, None
        name, curve = self.correctness("validation")
        if curve:
            return name, curve, _spread_of(curve)
        return "reward", self.curve("validation/reward"), 1.5 * self.reward_spread

    def correctness_rose(self) -> bool:
        (_, training), (name, held_out, spread) = self.correctness("train"), self.held_out_score()
        if len(training) > 1 and rise(*training.ends(_TREND_STEPS), _spread_of(training)) >= _LIKELY:
            return True
        return name != "reward" and len(held_out) > 1 and rise(held_out[:1], held_out[-1:], spread) >= _LIKELY

    def example(self) -> dict[str, str] | None:
        """Return the latest training sample of median length."""
        rows = sorted(self.training[-1].rows if self.training else (), key=lambda row: len(row["completion"]))
        return _shown(rows[len(rows) // 2]) if rows else None


def diagnose_run(
    lines: Sequence[Line],
    training: Sequence[StepSamples] = (),
    held_out: Sequence[StepSamples] = (),
    correct_names: Collection[str] = (),
    expected: Collection[str] = (),
) -> list[Diagnosis]:
    """Return what is wrong with a run at its last step. `lines` are its metrics under one reward, oldest first.

    `training` and `held_out` hold samples of an early step and then of the latest. `correct_names` are the components
    that mean a correct answer. Without them, a component counts if it has a name such as `correct` or `acc`.
    `expected` are the kinds to leave out.
    """
    evidence = _Evidence(lines, [x for x in training if x.rows], [x for x in held_out if x.rows], correct_names)
    return [found for rule in _RULES for found in rule(evidence) if found.kind not in expected]


def _entropy_explosion(run: _Evidence) -> Iterator[Diagnosis]:
    if len(curve := run.curve("train/entropy")) < 2:
        return
    start, end = curve.ends(_LEVEL_STEPS)
    # One rambling sample can lift a step's entropy, so a single step counts only if most of its samples rambled.
    is_sudden = (run.latest("train/truncation_rate", 1) or 0) >= 0.5 and curve.values[-1] >= start.mean + 2
    end = curve[-1:] if is_sudden else curve[-max(len(end), 2) :]
    low = min(curve.before(end), key=lambda some: some.mean, default=start)
    margin = 3.0 if run.reward_gain() and run.correctness_rose() else 1.0  # A policy that learns may explore more.
    if min(end.values) >= max(2 * low.mean, low.mean + margin, start.mean + 0.5):
        message = f"Entropy blew up, from {low} to {end}, so the samples are close to noise. Lower the learning rate."
        yield Diagnosis("entropy_explosion", "collapse", message, run.example())


def _entropy_collapse(run: _Evidence) -> Iterator[Diagnosis]:
    if len(curve := run.curve("train/entropy")) < 4:
        return
    start = curve.ends(_LEVEL_STEPS)[0]
    steps = len(list(takewhile(lambda x: x < min(0.1, start.mean / 10), reversed(curve.values[-_TREND_STEPS:]))))
    if not steps or (run.latest("train/groups/mixed", min(steps, 3)) or 0) > 0.1:
        return
    # A policy that has solved its task is rightly certain. Below 0, a reward does not say which answers are wrong.
    (_, correct), (name, held_out, _) = run.correctness("train"), run.held_out_score()
    if correct and max(correct.values) <= 1:
        wrong = 1 - correct[-steps:].mean
    elif min(run.curve("train/reward").values, default=-1) >= 0:
        wrong = run.latest("train/groups/all_wrong", steps) or 0
    else:
        return
    least = 0.9 if steps < 3 else 0.4 if steps < 10 else 0.3  # A few steps may have drawn hard prompts.
    accuracy = held_out.values[-1] if name == "accuracy" else 0
    has_learnt = (wrong < 0.5 or accuracy > 0.5) and (run.reward_gain() or run.correctness_rose())
    if wrong >= least and accuracy <= 0.75 and not has_learnt:
        message = (
            f"Entropy vanished, from {start} to {curve[-min(steps, 3) :]}, while {wrong:.0%} of the answers are wrong. "
            "A prompt's samples no longer differ, so nothing more is learnt."
        )
        yield Diagnosis("entropy_collapse", "collapse", message, run.example())


def _truncation(run: _Evidence) -> Iterator[Diagnosis]:
    if len(curve := run.curve("train/truncation_rate")) < 2:
        return
    start, end = curve.ends(_LEVEL_STEPS)
    low = start if end.mean - start.mean >= 0.4 else min(curve.before(end), key=lambda some: some.mean)
    is_harmless = low is not start and run.reward_gain() and not _reward_fall(run)  # It was as common at the start.
    if end.mean >= 0.7 and end.mean - low.mean >= 0.4 and rise(low, end) >= _CLEAR and not is_harmless:
        message = f"Truncation took over: the share of completions cut off at the limit rose from {low} to {end}."
        yield Diagnosis("truncation", "collapse", message, run.example())


def _same_output(run: _Evidence) -> Iterator[Diagnosis]:
    # A step may draw a few prompts that happen to share their answer, so it needs more of them to go by.
    for name, steps, fewest_if_right in (("held-out", run.held_out, 6), ("training", run.training, 12)):
        if len(steps) < 2 or (last := steps[-1]).prompts < 4:
            continue
        same = last.commonest()
        if name == "held-out" and len(same) <= 0.6 * len(last.rows) and last.step == run.lines[-1]["step"]:
            return
        before, now = (Stretch([x.step], [len(x.commonest()) / len(x.rows)], [len(x.rows)]) for x in (steps[0], last))
        if now.mean < 0.8 or before.mean > 0.6 or rise(before, now) < 2.4:
            continue
        graded = StepSamples(last.step, same).graded
        best = max((row["reward"] for some in (*run.training, *run.held_out) for row in some.graded), default=0)
        wrong = sum(row.get("correct") is False or row["reward"] <= 0 or row["reward"] < best / 2 for row in graded)
        message = (
            f"One output answers every prompt: {len(same)} of {len(last.rows)} {name} samples of step {last.step} are "
            f"the same text, against {before.mean:.0%} at step {steps[0].step}."
        )
        if wrong >= len(graded) / 4:
            yield Diagnosis("same_output", "collapse", message, _shown(same[0]))
            return
        if last.prompts >= fewest_if_right and (now.mean == 1 or len({row["reward"] for row in graded}) > 1):
            message += " It is rewarded, so the reward may not check the answer against the prompt."
            message += _IF_INTENDED.format("same_output")
            yield Diagnosis("same_output", "gamed reward", message, _shown(same[0]))
            return


def _reward_fall(run: _Evidence) -> tuple[Stretch, Stretch] | None:
    """Return the training reward at its peak and at the end, if it has lost half of its height."""
    if len(curve := run.curve("train/reward")) < 3:
        return None
    end = curve.ends(_LEVEL_STEPS)[1]
    peak = max(curve.before(end), key=lambda some: some.mean)
    is_large = peak.mean - end.mean >= max(abs(peak.mean), run.reward_spread) / 2
    return (peak, end) if is_large and rise(peak, end, 1.5 * run.reward_spread) <= -_CERTAIN else None


def _falling_scores(run: _Evidence) -> Iterator[Diagnosis]:
    """Judge a fall of the held-out score: it is gaming if the reward rose meanwhile, and otherwise a collapse."""
    (name, curve, spread), gain, fall = run.held_out_score(), run.reward_gain(), _reward_fall(run)
    best, last = max(curve.before(curve[-1:]) if curve else (), key=lambda some: some.mean, default=None), curve[-1:]
    has_fallen = best and rise(best, last, spread) <= -(_CLEAR if len(curve) > 2 else 2.5)
    if best and has_fallen and gain and not fall and best.mean - last.mean >= 0.2 * abs(best.mean):
        message = f"The reward rose from {gain[0]} to {gain[1]}, while the held-out {name} fell from {best} to {last}."
        yield Diagnosis("held_out_fell", "gamed reward", message, run.example())
    elif best and has_fallen and best.mean - last.mean >= abs(best.mean) / 2:
        yield Diagnosis("score_collapse", "collapse", f"The held-out {name} fell from {best} to {last}.", run.example())
    elif fall:  # Harder prompts lower the reward too, as under a curriculum. Then the held-out score keeps up.
        keeps_up = best and last.steps[0] >= fall[1].steps[0] and last.mean > 0 and last.mean >= 0.9 * best.mean
        if not keeps_up and not any("curriculum/" in key for key in run.lines[-1]):
            message = f"The reward fell from {fall[0]} to {fall[1]}."
            yield Diagnosis("score_collapse", "collapse", message, run.example())


def _reward_without_correctness(run: _Evidence) -> Iterator[Diagnosis]:
    (name, curve), gain = run.correctness("train"), run.reward_gain()
    if not gain or len(curve) < 3:
        return
    start, end = curve.ends(_TREND_STEPS)
    change = rise(start, end, _spread_of(curve))
    # A format is often learnt first. That is no fault while the samples still differ, so that more can be learnt.
    is_stuck = len(curve) >= 6 and end.mean <= 0.25 and change < 1 and (run.latest("train/groups/mixed") or 0) <= 0.25
    if (has_fallen := change <= -_LIKELY and end.mean <= 0.8 * start.mean) or is_stuck:
        moved = "fell" if has_fallen else "went only"
        message = f"The reward rose from {gain[0]} to {gain[1]}, while `{name}` {moved} from {start} to {end}."
        yield Diagnosis("correct_fell", "gamed reward", message, run.example())


def _reward_follows_length(run: _Evidence) -> Iterator[Diagnosis]:
    gain, lengths = run.reward_gain(), run.curve("train/mean_gen_tokens_per_sample")
    found = [(x, some.step) for some in run.training if (x := some.length_correlation()) is not None]
    if not (gain and lengths and found) or run.correctness_rose() or has_best_length(run.training):
        return
    (start, end), (correlation, step) = lengths.ends(_TREND_STEPS), found[0]
    grew, shrank = end.mean >= 1.25 * start.mean, end.mean <= start.mean / 1.5
    if (grew and correlation >= 0.9) or (shrank and correlation <= -0.9):
        message = (
            f"The reward follows length: their rank correlation is {correlation:.2f} at step {step}. The reward rose "
            f"from {gain[0]} to {gain[1]} as the mean length went from {start} to {end} tokens."
        ) + _IF_INTENDED.format("reward_follows_length")
        yield Diagnosis("reward_follows_length", "gamed reward", message, run.example())


def _divergence(run: _Evidence) -> Iterator[Diagnosis]:
    """Judge what offline algorithms and distillation minimise. A policy-gradient loss has no such meaning."""
    name = "teacher_gap" if run.curve("train/entropy") else "loss"
    if len(curve := run.curve(f"train/{name}")) < 3:
        return
    start = curve.ends(_LEVEL_STEPS)[0]
    end = curve[-max(len(start), 2) :]
    if min(end.values) >= max(1.5 * max(start.values), max(start.values) + 1):
        message = f"The {name.replace('_', ' ')} diverged, from {start} to {end}. Lower the learning rate."
        yield Diagnosis("divergence", "collapse", message)


def _spread_of(curve: Stretch) -> float | None:
    """Return None for values that may be shares, and otherwise a generous standard deviation."""
    return None if min(curve.values) >= 0 and max(curve.values) <= 1 else max(map(abs, curve.values))


def _shown(row: Row) -> dict[str, str]:
    return {"prompt": row["prompt"][-_SHOWN_CHARACTERS:], "completion": row["completion"][:_SHOWN_CHARACTERS]}


_RULES: tuple[Callable[[_Evidence], Iterator[Diagnosis]], ...] = (
    _entropy_explosion,
    _entropy_collapse,
    _truncation,
    _same_output,
    _falling_scores,
    _reward_without_correctness,
    _reward_follows_length,
    _divergence,
)
