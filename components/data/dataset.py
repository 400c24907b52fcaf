"""The checked rows of a run, and the prompts or examples that its draws stand for."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from pawl.components.data.encoding import Encoded, Fit
from pawl.components.data.order import Order
from pawl.components.data.rendering import Renderer
from pawl.components.data.spool import Origin, Table
from pawl.components.data.survey import Survey, checked, image_hash
from pawl.components.errors import InputError
from pawl.components.images.messages import media_of, without_bytes
from pawl.components.records import Group, Prompt, Sample
from pawl.components.seeds import derive_seed
from pawl.components.storage.files import digest_of

_STAND_IN_TRIES = 16


class Part:
    """The rows that one of the recipe's datasets gives to training, or to validation."""

    def __init__(self, source: str, survey: Survey, rows: np.ndarray, fits: np.ndarray) -> None:
        self.source, self.survey = source, survey
        self.table, self.encoder = survey.table, survey.encoder
        self.rows, self.fits = rows[: len(fits)], fits
        self.usable = self.having(Fit.WHOLE, Fit.SHORTENED, Fit.UNKNOWN)

    def having(self, *fits: Fit) -> np.ndarray:
        return self.rows[np.isin(self.fits, fits)]

    def take(self, place: int, draw: int) -> tuple[int, Encoded]:
        """The row at this place. If it only now proves too long, another stands in, so that the step stays full."""
        for index in self._candidates(place, draw):
            if encoded := checked(self.table, self.encoder, index)[1]:
                if image_hash(encoded.pictures) != self.survey.image_hashes[index]:
                    raise InputError(
                        f"{self.table.where(index)}: an image has changed since the run began. Restore it."
                    )
                return index, encoded
        raise InputError(f"{self.table.where(int(self.usable[place]))}: too long, as are the rows tried in its place")

    def identity(self) -> tuple[object, ...]:
        """Without the kind of row: whether a reward needs an answer changes only which rows are usable."""
        return (
            self.source,
            hashlib.sha256(self.rows.tobytes() + self.fits.tobytes()).hexdigest(),
            self.encoder.identity()[1:],
            *filter(None, [self.survey.images_digest]),
        )

    def portable(self, file: Path, renderer: Renderer) -> "Part":
        table, encoder = self.table.copied_to(file), replace(self.encoder, renderer=renderer)
        return Part(self.source, replace(self.survey, table=table, encoder=encoder), self.rows, self.fits)

    def first_fault(self) -> str:
        """Why the first malformed row was dropped."""
        index = int(self.having(Fit.MALFORMED)[0])
        try:
            self.encoder.encode(self.table[index], self.table.folder(index))
        except ValueError as error:
            return f"{self.table.where(index)}: {error}"
        return self.table.where(index)

    def _candidates(self, place: int, draw: int) -> Iterator[int]:
        yield int(self.usable[place])
        chooser = np.random.default_rng(derive_seed(draw, "stand-in"))
        yield from chooser.choice(self.usable, _STAND_IN_TRIES).tolist()
        yield from chooser.choice(self.having(Fit.WHOLE, Fit.SHORTENED), _STAND_IN_TRIES).tolist()


class Dataset:
    def __init__(
        self, parts: Sequence[Part], digest: Callable[[], str], is_weighted: bool = False, max_rows: int | None = None
    ) -> None:
        """`parts` may have some without a usable row, which are only reported."""
        self.parts, self.digest, self._is_weighted = parts, digest, is_weighted
        self.renderer = parts[0].encoder.renderer
        self._drawn = [part for part in parts if len(part.usable)]
        sizes = [len(part.usable) for part in self._drawn]
        self._size = min(sum(sizes), max_rows or sum(sizes))
        self._order = Order(sizes, [part.encoder.source.weight or 1 for part in self._drawn] if is_weighted else None)

    def __len__(self) -> int:
        """The draws of one epoch."""
        return self._size

    @property
    def table(self) -> Table:
        """Of a dataset that is not a mixture."""
        (part,) = self.parts
        return part.table

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides what a draw gives, besides the seed."""
        return digest_of(self.digest(), [part.identity() for part in self.parts])

    def images_digest(self) -> str | None:
        """Of the images' bytes, which `digest` lacks where rows only name them. None if there are no images."""
        digests = [part.survey.images_digest for part in self.parts]
        return digest_of(digests) if any(digests) else None

    def portable(self, folder: Path) -> "Dataset":
        """A copy that can be sent to a process that sees `folder`, which must then set `renderer.tokenizer`."""
        renderer = copy(self.renderer)
        renderer.tokenizer = None  # One with code of its own cannot be unpickled on another machine.
        parts = [part.portable(folder / f"rows-{number}", renderer) for number, part in enumerate(self.parts)]
        return Dataset(parts, partial(str, self.digest()), self._is_weighted, len(self))

    def origins(self) -> list[Origin]:
        """Where each file or Hub split is from."""
        return [{"source": part.source} | piece.origin for part in self.parts for piece in part.table.pieces]

    def draw(self, draws: Iterable[int], shuffle_seed: int | None = None) -> list[Prompt]:
        """The prompts with these draw numbers. The rows cycle, in a new order each epoch if there is a seed."""
        return [self._take(draw, shuffle_seed)[0] for draw in draws]

    def examples(self, draws: Iterable[int], shuffle_seed: int | None = None) -> list[Group]:
        """For algorithms that do not sample: each draw's conversation, or its chosen and then its rejected one."""
        return [_group(*self._take(draw, shuffle_seed)) for draw in draws]

    def first(self) -> Encoded:
        """The first row that can be used."""
        return self._take(0, None)[1]

    def each_row(self) -> Iterator[tuple[Part, int]]:
        """Every row that a draw may land on, once."""
        if len(self) < sum(len(part.usable) for part in self._drawn):
            places = (self._order.locate(draw, None) for draw in range(len(self)))
            return ((self._drawn[number], int(self._drawn[number].usable[place])) for number, place in places)
        return ((part, int(index)) for part in self._drawn for index in part.usable)

    def shares(self) -> dict[str, float]:
        """Of the draws, by dataset."""
        return {part.source: share for part, share in zip(self._drawn, self._order.shares, strict=True)}

    def _take(self, draw: int, shuffle_seed: int | None) -> tuple[Prompt, Encoded]:
        number, place = self._order.locate(draw, shuffle_seed)
        part = self._drawn[number]
        index, encoded = part.take(place, draw)
        text, row = encoded.conversations[0].prompt_text(), part.table[index]
        opening = part.encoder.opening(row, encoded)
        if encoded.pictures and self.renderer.sight:
            for picture in encoded.pictures:
                self.renderer.sight.store.add(picture.content)
            # An environment or an agent may need the row's own bytes to show them.
            row = row if part.encoder.kind == "task" else without_bytes(row, encoded.pictures)
        media = media_of(encoded.conversations[0].prompt())
        return Prompt(draw, index, text, row, encoded.prompt_ids, part.source, opening, media), encoded


def _group(prompt: Prompt, encoded: Encoded) -> Group:
    samples = (
        Sample(
            id=f"{prompt.draw}-{number}",
            group_id=prompt.draw,
            token_ids=tokens.ids,
            loss_mask=tokens.trained,
            media=media_of(conversation.messages),
            completion=conversation.messages[conversation.answers()[-1]]["content"],
            finish_reason="length" if len(tokens.ids) < encoded.lengths[number] else "stop",
        )
        for number, (conversation, tokens) in enumerate(zip(encoded.conversations, encoded.sequences, strict=True))
    )
    return Group(prompt, tuple(samples))
