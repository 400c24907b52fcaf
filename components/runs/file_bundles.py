"""The files outside the run directory that workers open: the user's code, a chat template, and models."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pawl.components.config.derived import single_rewards
from pawl.components.config.schema import Recipe
from pawl.components.core.secret_checks import is_key_file
from pawl.components.models.adapter_files import adapter_files, find_adapter
from pawl.components.models.files import ModelFiles, find_files, hub_name, needed_files
from pawl.components.rewards.settings import ScorerSettings
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.project_files import MODEL_SUFFIXES, GitIgnore, code_files, ignored_needs, project_files

PROJECT_MB = 64


@dataclass(frozen=True)
class FileBundle:
    """Files from one folder (code, a chat template or a model) to copy to the nodes that lack them."""

    kind: Literal["code", "template", "model"]
    folder: Path
    files: Sequence[Path]  # These paths, and those of the other fields, are relative to the folder.
    compared: Sequence[Path]  # A node needs no copy if it has these files unchanged.
    names: Mapping[str, Path]  # The names that workers pass to `relocated`, and the file that each means.
    is_immutable: bool = False  # The folder's name is a commit, so the files' times say nothing.
    left_out: int = 0  # The number of files that did not fit in `PROJECT_MB`.
    key_files: Sequence[Path] = ()  # Files that look like secret keys, which are never copied.
    problems: Sequence[str] = ()  # Why a copy would not work.


def file_bundles_of(inputs: Inputs, earlier: Iterable[Recipe] = ()) -> list[FileBundle]:
    """List the files that a run's workers need. `earlier` are the recipes of the steps that a fork inherited."""
    recipe, recipes, code = inputs.recipe, (inputs.recipe, *earlier), dict[Path, dict[str, Path]]()
    for source, file in code_files(*recipes).items():
        folder = file.parent if source.endswith(".py") else Path.cwd()
        code.setdefault(folder, {})[source] = file.relative_to(folder)
    found = [_project_bundle(folder, named, recipes) for folder, named in code.items()]

    for template in dict.fromkeys([recipe.model.chat_template, *(x.chat_template for x in recipe.teachers)]):
        if template and template != "none" and os.path.isfile(template):  # noqa: PTH113 (Path raises on a long one)
            name = Path(Path(template).name)
            found.append(FileBundle("template", Path(template).absolute().parent, [name], [name], {template: name}))

    infos = inputs.model, *(teacher.model for teacher in inputs.algorithm.teachers)
    used = [*(files for info in infos for files in (info.files, info.tokenizer_files)), inputs.algorithm.critic]
    models = [(str(files.folder), files) for files in used if files]
    for settings in single_rewards(recipe) if recipe.on_policy else ():
        if isinstance(settings, ScorerSettings):
            files = find_files(settings.model, settings.revision, "environment.model", with_weights=True)
            models += [(hub_name(settings.model, settings.revision), files), (str(files.folder), files)]
    for folder in dict.fromkeys(files.folder for _, files in models):
        found.append(_model_bundle([(name, files) for name, files in models if files.folder == folder]))
    if (lora := recipe.model.lora) and lora.adapter:
        folder = find_adapter(lora.adapter)
        needed = [Path(file.name) for file in adapter_files(folder)]
        found.append(FileBundle("model", folder.resolve(), needed, needed, {lora.adapter: Path()}))
    return found


def _model_bundle(uses: Sequence[tuple[str, ModelFiles]]) -> FileBundle:
    # A link in the project may lead to storage that every node has.
    folder, is_from_hub = uses[0][1].folder.resolve(), uses[0][1].commit is not None
    ignore, files = GitIgnore(), []
    for file in needed_files(folder, any(x.with_weights for _, x in uses)):
        if is_from_hub or ((file.suffix in MODEL_SUFFIXES or not ignore.ignores(file)) and not is_key_file(file)):
            files.append(file.relative_to(folder))
    return FileBundle("model", folder, files, files, {name: Path() for name, _ in uses}, is_immutable=is_from_hub)


def _project_bundle(folder: Path, named: dict[str, Path], recipes: Sequence[Recipe]) -> FileBundle:
    """Bundle a project's folder, since a function may import or read any file. If not all fit, code goes first."""
    sizes = dict(project_files(folder))
    key_files = [file for file in sizes if file.suffix != ".py" and is_key_file(folder / file)]
    for file in key_files:
        del sizes[file]
    code, room = [file for file in sizes if file.suffix == ".py"], PROJECT_MB << 20
    chosen = dict.fromkeys(named.values())
    for file in [*code, *sorted(sizes.keys() - code, key=lambda file: (sizes[file], file))]:
        if sizes[file] <= room:
            chosen[file], room = None, room - sizes[file]
    return FileBundle(
        "code",
        folder,
        list(chosen),
        compared=[file for file in chosen if file.suffix == ".py"],
        names={source: file for source, file in named.items() if source.endswith(".py")},
        left_out=len(sizes.keys() - chosen),
        key_files=key_files,
        problems=list(ignored_needs(folder, chosen, *recipes)),
    )
