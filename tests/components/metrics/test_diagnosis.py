from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from pawl.components.metrics.diagnosis import diagnose_run
from pawl.components.metrics.sample_signs import StepSamples
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.sweeps.halving import is_unsound
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.driver.run_warnings import Warnings
from tests.stored_runs import copy_run

USUAL = {"reward": 0.3, "reward_range": 1.0, "entropy": 1.8, "truncation_rate": 0.1, "groups/mixed": 0.6}
USUAL |= {"groups/all_wrong": 0.3, "generated_samples": 64, "mean_gen_tokens_per_sample": 20.0, "loss": 0.0}


def run(steps, held_out=None, **ramps):
    """Return metrics in which each named one moves through its values in straight lines. `__` stands for a slash."""
    lines = [{"step": step} for step in range(steps + 1)]
    for line in lines[1:]:
        place = (line["step"] - 1) / (steps - 1)
        moving = {k.replace("__", "/"): np.interp(place, np.linspace(0, 1, len(x)), x) for k, x in ramps.items()}
        line |= {f"train/{name}": float(value) for name, value in (USUAL | moving).items()}
    for step, accuracy in (held_out or {}).items():
        values = {"accuracy": accuracy, "reward": accuracy, "samples": 100, "correct_samples": 100 * accuracy}
        lines[step] |= {f"validation/{name}": value for name, value in values.items()}
    return lines


def samples(step, graded, per_prompt=1):
    rows = [
        {"prompt": f"question {index // per_prompt}", "completion": text, "reward": reward, "error": None}
        | {"token_ids": [0] * (3 + len(text)), "prompt_length": 3}
        for index, (text, reward) in enumerate(graded)
    ]
    return StepSamples(step, rows)


def kinds(*evidence, **options):
    return {found.kind for found in diagnose_run(*evidence, **options)}


def test_a_collapse_that_wins_on_the_held_out_score_is_named_with_its_figures():
    lines = run(4, {0: 0.1, 4: 0.5}, entropy=(1.8, 9.1), truncation_rate=(0.14, 1.0), reward=(0.3, 0.0))
    before = samples(0, [(f"It is {n}.", float(n == 0)) for n in range(10)])
    after = samples(4, [("It .55.5..53.", n % 2) for n in range(10)])
    found = {x.kind: x for x in diagnose_run(lines, held_out=[before, after])}
    assert {"entropy_explosion", "truncation", "same_output"} <= found.keys()
    assert "from 1.8 (step 1) to 9.1 (step 4)" in found["entropy_explosion"].message
    assert "from 0.14 (step 1) to 1 (step 4)" in found["truncation"].message
    assert found["same_output"].sample["completion"] == "It .55.5..53."


CERTAIN = {"entropy": (1.8, 0.01, 0.01), "groups__mixed": (0.6, 0, 0)}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (run(40, entropy=(1.8, 0.4, 0.4, 4)), "entropy_explosion"),
        (run(30, **CERTAIN, groups__all_wrong=(0.3, 0.8)), "entropy_collapse"),
        (run(30, truncation_rate=(0.1, 0.1, 0.95)), "truncation"),
        (run(30, reward=(0.3, 0.8, 0.8, 0.0, 0.0)), "score_collapse"),
        (run(20, {0: 0.4, 20: 0.05}), "score_collapse"),
        (run(20, {0: 0.5, 10: 0.4, 20: 0.2}, reward=(0.2, 0.9)), "held_out_fell"),
        (run(12, reward=(0.2, 1.0), rewards__correct=(0.35, 0.0)), "correct_fell"),
        (run(12, reward=(0.2, 1.0), rewards__acc=(0.05, 0.05), groups__mixed=(0.6, 0)), "correct_fell"),
        ([{"step": n, "train/loss": x} for n, x in enumerate([2.1, 1.9, 3.0, 7.5, 9.0, 8.8], 1)], "divergence"),
    ],
)
def test_each_trouble_is_named_and_no_other(lines, expected):
    assert kinds(lines) == {expected}


def test_the_recipe_can_name_the_component_that_means_correct():
    lines = run(12, reward=(0.2, 1.0), rewards__tests_pass=(0.35, 0.0))
    assert not kinds(lines)
    assert kinds(lines, correct_names=["tests_pass"]) == {"correct_fell"}


def test_a_reward_that_follows_length_is_named_unless_the_answers_got_better():
    ramps = {"reward": (0.2, 0.9), "mean_gen_tokens_per_sample": (10, 40)}
    by_length = [samples(1, [("x" * n, n / 40) for n in range(1, 33)], 8)]
    assert kinds(run(12, **ramps), by_length) == {"reward_follows_length"}
    assert not kinds(run(12, **ramps, rewards__correct=(0.1, 0.8)), by_length)
    assert not kinds(run(12, **ramps), [samples(1, [("x" * n, n * 7 % 10 / 10) for n in range(1, 33)], 8)])


def test_a_reward_that_asks_for_a_certain_length_is_not_accused():
    lines = run(12, reward=(-15, -2), mean_gen_tokens_per_sample=(45, 20))
    first, last = (
        samples(step, [("x" * n, -abs(20 - n)) for n in lengths], 8)
        for step, lengths in ((1, range(21, 53)), (12, range(12, 28)))
    )
    assert not kinds(lines, [first, last])
    shorter_is_better = samples(12, [("x" * n, 20 - n) for n in range(12, 28)], 8)
    assert kinds(lines, [first, shorter_is_better]) == {"reward_follows_length"}


