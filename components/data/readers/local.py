"""Reads one split of local files. Their splits come from a dataset card, `save_to_disk`'s listing, or their names."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from pawl.components.config.data import DataSource
from pawl.components.core.paths import is_pattern
from pawl.components.data.readers.file_rows import list_files, listed_in, matching_files, read_file
from pawl.components.data.readers.splits import ALL, Term, choose, is_held_out, is_plain, keywords_in, standard_names
from pawl.components.errors import InputError, brief
from pawl.components.rows.columns import Columns
from pawl.components.rows.row_store import NumberedRows, SourceFile, Table

_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)
_NAMED_FILES = 5


@dataclass(frozen=True)
class SplitLayout:
    """A dataset's files, by split."""

    splits: dict[str, list[Path]]
    guessed: tuple[Path, ...] = ()  # Files whose names hold more than a split's name, or none.
    ambiguous: tuple[Path, ...] = ()  # Files whose names have words for both a training and a held-out split.
    descriptions: tuple[Path, ...] = ()  # Files that are in no split, as they seem to be metadata.


def layout_of(path: Path, subset: str | None, columns: Columns) -> SplitLayout:
    """Find the splits of a file, a folder or a pattern."""
    config = _config(path, subset)
    folder = path / str(config.get("data_dir", ""))
    if "data_files" in config:
        return SplitLayout({split: matching_files(folder, globs) for split, globs in _patterns(path, config).items()})
    if (listing := folder / "dataset_dict.json").is_file():
        return SplitLayout({split: list_files(folder / split, columns).rows for split in listed_in(listing, "splits")})
    files, descriptions = list_files(folder, columns)
    return replace(_by_name(folder, files), descriptions=tuple(descriptions))


def _config(folder: Path, subset: str | None) -> dict[str, Any]:
    """Return the entry of `configs` in the folder's dataset card that `subset` names, or the default one."""
    configs = {str(config.get("config_name", "default")): config for config in _configs(folder)}
    if subset is None:
        defaults = [x for name, x in configs.items() if name == "default" or x.get("default") or len(configs) == 1]
        if configs and not defaults:
            raise InputError(f"{folder}: has the subsets {', '.join(configs)}", hint="Choose with `subset`.")
        return defaults[0] if defaults else {}
    if subset not in configs:
        others = f"only {', '.join(configs)}" if configs else "as no README.md lists its configs"
        raise InputError(f"{folder}: has no subset {subset}, {others}")
    return configs[subset]


def _configs(folder: Path) -> list[dict[str, Any]]:
    for card in filter(Path.is_file, [folder / ".huggingface.yaml", folder / "README.md"]):
        text = card.read_text("utf-8-sig", "replace")  # A README's prose may be in any encoding.
        if card.suffix == ".md":
            text = found[1] if (found := _FRONT_MATTER.match(text)) else ""
        if re.search(r"^configs\s*:", text, re.MULTILINE):
            try:  # Older cards list only the names.
                return [x for x in yaml.safe_load(text)["configs"] or [] if isinstance(x, dict)]
            except (yaml.YAMLError, TypeError) as error:
                raise InputError(f"{card}: its configs cannot be read ({brief(error)})") from None
    return []


def _patterns(folder: Path, config: dict[str, Any]) -> dict[str, list[str]]:
    from datasets.data_files import sanitize_patterns

    try:
        return {split: list(map(str, found)) for split, found in sanitize_patterns(config["data_files"]).items()}
    except (ValueError, TypeError) as error:
        raise InputError(f"{folder}: the data_files in its card cannot be read ({brief(error)})") from None


def _by_name(path: Path, files: list[Path]) -> SplitLayout:
    root = _root(path)
    names = {file: file.relative_to(root).parts for file in files}
    # A word that all the files have is a part of the dataset's name, as in `human_eval_train.jsonl`.
    shared = set.intersection(*(keywords_in("/".join(parts)) for parts in names.values()))
    chosen = shared & keywords_in(f"{root.name}/{path.relative_to(root)}")
    found = {file: _splits_named(file, parts, shared, chosen) for file, parts in names.items()}
    splits: dict[str, list[Path]] = {}
    for file, named in found.items():
        for split in sorted(named):
            splits.setdefault(split, []).append(file)

    rest = [file for file in files if not any(map(is_held_out, found[file]))]
    if rest == files and not any(map(_shard_of, splits.get("train", ()))):  # No file is held out.
        splits |= dict.fromkeys(["train", *sorted(standard_names(shared))], files)
    elif rest and "train" not in standard_names(keywords_in("/".join(splits))):
        splits["train"] = rest
    guessed = tuple(file for file, parts in names.items() if not _shard_of(file) and not any(map(is_plain, parts)))
    return SplitLayout(splits | {ALL: files}, guessed, tuple(file for file in files if len(found[file]) > 1))


