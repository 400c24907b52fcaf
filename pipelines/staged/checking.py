"""Checking all of a pipeline's stages before any runs, and finding those whose results exist already."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl.components.config.section import as_mapping
from pawl.components.errors import InputError
from pawl.components.models.edited_folders import with_overrides
from pawl.components.models.weight_files import entry_names, weight_files
from pawl.components.runs.export import complete_model_folder
from pawl.components.runs.inputs import Inputs
from pawl.pipelines.commands.check import describe_inputs, describe_outline, describe_trials
from pawl.pipelines.staged.definition import REFERENCE, Pipeline, PipelineStage, naming_stage, referred_stage
from pawl.pipelines.staged.directory import PipelineDirectory
from pawl.pipelines.staged.versions import find_version, is_done, open_stage

_CLASSIFIER = {"architectures": ["ModelForSequenceClassification"], "id2label": {"0": "a"}, "label2id": {"a": 0}}


@dataclass(frozen=True)
class Survey:
    done: dict[str, Path]  # The version of each stage that need not run.
    reports: dict[str, dict[str, Any]]  # What the check found for each other stage.


def survey(
    pipeline: Pipeline, names: Sequence[str], directory: PipelineDirectory | None, given: Mapping[str, Path]
) -> Survey:
    """Check the named stages, and raise `InputError` for the first that could not run.

    `given` are the models of the other stages that they need. A model that does not exist yet gets a stand-in.
    """
    done: dict[str, Path] = {}
    stand_ins: dict[str, Path] = {}
    reports = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            unbound = pipeline.stages[name]
            stage = unbound.bound({**given, **done, **stand_ins}.__getitem__)
            with naming_stage(pipeline.source, name), _naming_stand_ins(stand_ins):
                opened = open_stage(stage)
                has_real_models = stand_ins.keys().isdisjoint(unbound.needs)
                version = find_version(directory, stage, opened) if directory and has_real_models else None
                if version and is_done(stage, version):
                    done[name] = version
                    continue
                report = _describe_evaluation(opened) if stage.is_evaluation else describe_inputs(opened[0])
                report["notes"] = [_with_references(note, stand_ins) for note in report["notes"]]
                reports[name] = _about(unbound) | report
                if stage.makes_model:
                    stand_ins[name] = _stand_in(stage, opened[0], Path(scratch, f"{name}.stand-in"))
    return Survey(done, reports)


def outline(pipeline: Pipeline, with_layout: bool) -> dict[str, dict[str, Any]]:
    """Check each stage without opening data or weights. A model has the shape of the one that it starts from."""
    bases: dict[str, Any] = {}
    reports = {}
    for name, unbound in pipeline.stages.items():
        recipe = unbound.bound(lambda stage: bases[stage].name).recipe
        if earlier := referred_stage(unbound.recipe.model.name):
            changes = bases[earlier].config_overrides | recipe.model.config_overrides
            recipe = replace(
                recipe, model=replace(recipe.model, revision=bases[earlier].revision, config_overrides=changes)
            )
        bases[name] = recipe.model
        with naming_stage(pipeline.source, name):
            reports[name] = _about(unbound) | ({} if unbound.is_evaluation else describe_outline(recipe, with_layout))
    return reports


def _about(stage: PipelineStage) -> dict[str, Any]:
    return {"recipe": as_mapping(stage.recipe), "evaluate": stage.scored or None, "needs": stage.needs}


def _describe_evaluation(opened: Sequence[Inputs]) -> dict[str, Any]:
    return {"rows": len(opened[0].validation or ()), **describe_trials(opened[0])}


def _stand_in(stage: PipelineStage, inputs: Inputs, folder: Path) -> Path:
    """Make the model that a stage will export, with its tokenizer and template, but with the weights of its base."""
    base = with_overrides(inputs.model.files.local_folder(), _CLASSIFIER if stage.makes_reward_model else {})
    folder.mkdir()
    for path in {*weight_files(base), *(base / name for name in entry_names(base))}:
        if path.exists():
            (folder / path.name).symlink_to(path)
    for pattern in ("config.json", "generation_config.json", "hf_quant_config.json", "*.py"):
        for path in base.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    complete_model_folder(folder, inputs.recipe, inputs.model)
    return folder


@contextmanager
def _naming_stand_ins(stand_ins: Mapping[str, Path]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(_with_references(str(error), stand_ins)) from None


def _with_references(text: str, stand_ins: Mapping[str, Path]) -> str:
    for name, folder in stand_ins.items():
        text = text.replace(str(folder), REFERENCE + name)
    return text
