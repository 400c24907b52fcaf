"""The checked rows of a run, the order in which they are drawn, and the prompts or examples that the draws give."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np

from pawl.components.chat.rendering import Renderer
from pawl.components.core.files import digest_of
from pawl.components.core.seeds import derive_seed
from pawl.components.data.encoding import Encoded, Fit
from pawl.components.data.scan import DatasetScan, checked, image_hash
from pawl.components.errors import InputError
from pawl.components.images.messages import media_of, without_bytes
from pawl.components.records import Grade, Group, Prompt, Sample
from pawl.components.rows.row_store import Origin

_WEIGHTED_ROUND = 100_000  # In each round of this many draws, each dataset gets exactly its fraction.
_REPLACEMENT_TRIES = 16


class DataOrder:
    """The order of the rows, which is a pure function of the draw's number.

    Datasets are interleaved evenly, so each batch has their proportions. No row repeats within a pass.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None = None) -> None:
        self._sizes, self._weights = sizes, weights
        self._quotas = [max(1, round(_WEIGHTED_ROUND * x / sum(weights))) for x in weights] if weights else sizes
        self.shares = [quota / sum(self._quotas) for quota in self._quotas]
        self._starts = np.cumsum([0, *self._quotas])
        self._turns: Sequence[int] | np.ndarray = range(sum(self._quotas))
        if len(sizes) > 1:
            self._turns = np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in self._quotas]), kind="stable")
        self._shuffled = lru_cache(maxsize=2 * len(sizes))(_permutation)

    def __reduce__(self) -> tuple[object, ...]:
        return DataOrder, (self._sizes, self._weights)  # A cache cannot be pickled.

    def locate(self, draw: int, shuffle_seed: int | None) -> tuple[int, int]:
        """Return the index of a draw's dataset and of its row there. With a seed, each pass has a new order."""
        rounds, slot = divmod(draw, len(self._turns))
        turn = int(self._turns[slot])
        part = int(self._starts.searchsorted(turn, "right")) - 1
        epoch, index = divmod(rounds * self._quotas[part] + turn - int(self._starts[part]), self._sizes[part])
        if shuffle_seed is None:
            return part, index
        return part, int(self._shuffled(shuffle_seed + (part << 64), epoch, self._sizes[part])[index])


def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)


class Part:
    """The rows that one of the recipe's datasets contributes to training, or to validation."""

    def __init__(self, source: str, scan: DatasetScan, rows: np.ndarray, fits: np.ndarray) -> None:
        self.source, self.scan = source, scan
        self.table, self.encoder = scan.table, scan.encoder
        self.rows, self.fits = rows[: len(fits)], fits
        self.usable = self.having(Fit.WHOLE, Fit.SHORTENED, Fit.UNKNOWN)

    def having(self, *fits: Fit) -> np.ndarray:
        return self.rows[np.isin(self.fits, fits)]

    def take(self, position: int, draw: int) -> tuple[int, Encoded]:
        """Encode the usable row at a position. If it proves too long, another replaces it, so the batch stays full."""
        for index in self._candidates(position, draw):
            if encoded := checked(self.table, self.encoder, index)[1]:
                if image_hash(encoded.pictures) != self.scan.image_hashes[index]:
                    where = self.table.where(index)
                    raise InputError(f"{where}: an image has changed since the run began", hint="Restore it.")
                return index, encoded
        raise InputError(f"{self.table.where(int(self.usable[position]))}: too long, as are the rows tried instead")

    def identity(self) -> tuple[object, ...]:
        """Return the values that decide what this part's draws give."""
        rows = hashlib.sha256(self.rows.tobytes() + self.fits.tobytes()).hexdigest()
        # The encoder's first item is the kind of row, which `fits` covers, and the date, which a run pins.
        return self.source, rows, self.encoder.identity()[1:], *filter(None, [self.scan.images_digest])

    def portable(self, file: Path, renderer: Renderer) -> "Part":
        table, encoder = self.table.copied_to(file), replace(self.encoder, renderer=renderer)
        return Part(self.source, replace(self.scan, table=table, encoder=encoder), self.rows, self.fits)

    def first_error(self) -> str:
        """Return why the first malformed row was dropped, or else the first unwanted one."""
        index = int([*self.having(Fit.MALFORMED)[:1], *self.having(Fit.UNWANTED)[:1]][0])
        try:
            self.encoder.encode(self.table[index], self.table.folder(index))
        except ValueError as error:
            return f"{self.table.where(index)}: {error}"
        return self.table.where(index)

    def _candidates(self, position: int, draw: int) -> Iterator[int]:
        yield int(self.usable[position])
        chooser = np.random.default_rng(derive_seed(draw, "stand-in"))
        yield from chooser.choice(self.usable, _REPLACEMENT_TRIES).tolist()
        yield from chooser.choice(self.having(Fit.WHOLE, Fit.SHORTENED), _REPLACEMENT_TRIES).tolist()


