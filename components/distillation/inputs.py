"""A recipe's teachers, opened and checked against the student before any resource is taken."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl.components.distillation.projection import Projection, read_projection
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.errors import InputError
from pawl.components.images.sight import open_format
from pawl.components.models.files import ModelInfo, inspect_model, model_digest
from pawl.components.recipe.schema import ModelSettings, Recipe
from pawl.components.recipe.teacher_rules import teacher_key
from pawl.components.storage.files import digest_of, hash_file


@dataclass(frozen=True)
class TeacherInfo:
    model: ModelInfo
    digest: str  # Of its weights.
    host: int  # The first teacher with these weights, whose pool holds them.
    reading: str | None  # A hash of how it reads text. None if it reads the student's ids.
    matrix: Projection | None = None
    matrix_digest: str | None = None


def as_model(recipe: Recipe, index: int) -> ModelSettings:
    teacher = recipe.teachers[index]
    same = ("name", "revision", "tokenizer", "chat_template", "chat_template_kwargs", "trust_remote_code")
    own = {name: getattr(teacher, name) for name in same}
    return ModelSettings(**own, precision=teacher.precision or recipe.model.precision, vision=recipe.model.vision)


def open_teachers(recipe: Recipe, student: ModelInfo, tokenizer: Any) -> tuple[TeacherInfo, ...]:
    teachers: list[TeacherInfo] = []
    for index, settings in enumerate(recipe.teachers):
        key = teacher_key(recipe, index)
        try:
            found = _open(recipe, index, student, tokenizer)
        except InputError as error:
            message = re.sub(r"\bmodel\.(?=name|revision|tokenizer|chat_template|trust)", f"{key}.", str(error))
            raise InputError(message if message.startswith(key) else f"{key}: {message}") from None
        identities = [(x.digest, as_model(recipe, place).precision) for place, x in enumerate([*teachers, found])]
        host = identities.index(identities[-1])
        first = recipe.teachers[host]
        if settings.workers not in (None, first.workers) or settings.shard > first.shard:
            raise InputError(f"{key} has the weights of {teacher_key(recipe, host)}, so set workers and shard there")
        teachers.append(replace(found, host=host))
    return tuple(teachers)


def _open(recipe: Recipe, index: int, student: ModelInfo, own_tokenizer: Any) -> TeacherInfo:
    settings, kind = recipe.teachers[index], recipe.algorithm.type
    matrix = read_projection(Path(settings.projection)) if settings.projection else None
    model, tokenizer = inspect_model(as_model(recipe, index))
    found = TeacherInfo(model, model_digest(model.files.folder), index, None)
    sight, its_sight = (
        open_format(recipe.model, student.files.folder),
        open_format(as_model(recipe, index), model.files.folder),
    )
    is_same = tokenizer.get_vocab() == own_tokenizer.get_vocab() and matrix is None
    if sight and not (is_same and its_sight and its_sight.digest == sight.digest):
        raise InputError(f"the student reads images, so {settings.name} needs the same tokenizer and image processor")
    if kind == "xtoken":
        _require_plain_head(model, settings.trust_remote_code)
    if is_same:
        if settings.chat_template or settings.chat_template_kwargs:
            raise InputError("a chat template has no effect on a teacher that reads the student's token ids")
        if model.max_length < student.max_length:
            raise InputError(f"{settings.name} has a context of {model.max_length} tokens: lower model.max_length")
        return found

    if matrix is None and kind != "opd":
        differs = f"the vocabulary of {settings.name} is not the student's ({_difference(own_tokenizer, tokenizer)})"
        if kind == "xtoken":
            raise InputError(
                f"{differs}, so it needs a projection: `pawl projection build {recipe.model.name} {settings.name}`"
            )
        advice = "opd" if recipe.on_policy else "xtoken"
        raise InputError(f"{differs}, but type {kind} needs the same one. Type {advice} works across tokenizers.")
    pair = Vocabulary(own_tokenizer, recipe.model.name), Vocabulary(tokenizer, settings.name)
    rules = tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map
    found = replace(found, reading=digest_of(model.tokenizer_digest, rules, settings.chat_template_kwargs))
    if matrix is None or settings.projection is None:
        return found
    matrix.require_pair(*pair, settings.projection)
    return replace(found, matrix=matrix, matrix_digest=hash_file(Path(settings.projection)))


def _require_plain_head(model: ModelInfo, trust_remote_code: bool) -> None:
    from pawl.components.backends import policy_kind  # Imports torch.

    if reason := policy_kind(model.files).blank(model.files.folder, trust_remote_code).slow_reason:
        raise InputError(f"{model.files.name} cannot teach by xtoken, because {reason}. Type opd takes any teacher.")


def _difference(student: Any, teacher: Any) -> str:
    own, theirs = student.get_vocab(), teacher.get_vocab()
    if len(own) != len(theirs):
        return f"{len(theirs)} tokens against {len(own)}"
    id, token = min((id, token) for token, id in own.items() if theirs.get(token) != id)
    return f"id {id} is {teacher.convert_ids_to_tokens(id)!r} and not {token!r}"
