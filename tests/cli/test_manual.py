"""The commands that the manual shows are commands that Pawl has."""

import re
import shlex
from pathlib import Path

import pytest

from pawl.pipelines.launch.recipe_source import shipped_recipes
from tests.cli.parsing import parse

ROOT = Path(__file__).parents[2]
COMMANDS = {
    re.split(r" (?:&&|>|\|) ", line)[0]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    for line in re.findall(r"^(?:scripts/)?pawl (.+)", page.read_text(), re.MULTILINE)
}


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_a_command_parses_and_names_a_file_or_a_shipped_recipe(line):
    parameters = parse(shlex.split(line, comments=True)).params
    recipe, overrides = parameters.get("recipe"), parameters.get("overrides", ())
    if line.startswith("serve"):  # Its recipes and overrides are one list.
        recipe, *overrides = parameters["words"]
    assert all("=" in word and not word.startswith("-") for word in overrides)
    is_scored_run = line.startswith("score runs/")
    assert recipe is None or is_scored_run or recipe.endswith(".yaml") or recipe in shipped_recipes()
