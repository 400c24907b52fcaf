"""Conversion of a NeMo RL recipe to the equivalent short Pawl recipe."""

import os
import textwrap
from pathlib import Path

from pawl.components.errors import InputError
from pawl.components.recipe.overrides import Override
from pawl.components.storage.outputs import OutputFile
from pawl.pipelines.launch.recipe_source import resolve, short_text


def import_recipe(
    file: str | os.PathLike[str],
    *overrides: Override,
    output: str | os.PathLike[str] | None = None,
    recipe_only: bool = False,
) -> str:
    """Return the Pawl recipe as YAML, and write it to `output`, a new file. `recipe_only` reads no model config."""
    target = None if output is None else OutputFile(Path(output), "--output")
    if target:
        target.check()
    recipe, translation = resolve(file, overrides, "nothing" if recipe_only else "model")
    if translation is None:
        raise InputError(f"{file} is not a NeMo RL recipe: it has neither `policy` nor `defaults`.")
    notes = [f"From NeMo RL's {Path(file).name}.", *(f"Unlike NeMo RL, {text}." for text in translation.differences)]
    text = "".join(f"# {line}\n" for note in notes for line in textwrap.wrap(note, 118)) + short_text(recipe)
    if target:
        target.write(text.encode())
    return text
