"""Which steps can be expected to repeat bit for bit, and how a step under other arithmetic is judged."""

import shutil
from dataclasses import replace

import pytest
import torch

from pawl.components.core.handles import Progress
from pawl.components.recipe.load import load_recipe
from pawl.components.records import ADVANTAGES, Annotation, samples_of
from pawl.components.runs.verification import arithmetic
from pawl.components.runs.verification.comparison import (
    Tolerance,
    ZeroSignalUpdates,
    compare_within,
    zero_signal_updates,
)
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage
from pawl.components.trainers.snapshot import Snapshot, TensorShard
from tests.stored_runs import copy_run

HERE = {"numerics": 1, "processor": "a", "threads": 2}
THERE = HERE | {"processor": "b"}


def spans_after(*starts):
    """Each start is the arithmetic, the step after its checkpoint, and the last step that had been begun."""
    spans = Lineage().arithmetic
    for start in starts:
        spans = arithmetic.extend_spans(spans, *start)
    return spans


def exact_steps(spans, current):
    return [step for step in range(1, 9) if not arithmetic.why_inexact(spans, range(step, step + 1), current)]


def test_only_steps_that_one_arithmetic_computed_alone_are_exact():
    assert exact_steps(spans_after(), HERE) == []
    assert spans_after((HERE, 1, 0), (HERE, 3, 4)) == spans_after((HERE, 1, 0))
    moved = spans_after((HERE, 1, 0), (THERE, 3, 4), (THERE, 5, 6))
    assert (exact_steps(moved, HERE), exact_steps(moved, THERE)) == ([1, 2], [5, 6, 7, 8])
    assert arithmetic.why_inexact(moved, range(4, 6), THERE) == "the processor was a and is now b"
    taken_back = spans_after((HERE, 1, 0), (THERE, 5, 6), (HERE, 3, 2))
    assert exact_steps(taken_back, HERE) == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_gpu_is_never_held_to_the_bit():
    on_gpu = {"numerics": 1, "gpu": "NVIDIA H100"}
    assert exact_steps(spans_after((on_gpu, 1, 0)), on_gpu) == []


def save(directory, step, weights, moment, count=8.0):
    tensors = {"weights/w": weights, "policy/w/exp_avg": moment, "policy/w/step": torch.tensor(count)}
    snapshot = Snapshot(TensorShard.whole(name, tensor) for name, tensor in tensors.items())
    directory.checkpoints.write_part(Progress(step), snapshot.write)


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_the_tolerance_admits_rounding_and_no_other_change(precision, recipe_with, tmp_path):
    tolerance = Tolerance.of(recipe_with(f"model.precision={precision}"), ZeroSignalUpdates())
    start, move, moment, noise = torch.randn(4, 100_000, generator=torch.Generator().manual_seed(0))
    move, end = move * 1e-4, start + move * 1e-4
    metrics = {"train/loss": 0.5, "train/reward": 0.25, "train/lr": 1e-6, "train/updates": 2}
    again = RunDirectory(tmp_path / "again")
    save(again, 0, start, moment * 0)
    save(again, 1, end, moment)
    again.metrics.append(1, metrics)

    def errors(weights=end, moment=moment, count=8.0, **changed):
        stored = RunDirectory(tmp_path / "stored")
        shutil.rmtree(stored.path, ignore_errors=True)
        save(stored, 1, weights, moment, count)
        stored.metrics.append(1, metrics | {f"train/{name}": value for name, value in changed.items()})
        return " ".join(filter(None, compare_within(stored, again, 1, 0, tolerance).values()))

    assert errors(end + move * noise * 0.005, moment * (1 + noise * 0.002), loss=0.5001) == ""
    assert "the weights are" in errors(start)
    assert "the weights are" in errors(end + move)
    assert "the weights differ by inf" in errors(end.index_fill(0, torch.tensor(7), torch.nan))
    assert "in one place" in errors(end.index_add(0, torch.tensor([7]), torch.tensor([5e-3])))
    assert "exp_avg" in errors(moment=moment * 0.5)
    assert "step" in errors(count=9.0)
    assert "had the shape" in errors(end[1:])
    for name, value in {"loss": 0.7, "reward": 0.2501, "lr": 2e-6, "updates": 1}.items():
        assert f"train/{name} was" in errors(**{name: value})

    tolerance = replace(tolerance, zero_signal=ZeroSignalUpdates(1e-4, are_all=True))
    assert errors(start + noise * 1e-4, noise) == ""
    assert "the weights are" in errors(start + noise * 3e-4)


def test_updates_lack_a_signal_only_until_the_first_advantage(tmp_path):
    run_dir, _ = copy_run("grpo-killed", tmp_path)
    directory, recipe = RunDirectory(run_dir), load_recipe(run_dir / "recipe.yaml")
    batch = directory.journal.trained(1).trained.batch
    groups = directory.journal.read(batch)
    notes = {sample.id: Annotation({ADVANTAGES: sample.spread(0)}) for sample in samples_of(groups)}
    directory.journal.write_annotations(batch.entries[-1], groups, notes)
    assert zero_signal_updates(recipe, directory, range(1, 2)) == ZeroSignalUpdates(6e-3, are_all=True)
    assert not zero_signal_updates(recipe, directory, range(1, 4)).are_all
    assert zero_signal_updates(recipe, directory, range(3, 4)) == ZeroSignalUpdates()
    without_kl = load_recipe(run_dir / "recipe.yaml", ["algorithm.kl_coef=0"])
    assert zero_signal_updates(without_kl, directory, range(1, 2)) == ZeroSignalUpdates()
