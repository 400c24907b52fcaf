"""Building a projection matrix from two tokenizers. Only its few entries per token are ever held in memory."""

from collections.abc import Iterator

import numpy as np

from pawl.components.chat.rendering import Renderer
from pawl.components.distillation.projection import Projection
from pawl.components.distillation.translation import end_of_turn
from pawl.components.distillation.vocabulary import Vocabulary

_PIECES, _DECAY = 4, 0.1
_BATCH = 4096


def build_projection(student: Vocabulary, teacher: Vocabulary, top_k: int) -> Projection:
    """Map each student token to the same teacher token, or else to its pieces and the tokens that it is a piece of."""
    exact = _exact_matches(student, teacher)
    forward, backward = _pieces(student, teacher), _pieces(teacher, student)
    rows, columns = np.concatenate([forward[0], backward[1]]), np.concatenate([forward[1], backward[0]])
    is_open = ~np.isin(rows, list(exact))
    cells, cell_of = np.unique(rows[is_open] * len(teacher) + columns[is_open], return_inverse=True)
    sums = np.bincount(cell_of, np.concatenate([forward[2], backward[2]])[is_open], len(cells))

    order = np.lexsort((-sums, cells // len(teacher)))
    (rows, columns), sums = np.divmod(cells[order], len(teacher)), sums[order]
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept = slots < top_k
    indices, weights = np.full((len(student), top_k), -1, dtype=np.int32), np.zeros((len(student), top_k))
    indices[rows[kept], slots[kept]], weights[rows[kept], slots[kept]] = columns[kept], sums[kept]
    indices[list(exact), 0], weights[list(exact), 0] = list(exact.values()), 1
    weights /= weights.sum(1, keepdims=True).clip(min=1e-30)
    names, digests = (student.name, teacher.name), (student.digest, teacher.digest)
    return Projection(indices, weights.astype(np.float32), names, digests)


def _exact_matches(student: Vocabulary, teacher: Vocabulary) -> dict[int, int]:
    """Match ordinary tokens by their bytes, and special tokens by their role or else by their name."""
    by_name = {teacher.pieces[id]: id for id in sorted(teacher.special)}
    known = ((id, by_name if id in student.special else teacher.ids, piece) for id, piece in enumerate(student.pieces))
    matches = {id: table[piece] for id, table, piece in known if piece and piece in table}
    our_end, end = (end_of_turn(Renderer(side.tokenizer, {}), side.special) for side in (student, teacher))
    roles = [[getattr(x.tokenizer, f"{role}_token_id") for x in (student, teacher)] for role in ("unk", "pad", "bos")]
    # Last, as the token that ends an answer may have the other roles too.
    roles += [[student.tokenizer.eos_token_id, end], [our_end, end]]
    return matches | {ours: theirs for ours, theirs in roles if ours is not None and theirs is not None}


def _pieces(source: Vocabulary, target: Vocabulary) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (source id, target id, weight) arrays that split each token that the target lacks into pieces."""
    lacking = [id for id, x in enumerate(source.pieces) if x and id not in source.special and x not in target.ids]
    owners, pieces, weights = list[int](), list[int](), list[float]()
    weights_of = [[_DECAY**index * (1 - _DECAY) / (1 - _DECAY**n) for index in range(n)] for n in range(_PIECES + 1)]
    for start in range(0, len(lacking), _BATCH):
        ids = lacking[start : start + _BATCH]
        texts = [spelt.decode(errors="replace") for spelt in source.spell(ids)]
        for id, found in zip(ids, target.tokenizer(texts, add_special_tokens=False)["input_ids"], strict=True):
            # Half a character cannot be encoded, and SentencePiece would put a space before half a word.
            if b"".join(target.spell(found)) != source.pieces[id] or not target.special.isdisjoint(found):
                found = list(_longest_first(source.pieces[id], target))
            found = found[:_PIECES]
            owners += [id] * len(found)
            pieces += found
            weights += weights_of[len(found)]
    return np.array(owners, dtype=np.int64), np.array(pieces, dtype=np.int64), np.array(weights)


def _longest_first(spelt: bytes, target: Vocabulary) -> Iterator[int]:
    """Yield the target's ids that spell the bytes, longest match first, until none matches."""
    for _ in range(_PIECES):
        length = next((length for length in range(len(spelt), 0, -1) if spelt[:length] in target.ids), 0)
        if not length:
            return
        yield target.ids[spelt[:length]]
        spelt = spelt[length:]
