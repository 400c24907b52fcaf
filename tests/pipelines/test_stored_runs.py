"""Runs that a released Pawl wrote still continue, fork and verify, and verifying them still finds what was altered."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.config.schema import CheckpointSettings
from pawl.components.core import files
from pawl.components.runs.retention import prune_checkpoints
from pawl.components.runs.verification import arithmetic
from pawl.components.storage.formats import ListedFile, encode_manifest
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import ArithmeticSpan
from tests.runs import finished_stages, read_lines, untimed_metrics
from tests.stored_runs import RUNS, copy_run, released

pytestmark = [pytest.mark.stored, pytest.mark.usefixtures("prefect_server", "cluster")]

# They follow the packing or single tokens, and not the state that the run was continued from.
UNSTEADY = ("computed_", "clipped_share", "probs_ratio_m", "vf_clipfrac")


def assert_near(line, expected, name):
    tolerance = 0.03 if "bfloat16" in name else 1e-3
    steady = {key: value for key, value in expected.items() if not any(word in key for word in UNSTEADY)}
    assert {key: line[key] for key in steady} == pytest.approx(steady, rel=tolerance, abs=tolerance)


def work_before_packing(run_dir, step):
    stages = ("load", "generate", "score", "logprob", "advantage")
    found = (item for stage in stages for item in finished_stages(run_dir, stage).items())
    return {entry: finished for entry, finished in found if entry.startswith(files.step_name(step))}


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_continues_as_the_release_did(name, tmp_path):
    run_dir, moved = copy_run(name, tmp_path)
    lines, begun, notes = read_lines(run_dir / "metrics.jsonl"), work_before_packing(run_dir, 4), []
    longer = ("train.steps=5", "checkpoint.every=5")  # Without a checkpoint of step 4, its journal stays.
    pipelines.train(run_dir / "recipe.yaml", *moved, *longer, run_dir=run_dir, listener=notes.append)

    assert read_lines(run_dir / "metrics.jsonl")[: len(lines)] == lines
    assert f"Continuing from the checkpoint of step {2 if name == 'grpo-killed' else 4}." in notes
    assert_near(untimed_metrics(run_dir)[-1], released("continued")[name], name)
    if name == "grpo-killed":
        assert len(begun) == 3
        assert {x: at for x, at in work_before_packing(run_dir, 4).items() if "/advantage" not in x} == begun
        # Step 4 has the release's samples, but what began from the checkpoint after it is all this Pawl's.
        spans = RunDirectory(run_dir).read_lineage().arithmetic
        assert [(x.from_step, x.through_step, bool(x.arithmetic)) for x in spans] == [(1, 4, False), (3, None, True)]
    if name == "dpo-lora":
        assert pipelines.verify(run_dir).items() >= {"faults": [], "replayed_step": 5, "check": "exact"}.items()


@pytest.mark.parametrize("name", RUNS)
def test_a_fork_of_a_stored_run_takes_over_its_journal(name, tmp_path):
    run_dir, moved = copy_run(name, tmp_path)
    expected, fork = untimed_metrics(run_dir), tmp_path / "branch"
    last = expected[-1]["step"]
    changes = (f"train.steps={last}", "train.optimizer.eps=1.01e-8")  # Other maths, with nearly the same result.
    pipelines.fork(run_dir, *moved, *changes, at_step=last - 1, run_dir=fork)

    assert untimed_metrics(fork)[:-1] == expected[:-1]
    assert work_before_packing(fork, last) == work_before_packing(run_dir, last) != {}
    assert_near(untimed_metrics(fork)[-1], expected[-1], name)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_verifies_within_the_tolerance(name, tmp_path, capsys):
    run_dir, moved = copy_run(name, tmp_path)
    assert main(["verify", str(run_dir), *moved]) == 0
    said = capsys.readouterr().out
    assert f"Step {2 if name == 'grpo-killed' else 4} agrees within a tolerance" in said
    assert "weights and optimiser state.\nIt was not compared bit for bit, because an earlier Pawl" in said


def test_a_run_of_this_pawl_on_another_processor_verifies_within_the_tolerance(tmp_path):
    run_dir, moved = copy_run("dpo-lora", tmp_path)
    directory = RunDirectory(run_dir)
    directory.update_lineage(arithmetic=(ArithmeticSpan(1, None, arithmetic.software() | {"processor": "another"}),))
    result = pipelines.verify(run_dir, *moved)
    assert (result["faults"], result["check"]) == ([], "tolerance")
    assert result["reason"].startswith("the processor was another and is now ")


def test_verify_says_so_when_the_samples_that_it_needs_are_gone(tmp_path, capsys):
    run_dir, moved = copy_run("grpo-bfloat16", tmp_path)
    assert main(["verify", str(run_dir), *moved, "--step", "1"]) == 2
    assert "the samples of step 1 have been pruned" in capsys.readouterr().err
    prune_checkpoints(RunDirectory(run_dir), CheckpointSettings(keep=1), 4)
    assert main(["verify", str(run_dir), *moved]) == 0
    assert "No step was done again, because the samples of step 1 have been pruned" in capsys.readouterr().out


def test_verify_finds_a_checkpoint_and_a_reward_that_were_altered_together_with_their_hashes(tmp_path):
    run_dir, moved = copy_run("grpo-bfloat16", tmp_path)
    directory = RunDirectory(run_dir)
    rows = read_lines(directory.rollouts_file(4))
    rows[5]["reward"] += 0.01
    files.write_lines(directory.rollouts_file(4), rows)
    directory.checksums.record([directory.rollouts_file(4)])

    file, manifest = next(directory.checkpoints.path(4).glob("*.safetensors")), directory.checkpoints.manifest(4)
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    next(tensor for key, tensor in tensors.items() if key.startswith("weights/") and tensor.ndim == 2)[0, 0] += 0.1
    save_file(tensors, file)
    manifest.files[file.name] = ListedFile(file.stat().st_size, files.hash_file(file))
    files.write_record(file.with_name("manifest.json"), encode_manifest(manifest))

    reward, weights = pipelines.verify(run_dir, *moved)["faults"]
    assert reward == f"step 4 gives other rollouts now: sample {rows[5]['id']} differs in its reward"
    assert weights.startswith("step 4 gives other weights and optimiser state now: the weights differ by 0.")


def test_verify_finds_a_sample_that_was_altered_in_the_journal_and_the_rollouts_alike(tmp_path):
    run_dir, moved = copy_run("grpo-bfloat16", tmp_path)
    directory = RunDirectory(run_dir)
    rows, batch = read_lines(directory.rollouts_file(4)), directory.journal.trained(4).trained.batch
    row = max(rows, key=lambda row: abs(row["advantage"]))
    row["token_ids"][row["prompt_length"]] ^= 1
    files.write_lines(directory.rollouts_file(4), rows)
    directory.checksums.record([directory.rollouts_file(4)])
    (group,) = directory.journal.read(replace(batch, entries=batch.entries[:1]), [row["group_id"]])
    next(sample for sample in group.samples if sample.id == row["id"]).token_ids[:] = row["token_ids"]
    directory.journal.write_group(batch.entries[0], group)

    assert pipelines.verify(run_dir, *moved, replay=False)["faults"] == []
    assert pipelines.verify(run_dir, *moved)["faults"][0].startswith("step 4 gives other ")
