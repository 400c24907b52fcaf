"""The commands that the manual shows are commands that Pawl has."""

import re
import shlex
from pathlib import Path

import pytest

from pawl.cli.main import parse_arguments
from pawl.pipelines.recipe_source import shipped_recipes

ROOT = Path(__file__).parents[2]
COMMANDS = {
    line.partition("&&")[0]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    for line in re.findall(r"^(?:scripts/)?pawl (.+)", page.read_text(), re.MULTILINE)
}


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_a_command_parses_and_names_a_file_or_a_shipped_recipe(line):
    arguments = parse_arguments(shlex.split(line, comments=True))
    recipe, overrides = getattr(arguments, "recipe", None), getattr(arguments, "overrides", ())
    if arguments.command == "serve":  # Its recipes come at the head of its overrides.
        recipe, *overrides = overrides
    assert all("=" in word and not word.startswith("-") for word in overrides)
    assert recipe is None or recipe.endswith(".yaml") or recipe in shipped_recipes()
