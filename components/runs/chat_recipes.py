"""The settings under which a run, a checkpoint, an adapter or a model is talked to.

A chat's recipe keeps only what decides the prompt and the sampling, so it needs no data, reward or back end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl.components.chat.rendering import uses_name
from pawl.components.config.derived import episodic_environments
from pawl.components.config.lora import LoraSettings
from pawl.components.config.model import ModelSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping
from pawl.components.core.pins import NO_PINS, Pins
from pawl.components.errors import InputError
from pawl.components.models.adapter_files import CONFIG_FILE, find_adapter
from pawl.components.models.files import find_files, load_tokenizer
from pawl.components.models.weight_files import read_mapping
from pawl.components.recipe.load import apply_override, typed_recipe
from pawl.components.runs.stored_recipes import stored_pins, stored_recipe
from pawl.components.runs.weights import BASE, MOVABLE, chosen_step, is_exported, write_checkpoint
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_paths import find_run

_SAMPLING = ("temperature", "top_k", "top_p")
_OWN_KEYS = (*MOVABLE, "model.lora.base", "model.config_overrides")  # An override of these is about the source alone.
_SHARED_KEYS = (
    *("model.chat_template_kwargs", "model.precision", "model.max_length", "model.trust_remote_code"),
    *("data.system_prompt", "data.prompt_template", "data.images", "resources.gpus_per_node", "seed"),
    *(f"rollout.{name}" for name in ("max_new_tokens", "stop_token_ids", "stop_strings", "banned_tokens", "endpoint")),
    *(f"validation.{name}" for name in _SAMPLING),
    "rollout.engine.max_sequences",
)
_NO_ROWS = {"name": "none"}  # A recipe must name a dataset, which a chat never opens.


@dataclass(frozen=True)
class ChatSource:
    """A model to talk to. With `run`, the recipe's model is the base, and the weights are still to be found."""

    name: str
    recipe: Recipe
    base: ModelSettings | None = None  # The model that it was trained from.
    pins: Pins = NO_PINS
    run: tuple[RunDirectory, int | Path] | None = None  # The step, or else the run's `model/` or `adapter/`.
    overrides: Sequence[str] = ()
    notes: Sequence[str] = ()


def chat_sources(source: str, against: str | None, overrides: Sequence[str]) -> list[ChatSource]:
    """Check the overrides and find the one or two models. No weights are read."""
    if against == source:
        raise InputError(f"{source} is the source itself", key="--against")
    overrides = list(map(_checked, overrides))
    first = _of_run(source, overrides) or _of_files(source, {}, overrides)
    if against is None:
        return [first]
    if against == BASE:
        if first.base is None:
            raise InputError(f"{source} is no run or adapter, so it has no base", key="--against", hint="Name a model.")
        return [first, ChatSource(BASE, replace(first.recipe, model=first.base), pins=first.pins)]
    shared = [override for override in overrides if not _sets(override, _OWN_KEYS)]
    return [first, _of_run(against, shared) or _of_files(against, _for_another_model(first.recipe), shared)]


def with_weights(source: ChatSource, scratch: Path) -> Recipe:
    """Return the recipe of the trained model. A checkpoint is written to `scratch`, with LoRA only its adapters."""
    if source.run is None:
        return source.recipe
    (directory, weights), model = source.run, source.recipe.model
    if isinstance(weights, Path):
        folder = weights
    elif is_exported(directory, weights):
        folder = directory.model_folder
    else:
        moved = _moves(source.overrides, stored_recipe(directory, weights)["model"]["chat_template"])
        write_checkpoint(directory, weights, moved, folder := scratch, adapter_only=model.lora is not None)
    is_overridden = any(_sets(override, ["model.chat_template"]) for override in source.overrides)
    template = model.chat_template if is_overridden else None  # The folder has the run's own.
    if model.lora and (folder / CONFIG_FILE).is_file():
        model = replace(model, lora=replace(model.lora, adapter=str(folder), dropout=0.0))
        if (folder / "tokenizer_config.json").is_file():  # The first release saved none with an adapter.
            model = replace(model, tokenizer=str(folder), chat_template=template)
    else:
        model = replace(model, name=str(folder), revision=None, tokenizer=None, chat_template=template, lora=None)
    return replace(source.recipe, model=model)


