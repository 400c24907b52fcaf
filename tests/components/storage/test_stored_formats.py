"""What keeps stored runs usable when the code changes: hashes that new keys and renamed fields leave as they are."""

from dataclasses import fields, make_dataclass, replace

import numpy as np
import pytest

from pawl.components.config.algorithms import LossSettings
from pawl.components.config.section import IF_ABSENT, key
from pawl.components.core import files
from pawl.components.core.handles import Batch, Progress
from pawl.components.core.pins import Pins
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Annotation, EpisodeRecord, Grade, Group, Prompt, Sample
from pawl.components.rewards.identity import reward_code
from pawl.components.rewards.settings import PythonSettings
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.resume import start_or_resume
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.storage import formats
from pawl.components.storage.journal import Journal
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import ArithmeticSpan, BestStep, RewardVersion, RunState, ValidationBasis
from tests.fixtures.write_runs import folder_names, hashed_classes
from tests.stored_runs import FORMAT_1, RUNS, copy_run, released


@pytest.fixture
def add_field(monkeypatch):
    """Gives a dataclass a further field called `novelty`, as a later version's source would."""

    def add(record, declaration):
        (field,) = fields(make_dataclass("Later", [("novelty", int, declaration)], kw_only=True))
        monkeypatch.setitem(record.__dataclass_fields__, "novelty", field)
        monkeypatch.setitem(record.__annotations__, "novelty", int)
        monkeypatch.setattr(record, "novelty", field.default, raising=False)
        init = record.__init__

        def with_novelty(self, *arguments, novelty=field.default, **keywords):
            init(self, *arguments, **keywords)
            object.__setattr__(self, "novelty", novelty)

        monkeypatch.setattr(record, "__init__", with_novelty)

    return add


def test_every_key_that_format_1_lacks_says_what_its_absence_means():
    classes = hashed_classes()
    assert all(hasattr(each, "hash_fields") for each in classes.values())
    for section, listed in released("fields").items():
        if section.startswith("recipe"):
            now = {field.name: field for field in fields(classes[section])}
            assert set(listed.split()) <= now.keys(), f"Stored hashes need the keys of {section} under their names."
            undeclared = [name for name in now.keys() - listed.split() if IF_ABSENT not in now[name].metadata]
            assert not undeclared, f"In {section}, declare {undeclared} with key(..., if_absent=VALUE)."


@pytest.mark.parametrize("name", [name for name in released("fields") if not name.startswith("recipe")])
def test_a_hashed_record_has_the_keys_of_format_1_whatever_its_fields_are_called(name):
    record, keys = hashed_classes()[name], released("fields")[name].split()
    values = [range(index + 1) for index in range(len(keys))]  # Newer fields come last, and keep their defaults.
    expected = dict(zip(keys, values, strict=True))
    if name == "Prompt":  # Format 1 wraps the initial messages in a mapping.
        expected["opening"] = {"messages": expected["opening"]}
    assert record(*values).hash_fields() == expected
    for newer in fields(record)[len(keys) :]:
        assert "other" in record(*values, **{newer.name: "other"}).hash_fields().values()


def test_a_record_without_hash_fields_is_neither_hashed_nor_stored():
    with pytest.raises(TypeError, match="no hash_fields"):
        files.digest_of(Progress())
    with pytest.raises(TypeError):
        files.record_text({"batch": Batch(1, (), ())})


def test_the_journal_s_names_and_bytes_do_not_change(tmp_path):
    journal = Journal(tmp_path)
    grade = Grade(0.5, {"part": 0.25}, "error", True, True, True, False, {"logged": 2.0}, {"remark": "text"})
    prompt = Prompt(7, 3, "text", {"answer": "1"}, (1, 2), "train.1", [], ("image",))
    tokens, mask = np.arange(4, dtype=np.int32), np.array([False, True, False, True])
    episode, values = EpisodeRecord([{"role": "user"}], 1, 2, 3, 4), {"x": np.ones(4, np.float32)}
    sample = Sample("7-0", 7, tokens, mask, values, ("image",), "reply", "length", grade, 0.5, ((2, 1),), episode)
    group, notes = Group(prompt, (sample,)), {"7-0": Annotation({"y": tokens}, grade, 0.0, values)}
    entries = journal.entry(1, "generate", [prompt]), journal.entry(1, "score", Batch(1, (7, 9), ("a",), 12))
    journal.write_group(entries[0], group)
    journal.write_annotations(entries[1], [group], notes)
    journal.finish(entries[1], Batch(1, (7,), entries), {"train/x": 1.0})

    assert {f"{x.parent.name}/{x.name}": files.hash_file(x)[:12] for x in files.files_in(tmp_path)} == {
        "generate-ed39d91a39bda6e4/group-000007.safetensors": "358259165611",
        "score-4ac6e7b0e90f57a5/done.json": "ced33d77d8a3",
        "score-4ac6e7b0e90f57a5/group-000007.safetensors": "d590c6c3c495",
    }
    (read,) = journal.read(Batch(1, (7,), entries), with_teacher_outputs=True)
    assert read.prompt == prompt
    np.testing.assert_equal(vars(read.samples[0]), vars(sample.annotated(notes["7-0"])))


