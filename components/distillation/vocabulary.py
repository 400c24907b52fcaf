"""The bytes that each token stands for, by which two tokenizers can be compared."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from pawl.components.core.files import digest_of
from pawl.components.errors import InputError

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level BPE writes a printable byte as itself, and the others in order from U+0100 on.
_BYTE_OF = {0x100 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_PROBE = "a tokenised 12"


class Vocabulary:
    def __init__(self, tokenizer: Any, name: str) -> None:
        self.tokenizer, self.name = tokenizer, name
        if not tokenizer.is_fast:
            raise InputError(f"{name}: across tokenizers each must have a tokenizer.json, which gives offsets")
        ids, decoder = tokenizer.get_vocab(), tokenizer.backend_tokenizer.decoder
        is_byte_level = decoder is not None and "ByteLevel" in json.dumps(json.loads(decoder.__getstate__()))
        added = {id: token.content for id, token in tokenizer.added_tokens_decoder.items()}
        self.special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special |= set(tokenizer.all_special_ids)
        self.pieces = [b""] * (max(ids.values()) + 1)
        for token, id in ids.items():
            is_literal = id in added and (id in self.special or is_byte_level)
            self.pieces[id] = added[id].encode() if is_literal else _bytes_of(token, is_byte_level)
        probe = tokenizer.encode(_PROBE, add_special_tokens=False)
        if self.special.isdisjoint(probe) and b"".join(self.spell(probe)).strip() != _PROBE.encode():
            raise InputError(f"{name}: across tokenizers each must be byte-level BPE or SentencePiece")

    def __len__(self) -> int:
        return len(self.pieces)

    @cached_property
    def digest(self) -> str:
        """A hash of the mapping from tokens to ids. The chat template does not affect it."""
        return digest_of(self.tokenizer.get_vocab())

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """The ordinary tokens' ids by their bytes. A regular token wins over a byte-fallback token for one byte."""
        tokens = sorted(self.tokenizer.get_vocab().items(), key=lambda x: (not _BYTE_TOKEN.fullmatch(x[0]), -x[1]))
        return {self.pieces[id]: id for _, id in tokens if id not in self.special}

    def spell(self, ids: Iterable[int]) -> list[bytes]:
        """Return each id's bytes. A model may sample an id from its vocabulary's padding, which spells nothing."""
        return [self.pieces[id] if id < len(self.pieces) else b"" for id in ids]


def _bytes_of(token: str, is_byte_level: bool) -> bytes:
    if is_byte_level:
        plain = token.translate(_BYTE_OF)
        return plain.encode("latin-1") if max(plain, default="") <= "\xff" else token.encode()
    if match := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    return token.replace("\u2581", " ").encode()