def _moves(overrides: Sequence[str], template: str | None) -> list[str]:
    """Return the overrides that say where a run's files have moved. A template is one only if the run's is gone."""
    is_gone = template and template.startswith("/") and not Path(template).exists()
    return [x for x in overrides if _sets(x, MOVABLE) and (is_gone or not _sets(x, ["model.chat_template"]))]


def _checked(override: str) -> str:
    """Refuse an override that would do nothing. A chat samples in one way, which either section may set."""
    if _sets(override, [f"rollout.{name}" for name in _SAMPLING]):
        return override.replace("rollout", "validation", 1)
    if _sets(override, ["validation.max_new_tokens"]):
        return override.replace("validation", "rollout", 1)
    if "=" in override and not _sets(override, keys := (*_OWN_KEYS, *_SHARED_KEYS)):
        hint = f"It takes {', '.join(sorted(keys))}."
        raise InputError("a chat has no use for this key", key=override.partition("=")[0], hint=hint)
    return override


def _sets(override: str, keys: Sequence[str]) -> bool:
    return f"{override.partition('=')[0]}.".startswith(tuple(f"{key}." for key in keys))


def _recipe(raw: dict[str, Any], overrides: Sequence[str]) -> Recipe:
    raw["data"] = raw.get("data", {}) | {"train": _NO_ROWS}
    for override in overrides:
        apply_override(raw, override)
    recipe = typed_recipe(raw, "chat")
    if "" in recipe.rollout.stop_strings:
        raise InputError("empty text would end every reply at once", key="rollout.stop_strings")
    if "{prompt}" not in (recipe.data.prompt_template or "{prompt}"):
        raise InputError("it lacks {prompt}, so the model would not see your message", key="data.prompt_template")
    if recipe.validation.temperature:
        return recipe
    if any(_sets(override, ["validation.top_k", "validation.top_p"]) for override in overrides):
        raise InputError("top_k and top_p need a --temperature above 0, which is greedy")
    return replace(recipe, validation=replace(recipe.validation, top_k=None, top_p=1.0))


def _of_run(name: str, overrides: Sequence[str]) -> ChatSource | None:
    """Return the run that the name belongs to, as its directory, a checkpoint, its `model/` or its `adapter/`."""
    path = Path(name).expanduser().resolve()
    is_export = path.name in ("model", "adapter") and path.is_dir() and find_run(path) is None
    if not (found := find_run(path.parent if is_export else path)):
        return None
    directory, step = found[0], None if is_export else chosen_step(*found)
    trained = typed_recipe(stored_recipe(directory, step), str(directory.recipe_file))
    if trained.algorithm.spec.model_head == "score":
        raise InputError(f"{name} is a reward model, which gives a score and writes no text")
    if _given(overrides, "model.lora.base") or (_given(overrides, "model.lora.adapter") and not trained.model.lora):
        raise InputError(f"{name} is talked to as it was trained", key="model.lora")
    recipe = _recipe(_chat_settings(trained), overrides)
    lora = recipe.model.lora
    # Adapters that start at zero change nothing, unless they come with another base or more tokens.
    base = replace(
        recipe.model, lora=lora if lora and (lora.adapter or lora.new_tokens or lora.base == "nf4") else None
    )
    run = directory, path if step is None else step
    return ChatSource(name, recipe, base, stored_pins(directory), run, overrides, _notes(name, trained, step))


def _chat_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the raw settings that prompt and sample as the recipe's validation does."""
    stored, rows = as_mapping(recipe), next(iter(recipe.data.sources("train").values()))
    rollout = {name: stored["rollout"][name] for name in ("stop_token_ids", "stop_strings", "banned_tokens")}
    prompts = {"system_prompt": rows.system_prompt, "prompt_template": rows.prompt_template}
    return {
        "seed": recipe.seed,
        "model": stored["model"] | {"router_replay": False},
        "data": prompts | {"images": stored["data"]["images"]},
        "rollout": rollout | {"max_new_tokens": recipe.validation.max_new_tokens or recipe.rollout.max_new_tokens},
        "validation": {name: stored["validation"][name] for name in _SAMPLING},
        "resources": {"gpus_per_node": recipe.resources.gpus_per_node},
    }


