"""Write a NeMo RL recipe as the short Pawl recipe that it stands for."""

import os
import textwrap
from pathlib import Path

from pawl.components.errors import InputError
from pawl.components.storage.files import write_atomically
from pawl.pipelines.recipe_source import resolve, short_text


def import_recipe(
    file: str | os.PathLike[str],
    *overrides: str,
    output: str | os.PathLike[str] | None = None,
    recipe_only: bool = False,
) -> str:
    """Returns the text, and writes it to `output`, a new file. With `recipe_only` the model's config stays unread."""
    if output is not None and Path(output).exists():
        raise InputError(f"--output: {output} exists already.")
    recipe, translation = resolve(file, overrides, "nothing" if recipe_only else "model")
    if translation is None:
        raise InputError(f"{file} is not a NeMo RL recipe: it has neither `policy` nor `defaults`.")
    notes = [f"From NeMo RL's {Path(file).name}.", *(f"Unlike NeMo RL, {text}." for text in translation.differences)]
    text = "".join(f"# {line}\n" for note in notes for line in textwrap.wrap(note, 118)) + short_text(recipe)
    if output is not None:
        write_atomically(Path(output), text.encode())
    return text
