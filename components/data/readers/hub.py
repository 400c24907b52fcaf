"""A reader for a dataset on the Hub, at one commit."""

from pathlib import Path
from typing import Any

from pawl.components.config.data import DataSource
from pawl.components.core.files import digest_of
from pawl.components.core.paths import ROW_SUFFIXES, format_suffix
from pawl.components.core.pins import pin_commit, pinned_revision
from pawl.components.data.readers.arrow_rows import BATCH_ROWS, numbered
from pawl.components.data.readers.splits import Term, choose, written_terms
from pawl.components.errors import InputError, brief
from pawl.components.rows.row_store import NumberedRows, SourceFile, Table


def hub_table(source: DataSource, held_out: bool) -> Table:
    """Read a Hub dataset at the commit that is pinned for it, or else at the one that its revision has now."""
    from huggingface_hub import HfApi

    name = str(source.name)
    revision = pinned_revision(f"datasets/{name}", source.revision)
    try:
        commit = HfApi().resolve_revision(name, repo_type="dataset", revision=revision).resolved
        builder, terms = _prepared(source, held_out, commit)
        splits = {term.split: builder.as_dataset(term.split) for term in terms}
    except InputError:
        raise
    except Exception as error:  # `datasets` raises many types of error when it cannot get the data.
        what = f"this run's commit {revision} is" if revision != source.revision else "no such file, and"
        raise InputError(f"{name}: {what} not loadable from the Hub ({brief(error)})") from None
    pin_commit(f"datasets/{name}", source.revision, commit)

    def read_split(term: Term) -> tuple[SourceFile, NumberedRows]:
        rows = term.rows(len(splits[term.split]), name)
        batches = (splits[term.split].select(rows) if rows else splits[term.split]).with_format("arrow")
        origin = {"hub": name, "subset": source.subset, "split": term.split + term.bounds, "revision": source.revision}
        found = SourceFile(f"{name} ({term.split})", "row", origin | {"commit": commit})
        return found, numbered(batches.iter(BATCH_ROWS), rows.start + 1)

    return Table(f"{name} ({'+'.join(term.split + term.bounds for term in terms)})", map(read_split, terms))


def _prepared(source: DataSource, held_out: bool, commit: str) -> tuple[Any, list[Term]]:
    """Fetch the splits that are used, where `load_dataset` would fetch them all."""
    builder = _builder(source, held_out, commit)
    files = builder.config.data_files  # None if the Hub is out of reach, and the builder stands for a cache.
    terms = choose(str(source.name), list(map(str, files or builder.info.splits)), source.split, held_out)
    if files:
        for unused in files.keys() - {term.split for term in terms}:
            del files[unused]
        builder.info.splits = builder.info.size_in_bytes = None  # The card's sizes are for all the splits.
    builder.download_and_prepare()
    return builder, terms


def _builder(source: DataSource, held_out: bool, commit: str) -> Any:
    import datasets

    # Each choice of splits has a separate cache, since `datasets` assumes that whatever is in its cache is complete.
    # Without the Hub it also takes the commit that it cached last, whichever was asked for.
    asked = sorted({term.split for term in written_terms(source.split)}) if source.split else held_out
    cache = Path(datasets.config.HF_DATASETS_CACHE, "pawl", digest_of(commit, source.subset, asked)[:32])
    is_file = source.subset and format_suffix(Path(source.subset)) in ROW_SUFFIXES
    chosen = {"data_files": source.subset} if is_file else {"name": source.subset}
    try:
        return datasets.load_dataset_builder(source.name, **chosen, revision=commit, cache_dir=str(cache))
    except ConnectionError:  # A machine without a network may have been given the dataset with `load_dataset`.
        whole = datasets.load_dataset_builder(source.name, **chosen, revision=commit)
        if whole.hash != commit or whole.config.data_files:
            raise
        return whole
