"""The sparse matrix that maps a student's tokens to a teacher's, and its file formats."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pawl.components.core import files
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.errors import DamagedError, InputError, brief

_KIND = "projection"
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a")
_LEAST_AGREEMENT = 0.8


@dataclass(frozen=True, eq=False)
class Projection:
    indices: np.ndarray  # [student's tokens, top k], with -1 as padding.
    weights: np.ndarray
    names: tuple[str, str]  # The names of the student and the teacher.
    digests: tuple[str, str] | None  # The hashes of their vocabularies. NeMo RL's files have none.

    def require_pair(self, student: Vocabulary, teacher: Vocabulary, where: object) -> None:
        """Raise `InputError` unless the matrix was made for these two tokenizers. `where` names its file."""
        if problem := self._mismatch(student, teacher):
            raise InputError(
                f"{where} was made for {self.names[0]} and {self.names[1]}, and {problem}. "
                f"Make one with `pawl projection build {student.name} {teacher.name}`."
            )

    def _mismatch(self, student: Vocabulary, teacher: Vocabulary) -> str | None:
        if self.digests is not None:
            sides = zip(("student", "teacher"), (student, teacher), self.digests, strict=True)
            wrong = (f"the {side} {x.name} has another tokenizer" for side, x, digest in sides if x.digest != digest)
            return next(wrong, None)
        # Without hashes, the rows that claim a token to be the same on both sides must be right.
        if len(self.indices) < student.tokenizer.vocab_size:
            return f"has {len(self.indices)} rows for the {len(student)} tokens of {student.name}"
        rows, slots = np.nonzero(self.weights == 1)
        ours, theirs = student.spell(rows.tolist()), teacher.spell(self.indices[rows, slots].tolist())
        agreeing = sum(bool(a) and a.strip() == b.strip() for a, b in zip(ours, theirs, strict=True))
        if agreeing < _LEAST_AGREEMENT * max(len(rows), 1):
            return f"only {agreeing} of its {len(rows)} exact matches hold for {student.name} and {teacher.name}"
        return None


def projection_bytes(projection: Projection) -> bytes:
    """Return the matrix's file. The same matrix gives the same bytes."""
    arrays = {"indices": projection.indices, "weights": projection.weights}
    record = {"kind": _KIND, "names": projection.names, "tokenizers": projection.digests}
    return save(arrays, {"record": files.record_text(record | {"arrays": files.arrays_digest(arrays)})})


def read_projection(path: Path) -> Projection:
    """Read a matrix in Pawl's format or NeMo RL's. The content decides which, not the file's name."""
    try:
        with path.open("rb") as stream:
            start = stream.read(4)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. `pawl projection build` makes a projection matrix.") from None
    indices, weights, *about = _read_nemo(path) if start.startswith(_TORCH_STARTS) else _read_safetensors(path)
    if indices.ndim != 2 or indices.shape != weights.shape or not indices.size:
        raise InputError(f"{path}: indices {indices.shape} and weights {weights.shape} must both be [tokens, top k]")
    is_bad = (indices < -1) | (indices >= 1 << 31) | ~np.isfinite(weights) | (weights < 0)
    if is_bad.any():
        raise InputError(f"{path}: row {is_bad.any(1).argmax()} has an index out of range or an impossible weight")
    weights = np.where(indices < 0, 0, weights).astype(np.float32)
    if not weights.any():
        raise InputError(f"{path}: all its rows are empty")
    return Projection(indices.astype(np.int32), weights, *about)


def _read_safetensors(path: Path) -> tuple[Any, ...]:
    try:
        with safe_open(path, "np") as stored:
            record = files.parse_record((stored.metadata() or {}).get("record", ""), path)
            arrays = {name: stored.get_tensor(name) for name in ("indices", "weights")}
    except (SafetensorError, DamagedError, TypeError, OSError):
        raise InputError(f"{path} is damaged, or is not a projection matrix") from None
    if record.get("kind") != _KIND or record["arrays"] != files.arrays_digest(arrays):
        raise InputError(f"{path} does not match its hash")
    return *arrays.values(), tuple(record["names"]), tuple(record["tokenizers"])


def _read_nemo(path: Path) -> tuple[Any, ...]:
    import torch

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and plain values. None of it was run."
        ) from None
    except Exception as error:  # A damaged archive fails in many ways.
        raise InputError(f"{path} is damaged, or is not a projection matrix ({brief(error)})") from None
    tensors = [stored.get(name) if isinstance(stored, dict) else None for name in ("indices", "likelihoods")]
    indices, weights = tensors
    if not (isinstance(indices, torch.Tensor) and isinstance(weights, torch.Tensor)) or indices.is_floating_point():
        raise InputError(f"{path} must hold integer `indices` and `likelihoods`, as NeMo RL's projection matrices do")
    names = tuple(str(stored.get(f"{side}_model_id", f"an unnamed {side}")) for side in ("student", "teacher"))
    return indices.to_dense().long().numpy(), weights.detach().to_dense().float().numpy(), names, None
