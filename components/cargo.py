"""The files outside the run directory that workers open: the user's code, a chat template, and models."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pawl.components.inputs import Inputs
from pawl.components.models.files import ModelFiles, find_files, hub_name, needed_files
from pawl.components.recipe.data_rules import environments
from pawl.components.recipe.grading import ScorerSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.user_code import is_reference

PROJECT_MB = 64
_PROJECT_ENTRIES = 20_000  # To look at. A function's file may lie in a home folder.
_NOT_PROJECT = {"__pycache__", "node_modules"}
_MARKS_OF_OTHER_FOLDERS = {"pyvenv.cfg", "conda-meta", "lineage.json"}  # Installed packages, and runs.


@dataclass(frozen=True)
class Cargo:
    """Some of a folder's files, which travel together."""

    kind: Literal["code", "template", "model"]
    folder: Path
    files: Sequence[Path]  # Relative to the folder, as are all below.
    compared: Sequence[Path]  # A node that has these as they are here needs no copy.
    names: Mapping[str, Path]  # What workers will ask `relocated` for.
    is_immutable: bool = False  # The folder's name is a commit, so the files' times say nothing.
    left_out: int = 0


def cargo_of(inputs: Inputs, earlier: Iterable[Recipe] = ()) -> list[Cargo]:
    """`earlier` are the recipes by which a fork replays its parent's steps."""
    recipe, code = inputs.recipe, dict[Path, dict[str, Path]]()
    for reference in _references((recipe, *earlier)):
        source = reference.rpartition(":")[0]
        module = Path(*source.split("."))
        if source.endswith(".py") and Path(source).is_file():
            code.setdefault(Path(source).absolute().parent, {})[source] = Path(Path(source).name)
        elif any(os.path.isfile(file) for file in (f"{module}.py", module / "__init__.py")):  # noqa: PTH113
            code.setdefault(Path.cwd(), {})
    found = [_project(folder, names) for folder, names in code.items()]

    for template in dict.fromkeys([recipe.model.chat_template, *(x.chat_template for x in recipe.teachers)]):
        if template and template != "none" and os.path.isfile(template):  # noqa: PTH113 (Path raises on a long one)
            name = Path(Path(template).name)
            found.append(Cargo("template", Path(template).absolute().parent, [name], [name], {template: name}))

    infos = inputs.model, *(teacher.model for teacher in inputs.algorithm.teachers)
    used = [*(files for info in infos for files in (info.files, info.tokenizer_files)), inputs.algorithm.critic]
    models = [(str(files.folder), files) for files in used if files]
    for settings in environments(recipe).values() if recipe.on_policy else ():
        if isinstance(settings, ScorerSettings):
            files = find_files(settings.model, settings.revision, "environment.model", with_weights=True)
            models += [(hub_name(settings.model, settings.revision), files), (str(files.folder), files)]
    for folder in dict.fromkeys(files.folder for _, files in models):
        found.append(_model([(name, files) for name, files in models if files.folder == folder]))
    return found


def _references(value: Any) -> Iterator[str]:
    """Of every key that may name a file, so that a new key for a function needs no change here."""
    if isinstance(value, tuple):
        for item in value:
            yield from _references(item)
    elif is_dataclass(value):
        for field in fields(value):
            item = getattr(value, field.name)
            texts = (item if isinstance(item, tuple) else [item]) if field.metadata["path"] else ()
            yield from (text for text in texts if isinstance(text, str) and is_reference(text))
            yield from _references(item)


def _model(uses: Sequence[tuple[str, ModelFiles]]) -> Cargo:
    # A link in the project may lead to storage that every node has.
    folder, is_from_hub = uses[0][1].folder.resolve(), uses[0][1].commit is not None
    files = [file.relative_to(folder) for file in needed_files(folder, any(x.with_weights for _, x in uses))]
    return Cargo("model", folder, files, files, {name: Path() for name, _ in uses}, is_immutable=is_from_hub)


def _project(folder: Path, names: dict[str, Path]) -> Cargo:
    """All its files, since a function may import or read any at any time. If they are too many, code goes first."""
    sizes = dict(project_files(folder))
    code, room = [file for file in sizes if file.suffix == ".py"], PROJECT_MB << 20
    chosen = dict.fromkeys(names.values())
    for file in [*code, *sorted(sizes.keys() - code, key=lambda file: (sizes[file], file))]:
        if sizes[file] <= room:
            chosen[file], room = None, room - sizes[file]
    compared = [file for file in chosen if file.suffix == ".py"]
    return Cargo("code", folder, list(chosen), compared, names, left_out=len(sizes.keys() - chosen))


def project_files(root: Path) -> Iterator[tuple[Path, int]]:
    """With their sizes, and without hidden files, runs and installed packages."""
    return islice(_files_by_depth(root), _PROJECT_ENTRIES)


def _files_by_depth(root: Path) -> Iterator[tuple[Path, int]]:
    """With their sizes. Links are followed, except back to a folder that holds them."""
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        with contextlib.suppress(OSError):
            entries = sorted(folder.iterdir())
            if folder != root and not _MARKS_OF_OTHER_FOLDERS.isdisjoint(entry.name for entry in entries):
                continue
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _NOT_PROJECT or not os.access(entry, os.R_OK):
                    continue
                if entry.is_file():
                    yield entry.relative_to(root), entry.stat().st_size
                elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
                    waiting.append(entry)
