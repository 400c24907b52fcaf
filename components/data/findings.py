"""What the user should know about a dataset: the rows that do not fit as they are, and figures on the rest."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from pawl.components.data.dataset import Dataset
from pawl.components.data.encoding import Fit
from pawl.components.data.survey import checked


def notes_on(dataset: Dataset) -> Iterator[str]:
    """From what is known before training, for which a large dataset has only been sampled."""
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
            long_ones = part.survey.bounds[part.rows] + part.encoder.room > part.encoder.model.max_length
            yield (
                f"{part.table.name}: those were found among {long_ones.sum() - len(unknown)} long rows. Training "
                f"measures {len(unknown)} more as it draws them, and another row stands in for one that cannot fit."
            )
        if count := len(part.having(Fit.MALFORMED)):
            yield f"Dropped {count} malformed rows. First: {part.first_fault()}"


def notes_on_template(dataset: Dataset, stop_token_ids: tuple[int, ...]) -> Iterator[str]:
    """Ways in which a chat template can spoil what the model learns, judged by the first example."""
    sample, decode = dataset.examples([0])[0].samples[0], dataset.renderer.tokenizer.decode
    trained = sample.token_ids[sample.loss_mask].tolist()
    if sample.finish_reason == "length":
        return
    if trained[-1] not in stop_token_ids:
        yield (
            f"An answer ends on {decode(trained[-1:])!r}, which is not one of the model's end-of-sequence tokens, "
            "so the trained model will not stop there. See model.chat_template."
        )
    if len(decode(trained)) < 0.8 * len(" ".join(sample.completion.split())):
        yield "The chat template leaves out part of an answer, such as its reasoning. See model.chat_template."


@dataclass(frozen=True)
class Census:
    """Figures from tokenising every row."""

    lengths: np.ndarray  # Of each row that is used; for a pair, of its longer side.
    tokens: int
    trained_tokens: int
    prompt_hashes: np.ndarray
    duplicates: int  # Rows with the same tokens and images as an earlier one.
    overlong: int
    shortened: int
    malformed: int
    by_source: dict[str, int]

    def length_figures(self) -> dict[str, Any]:
        names, shares = ("min", "median", "p95", "max"), (0, 50, 95, 100)
        figures = np.percentile(self.lengths, shares, method="inverted_cdf").tolist()
        return dict(zip(names, figures, strict=True)) | {"mean": round(float(self.lengths.mean()), 1)}


def census(dataset: Dataset) -> Census:
    lengths, prompt_hashes, row_hashes = array("q"), array("q"), bytearray()
    tokens = trained_tokens = 0
    counts = {fit: sum(len(part.having(fit)) for part in dataset.parts) for fit in (Fit.OVERLONG, Fit.MALFORMED)}
    by_source = {part.source: 0 for part in dataset.parts}
    for part, index in dataset.each_row():
        fit, encoded = checked(part.table, part.encoder, index)
        counts[fit] = counts.get(fit, 0) + 1
        if encoded:
            sequences = encoded.sequences
            lengths.append(max(len(sequence.ids) for sequence in sequences))
            tokens += sum(len(sequence.ids) for sequence in sequences)
            trained_tokens += sum(int(sequence.trained.sum()) for sequence in sequences)
            prompt_hashes.append(part.survey.prompt_hashes[index])
            contents = [part.survey.image_hashes[index], *(sequence.ids for sequence in sequences)]
            row_hashes += hashlib.blake2b(b"|".join(x.tobytes() for x in contents), digest_size=8).digest()
            by_source[part.source] += 1
    duplicates = len(lengths) - len(np.unique(np.frombuffer(row_hashes, np.int64)))
    unfit = counts[Fit.OVERLONG], counts.get(Fit.SHORTENED, 0), counts[Fit.MALFORMED]
    return Census(np.array(lengths), tokens, trained_tokens, np.array(prompt_hashes), duplicates, *unfit, by_source)


def first_example(dataset: Dataset) -> list[list[dict[str, Any]]]:
    """Each sequence of the first draw as the model reads it, in runs of trained and untrained text."""
    return [_runs(dataset.renderer.tokenizer, *sequence) for sequence in dataset.first().sequences]


def _runs(tokenizer: Any, ids: np.ndarray, trained: np.ndarray) -> list[dict[str, Any]]:
    runs, end, shown = [], 0, 0
    for is_trained, members in groupby(trained.tolist()):
        end += len(list(members))
        # Decoded from the start, since many tokenizers drop a space that begins a text.
        text = tokenizer.decode(ids[:end].tolist(), clean_up_tokenization_spaces=False)
        runs.append({"text": text[shown:], "trained": is_trained})
        shown = len(text)
    return runs
