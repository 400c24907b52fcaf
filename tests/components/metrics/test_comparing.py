"""Held-out metrics, verdicts and best checkpoints, when gradings fail or the reward changes."""

import numpy as np
import pytest
from scipy import stats

from pawl.cli.commands.evaluate import evaluation_report
from pawl.cli.run_summary import status_lines
from pawl.components.config.schema import CheckpointSettings
from pawl.components.core import files
from pawl.components.metrics.evaluation import permutation_p_value
from pawl.components.metrics.model_comparison import Results, judge, side_by_side
from pawl.components.metrics.sample_scores import score_groups, with_display_names
from pawl.components.metrics.summary import summarise_validation, validation_rows
from pawl.components.records import Grade, Group, Prompt, Sample
from pawl.components.rewards.failures import settle_group
from pawl.components.runs.retention import best_steps
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage, RewardVersion, ValidationBasis
from pawl.pipelines.commands.status import before_and_after, status

OUTAGE, BROKE, DECLINED = Grade(error="status 429", transient=True), Grade(error="ValueError"), Grade(applies=False)


def groups_of(rows, on_error="lowest"):
    """A row is a reward, a grade, or a list of them."""
    groups = []
    for index, row in enumerate(rows):
        grades = [x if isinstance(x, Grade) else Grade(x) for x in (row if isinstance(row, list) else [row])]
        samples = [Sample(f"{index}-{n}", index, np.arange(2), np.array([False, True])) for n in range(len(grades))]
        group = Group(Prompt(index, index, f"prompt {index}", {}, (0,), "validation"), tuple(samples))
        notes = settle_group(group, grades, on_error)
        groups.append(Group(group.prompt, tuple(x.annotated(notes[x.id]) for x in samples)))
    return groups


def shown(rows, correct=None, on_error="lowest"):
    metrics = summarise_validation(groups_of(rows, on_error), {"validation": correct} if correct else {}).metrics
    return {name.removeprefix("validation/"): value for name, value in with_display_names(metrics).items()}


def results(rows, correct=None):
    groups, names = groups_of(rows), {"validation": correct} if correct else {}
    scores = score_groups(groups, names)
    return Results(summarise_validation(groups, names).metrics, [], sample_scores=scores, votes=list(map(str, scores)))


def parts(right, form):
    return Grade(2 * right + 0.5 * form, {"right": 2 * right, "form": 0.5 * form})


@pytest.mark.parametrize("on_error", ["lowest", "exclude", "zero"])
def test_a_transient_error_is_no_zero(on_error):
    found = shown([1, OUTAGE, 1, OUTAGE, DECLINED], on_error=on_error)
    assert found.items() >= {"accuracy": 1, "reward": 1, "samples": 5, "graded_rows": 2, "grader_errors": 2}.items()


def test_a_sample_that_breaks_the_grader_is_wrong_and_has_the_lowest_reward():
    assert shown([1, BROKE])["accuracy"] == 0.5
    assert shown([-1, -3, BROKE])["reward"] == pytest.approx(-7 / 3)
    assert shown([[parts(1, 0), parts(1, 1), BROKE]], "right")["accuracy"] == pytest.approx(2 / 3)


def test_only_a_share_of_correct_answers_is_called_accuracy():
    rows = [parts(1, 1), parts(0, 1), parts(0, 1), parts(0, 0)]
    assert "accuracy" not in shown(rows) | shown([Grade(1, {"right": 0, "form": 1})]) | shown([0.5, 1])
    assert shown(rows, "right").items() >= {"accuracy": 0.25, "pass_k": 0.25, "reward": 0.875}.items()
    assert shown([Grade(-1, logged={"acc": 0}), Grade(0.5, logged={"acc": 1})])["accuracy"] == 0.5
    assert summarise_validation(groups_of(rows)).metrics["validation/accuracy"] == 0.875  # Programs read this.


def test_pass_at_k_and_the_majority_count_correct_answers_and_not_format():
    rows = [[parts(1, 1), parts(0, 1)], [parts(0, 1), parts(0, 1)], [parts(1, 0), OUTAGE]]
    found = side_by_side([results(rows, "right")], 2)
    assert [found[f"validation/{name}"] for name in ("pass@1", "pass@2", "majority@2")] == [0.5, 0.5, 0.5]
    unnamed = evaluation_report(side_by_side([results(rows)], 2), ["model"])
    assert "pass@" not in unnamed and "accuracy (" not in unnamed and "environment.correct" in unnamed


def test_two_models_are_set_side_by_side_on_the_rows_graded_for_both():
    found = side_by_side([results([1, 0, OUTAGE, 1, 1]), results([OUTAGE, 0, 0, 1, 0])], 1)
    assert [found[f"{x}/accuracy"] for x in ("validation", "against")] == pytest.approx([2 / 3, 1 / 3])
    assert (found["difference/accuracy/samples"], found["difference/accuracy/rows_higher"]) == (3, 1)
    printed = evaluation_report(found, ["a", "b"])
    assert "rows graded for both" in printed and "within the noise" in printed


