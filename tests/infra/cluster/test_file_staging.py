"""What is sent to other nodes, and which nodes get which ranks. `flows/test_cluster.py` has real nodes."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from pawl.components.core.files import stamps
from pawl.components.core.relocation import as_variables
from pawl.components.rewards.grader import Grader
from pawl.components.runs.file_bundles import PROJECT_MB, file_bundles_of
from pawl.components.runs.inputs import open_inputs
from pawl.infra.cluster.placement import Hardware, plan_placement
from tests.tiny import TOY_REWARD, tiny_tokenizer, write_rows


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_project_travels_without_environments_runs_secrets_or_large_files(recipe_with, tmp_path):
    kept = ["reward.py", "lib/deep/words.txt", "lib/helper.py"]
    others = [".env", "venv/pyvenv.cfg", "venv/lib/x.py", "runs/a/lineage.json", "runs/a/metrics.jsonl", "large.bin"]
    write(tmp_path, dict.fromkeys([*kept, *others, "secrets.env"], TOY_REWARD))
    key = '{"private_key": "-----BEGIN PRIVATE KEY-----\\nMIIE"}'
    write(tmp_path, {".gitignore": "*.env\nreward.py", "account.json": key})
    os.truncate(tmp_path / "large.bin", PROJECT_MB << 20)
    (tmp_path / "lib/loop").symlink_to(tmp_path)
    code, _ = file_bundles_of(open_inputs(recipe_with(f"environment.function={tmp_path}/reward.py:score")))
    assert (sorted(map(str, code.files)), code.left_out) == (sorted(kept), 1)
    assert (code.key_files, code.problems) == ([Path("account.json")], [])


def test_every_function_is_found_in_this_recipe_and_in_those_of_a_forks_parents(recipe_with, toy, tmp_path):
    write(tmp_path, {"a/loss.py": "def loss(a, b, c): ...", "b/old.py": "", "c/own.py": TOY_REWARD})
    own = f"{{name: {toy['data']['train']}, environment: {{type: python, function: '{tmp_path}/c/own.py:score'}}}}"
    recipe = recipe_with(f"algorithm.loss.function={tmp_path}/a/loss.py:loss", f"data.train=[{own}]")
    found = file_bundles_of(open_inputs(recipe), [recipe_with(f"algorithm.loss.function={tmp_path}/b/old.py:loss")])
    names = {Path(name).name for file_bundle in found if file_bundle.kind == "code" for name in file_bundle.names}
    assert names == {"loss.py", "old.py", "own.py", "reward.py"}


def test_a_reward_model_and_a_tokenizer_are_read_from_their_copies(recipe_with, toy, tmp_path, monkeypatch):
    here = tmp_path / "here"
    AutoModelForSequenceClassification.from_pretrained(toy["model"]["name"], num_labels=1).save_pretrained(here / "rm")
    for name in ("rm", "tokenizer"):
        tiny_tokenizer().save_pretrained(here / name)
    (here / "rm/optimizer.pt").touch()
    recipe = recipe_with(f"environment={{type: reward_model, model: {here}/rm}}", f"model.tokenizer={here}/tokenizer")
    inputs, places = open_inputs(recipe), {}
    for file_bundle in file_bundles_of(inputs):
        (copy := tmp_path / file_bundle.folder.name).mkdir()
        for file in file_bundle.files:
            shutil.copy(file_bundle.folder / file, copy)
        places |= {name: copy / file for name, file in file_bundle.names.items()}
    shutil.rmtree(here)
    monkeypatch.setenv(*as_variables(places).popitem())
    with Grader(recipe) as grader:
        assert grader.code_digest == inputs.reward_code
    assert inputs.model.tokenizer_files.local_folder() == tmp_path / "tokenizer"
    assert not (tmp_path / "rm/optimizer.pt").exists()


def test_another_version_of_a_file_has_another_stamp(tmp_path):
    write(tmp_path, {"a/x": "1", "b/x": "2"})
    os.utime(tmp_path / "b/x", (0, 0))
    ours, theirs, missing = stamps([(tmp_path / name, [Path("x")], True) for name in "abc"])
    assert ours and theirs and ours != theirs and missing is None


def test_a_sent_dataset_gives_the_same_draws(recipe_with, toy, tmp_path):
    rows = [{"prompt": "z" * length, "digit": "1"} for length in (3, 900, 5)]  # One is too long.
    other = write_rows(tmp_path / "other.jsonl", rows)
    mixture = f"data.train=[{{name: {toy['data']['train']}, weight: 1}}, {{name: {other}, weight: 3}}]"
    inputs = open_inputs(recipe_with(mixture))
    sent = pickle.loads(pickle.dumps(inputs.train.portable(tmp_path)))
    sent.renderer.tokenizer = inputs.tokenizer
    assert sent.draw(range(60), 7) == inputs.train.draw(range(60), 7)


def test_the_key_of_some_draws_follows_all_that_decides_them(recipe_with, tmp_path):
    def key(*overrides, draws=range(4)):
        return open_inputs(recipe_with(*overrides)).draws_key(draws)

    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "a", "answer": "1"}] * 20)
    changes = [f"data.train={other}", "seed=1", "data.shuffle=false", "data.system_prompt=hi"]
    changes += ["model.chat_template=none", "model.chat_template_kwargs={enable_thinking: false}"]
    keys = [key(), key(draws=range(1, 5)), key(draws=range(5)), *map(key, changes)]
    assert len(set(keys)) == len(keys)
    assert key(changes[0], "environment={type: math}", "data.validation=null", "train.steps=9") == key(changes[0])


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ("resources.gpus_per_node=auto", [8, 8]),
        ("resources.gpus_per_node=2", [2, 2]),
        ("resources.gpus_per_node=auto train.backend.workers=12 rollout.engine.replicas=1", [8, 4]),
        ("train.backend.workers=6", [3, 3]),
    ],
)
def test_gpus_fill_one_node_after_another_and_cores_are_spread(recipe_with, overrides, sizes):
    recipe = recipe_with("resources.nodes=2", "rollout.prompts_per_step=6", *overrides.split())
    cluster = [Hardware(4, 0), *[Hardware(96, 8)] * 2]
    assert list(map(len, plan_placement(recipe, cluster).bundles_by_node)) == sizes
