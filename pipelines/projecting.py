"""Make and inspect the matrices that lead from a student's tokens to a teacher's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pawl.components.distillation import projection_building
from pawl.components.distillation.projection import Projection, read_projection, write_projection
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.errors import InputError
from pawl.components.models.files import find_files, load_tokenizer
from pawl.components.recipe.schema import ModelSettings
from pawl.components.storage.files import hash_file
from pawl.infra.environment import prepare_environment

PathText = str | os.PathLike[str]
DEFAULT_FILE = "projection.safetensors"
_MOST_SLOTS, _EXAMPLES = 64, 6


def build_projection(
    student: PathText,
    teacher: PathText,
    output: PathText = DEFAULT_FILE,
    top_k: int = 4,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Each is a folder or Hub id with a tokenizer. Returns what `show_projection` would."""
    path = Path(output)
    if not 1 <= top_k <= _MOST_SLOTS:
        raise InputError(f"--top-k must be from 1 to {_MOST_SLOTS}, not {top_k}")
    if path.exists():
        try:
            is_ours = read_projection(path).digests is not None
        except InputError:
            is_ours = False
        if not is_ours:
            raise InputError(f"{path} exists and is not a matrix that Pawl made. Choose another --output.")
    pair = _vocabularies((student, teacher), trust_remote_code)
    write_projection(path, matrix := projection_building.build_projection(*pair, top_k))
    return _described(path, matrix, pair, ())


def show_projection(
    file: PathText,
    *texts: str,
    student: PathText | None = None,
    teacher: PathText | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Its coverage and some rows, by default a few of each kind, or else those of the texts' tokens.

    The tokenizers are looked for under the names in the file, unless they are given.
    """
    path, matrix = Path(file), read_projection(Path(file))
    try:
        pair = _vocabularies((student or matrix.names[0], teacher or matrix.names[1]), trust_remote_code)
    except InputError as error:
        raise InputError(f"{error}. --student and --teacher say where the tokenizers are.") from None
    matrix.require_pair(*pair, path)
    return _described(path, matrix, pair, texts)


def _vocabularies(names: tuple[PathText, PathText], trust_remote_code: bool) -> tuple[Vocabulary, Vocabulary]:
    prepare_environment()

    def load(side: str, name: str) -> Vocabulary:
        files = find_files(name, None, f"the {side}", with_weights=False)
        try:
            return Vocabulary(
                load_tokenizer(files, ModelSettings(name=name, trust_remote_code=trust_remote_code)), name
            )
        except InputError as error:
            raise InputError(str(error).replace("; name one with model.tokenizer", "")) from None

    return load("student", os.fspath(names[0])), load("teacher", os.fspath(names[1]))


def _described(
    path: Path, matrix: Projection, pair: tuple[Vocabulary, Vocabulary], texts: Sequence[str]
) -> dict[str, Any]:
    (student, teacher), filled = pair, (matrix.weights > 0).sum(1)
    chosen = [id for text in texts for id in student.tokenizer.encode(text, add_special_tokens=False)]
    for ids in () if texts else (np.flatnonzero(filled == 1), np.flatnonzero(filled > 1), np.flatnonzero(filled == 0)):
        chosen += [int(part[len(part) // 2]) for part in np.array_split(ids, _EXAMPLES) if len(part)]

    def token(vocabulary: Vocabulary, id: int) -> dict[str, Any]:
        return {"id": id, "text": vocabulary.spell([id])[0].decode(errors="backslashreplace")}

    def row(id: int) -> dict[str, Any]:
        entries = zip(matrix.indices[id].tolist(), matrix.weights[id].tolist(), strict=True) if id < len(filled) else ()
        return token(student, id) | {"to": [token(teacher, x) | {"weight": weight} for x, weight in entries if weight]}

    return {
        "file": str(path),
        "sha256": hash_file(path),
        "format": "pawl" if matrix.digests else "nemo-rl",
        "top_k": matrix.indices.shape[1],
        "student": {"name": student.name, "tokens": len(filled), "sha256": student.digest},
        "teacher": {"name": teacher.name, "tokens": len(teacher), "sha256": teacher.digest},
        "coverage": {
            "one_to_one": int((filled == 1).sum()),
            "to_several": int((filled > 1).sum()),
            "to_none": int((filled == 0).sum()),
            "teacher_tokens_reached": len(np.unique(matrix.indices[matrix.weights > 0])),
        },
        "rows": [row(id) for id in dict.fromkeys(chosen)],
    }