def _root(path: Path) -> Path:
    """Return the folder below which names can stand for splits."""
    if path.exists():
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda part: not is_pattern(part), path.parent.parts))


def _shard_of(file: Path) -> str | None:
    """Return the split of a file such as `push_to_hub` writes: `data/train_sft-00000-of-00003.parquet`."""
    found = _SHARD.match(file.name)
    return found[1] if found and file.absolute().parent.name == "data" else None


def _splits_named(file: Path, parts: tuple[str, ...], shared: set[str], chosen: set[str]) -> set[str]:
    """Return the split that a path names, or none, or both `train` and a held-out one.

    A name that is nothing but a split's, as in `train/unit_test_tasks.jsonl`, overrules one that only has such a word.
    It counts even if all the files have it, unless the user has `chosen` those files by it.
    """
    plain = standard_names(keywords_in("/".join(filter(is_plain, parts))) - chosen)
    loose = standard_names(keywords_in("/".join(parts)) - shared)
    if (shard := _shard_of(file)) and not is_plain(shard):
        words = keywords_in(shard)
        if not words & chosen and (plain or loose) <= standard_names(words):  # Nothing else in the path disagrees.
            return {shard}
    named = plain - {"train"} or plain or loose
    return named - {"validation"} if "test" in named else named


def local_table(source: DataSource, held_out: bool, held_out_files: Collection[Path]) -> Table:
    """Read the source's split. If it names none, the `held_out_files` are left out, unless they are all there is."""
    path, columns = Path(str(source.name)).expanduser(), Columns.of(source)
    layout, terms = _chosen(source, held_out)
    files = {term.split: layout.splits[term.split] for term in terms}
    if source.split is None:
        files = {key: [x for x in found if x.resolve() not in held_out_files] or found for key, found in files.items()}

    def read_term(term: Term) -> Iterator[tuple[SourceFile, NumberedRows]]:
        whole = (read_file(file, str(file), {}, columns) for file in files[term.split])
        if not term.bounds:
            return whole
        table = Table(str(path), whole)
        return table.slice(term.rows(len(table), str(path)))

    table = Table(str(path), (file for term in terms for file in read_term(term)))
    notes, read = table.files[0].notes, {file for found in files.values() for file in found}
    unread = [x for x in layout.guessed if x not in read and x.resolve() not in held_out_files]
    if unread and source.split is None:
        what = f"not in its split {terms[0].split}, and so left out"
        notes.append(f"{path}: {what}: {_named(unread)}. `split: {ALL}` reads every file.")
    if layout.descriptions:
        notes.append(f"{path}: left out as metadata, with no column of a row: {_named(layout.descriptions)}")
    return table


def _named(files: Sequence[Path]) -> str:
    return ", ".join(map(str, files[:_NAMED_FILES])) + (" and more" if len(files) > _NAMED_FILES else "")


def whole_files(source: DataSource) -> set[Path]:
    """Return the files of which a validation source takes every row."""
    try:
        layout, terms = _chosen(source, held_out=True)
    except InputError:
        return set()  # Opening the source will report the error, if the run needs it at all.
    return {file.resolve() for term in terms if not term.bounds for file in layout.splits[term.split]}


def _chosen(source: DataSource, held_out: bool) -> tuple[SplitLayout, list[Term]]:
    path = Path(str(source.name)).expanduser()
    if source.revision:
        raise InputError(f"{path}: revision is for Hub datasets and repositories, not files")
    layout = layout_of(path, source.subset, Columns.of(source))
    if layout.ambiguous and source.split != ALL:
        message = f"{layout.ambiguous[0]}: its name has words for both a training and a held-out split"
        raise InputError(message, hint=f"Rename it, name the files one by one, or read them all with `split: {ALL}`.")
    # If the files have no held-out split, a validation source takes all of them.
    terms = choose(str(path), layout.splits, source.split, held_out and any(map(is_held_out, layout.splits)))
    if empty := next((term.split for term in terms if not layout.splits[term.split]), None):
        raise InputError(f"{path}: no file matches what its card gives for the split {empty}")
    return layout, terms