class Dataset:
    """A mixture of parts from which rows are drawn by number. A part without a usable row is only reported."""

    def __init__(
        self, parts: Sequence[Part], digest: Callable[[], str], is_weighted: bool = False, max_rows: int | None = None
    ) -> None:
        self.parts, self.digest, self._is_weighted = parts, digest, is_weighted
        self.renderer = parts[0].encoder.renderer
        self._drawn = [part for part in parts if len(part.usable)]
        sizes = [len(part.usable) for part in self._drawn]
        self._size = min(sum(sizes), max_rows or sum(sizes))
        weights = [part.encoder.source.weight or 1 for part in self._drawn]
        self._order = DataOrder(sizes, weights if is_weighted else None)

    def __len__(self) -> int:
        """Return the number of draws in one epoch."""
        return self._size

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides what a draw gives, besides the seed."""
        return digest_of(self.digest(), [part.identity() for part in self.parts])

    def images_digest(self) -> str | None:
        """Return a hash of the images' bytes, or None without images. `digest` misses those that rows only name."""
        digests = [part.scan.images_digest for part in self.parts]
        return digest_of(digests) if any(digests) else None

    def portable(self, folder: Path) -> "Dataset":
        """Return a copy to send to a process that can read `folder`. The receiver must set `renderer.tokenizer`."""
        renderer = copy(self.renderer)
        renderer.tokenizer = None  # A tokenizer with custom code cannot be unpickled on another machine.
        parts = [part.portable(folder / f"rows-{number}", renderer) for number, part in enumerate(self.parts)]
        return Dataset(parts, partial(str, self.digest()), self._is_weighted, len(self))

    def origins(self) -> list[Origin]:
        """Return where each file or Hub split came from."""
        return [{"source": part.source} | file.origin for part in self.parts for file in part.table.files]

    def draw(self, draws: Iterable[int], shuffle_seed: int | None = None) -> list[Prompt]:
        """Return the prompts with these draw numbers. The rows cycle, reshuffled each epoch if there is a seed."""
        return [self._take(draw, shuffle_seed)[0] for draw in draws]

    def examples(self, draws: Iterable[int], shuffle_seed: int | None = None) -> list[Group]:
        """Return a group for each draw: its conversation, or its chosen and then its rejected one."""
        return [_group(*self._take(draw, shuffle_seed)) for draw in draws]

    def position(self, draw: int, shuffle_seed: int | None) -> tuple[int, int]:
        """Return a draw's dataset and its place among that dataset's usable rows, without reading the row."""
        return self._order.locate(draw, shuffle_seed)

    def first(self) -> Encoded:
        return self._take(0, None)[1]

    def each_row(self) -> Iterator[tuple[Part, int]]:
        """Iterate once over every row that a draw may select."""
        if len(self) < sum(len(part.usable) for part in self._drawn):
            positions = (self._order.locate(draw, None) for draw in range(len(self)))
            return ((self._drawn[number], int(self._drawn[number].usable[position])) for number, position in positions)
        return ((part, int(index)) for part in self._drawn for index in part.usable)

    def shares(self) -> dict[str, float]:
        """Return each dataset's fraction of the draws."""
        return {part.source: share for part, share in zip(self._drawn, self._order.shares, strict=True)}

    def _take(self, draw: int, shuffle_seed: int | None) -> tuple[Prompt, Encoded]:
        number, position = self._order.locate(draw, shuffle_seed)
        part = self._drawn[number]
        index, encoded = part.take(position, draw)
        text, row = encoded.conversations[0].prompt_text(), part.table[index]
        initial_messages = part.encoder.initial_messages(row, encoded)
        if encoded.pictures and self.renderer.image_inputs:
            for picture in encoded.pictures:
                self.renderer.image_inputs.store.add(picture.content)
            # An environment or an agent may need the images' bytes in the row, to show them.
            row = row if part.encoder.kind == "task" else without_bytes(row, encoded.pictures)
        media = media_of(encoded.conversations[0].prompt())
        return Prompt(draw, index, text, row, encoded.prompt_ids, part.source, initial_messages, media), encoded


def _group(prompt: Prompt, encoded: Encoded) -> Group:
    samples = (
        Sample(
            id=f"{prompt.draw}-{number}",
            group_id=prompt.draw,
            token_ids=tokens.ids,
            loss_mask=tokens.trained,
            media=tokens.media,
            completion=conversation.messages[conversation.answers()[-1]]["content"],
            finish_reason="stop" if tokens.is_whole else "length",
            grade=Grade(float(encoded.labels[number])) if encoded.labels else Grade(),
            context_starts=tokens.context_starts,
        )
        for number, (conversation, tokens) in enumerate(zip(encoded.conversations, encoded.sequences, strict=True))
    )
    return Group(prompt, tuple(samples))
