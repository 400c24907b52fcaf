"""A recipe's teachers, opened and checked against the student before any resource is taken."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl.components.config.derived import teacher_key
from pawl.components.config.model import ModelSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.files import digest_of, hash_file
from pawl.components.distillation.projection import Projection, read_projection
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.errors import InputError
from pawl.components.models.files import ModelInfo, inspect_model, model_digest, open_format


@dataclass(frozen=True)
class TeacherInfo:
    model: ModelInfo
    digest: str  # A hash of the teacher's weights.
    host: int  # The first teacher with these weights, whose pool holds them.
    reading: str | None  # A hash of its tokenizer and template. None if it reads the student's token ids.
    matrix: Projection | None = None
    matrix_digest: str | None = None


def as_model(recipe: Recipe, index: int) -> ModelSettings:
    """Return a teacher's settings as the `ModelSettings` that the model loaders take."""
    teacher = recipe.teachers[index]
    same = ("name", "revision", "tokenizer", "chat_template", "chat_template_kwargs", "trust_remote_code")
    shared = {name: getattr(teacher, name) for name in same}
    return ModelSettings(**shared, precision=teacher.precision or recipe.model.precision, vision=recipe.model.vision)


def open_teachers(recipe: Recipe, student: ModelInfo, tokenizer: Any) -> tuple[TeacherInfo, ...]:
    """Inspect and check every teacher. Teachers with the same weights and precision get the same `host`."""
    teachers: list[TeacherInfo] = []
    for index, settings in enumerate(recipe.teachers):
        key = teacher_key(recipe, index)
        try:
            found = _open(recipe, index, student, tokenizer)
        except InputError as error:
            name = (error.key or "").removeprefix(f"{key}.").removeprefix("model.")
            if name.partition(".")[0] not in vars(settings):  # The error is not about one of the teacher's own keys.
                raise InputError(str(error), key=key) from None
            raise InputError(error.message, key=f"{key}.{name}", hint=error.hint) from None
        identities = [(x.digest, as_model(recipe, n).precision) for n, x in enumerate([*teachers, found])]
        host = identities.index(identities[-1])
        first = recipe.teachers[host]
        if settings.workers not in (None, first.workers) or settings.shard > first.shard:
            raise InputError(f"{key} has the weights of {teacher_key(recipe, host)}, so set workers and shard there")
        teachers.append(replace(found, host=host))
    return tuple(teachers)


def _open(recipe: Recipe, index: int, student: ModelInfo, student_tokenizer: Any) -> TeacherInfo:
    settings, spec = recipe.teachers[index], recipe.algorithm.spec
    matrix = read_projection(Path(settings.projection)) if settings.projection else None
    model, tokenizer = inspect_model(as_model(recipe, index), section=teacher_key(recipe, index))
    found = TeacherInfo(model, model_digest(model.files.folder), index, None)
    images = open_format(recipe.model, student.files.local_folder())
    teacher_images = open_format(as_model(recipe, index), model.files.local_folder())
    is_same = tokenizer.get_vocab() == student_tokenizer.get_vocab() and matrix is None
    if images and not (is_same and teacher_images and teacher_images.digest == images.digest):
        raise InputError(f"the student reads images, so {settings.name} needs the same tokenizer and image processor")
    if spec.needs_teacher_heads:
        _require_plain_head(model, settings.trust_remote_code)
    if is_same:
        if settings.chat_template or settings.chat_template_kwargs:
            raise InputError("a chat template has no effect on a teacher that reads the student's token ids")
        if model.max_length < student.max_length:
            raise InputError(f"{settings.name} has a context of {model.max_length} tokens: lower model.max_length")
        return found

    if matrix is None and spec.teacher_output != "logprobs":
        difference = _difference(student_tokenizer, tokenizer)
        differs = f"the vocabulary of {settings.name} is not the student's ({difference})"
        if spec.needs_teacher_heads:
            command = f"pawl projection build {recipe.model.name} {settings.name}"
            raise InputError(f"{differs}, so it needs a projection: `{command}`")
        kind, advice = recipe.algorithm.type, "opd" if recipe.on_policy else "xtoken"
        raise InputError(f"{differs}, but type {kind} needs the same one. Type {advice} works across tokenizers.")
    pair = Vocabulary(student_tokenizer, recipe.model.name), Vocabulary(tokenizer, settings.name)
    rules = tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map
    found = replace(found, reading=digest_of(model.tokenizer_digest, rules, settings.chat_template_kwargs))
    if matrix is None or settings.projection is None:
        return found
    matrix.require_pair(*pair, settings.projection)
    return replace(found, matrix=matrix, matrix_digest=hash_file(Path(settings.projection)))


def _require_plain_head(model: ModelInfo, trust_remote_code: bool) -> None:
    from pawl.components.models.files import policy_class  # Imports torch.

    if reason := policy_class(model.files).blank(model.files.local_folder(), trust_remote_code).slow_reason:
        raise InputError(f"{model.files.name} cannot teach by xtoken, because {reason}. Type opd takes any teacher.")


def _difference(student: Any, teacher: Any) -> str:
    ours, theirs = student.get_vocab(), teacher.get_vocab()
    if len(ours) != len(theirs):
        return f"{len(theirs)} tokens against {len(ours)}"
    id, token = min((id, token) for token, id in ours.items() if theirs.get(token) != id)
    return f"id {id} is {teacher.convert_ids_to_tokens(id)!r} and not {token!r}"