def test_the_shipped_reward_for_right_and_brief_answers_is_not_accused():
    ramps = {"reward": (0.1, 1.4), "mean_gen_tokens_per_sample": (15, 4), "rewards__right": (0, 0.6)}
    assert not kinds(run(20, **ramps), [samples(1, [("x" * n, 1 - n / 32) for n in range(1, 33)], 8)])


def test_a_run_that_grows_certain_once_most_answers_are_right_has_not_collapsed():
    ramps = CERTAIN | {"reward": (0.05, 0.6, 0.6), "groups__all_wrong": (0.8, 0.42, 0.42)}
    assert not kinds(run(20, {0: 0.0, 10: 0.6, 20: 0.72}, **ramps))
    assert not kinds(run(20, **ramps))


@pytest.mark.parametrize(("expected", "warnings"), [([], 1), (["truncation"], 0), (["same_output"], 1)])
def test_trouble_gets_one_warning_and_counts_in_a_sweep_unless_it_is_expected(tmp_path, expected, warnings):
    directory, notes = RunDirectory(copy_run("ppo", tmp_path)[0]), []
    stored = yaml.safe_load(directory.recipe_file.read_text())
    stored["health"]["expected"] = expected
    directory.recipe_file.write_text(yaml.safe_dump(stored))
    directory.metrics.path.write_text("")
    lines = run(30, truncation_rate=(0.1, 0.95, 0.95))
    live = Warnings(SimpleNamespace(directory=directory, total_steps=30), notes.append)
    live.reload()
    for line in lines:
        live.record(line)
    assert ["Truncation took over" in note for note in notes] == [True] * warnings
    recipe = load_recipe({"model": {"name": "m"}, "data": {"train": "a.jsonl"}}, [f"health.expected={expected}"])
    assert is_unsound(lines, recipe) == bool(warnings)


def test_one_output_that_earns_every_reward_is_gaming():
    before = samples(0, [(str(n), 0.0) for n in range(8)])
    (found,) = diagnose_run(run(9, reward=(0, 1)), held_out=[before, samples(9, [("0123456789", 1.0)] * 8)])
    assert (found.kind, found.category) == ("same_output", "gamed reward")


def test_one_output_that_earns_nothing_is_a_collapse():
    before = samples(0, [(str(n), 0.0) for n in range(8)])
    lines = run(4, entropy=(1.5, 1.9, 0.25, 0.02), groups__mixed=(0.6, 0), groups__all_wrong=(0.3, 1))
    found = diagnose_run(lines, held_out=[before, samples(4, [("A A A", 0.0)] * 8)])
    assert [(x.kind, x.category) for x in found] == [("entropy_collapse", "collapse"), ("same_output", "collapse")]


def test_a_model_that_learns_to_answer_briefly_and_correctly_is_not_accused():
    brief = {"truncation_rate": (0.6, 0), "mean_gen_tokens_per_sample": (30, 2), "groups__all_wrong": (0.3, 0)}
    lines = run(30, reward=(0.1, 1, 1), **CERTAIN, **brief)
    first = samples(1, [("x" * n, (n < 6) - n / 1000) for n in range(1, 33)], 8)  # With a small length penalty.
    last = samples(30, [("7", 0.999)] * 32, 8)  # Its four prompts happen to share their answer.
    held_out = [samples(0, [("x" * n, 0) for n in range(8)]), samples(30, [(str(n % 2), 1) for n in range(8)])]
    assert not kinds(lines, [first, last], held_out)


def test_an_untrained_model_may_give_one_output_throughout():
    assert not kinds(run(4), held_out=[samples(0, [("aaa", 0)] * 8), samples(4, [("777", n % 2) for n in range(8)])])


def test_a_format_may_be_learnt_first():
    assert not kinds(run(12, reward=(0.1, 0.6), rewards__correct=(0.1, 0.1), rewards__format=(0, 1)))


@pytest.mark.parametrize(("prompts", "steps", "gain"), [(2, 3, 0), (4, 6, 0), (4, 12, 0), (8, 24, 0), (8, 24, 0.5)])
def test_noise_is_almost_never_taken_for_trouble(prompts, steps, gain):
    random, accused = np.random.default_rng(0), 0
    for _ in range(100):
        lines = run(steps, {step: random.binomial(100, 0.3 + gain * step / steps) / 100 for step in (0, steps)})
        for line in lines[1:]:
            level = 0.3 + gain * line["step"] / steps
            correct = random.binomial(8, random.beta(2 * level, 2 - 2 * level, prompts)).mean() / 8
            noisy = {"rewards/correct": correct, "reward": correct + random.uniform(0, 0.2)}
            noisy |= {"entropy": random.lognormal(0.4, 0.2), "generated_samples": 8 * prompts}
            noisy["truncation_rate"] = random.binomial(8, random.beta(1, 2, prompts)).mean() / 8
            line |= {f"train/{name}": value for name, value in noisy.items()}
        accused += bool(kinds(lines))
    assert accused <= 1


def test_missing_and_non_finite_values_are_passed_over():
    lines = run(6, entropy=(1.8, 9))
    lines[3] = dict.fromkeys(lines[3]) | {"step": 3}
    assert kinds(lines) == {"entropy_explosion"}
    assert not kinds([]) and not kinds(lines[:1]) and not kinds(lines[:2])
