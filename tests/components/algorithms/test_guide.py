"""The examples of the manual, and the shipped environments, played as they are written."""

import re
from pathlib import Path

import pytest

from tests.tool_model import staged

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/environments.md").read_text()
FILES = dict(re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", PAGE, re.DOTALL))
SMALL = "rollout.samples_per_prompt=2", "rollout.max_new_tokens=4", "model.precision=float32"


def played(recipe, model):
    with staged(recipe, f"model.name={model}", "model.max_length=512", *SMALL) as stage:
        samples = stage.play(range(1))
    stage.assert_sampled_as_stored(samples)
    assert [sample.grade.error for sample in samples] == [None, None]
    return samples


@pytest.mark.parametrize(("name", "turns", "reward"), [("lock", 2, -0.2), ("shop", 1, 0), ("critic", 2, 0)])
def test_an_example_of_the_manual_plays(name, turns, reward, tool_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file, text in FILES.items():
        Path(file).write_text(text)
    sample = played(Path(f"{name}.yaml"), tool_model)[0]
    assert (sample.episode.turns, sample.grade.reward, sample.context_starts) == (turns, reward, ())


@pytest.mark.parametrize(("name", "turns"), [("agent", 2), ("guess-number", 3)])
def test_a_shipped_environment_plays(name, turns, tool_model):
    assert played(ROOT / f"pipelines/recipes/{name}.yaml", tool_model)[0].episode.turns == turns
