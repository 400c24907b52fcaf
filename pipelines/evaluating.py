"""Score a model on a recipe's held-out rows, in this process."""

import json
import os
from functools import partial
from pathlib import Path

from pawl.components.environments.grader import Grader
from pawl.components.errors import InputError, PawlError
from pawl.components.handles import Metrics
from pawl.components.inputs import open_inputs
from pawl.components.records import Group
from pawl.components.rollout import roll_out
from pawl.components.storage.files import write_atomically
from pawl.components.summary import summarise_validation
from pawl.infra.dvc_data import read_repository
from pawl.infra.environment import prepare_environment
from pawl.pipelines.recipe_source import RecipeSource, resolve_recipe


def evaluate(
    recipe: RecipeSource,
    *overrides: str,
    model: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
) -> Metrics:
    """The `validation/` metrics of `model`, by default the recipe's. `output` is a JSON file to write them to."""
    chosen = [f"model.name={os.fspath(model)}", "model.revision=null"] if model else []
    resolved = resolve_recipe(recipe, [*overrides, *chosen])
    if resolved.data.validation is None:
        raise InputError("data.validation is required: it names the rows to evaluate on")
    prepare_environment()
    inputs = open_inputs(resolved, read_repository)
    assert inputs.validation is not None

    import torch

    from pawl.components.backends import build_engine

    device = torch.device("cuda" if torch.cuda.is_available() and resolved.resources.gpus_per_node else "cpu")
    decode = inputs.train.renderer.tokenizer.decode
    engine = build_engine(resolved, inputs.model.files, device, decode)
    prompts, spec = inputs.validation.draw(range(len(inputs.validation))), inputs.rollout_spec(held_out=True)
    groups = roll_out(engine, prompts, spec, partial(decode, skip_special_tokens=True))
    with Grader(resolved) as grader:
        notes = grader.annotate(groups)
    errors = [note.grade.error for note in notes.values() if note.grade and note.grade.error]
    if errors and (len(errors) == len(notes) or resolved.environment.on_error == "stop"):
        raise PawlError(f"{len(errors)} of {len(notes)} gradings failed. The first: {errors[0]}")
    graded = [Group(group.prompt, tuple(s.annotated(notes[s.id]) for s in group.samples)) for group in groups]
    metrics = summarise_validation(graded).metrics
    if output is not None:
        write_atomically(Path(output), json.dumps(metrics, indent=2).encode() + b"\n")
    return metrics
