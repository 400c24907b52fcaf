"""Choosing the files of a user's project that may be sent to a cluster."""

import ast
import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from dulwich.config import StackedConfig
from dulwich.errors import NotGitRepository
from dulwich.ignore import IgnoreFilter, IgnoreFilterManager, default_user_ignore_filter_path
from dulwich.repo import Repo

from pawl.components.core.home import credential_file
from pawl.components.core.user_code import is_reference
from pawl.components.errors import InputError, brief

# The kinds of file that loading a model or a tokenizer reads. Only these are sent even though git ignores them.
MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja", ".tiktoken", ".py", ".spm", ".codes")
_PROJECT_ENTRIES = 20_000  # The most files to look at, since a function's file may lie in a home folder.
_NOT_PROJECT = {"__pycache__", "node_modules"}
_OTHER_FOLDER_MARKERS = {"pyvenv.cfg", "conda-meta", "lineage.json"}  # Installed packages, and runs.
_ADVICE = "so it is not sent to the cluster. Take it out of .gitignore, or put it where every node has it."


class GitIgnore:
    """The ignore rules of each path's repository or, outside a repository, of the `.gitignore` files above it.

    dulwich applies the rules, so git need not be installed.
    """

    def __init__(self) -> None:
        self._top_of, self._rules_of = cache(_top_of), cache(_rules_of)

    def ignores(self, path: Path) -> bool:
        """Return whether git ignores the path. A link is ignored if either it or its target is."""
        return any(map(self._ignores, dict.fromkeys([path.absolute(), path.resolve()])))

    def _ignores(self, path: Path) -> bool:
        top = self._top_of(path.parent)
        (manager, tracked), name = self._rules_of(top), path.relative_to(top)
        if name in tracked:
            return False
        return manager.may_prune_directory(f"{name}/") if path.is_dir() else bool(manager.is_ignored(str(name)))


def _top_of(folder: Path) -> Path:
    above = [folder, *folder.parents]
    if repository := next((x for x in above if (x / ".git").is_file() or (x / ".git/HEAD").is_file()), None):
        return repository
    # A .gitignore in a home folder often holds `*`, for a repository of dotfiles that is kept elsewhere.
    with_rules = [x for x in above if (x / ".gitignore").is_file() and not Path.home().is_relative_to(x)]
    return with_rules[-1] if with_rules else folder


def _rules_of(top: Path) -> tuple[IgnoreFilterManager, set[Path]]:
    """Return a repository's rules, and its tracked files with their folders. Git ignores nothing that it tracks."""
    try:
        with contextlib.closing(Repo(top)) as repository:
            files = [Path(name.decode(errors="surrogateescape")) for name in repository.open_index()]
            config, excludes = repository.get_config_stack(), [Path(repository.commondir(), "info/exclude")]
    except NotGitRepository:
        files, config, excludes = [], StackedConfig.default(), []
    except Exception as error:  # dulwich has no common class for what it cannot read.
        raise InputError(f"Cannot tell which files the repository in {top} ignores ({brief(error)}).") from None
    # Later rules win. `from_repo` would miss the main repository's list in a linked worktree.
    lists = [Path(default_user_ignore_filter_path(config)).expanduser(), *excludes]
    filters = [IgnoreFilter.from_path(path) for path in lists if path.is_file()]
    manager = IgnoreFilterManager(str(top), filters, config.get_boolean((b"core",), b"ignorecase", False) or False)
    folders = (folder for parent in {x.parent for x in files} for folder in (parent, *parent.parents))
    return manager, {*files, *folders}


def project_files(root: Path, with_ignored: bool = False) -> Iterator[tuple[Path, int]]:
    """Yield a folder's files with their sizes, without git-ignored or hidden files, runs and installed packages."""
    return islice(_files_by_depth(root, None if with_ignored else GitIgnore()), _PROJECT_ENTRIES)


def code_files(*recipes: Any) -> dict[str, Path]:
    """Return the user's files that hold the recipes' functions, each by its `file.py` or `package.module`."""
    found = {}
    for text, is_path in _strings(recipes):
        if is_path and is_reference(text):
            source = text.rpartition(":")[0]
            files = [Path(source)] if source.endswith(".py") else _module_files(Path.cwd(), source)[-1:]
            if files and os.path.isfile(files[0]):  # noqa: PTH113 (any text)
                found[source] = files[0].absolute()
    return found


def ignored_needs(root: Path, sent: Iterable[Path], *recipes: Any) -> Iterator[str]:
    """Name each git-ignored file in `root` that is not `sent`, though the recipes' code imports it or is given it."""
    ignore, present = GitIgnore(), {root / file for file in sent}

    def is_missing(file: Path) -> bool:
        return file.is_relative_to(root) and file not in present and ignore.ignores(file)

    for source, first in code_files(*recipes).items():
        waiting, folder = [first], first.parent if source.endswith(".py") else Path.cwd()
        for file in waiting:
            for module in (x for x in _imported(file, folder) if x not in waiting):
                waiting.append(module)
                if is_missing(module):
                    yield f"{file} imports {module}, which git ignores, {_ADVICE}"
    for text, is_path in _strings(recipes):
        if is_path is None and os.path.isfile(text) and is_missing(Path(text).absolute()):  # noqa: PTH113 (any text)
            yield f"The recipe's options name {text}, which git ignores, {_ADVICE}"


def _strings(value: Any, is_path: bool | None = False) -> Iterator[tuple[str, bool | None]]:
    """Yield each string in a recipe, and whether its key takes a path. That is None within free-form options."""
    if isinstance(value, str):
        yield value, is_path
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _strings(item, is_path)
    elif isinstance(value, Mapping):
        yield from _strings(list(value.values()), None)
    elif is_dataclass(value):
        for field in fields(value):
            yield from _strings(getattr(value, field.name), field.metadata["path"])


def _imported(file: Path, folder: Path) -> Iterator[Path]:
    """Yield the files in `folder` that loading this one imports. An import under `if` or `try` may not be needed."""
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (x for alias in statement.names for x in _module_files(folder, alias.name))
        elif isinstance(statement, ast.ImportFrom):
            start = file.joinpath(*[".."] * statement.level) if statement.level else folder
            for alias in statement.names:
                name = f"{statement.module or ''}.{alias.name}".lstrip(".")
                yield from _module_files(Path(os.path.normpath(start)), name)


def _module_files(folder: Path, name: str) -> list[Path]:
    """Return the files that importing a dotted name runs, outermost first."""
    parts = name.split(".")
    stems = [folder.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
    return [x for stem in stems for x in (stem / "__init__.py", Path(f"{stem}.py")) if os.path.isfile(x)]  # noqa: PTH113


def _files_by_depth(root: Path, ignore: GitIgnore | None) -> Iterator[tuple[Path, int]]:
    """Links are followed, except back to a folder that holds them."""
    waiting, credentials = deque([root]), credential_file("any").parent.resolve()
    while waiting:
        folder = waiting.popleft()
        with contextlib.suppress(OSError):
            entries = sorted(folder.iterdir())
            if folder != root and not _OTHER_FOLDER_MARKERS.isdisjoint(entry.name for entry in entries):
                continue
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _NOT_PROJECT or not os.access(entry, os.R_OK):
                    continue
                if entry.resolve() == credentials or (ignore and ignore.ignores(entry)):
                    continue
                if entry.is_file():
                    yield entry.relative_to(root), entry.stat().st_size
                elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
                    waiting.append(entry)