@pytest.mark.parametrize(("size", "tolerance"), [(9, 1e-12), (60, 0.02)])
def test_the_permutation_test_is_scipy_s(size, tolerance):
    values = np.random.default_rng(1).normal(0.2, 1, size).round(1)
    expected = stats.permutation_test((values,), np.mean, permutation_type="samples", n_resamples=50_000, rng=0)
    assert permutation_p_value(values.tolist()) == pytest.approx(expected.pvalue, abs=tolerance)


@pytest.mark.parametrize(
    ("candidate", "current", "outcome"),
    [
        ([1] * 20, [1] * 10 + [0] * 10, "better"),
        ([1] * 20, [1] * 19 + [0], "not better"),
        ([1] * 6 + [0] * 4, [0] * 6 + [1] * 4, "not better"),
        ([0.51] * 20 + [0] * 2, [0.5] * 20 + [1] * 2, "not better"),  # Higher on most rows, and lower on average.
        ([1] * 20, [1] * 10 + [OUTAGE] * 10, "undecided"),
        ([1] * 20, [1] * 10 + [BROKE] * 10, "undecided"),
        ([1] * 10 + [OUTAGE] * 10, [1] * 10 + [0] * 10, "undecided"),
        ([1] * 8 + [OUTAGE] * 30, [0] * 8 + [1] * 30, "undecided"),
        ([1] * 8 + [BROKE] * 30, [0] * 8 + [1] * 30, "undecided"),
        ([1] * 40 + [OUTAGE], [0] * 41, "better"),
        ([0] * 40 + [OUTAGE], [1] * 41, "not better"),
        ([1] * 5 + [DECLINED], [1] * 5 + [DECLINED], "not better"),
    ],
)
def test_a_model_wins_only_beyond_the_noise_and_the_failed_gradings(candidate, current, outcome):
    assert judge(results(candidate).sample_scores, results(current).sample_scores).outcome == outcome


def run_with(folder, validations, rewards_from=(1,)):
    directory = RunDirectory(folder)
    rewards = tuple(RewardVersion(step, f"f{step}", "") for step in rewards_from)
    directory.write_lineage(Lineage(rewards=rewards, settings={"mode": "train"}))
    for step, rows in validations.items():
        files.write_lines(directory.rollouts_file(step, held_out=True), validation_rows(groups_of(rows), {}, ()))
        directory.metrics.append(step, summarise_validation(groups_of(rows)).metrics)
    return directory


@pytest.mark.parametrize(
    ("validations", "best"),
    [
        ({1: [1, 1, OUTAGE, OUTAGE], 2: [1, 0, 1, 1]}, 1),
        ({1: [1, 1, 0, 1, 1, 0], 2: [1, 1, OUTAGE, 1, 0, OUTAGE]}, 1),  # The second's hard rows failed.
        ({1: [1, 1, 1, 0], 2: [OUTAGE, OUTAGE, OUTAGE, 1]}, 1),
        ({1: [1, 1, 1, 0], 2: [1, 1, BROKE, BROKE]}, 1),
        ({1: [1, 0], 2: [0, 1]}, 2),
    ],
)
def test_checkpoints_are_ranked_on_the_rows_graded_for_both(tmp_path, validations, best):
    assert best_steps(run_with(tmp_path, validations), [1, 2], CheckpointSettings(keep_best=1)) == [best]


def basis(step, reward="a", rows="a"):
    return ValidationBasis(step, {"reward": reward, "held-out rows": rows})


@pytest.mark.parametrize(
    "change",
    [
        {"rewards_from": (1, 3)},
        {"validations": [basis(0), basis(3, reward="b")]},
        {"validations": [basis(0), basis(3, rows="b")]},
    ],
)
def test_metrics_of_two_rewards_or_sets_of_rows_never_meet(tmp_path, change):
    rewards = {0: [5, 5], 1: [9, 9], 2: [7, 7], 3: [0.5, 0.5], 4: [0.25, 0.25]}
    directory = run_with(tmp_path, rewards, change.get("rewards_from", (1,)))
    directory.update_lineage(validations=change.get("validations", ()))
    assert best_steps(directory, [1, 2, 3, 4], CheckpointSettings(keep_best=1)) == [1, 3]
    assert [row["reward"] for row in before_and_after(status(tmp_path))] == [0.5, 0.25]
    printed = "\n".join(status_lines(status(tmp_path)))
    assert "reward 0.500 (step 3) -> 0.250 (step 4)" in printed
    assert "not comparable" in printed and "(step 0)" not in printed


def test_before_and_after_leave_out_the_rows_that_either_lacks(tmp_path):
    run_with(tmp_path, {0: [OUTAGE, 0, 1], 1: [1, 0, OUTAGE]})
    assert [row["row"] for row in before_and_after(status(tmp_path))] == [1, 1]
    assert "accuracy 0.000 (step 0) -> 0.000 (step 1), on the 1 of 3 rows" in "\n".join(status_lines(status(tmp_path)))
