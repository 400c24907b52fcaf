"""Which prompts a curriculum chooses, and what counts as passing."""

from collections import Counter

import numpy as np
import pytest

from pawl.components.config.curriculum import CurriculumSettings
from pawl.components.errors import InputError
from pawl.components.metrics.pass_rate import pass_rate
from pawl.components.records import Grade, Group, Prompt, Sample
from pawl.components.rollout.curriculum import PassHistory, Standing, choose
from pawl.components.storage.pass_rates import PassRateLog, StepPassRates

DEFAULTS = CurriculumSettings()


def chosen(rates, count, step=2, start=0, passes=1):
    """Choose among rows that come in turn, and that step 1 sampled unless their rate is None."""

    def standing_of(draw):
        return None if (rate := rates[draw % len(rates)]) is None else Standing(rate, 1)

    return choose(range(start, start + passes * len(rates)), count, standing_of, step, 0, DEFAULTS)


def listed(**rewards):
    return Grade(sum(rewards.values()), rewards, weights=dict.fromkeys(rewards, 1.0))


def test_rows_are_sampled_in_proportion_to_the_variance_of_passing():
    choice = chosen([None, 0.5, 0.25, 0.0, 0.875, 1.0], count=6000, passes=10_000)
    counts = Counter(draw % 6 for draw in choice.draws)
    assert [counts[row] / counts[0] for row in range(6)] == pytest.approx([1, 1, 0.75, 0.1, 0.4375, 0], abs=0.03)
    assert (choice.new, choice.skipped) == (counts[0], choice.draws[-1] + 1 - 6000)
    assert choice.set_aside == (choice.draws[-1] + 1) // 6


def test_unknown_rows_give_the_draws_of_a_run_without_a_curriculum():
    assert chosen([None] * 20, count=4, start=8).draws == range(8, 12)


def test_a_solved_row_comes_back_to_be_checked():
    assert chosen([1.0, 0.5, 0.5], count=2, step=50).draws == (1, 2)
    assert chosen([1.0, 0.5, 0.5], count=2, step=51).draws == range(2)


def test_a_step_is_full_however_much_is_solved():
    assert chosen([1.0] * 5, count=3).draws == range(3)
    assert chosen([1.0, 1.0, 1.0, 0.0, 0.5], count=3).draws == (0, 3, 4)


def test_the_history_gives_the_recent_rate_as_of_a_step():
    history = PassHistory(memory=0.25)
    history.add(1, [((0, 7), 1.0)])
    history.add(4, [((0, 7), 0.0), ((1, 7), 0.5)])
    found = [history.standing((0, 7), step) for step in (0, 3, 4)]
    assert found == [None, Standing(1.0, 1), Standing(0.25, 4)]
    assert history.standing((1, 7), 4) == Standing(0.5, 4)


@pytest.mark.parametrize(
    ("grades", "correct", "expected"),
    [
        ([Grade(1.0), Grade(0.5), Grade(0.0), Grade(2.0)], {}, 0.5),
        (
            [Grade(1.0, {"right": 0.0, "form": 1.0}), Grade(0.2, {"right": 0.2, "form": 0.0})],
            {"train": "right"},
            0.5,
        ),
        ([Grade(3.0, logged={"acc": 0.0}), Grade(3.0, logged={"acc": 0.0})], {}, 0.0),
        ([listed(acc=1.0, form=1.0), listed(acc=0.0, form=1.0)], {}, 0.5),
        ([listed(right=1.0), Grade(0.5, {"right": 1.0, "cost": 0.0}, weights={"right": 0.5, "cost": -1})], {}, 1.0),
        ([Grade(1.0), Grade(1.0, error="it raised", floored=True)], {}, 0.5),
        ([Grade(1.0), Grade(error="rate limit", transient=True)], {}, 1.0),
        ([Grade(error="rate limit", transient=True), Grade(applies=False)], {}, None),
    ],
)
def test_what_passes(grades, correct, expected):
    assert pass_rate(group_of(grades), correct, DEFAULTS.pass_reward) == expected


def test_a_stated_reward_passes_whatever_the_weights():
    assert pass_rate(group_of([listed(right=1.0, form=0.2), listed(right=0.0, form=0.2)]), {}, 1.0) == 0.5


def group_of(grades):
    tokens, mask = np.array([1, 2]), np.array([False, True])
    weights = [float(grade.is_graded or grade.floored) for grade in grades]
    samples = (
        Sample(id=str(n), group_id=0, token_ids=tokens, loss_mask=mask, grade=grade, weight=weights[n])
        for n, grade in enumerate(grades)
    )
    return Group(Prompt(0, 0, "", {}, (1,)), tuple(samples))


def test_a_lost_or_altered_file_is_named(tmp_path):
    log, record = PassRateLog(tmp_path), StepPassRates("rows", [((0, 3), 0.25)], {"train/curriculum/new": 1})
    log.write(1, record)
    assert (log.read(1), list(log.find_errors())) == (record, [])
    log.path(1).write_text(log.path(1).read_text().replace("0.25", "0.75"))
    assert [str(log.path(1)) in error for error in log.find_errors()] == [True]
    for step in (1, 2):
        with pytest.raises(InputError, match=f"step-00000{step}.json is missing or damaged"):
            log.read(step)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.epochs=2"], "train.steps, not train.epochs"),
        (["algorithm.dynamic_sampling={}", "rollout.max_age=1"], "cannot have both"),
    ],
)
def test_settings_that_a_curriculum_cannot_have(recipe_with, overrides, message):
    with pytest.raises(InputError, match=message):
        recipe_with("rollout.curriculum={}", *overrides)