@pytest.mark.parametrize(
    ("name", "decode", "encode"),
    [
        ("done.json", formats.decode_finished_entry, formats.encode_finished_entry),
        ("trained.json", formats.decode_step, formats.encode_step),
        ("manifest.json", formats.decode_manifest, formats.encode_manifest),
        ("state.json", formats.decode_state, formats.encode_state),
    ],
)
def test_the_released_records_are_written_again_to_the_byte(name, decode, encode):
    paths = list(FORMAT_1.rglob(name))
    assert paths
    for path in paths:
        assert files.record_text(encode(decode(files.read_record(path))), indent=1) == path.read_text()


def test_a_lineage_and_a_state_lose_nothing_when_they_are_written(tmp_path):
    for name in RUNS:
        stored = files.read_record(FORMAT_1 / name / "lineage.json")
        assert formats.encode_lineage(formats.decode_lineage(stored)).items() >= stored.items()
    directory = RunDirectory(tmp_path)
    lineage = replace(
        RunDirectory(FORMAT_1 / "fork").read_lineage(),
        rewards=(RewardVersion(1, "math", None, [{"type": "math"}], 2),),
        pins=Pins({"a@main": "b"}, "2026-01-02"),
        recipe_file="../recipe.yaml",
        arithmetic=(ArithmeticSpan(1, 2, None), ArithmeticSpan(2, None, {"threads": 1})),
        validations=(ValidationBasis(0, {"reward": "a"}),),
        on_error_from_step=2,
        schedule_from_step=3,
    )
    directory.write_lineage(lineage)
    assert directory.read_lineage() == lineage
    ending = Progress(4, 8), "patience ran out", BestStep("validation/loss", 2, 0.5)
    for state in (RunState(4, *ending, True, "error", "id", 3, True, True, "request", {}, False), RunState()):
        directory.update_state(**vars(state))
        assert directory.read_state() == state


def test_new_keys_neither_stop_a_stored_run_nor_rename_its_journal(add_field, tmp_path):
    for section in (LossSettings, PythonSettings):
        add_field(section, key(3, "New.", if_absent=3))
    run_dir, moved = copy_run("grpo-killed", tmp_path)
    directory, inputs = RunDirectory(run_dir), open_inputs(load_recipe(run_dir / "recipe.yaml", moved))
    start_or_resume(directory, inputs, pytest.fail)
    assert "novelty: 3" in directory.recipe_file.read_text()

    journal, batch = directory.journal, directory.journal.trained(3).trained.batch
    policy = directory.read_lineage().hashes["model"], "float32", 2
    assert (
        journal.entry(3, "generate", policy, inputs.draws_key(batch.group_ids), inputs.rollout_spec()) in batch.entries
    )
    assert journal.entry(3, "score", batch.entries[:1], inputs.reward_key) in batch.entries
    maths = inputs.recipe.algorithm, inputs.algorithm.custom_code
    assert journal.entry(3, "advantage", batch.entries[:-1], maths) in batch.entries
    assert folder_names(inputs.recipe, "model") == released("names")["grpo-killed"]

    with pytest.raises(InputError, match=r"algorithm\.loss\.novelty was 3 and is now 4"):
        start_or_resume(
            directory, open_inputs(load_recipe(directory.recipe_file, ["algorithm.loss.novelty=4"])), pytest.fail
        )


def test_a_stored_run_keeps_the_earlier_behaviour_when_a_new_keys_default_is_another(add_field, tmp_path):
    add_field(LossSettings, key(4, "New.", if_absent=3))
    run_dir, moved = copy_run("fork", tmp_path)
    directory = RunDirectory(run_dir)
    with pytest.raises(InputError, match=r"algorithm\.loss\.novelty was 3 and is now 4"):
        start_or_resume(directory, open_inputs(load_recipe(directory.recipe_file, moved)), pytest.fail)
    assert load_recipe(stored_recipe(directory, step=1)).algorithm.loss.novelty == 3
    start_or_resume(directory, open_inputs(load_recipe(stored_recipe(directory), moved)), pytest.fail)


@pytest.mark.parametrize("name", ["ppo", "dpo-lora", "xtoken"])
def test_a_recipe_leads_to_the_folder_that_the_release_chose(name, tmp_path):
    run_dir, moved = copy_run(name, tmp_path)
    assert folder_names(load_recipe(run_dir / "recipe.yaml", moved), "model") == released("names")[name]


def test_a_shipped_reward_has_the_hash_that_the_release_recorded(recipe_with):
    recipe = recipe_with("environment.function=pawl.pipelines.example_rewards:right_and_brief")
    assert reward_code(recipe).startswith("4f0c4bf9e562")
