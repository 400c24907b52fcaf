"""Loading a pipeline: from a YAML file, a shipped name or a mapping, plus overrides, to a checked `Pipeline`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.core.secret_checks import require_no_secret
from pawl.components.core.text import read_text
from pawl.components.data.given_rows import look_beside
from pawl.components.errors import InputError
from pawl.components.recipe.load import with_paths
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml
from pawl.pipelines.launch.pipeline_source import PipelineSource, is_pipeline, pipeline_file
from pawl.pipelines.launch.recipe_source import shipped_recipes
from pawl.pipelines.staged.definition import BASE, REFERENCE, Pipeline, PipelineStage, naming_stage, referred_stage
from pawl.pipelines.staged.layers import Layer, Layered, Raw, key_of, layered_recipe
from pawl.pipelines.staged.rules import check_stage

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
# An override's first word must tell a stage from a section, and a stage's link must not replace `versions/`.
_RESERVED = {*(x.name for x in fields(Recipe)), BASE, "shared", "stages", "versions"}
_SCORED = ("model", "against")


@dataclass
class _Given:
    """What the file and the overrides say about one stage."""

    recipe: str | None
    scored: dict[str, str] | None  # None for a training stage.
    own: Layer
    overrides: list[str] = field(default_factory=list)

    def override(self, text: str, folder: Path) -> None:
        key, _, value = text.partition("=")
        if key == "recipe":
            self.recipe = _located(value, folder)
        elif self.scored is not None and key.startswith("evaluate."):
            self.scored |= _scored({key.removeprefix("evaluate."): str(parse_yaml(value, key))}, folder)
        else:
            self.overrides.append(text)


def load_pipeline(source: PipelineSource, overrides: Sequence[Override] = ()) -> Pipeline:
    """Load and check a pipeline, without opening a model or a dataset. An override is `key=value` or `STAGE.key=value`.

    A path in a file is looked for beside that file first.
    """
    if isinstance(source, Mapping):
        name, label, folder, raw = "pipeline", "pipeline", Path.cwd(), source
    else:
        file = pipeline_file(source)
        name, label, folder = file.stem, os.fspath(source), file.absolute().parent
        raw = parse_yaml(read_text(file, MAX_CHARACTERS), label)
    _check_outline(raw, label)
    given = {}
    for stage, settings in raw["stages"].items():
        with naming_stage(label, stage):
            given[stage] = _read_stage(settings, folder)
    for_all: list[str] = []
    for stage, text in _scoped(overrides, list(given)):
        require_no_secret(text, "An override")
        given[stage].override(text, Path.cwd()) if stage else for_all.append(text)

    loader = _Loader(Layer.of(raw.get("shared") or {}, folder, is_shared=True), Layer(for_all, is_shared=True))
    for stage, settings in given.items():
        with naming_stage(label, stage):
            loader.add(stage, settings, list(given))
    if unused := loader.unused_shared_settings():
        raise InputError("\n".join(f"{label}: no stage can use a setting for all: {reason}" for reason in unused))
    return Pipeline(name, label, loader.stages)


def _check_outline(raw: Any, label: str) -> None:
    if not isinstance(raw, Mapping) or "stages" not in raw:
        raise InputError(f"{label} is not a pipeline: it has no stages.", hint="A recipe is for `pawl train`.")
    if unknown := [key for key in raw if key not in ("shared", "stages")]:
        raise InputError(f"{label}: unknown key {unknown[0]}.", hint="Settings for all stages go under shared.")
    if not isinstance(raw.get("shared") or {}, Mapping):
        raise InputError(f"{label}: shared must be a mapping of recipe sections, such as model and data")
    if not isinstance(raw["stages"], Mapping) or not raw["stages"]:
        raise InputError(f"{label}: stages must map each stage's name to its settings, as in `sft: {{recipe: sft}}`")
    for name in raw["stages"]:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputError(f"{label}: {name!r:.80} cannot name a stage: use up to 64 letters, digits, - and _")
        if name in _RESERVED:
            raise InputError(f"{label}: {name} cannot name a stage, nor can {', '.join(sorted(_RESERVED - {name}))}")


def _read_stage(settings: Any, folder: Path) -> _Given:
    if not isinstance(settings, Mapping):
        raise InputError(f"a stage is a mapping of recipe sections, `recipe` and `evaluate`, not {settings!r:.80}")
    recipe, rest = settings.get("recipe"), {key: x for key, x in settings.items() if key not in ("recipe", "evaluate")}
    if not isinstance(recipe, str | os.PathLike | None):
        raise InputError("must name a file or a shipped recipe", key="recipe", hint="Write keys in the stage itself.")
    scored = _scored(settings["evaluate"] or {}, folder) if "evaluate" in settings else None
    return _Given(None if recipe is None else _located(os.fspath(recipe), folder), scored, Layer.of(rest, folder))


def _scored(given: Any, folder: Path) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InputError(f"must be a mapping, as in {{against: {BASE}}}, or {{}}", key="evaluate")
    for key, name in given.items():
        if key not in _SCORED:
            hint = "Its rows are the stage's data.validation, and its sampling is set under validation."
            raise InputError(f"unknown key evaluate.{key}: it has only {' and '.join(_SCORED)}", hint=hint)
        if not isinstance(name, str | os.PathLike) or not name:
            raise InputError(f"must name a model, not {name!r:.80}", key=f"evaluate.{key}")
    return {key: x if x == BASE else with_paths(x, folder, "model.name") for key, x in given.items()}


def _located(recipe: str, folder: Path) -> str:
    return str(folder / recipe) if os.path.isfile(folder / recipe) else recipe  # noqa: PTH113 (any text)


def _scoped(overrides: Sequence[Override], stages: Sequence[str]) -> Iterator[tuple[str | None, str]]:
    """Yield each override as text, with its stage, or with None if it is for all."""
    for override in overrides:
        if isinstance(override, str):
            first, _, rest = override.partition(".")
            yield (first, rest) if first in stages else (None, _for_all(override, stages))
        elif isinstance(override, Mapping):
            for key, value in override.items():
                first, _, rest = str(key).partition(".")
                if first in stages:
                    yield from ((first, text) for text in override_texts([{rest: value} if rest else value]))
                else:
                    yield from ((None, _for_all(text, stages)) for text in override_texts([{key: value}]))
        else:
            override_texts([override])  # This raises.


def _for_all(text: str, stages: Sequence[str]) -> str:
    first = key_of(text).partition(".")[0]
    if "=" in text and first not in Recipe.__dataclass_fields__:
        hint = f"Write key=value for all stages, or {stages[0]}.key=value for one."
        raise InputError(f"{key_of(text)}: {first} is no recipe section, nor a stage ({', '.join(stages)})", hint=hint)
    return text


def _recipe_settings(recipe: str) -> Raw:
    path = Path(recipe) if os.path.isfile(recipe) else shipped_recipes().get(recipe)  # noqa: PTH113 (any text)
    if is_pipeline(path or recipe):
        raise InputError(f"{recipe} is a pipeline, and a stage takes a recipe", key="recipe")
    if path is None:
        raise InputError(f"{recipe} is no file, nor a shipped recipe ({', '.join(shipped_recipes())})", key="recipe")
    raw = parse_yaml(read_text(path, MAX_CHARACTERS), recipe)
    if not isinstance(raw, dict) or not raw.keys().isdisjoint({"policy", "defaults"}):
        hint = "`pawl import` converts one of NeMo RL's."
        raise InputError(f"{recipe} is not a recipe in Pawl's format", key="recipe", hint=hint)
    look_beside(path)
    return dict(with_paths(raw, path.parent))


class _Loader:
    """Loads stages in order, since each may build on the ones before it."""

    def __init__(self, shared: Layer, for_all: Layer) -> None:
        self.stages: dict[str, PipelineStage] = {}
        self._shared, self._for_all = shared, for_all
        self._layered: dict[str, Layered] = {}

    def add(self, name: str, given: _Given, all_names: Sequence[str]) -> None:
        trained = [stage for stage in self.stages.values() if stage.makes_model]
        recipe, scored = given.recipe, {}
        if given.scored is not None:
            last = REFERENCE + trained[-1].name if trained else None
            scored = {"model": last or BASE} | given.scored
            recipe = recipe or (scored["model"] if referred_stage(scored["model"]) else last)
        own = given.own.values() | Layer(given.overrides).values()
        start, layers = self._layers(recipe, given)

        def complete(raw: Raw) -> None:
            if scored:
                _complete_held_out(raw, own)
            model, wanted = raw.setdefault("model", {}), own.get("model.name")
            if not isinstance(model, dict) or not trained:
                return
            if wanted is None and scored:
                if referred_stage(recipe or "") and BASE not in scored.values():
                    return  # A loss keeps the reference model that it was trained with.
                wanted = BASE
            # A reward model cannot write, so it is no default for the next stage.
            writers = (REFERENCE + stage.name for stage in reversed(trained) if not stage.makes_reward_model)
            _start_from(model, wanted or next(writers, BASE), self._layered[trained[0].name].raw["model"], own)

        self._layered[name] = layered = layered_recipe(start, layers, complete)
        require_no_secret(repr(layered.recipe), "The recipe")
        stage = PipelineStage(name, layered.recipe, scored)
        check_stage(stage, self.stages, all_names)
        self.stages[name] = stage

    def unused_shared_settings(self) -> list[str]:
        first, *others = (layered.skipped for layered in self._layered.values())
        return list(dict.fromkeys(reason for key, reason in first.items() if all(key in each for each in others)))

    def _layers(self, recipe: str | None, given: _Given) -> tuple[Raw, list[Layer]]:
        own, overrides = (
            Layer([text for text in texts if text != f"model.name={BASE}"])
            for texts in (given.own.texts, given.overrides)
        )
        if not (earlier := referred_stage(recipe or "")):
            return _recipe_settings(recipe) if recipe else {}, [self._shared, own, self._for_all, overrides]
        if earlier not in self._layered:
            raise InputError(f"there is no earlier stage {earlier}. Before it: {', '.join(self.stages) or 'none'}")
        # That stage has the settings for all already, perhaps below its own, apart from those it had no use for.
        start = self._layered[earlier]
        again = self._for_all.only({*start.skipped, *own.values()})
        return start.raw, [self._shared.only(start.skipped), own, again, overrides]


def _start_from(model: Raw, name: str, base: Raw, own: Mapping[str, str]) -> None:
    """Name the model in a raw `model` section, and drop the settings that belong to the model which it named before."""
    if "model.lora.adapter" not in own and isinstance(model.get("lora"), dict) and name != BASE:
        model["lora"].pop("adapter", None)
    model["name"] = base["name"] if name == BASE else name
    if name == BASE and base.get("chat_template"):
        model.setdefault("chat_template", base["chat_template"])
    for key in ("revision", "tokenizer"):
        if f"model.{key}" not in own:
            model[key] = base.get(key) if name == BASE else None


def _complete_held_out(raw: Raw, own: Mapping[str, str]) -> None:
    """Let an evaluation name only its held-out rows."""
    data = raw.get("data")
    if isinstance(data, dict) and data.get("validation"):
        data.setdefault("train", data["validation"])
        if "data.validation_split" not in own:
            data.pop("validation_split", None)
