"""Run directories with given samples and metrics, for tests of the report, and a reader of the report's data."""

import json
import re
from dataclasses import replace

import numpy as np

from pawl.components.core import files
from pawl.components.metrics.summary import rollout_row
from pawl.components.recipe.load import load_recipe
from pawl.components.records import ADVANTAGES, Grade, Group, Prompt, Sample
from pawl.components.runs.stored_recipes import recipe_text
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage, RewardVersion

MARKUP = '</script><!--<script>window.broken=1</script><img src=x onerror="window.broken=1">&amp; $style ${1}'
HOSTILE = f"{MARKUP} a\u202eb \0\x1b[31m \ud800 \U0001f600 \u2028"
HOSTILE_AS_SHOWN = f"{MARKUP} a⟨U+202E⟩b ⟨U+0000⟩⟨U+001B⟩[31m ⟨U+D800⟩ \U0001f600 ⟨U+2028⟩"


def group_of(row, *grades, text=None, completion="an answer", length=3, **fields):
    """The prompt of this row, and a sample for each reward or `Grade`."""
    mask = np.arange(2 + length) >= 2
    sample = Sample("", 0, np.arange(2 + length), mask, completion=completion, **fields)
    grades = [x if isinstance(x, Grade) else Grade(float(x)) for x in grades]
    mean = np.mean([grade.reward for grade in grades])
    samples = (replace(sample, grade=x, columns={ADVANTAGES: sample.spread(x.reward - mean)}) for x in grades)
    return Group(Prompt(0, row, text or f"question {row}", {"id": row}, (0, 1)), tuple(samples))


def write_run(path, steps, *overrides, metrics=None, reward_from=(1,)):
    """Write a run whose steps, from 1, sampled these lists of groups. `metrics` gives a step's further metrics."""
    directory, draws = RunDirectory(path), 0
    recipe = load_recipe({"model": {"name": "nobody/model"}, "data": {"train": "rows.jsonl"}}, overrides)
    files.write_atomically(directory.recipe_file, recipe_text(recipe))
    rewards = tuple(RewardVersion(step, "score", None) for step in reward_from)
    directory.write_lineage(Lineage(run_id=files.digest_of(str(path))[:32], rewards=rewards))
    directory.rollouts_file(1).parent.mkdir()
    lines = []
    for step, groups in enumerate(steps, 1):
        rows = [
            rollout_row(group, replace(sample, id=f"{draw}-{index}", group_id=draw))
            for draw, group in enumerate(groups, draws)
            for index, sample in enumerate(group.samples)
        ]
        draws += len(groups)
        directory.rollouts_file(step).write_bytes(files.json_lines(rows))
        line = {"step": step, "train/reward": np.mean([row["reward"] or 0 for row in rows])}
        line |= {"train/generated_samples": len(rows), "timing/train/total_step_time": 4, "timing/train/generation": 3}
        lines.append(line | (metrics(step) if metrics else {}))
    files.write_lines(directory.metrics.path, lines)
    return path


def write_collapsed_run(path):
    """Write a run whose entropy explodes while its reward falls and its answers are cut off."""
    steps = [[group_of(row, step < 2, 0, completion=HOSTILE) for row in range(4)] for step in range(4)]
    return write_run(
        path, steps, metrics=lambda n: {"train/entropy": 1.8 * 1.7 ** (n - 1), "train/truncation_rate": n / 4}
    )


def data_of(page):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page.read_text(), re.S)[1])
