"""The commands that build and inspect projection matrices, which map a student's tokens to a teacher's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pawl.components.config.model import ModelSettings
from pawl.components.core.files import hash_file
from pawl.components.distillation import projection_building
from pawl.components.distillation.projection import Projection, projection_bytes, read_projection
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.errors import InputError
from pawl.components.models.files import find_files, load_tokenizer
from pawl.components.storage.outputs import OutputFile
from pawl.infra.process.environment import prepare_environment

PathText = str | os.PathLike[str]
DEFAULT_FILE = "projection.safetensors"
_MAX_TOP_K, _EXAMPLES = 64, 6


def build_projection(
    student: PathText,
    teacher: PathText,
    output: PathText = DEFAULT_FILE,
    top_k: int = 4,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Build a matrix from two tokenizers, each a folder or Hub id, and describe it as `show_projection` does."""
    path = Path(output)
    if not 1 <= top_k <= _MAX_TOP_K:
        raise InputError(f"--top-k must be from 1 to {_MAX_TOP_K}, not {top_k}")
    target = OutputFile(path, "--output", _is_pawl_matrix)
    target.check()
    pair = _vocabularies((student, teacher), trust_remote_code)
    matrix = projection_building.build_projection(*pair, top_k)
    target.write(projection_bytes(matrix))
    return _described(path, matrix, pair, ())


def show_projection(
    file: PathText,
    *texts: str,
    student: PathText | None = None,
    teacher: PathText | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Describe a matrix's coverage, and the rows of the tokens in `texts` or else a few rows of each kind.

    The tokenizers are loaded by the names stored in the file, unless `student` or `teacher` is given.
    """
    path, matrix = Path(file), read_projection(Path(file))
    try:
        pair = _vocabularies((student or matrix.names[0], teacher or matrix.names[1]), trust_remote_code)
    except InputError as error:
        hint = "--student and --teacher say where the tokenizers are."
        raise InputError(error.message, key=error.key, hint=hint) from None
    matrix.require_pair(*pair, path)
    return _described(path, matrix, pair, texts)


def _is_pawl_matrix(path: Path) -> bool:
    try:
        return read_projection(path).digests is not None
    except InputError:
        return False


def _vocabularies(names: tuple[PathText, PathText], trust_remote_code: bool) -> tuple[Vocabulary, Vocabulary]:
    prepare_environment()

    def load(side: str, name: str) -> Vocabulary:
        files = find_files(name, None, f"the {side}", with_weights=False)
        try:
            tokenizer = load_tokenizer(files, ModelSettings(name=name, trust_remote_code=trust_remote_code))
        except InputError as error:  # The hint names a recipe key, and this command has no recipe.
            raise InputError(error.message, key=error.key) from None
        return Vocabulary(tokenizer, name)

    return load("student", os.fspath(names[0])), load("teacher", os.fspath(names[1]))


def _described(
    path: Path, matrix: Projection, pair: tuple[Vocabulary, Vocabulary], texts: Sequence[str]
) -> dict[str, Any]:
    (student, teacher), filled = pair, (matrix.weights > 0).sum(1)
    chosen = [id for text in texts for id in student.tokenizer.encode(text, add_special_tokens=False)]
    kinds = {"one_to_one": filled == 1, "to_several": filled > 1, "to_none": filled == 0}
    if not texts:
        parts = (part for mask in kinds.values() for part in np.array_split(np.flatnonzero(mask), _EXAMPLES))
        chosen = [int(part[len(part) // 2]) for part in parts if len(part)]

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
            **{kind: int(mask.sum()) for kind, mask in kinds.items()},
            "teacher_tokens_reached": len(np.unique(matrix.indices[matrix.weights > 0])),
        },
        "rows": [row(id) for id in dict.fromkeys(chosen)],
    }