def _notes(name: str, recipe: Recipe, step: int | None) -> list[str]:
    notes = [] if step is None else [f"{name} has the weights of step {step}."]
    if len({(x.system_prompt, x.prompt_template) for x in recipe.data.sources("train").values()}) > 1:
        notes.append(f"The datasets of {name} have different system prompts or prompt templates. The first's apply.")
    if episodic_environments(recipe):
        notes.append(f"{name} was trained in episodes. A chat has neither their tools nor their messages.")
    return notes


def _for_another_model(recipe: Recipe) -> dict[str, Any]:
    """Return the raw settings that prompt a second model like the first, less those tied to the first one's files."""
    raw = _chat_settings(recipe)
    raw["model"] = {name: raw["model"][name] for name in ("chat_template", "chat_template_kwargs", "precision")}
    raw["rollout"] |= {"stop_token_ids": [], "banned_tokens": []}
    raw["data"]["images"] = None
    return raw


def _of_files(name: str, raw: dict[str, Any], overrides: Sequence[str]) -> ChatSource:
    """Return a model or an adapter, in a folder or on the Hub. `raw` has settings that it takes from another model."""
    key, inherited = "--against" if raw else "SOURCE", raw.get("model", {}).pop("chat_template_kwargs", None)
    if Path(name).suffix in (".yaml", ".yml") and Path(name).is_file():
        raise InputError(f"{name} is a recipe", key=key, hint="Name its run directory, or a model.")
    files = find_files(name, _given(overrides, "model.revision"), key, with_weights=False)
    config, adapter = (read_mapping(files.folder / file) for file in ("config.json", CONFIG_FILE))
    if not config and not adapter:
        raise InputError(f"{name} is no run, checkpoint, model or adapter: it has no config.json", key=key)
    if adapter.get("task_type") == "SEQ_CLS" or "SequenceClassification" in str(config.get("architectures")):
        raise InputError(f"{name} is a reward model, which gives a score and writes no text")
    base_name = name if config else adapter.get("base_model_name_or_path") or _given(overrides, "model.name")
    if not base_name:
        raise InputError(f"{name} does not say which model it adapts", hint="Add model.name=MODEL.")
    if config and _given(overrides, "model.name"):
        raise InputError(f"{name} is a whole model, which has no base to move", key="model.name")
    revision = None if config or _given(overrides, "model.name") else adapter.get("revision")
    recipe = _recipe(raw | {"model": raw.get("model", {}) | {"name": base_name, "revision": revision}}, overrides)
    base = None if config else recipe.model
    if base:
        recipe = _with_adapter(recipe, name)
    if inherited:  # Its own template may not know the other model's arguments.
        model = recipe.model
        tokenizer_files = find_files(model.tokenizer or model.name, None, key, with_weights=False)
        template = str(load_tokenizer(tokenizer_files, model).chat_template)
        used = {word: value for word, value in inherited.items() if uses_name(template, word)}
        recipe = replace(recipe, model=replace(model, chat_template_kwargs=used | model.chat_template_kwargs))
    return ChatSource(name, recipe, base)


def _with_adapter(recipe: Recipe, name: str) -> Recipe:
    """Put an adapter on the recipe's model, with the tokenizer and the stop tokens that were saved beside it."""
    folder, model = find_adapter(name), recipe.model
    try:
        base = find_files(model.name, model.revision, "model.name", with_weights=False).folder
    except InputError as error:
        hint = "Say where it is, with model.name=MODEL."
        raise InputError(f"The base of {name} is missing: {error.message}", hint=hint) from None
    ours, theirs = (read_mapping(x / "tokenizer.json").get("added_tokens") for x in (folder, base))
    known = {token["content"] for token in theirs or ours or ()}
    new = tuple(x["content"] for x in sorted(ours or (), key=lambda x: x["id"]) if x["content"] not in known)
    lora = replace(model.lora or LoraSettings(), adapter=str(folder), new_tokens=new)
    own = str(folder) if (folder / "tokenizer_config.json").is_file() else None
    ends = read_mapping(folder / "generation_config.json").get("eos_token_id") or ()
    stops = (*recipe.rollout.stop_token_ids, *([ends] if isinstance(ends, int) else ends))
    model = replace(model, lora=lora, tokenizer=model.tokenizer or own)
    return replace(recipe, model=model, rollout=replace(recipe.rollout, stop_token_ids=stops))


def _given(overrides: Sequence[str], key: str) -> str | None:
    return next((x.removeprefix(f"{key}=") for x in reversed(overrides) if x.startswith(f"{key}=")), None)
