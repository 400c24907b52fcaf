"""Reports on a dataset: the rows that were dropped or truncated, and token statistics for the rest."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from pawl.components.chat.supervision import Tokens
from pawl.components.data.dataset import Dataset
from pawl.components.data.encoding import Fit
from pawl.components.data.scan import checked


def notes_on(dataset: Dataset) -> Iterator[str]:
    """Yield messages about dropped and truncated rows. In a large dataset they rest on a sample of the long rows."""
    for part in dataset.parts:
        limit, is_prompt = f"model.max_length ({part.encoder.model.max_length})", part.encoder.recipe.on_policy
        overlong, shortened, unknown = map(part.having, (Fit.OVERLONG, Fit.SHORTENED, Fit.UNKNOWN))
        if len(overlong):
            what, first = "whose prompt" if is_prompt else "that", part.table.where(int(overlong[0]))
            yield f"Dropped {len(overlong)} rows {what} cannot fit {limit}. First: {first}"
        if len(shortened) and is_prompt:
            effect = "leaves the completion less room than max_new_tokens"
            yield f"{part.table.name}: in {len(shortened)} rows, {limit} {effect}"
        elif len(shortened):
            yield f"{part.table.name}: cut {len(shortened)} rows to {limit}, so they do not teach the model to stop"
        if len(unknown) and len(overlong) + len(shortened):
            long_ones = part.scan.bounds[part.rows] + part.encoder.room > part.encoder.model.max_length
            yield (
                f"{part.table.name}: those were found among {long_ones.sum() - len(unknown)} long rows. Training "
                f"measures {len(unknown)} more as it draws them, and another row replaces one that cannot fit."
            )
        if count := len(part.having(Fit.MALFORMED)):
            yield f"Dropped {count} malformed rows. First: {part.first_error()}"
        if len(unwanted := part.having(Fit.UNWANTED)):
            yield f"Left out {len(unwanted)} rows whose label is false. First: {part.table.where(int(unwanted[0]))}"


@dataclass(frozen=True)
class TokenStats:
    """Statistics from tokenising every row of a dataset."""

    lengths: np.ndarray  # For each row that is used, the length of its longest context.
    tokens: int
    trained_tokens: int
    prompt_hashes: np.ndarray
    duplicates: int  # Rows with the same tokens and images as an earlier one.
    overlong: int
    shortened: int
    malformed: int
    by_source: dict[str, int]

    def length_metrics(self) -> dict[str, Any]:
        names, percentiles = ("min", "median", "p95", "max"), (0, 50, 95, 100)
        values = np.percentile(self.lengths, percentiles, method="inverted_cdf").tolist()
        return dict(zip(names, values, strict=True)) | {"mean": round(float(self.lengths.mean()), 1)}


def token_stats(dataset: Dataset) -> TokenStats:
    lengths, prompt_hashes, row_hashes = array("q"), array("q"), bytearray()
    tokens = trained_tokens = 0
    counts = Counter({x: sum(len(part.having(x)) for part in dataset.parts) for x in (Fit.OVERLONG, Fit.MALFORMED)})
    by_source = {part.source: 0 for part in dataset.parts}
    for part, index in dataset.each_row():
        fit, encoded = checked(part.table, part.encoder, index)
        counts[fit] += 1
        if encoded:
            sequences = encoded.sequences
            lengths.append(max(sequence.length for sequence in sequences))
            tokens += sum(len(sequence.ids) for sequence in sequences)
            trained_tokens += sum(int(sequence.trained.sum()) for sequence in sequences)
            prompt_hashes.append(part.scan.prompt_hashes[index])
            contents = [part.scan.image_hashes[index], *(sequence.ids for sequence in sequences)]
            row_hashes += hashlib.blake2b(b"|".join(x.tobytes() for x in contents), digest_size=8).digest()
            by_source[part.source] += 1
    duplicates = len(lengths) - len(np.unique(np.frombuffer(row_hashes, np.int64)))
    unfit = counts[Fit.OVERLONG], counts[Fit.SHORTENED], counts[Fit.MALFORMED]
    return TokenStats(np.array(lengths), tokens, trained_tokens, np.array(prompt_hashes), duplicates, *unfit, by_source)


def first_example(dataset: Dataset) -> list[list[dict[str, Any]]]:
    """Return each sequence of the first draw as the model reads it, in runs of trained and untrained text."""
    return [list(_runs(dataset.renderer.tokenizer, sequence)) for sequence in dataset.first().sequences]


def _runs(tokenizer: Any, sequence: Tokens) -> Iterator[dict[str, Any]]:
    for start, stop in sequence.spans:
        if start:
            yield {"text": "\n\n(The next answer has a context of its own:)\n\n", "trained": False}
        end, shown = start, 0
        for is_trained, members in groupby(sequence.trained[start:stop].tolist()):
            end += len(list(members))
            # Decode from the context's start, since many tokenizers drop a space that begins a text.
            text = tokenizer.decode(sequence.ids[start:end].tolist(), clean_up_tokenization_spaces=False)
            yield {"text": text[shown:], "trained": is_trained}
            shown = len(text)
