"""The commands and files that guide a user: recipes, doctor, warnings, and the skill."""

import json
import re
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.models.families.warnings import family_warnings
from pawl.pipelines.launch.pipeline_source import shipped_pipelines
from pawl.pipelines.launch.recipe_source import shipped_recipes
from tests.runs import free_port
from tests.tiny import save_tiny_model


def test_every_recipe_is_listed_with_its_hardware(capsys):
    assert main(["recipes", "--json"]) == 0
    listed = {recipe["name"]: recipe for recipe in json.loads(capsys.readouterr().out)}
    assert listed.keys() == shipped_recipes().keys() | shipped_pipelines().keys()
    assert (listed["grpo-30b-moe-32gpu"]["hardware"], listed["grpo-30b-moe-32gpu"]["run"]) == (
        "32 x 80 GB GPU",
        "never",
    )


def test_the_doctor_finds_a_dead_service_and_a_broken_engine_and_shows_no_password(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PAWL_HOME", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    (tmp_path / "engines/vllm").mkdir(parents=True)
    assert main(["doctor", "--json"]) == 1
    printed = capsys.readouterr().out
    found = {finding["name"]: finding for finding in json.loads(printed)}
    assert [found[name]["state"] for name in ("MLflow", "vllm", "sglang", "Prefect")] == [
        "problem",
        "problem",
        "absent",
        "ok",
    ]
    assert "pawl engine install vllm" in found["vllm"]["mend"] and "hunter2" not in printed


@pytest.mark.parametrize(
    ("kind", "template", "overrides", "warning"),
    [
        ("qwen3", "<think> enable_thinking", [], "Raise rollout.max_new_tokens to 2048 or set"),
        ("qwen3", "<think> enable_thinking", ["model.chat_template_kwargs={enable_thinking: false}"], None),
        ("qwen3_5_text", "<think>", ["rollout.max_new_tokens=4096"], "to 8192."),
        ("qwen3_moe", "", ["model.freeze_router=true"], None),
        ("qwen2", "", ["model.name=org/DeepScaleR-1.5B", "rollout.engine.type=vllm"], "enforce_eager"),
    ],
)
def test_known_problems_are_warned_of(recipe_with, kind, template, overrides, warning):
    found = " ".join(family_warnings(recipe_with(*overrides), AutoConfig.for_model(kind), template))
    assert warning in found if warning else not found


def test_check_gives_the_warnings(toy, tmp_path):
    notes = pipelines.check(toy, f"model.name={save_tiny_model(tmp_path, 'qwen3_moe')}")["notes"]
    assert any("model.freeze_router" in note for note in notes)


def test_init_installs_a_skill_whose_commands_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "dvc-state"))
    skills = [name for name in pipelines.init(tmp_path / "project") if name.endswith("SKILL.md")]
    text = (tmp_path / "project" / skills[0]).read_text()
    assert len(skills) == 2 and yaml.safe_load(text.split("---")[1])["name"] == Path(skills[0]).parent.name
    assert all(main([command, "--help"]) == 0 for command in re.findall(r"`pawl (\w+)", text))
