"""Stored format 1: the keys of the journal, checkpoint manifests, `lineage.json` and `state.json`.

Every key is written out here, so that renaming a field changes no file. Never rename a key. A key that is added must be
decoded with `get` and the value that gives the earlier behaviour, because older runs lack it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pawl.components.core.files import arrays_digest
from pawl.components.core.handles import Batch, Metrics, Progress, TrainedStep
from pawl.components.core.pins import Pins
from pawl.components.records import Annotation, EpisodeRecord, Grade, Group, Layout, Plan, Prompt, Sample, Update
from pawl.components.storage.route_format import decode_routes, encode_routes
from pawl.components.storage.run_records import (
    ArithmeticSpan,
    BestStep,
    FinalModel,
    InheritedRecipe,
    Lineage,
    ParentRun,
    RewardVersion,
    RunState,
    SourceRun,
    TeacherOrigin,
    ValidationBasis,
)

Json = dict[str, Any]
Tensors = dict[str, np.ndarray]  # By `{sample id}/{name}`.
TEACHER_PREFIX = "teaching:"  # Marks teachers' outputs, which are hashed apart so that a reader can skip them.
ROUTES_PREFIX = "routes:"  # The same for samples' routes, whose arrays `route_format.py` names.
_HASHED_APART = {TEACHER_PREFIX: "teaching", ROUTES_PREFIX: "routes"}


@dataclass(frozen=True)
class FinishedEntry:
    """The contents of a journal entry's `done.json`."""

    needs: Sequence[str]  # The entries that this entry was computed from.
    group_ids: Sequence[int]  # The groups that have a file in the entry.
    metrics: Metrics = field(default_factory=dict)
    plan: Plan | None = None  # Only the `pack` stage has a plan.


@dataclass(frozen=True)
class StepRecord:
    """The contents of `trained.json`: a step's groups, their split into updates, the learning rates and the cursor."""

    trained: TrainedStep
    updates: list[Update]


class ListedFile(NamedTuple):
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """The contents of a checkpoint's `manifest.json`."""

    progress: Progress
    files: dict[str, ListedFile]  # By path within the checkpoint.


def encode_group(group: Group) -> tuple[Json, Tensors]:
    samples = [
        {"id": x.id, "group_id": x.group_id, "media": x.media, "completion": x.completion}
        | {"finish_reason": x.finish_reason, "grade": _encode_grade(x.grade), "weight": x.weight}
        | {"restarts": x.context_starts, "episode": x.episode and encode_episode(x.episode)}
        for x in group.samples
    ]
    arrays = {x.id: {"token_ids": x.token_ids, "loss_mask": x.loss_mask, **x.columns} for x in group.samples}
    routes = encode_routes([x.routes for x in group.samples])
    arrays |= {ROUTES_PREFIX + x.id: own for x, own in zip(group.samples, routes, strict=True)}
    return {"prompt": group.prompt.hash_fields(), "samples": samples}, _flatten(arrays)


def decode_group(stored: Json, tensors: Tensors) -> Group:
    x, arrays = stored["prompt"], _unflatten(tensors)
    token_ids, messages, media = tuple(x["token_ids"]), x["opening"] and x["opening"]["messages"], tuple(x["media"])
    prompt = Prompt(x["draw"], x["row_index"], x["text"], x["row"], token_ids, x["source"], messages, media)
    samples = [_decode_sample(sample, arrays[sample["id"]]) for sample in stored["samples"]]
    routes = decode_routes([arrays.get(ROUTES_PREFIX + s.id, {}) for s in samples], [len(s.token_ids) for s in samples])
    pairs = zip(samples, routes, strict=True)
    return Group(prompt, tuple(sample if own is None else replace(sample, routes=own) for sample, own in pairs))


def _decode_sample(stored: Json, arrays: Tensors) -> Sample:
    return Sample(
        id=stored["id"],
        group_id=stored["group_id"],
        token_ids=arrays.pop("token_ids"),
        loss_mask=arrays.pop("loss_mask"),
        columns=arrays,
        media=tuple(stored["media"]),
        completion=stored["completion"],
        finish_reason=stored["finish_reason"],
        grade=_decode_grade(stored["grade"]),
        weight=stored["weight"],
        context_starts=tuple(map(tuple, stored["restarts"])),
        episode=stored["episode"] and _decode_episode(stored["episode"]),
    )


def media_of(stored: Json) -> set[str]:
    """Return the hashes of the images that a stored group uses. A file of annotations uses none."""
    return {sha256 for x in (stored.get("prompt", {}), *stored.get("samples", ())) for sha256 in x.get("media", ())}


def encode_annotations(notes: Mapping[str, Annotation]) -> tuple[Json, Tensors]:
    values = {id: {"grade": x.grade and _encode_grade(x.grade), "weight": x.weight} for id, x in notes.items()}
    arrays = {id: x.columns for id, x in notes.items()} | {
        TEACHER_PREFIX + id: x.teacher_outputs for id, x in notes.items()
    }
    return {"notes": values}, _flatten(arrays)


def decode_annotations(stored: Json, tensors: Tensors) -> dict[str, Annotation]:
    arrays, notes = _unflatten(tensors), {}
    for id, x in stored["notes"].items():
        grade = x["grade"] and _decode_grade(x["grade"])
        notes[id] = Annotation(arrays.get(id, {}), grade, x["weight"], arrays.get(TEACHER_PREFIX + id, {}))
    return notes


def tensor_hashes(tensors: Tensors) -> dict[str, str]:
    """Return the hashes that a group's file stores for its tensors."""
    hashes = {"tensors": arrays_digest({key: x for key, x in tensors.items() if not key.startswith((*_HASHED_APART,))})}
    for prefix, name in _HASHED_APART.items():
        if part := {key: tensor for key, tensor in tensors.items() if key.startswith(prefix)}:
            hashes[name] = arrays_digest(part)
    return hashes


def has_intact_tensors(stored: Json, tensors: Tensors, skipped: tuple[str, ...]) -> bool:
    """Check a file's hashes, apart from those of the tensors whose prefixes the reader `skipped`."""
    found, names = tensor_hashes(tensors), [name for prefix, name in _HASHED_APART.items() if prefix not in skipped]
    return all(stored.get(name) == found.get(name) for name in ("tensors", *names))


def _flatten(arrays: Mapping[str, Mapping[str, np.ndarray]]) -> Tensors:
    return {f"{owner}/{name}": array for owner, named in arrays.items() for name, array in named.items()}


def _unflatten(tensors: Tensors) -> dict[str, Tensors]:
    arrays: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        owner, _, name = key.partition("/")
        arrays.setdefault(owner, {})[name] = tensor
    return arrays


def _encode_grade(x: Grade) -> Json:
    verdict = {"reward": x.reward, "components": x.components, "error": x.error, "timed_out": x.timed_out}
    flags = {"passing": x.transient, "floored": x.floored, "applies": x.applies}
    return verdict | flags | {"logged": x.logged, "remarks": x.remarks} | ({"weights": x.weights} if x.weights else {})


def _decode_grade(x: Json) -> Grade:
    verdict = x["reward"], x["components"], x["error"], x["timed_out"]
    flags = x.get("passing", False), x.get("floored", False), x.get("applies", True)
    return Grade(*verdict, *flags, x.get("logged", {}), x.get("remarks", {}), x.get("weights", {}))


def encode_episode(x: EpisodeRecord) -> Json:
    counts = {"turns": x.turns, "tool_calls": x.tool_calls, "tool_errors": x.tool_errors, "retries": x.retries}
    return {"messages": x.messages, **counts}


def _decode_episode(x: Json) -> EpisodeRecord:
    return EpisodeRecord(x["messages"], x["turns"], x["tool_calls"], x["tool_errors"], x["retries"])


def encode_finished_entry(entry: FinishedEntry) -> Json:
    stored: Json = {"needs": entry.needs, "groups": list(entry.group_ids)}
    if entry.plan is None:
        return stored | {"figures": entry.metrics}
    return stored | {"plan": [(_encode_update(update), _encode_layout(layout)) for update, layout in entry.plan]}


def decode_finished_entry(x: Json) -> FinishedEntry:
    plan = [(_decode_update(update), _decode_layout(layout)) for update, layout in x["plan"]] if "plan" in x else None
    return FinishedEntry(x["needs"], x["groups"], x.get("figures", {}), plan)


def _encode_update(x: Update) -> Json:
    return {"sample_ids": x.sample_ids, "rates": x.rates, "weight_decays": x.weight_decays}


def _decode_update(x: Json) -> Update:
    return Update(x["sample_ids"], x["rates"], x["weight_decays"])


def _encode_layout(x: Layout) -> Json:
    counts = {"computed_samples": x.computed_samples, "computed_tokens": x.computed_tokens}
    return {"totals": x.totals, "microbatches": x.microbatches, "group_ids": x.group_ids, **counts}


def _decode_layout(x: Json) -> Layout:
    return Layout(x["totals"], x["microbatches"], x["group_ids"], x["computed_samples"], x["computed_tokens"])


def encode_step(record: StepRecord) -> Json:
    x = record.trained.batch
    return {
        "batch": {"step": x.step, "group_ids": list(x.group_ids), "entries": x.entries, "next_draw": x.next_draw},
        "progress": _encode_progress(record.trained.progress),
        "metrics": record.trained.metrics,
        "updates": [_encode_update(update) for update in record.updates],
    }


def decode_step(stored: Json) -> StepRecord:
    x = stored["batch"]
    batch = Batch(x["step"], x["group_ids"], tuple(x["entries"]), x["next_draw"])
    trained = TrainedStep(batch, _decode_progress(stored["progress"]), stored["metrics"])
    return StepRecord(trained, [_decode_update(update) for update in stored["updates"]])


def _encode_progress(x: Progress) -> Json:
    return {"step": x.step, "cursor": x.cursor}


def _decode_progress(x: Json) -> Progress:
    return Progress(x["step"], x["cursor"])


def encode_manifest(manifest: Manifest) -> Json:
    listed = {name: {"size": x.size, "sha256": x.sha256} for name, x in manifest.files.items()}
    return {"progress": _encode_progress(manifest.progress), "files": listed}


def decode_manifest(stored: Json) -> Manifest:
    listed = {name: ListedFile(x["size"], x["sha256"]) for name, x in stored["files"].items()}
    return Manifest(_decode_progress(stored["progress"]), listed)


def encode_lineage(lineage: Lineage) -> Json:
    pins, final = lineage.pins, lineage.final_model
    optional = {
        "teachers": [{"name": x.name, "commit": x.commit, "projection": x.projection} for x in lineage.teachers],
        "source_runs": {key: encode_source_run(x) for key, x in lineage.source_runs.items()},
        "pins": pins and {"commits": pins.commits, "date": pins.date},
        "parent": lineage.parent and encode_parent(lineage.parent),
        "earlier_recipes": [
            {"through_step": x.through_step, "recipe": x.recipe, "loss_code": x.loss_code}
            for x in lineage.inherited_recipes
        ],
        "validations": [{"from_step": x.from_step, "basis": x.hashes} for x in lineage.validations],
        "on_error_from_step": lineage.on_error_from_step if lineage.on_error_from_step > 1 else None,
        "schedule_from_step": lineage.schedule_from_step if lineage.schedule_from_step > 1 else None,
        "final_model": final and {"step": final.step, "sha256": final.sha256},
    }
    return {
        "run_id": lineage.run_id,
        "hashes": lineage.hashes,
        "settings": lineage.settings,
        "model_commit": lineage.model_commit,
        "validation_data": lineage.validation_data,
        "data_sources": lineage.data_sources,
        "reward_code": [encode_reward(reward) for reward in lineage.rewards],
        "versions": lineage.versions,
        "recipe_file": lineage.recipe_file,
        "arithmetic": [
            {"from_step": x.from_step, "through_step": x.through_step, "under": x.arithmetic}
            for x in lineage.arithmetic
        ],
    } | {key: value for key, value in optional.items() if value}


def decode_lineage(stored: Json) -> Lineage:
    pins, parent, final = stored.get("pins"), stored.get("parent"), stored.get("final_model")
    teachers, recipes = stored.get("teachers", ()), stored.get("earlier_recipes", ())
    spans = stored.get("arithmetic") or [{"from_step": 1, "through_step": None, "under": None}]
    return Lineage(
        hashes=stored["hashes"],
        settings=stored["settings"],
        model_commit=stored["model_commit"],
        teachers=tuple(TeacherOrigin(x["name"], x["commit"], x["projection"]) for x in teachers),
        source_runs={key: decode_source_run(x) for key, x in stored.get("source_runs", {}).items()},
        validation_data=stored["validation_data"],
        data_sources=stored["data_sources"],
        rewards=tuple(map(_decode_reward, stored["reward_code"])),
        pins=Pins(pins["commits"], pins["date"]) if pins else None,
        versions=stored["versions"],
        run_id=stored["run_id"],
        recipe_file=stored.get("recipe_file"),
        parent=_decode_parent(parent) if parent else None,
        inherited_recipes=tuple(InheritedRecipe(x["through_step"], x["recipe"], x["loss_code"]) for x in recipes),
        arithmetic=tuple(ArithmeticSpan(x["from_step"], x["through_step"], x["under"]) for x in spans),
        validations=tuple(ValidationBasis(x["from_step"], x["basis"]) for x in stored.get("validations", ())),
        on_error_from_step=stored.get("on_error_from_step", 1),
        schedule_from_step=stored.get("schedule_from_step", 1),
        final_model=FinalModel(final["step"], final["sha256"]) if final else None,
    )


def encode_reward(x: RewardVersion) -> Json:
    """Return a reward's stored form, which also goes into the hashes of run directories and validations."""
    optional = {"settings": x.settings, "maths_version": x.maths_version}
    return {"from_step": x.from_step, "function": x.function, "sha256": x.sha256} | _without_none(optional)


def _decode_reward(x: Json) -> RewardVersion:
    return RewardVersion(x["from_step"], x["function"], x["sha256"], x.get("settings"), x.get("maths_version"))


def encode_source_run(x: SourceRun) -> Json:
    return {"run_id": x.run_id, "step": x.step, "run_dir": x.run_dir}


def decode_source_run(x: Json) -> SourceRun:
    return SourceRun(x["run_id"], x["step"], x["run_dir"])


def encode_parent(x: ParentRun) -> Json:
    return {"run_id": x.run_id, "step": x.step, "from_stage": x.from_stage, "run_dir": x.run_dir, "hashes": x.hashes}


def _decode_parent(x: Json) -> ParentRun:
    return ParentRun(x["run_id"], x["step"], x["from_stage"], x["run_dir"], x["hashes"])


def encode_best(x: BestStep) -> Json:
    return {"metric": x.metric, "step": x.step, "value": x.value}


def encode_state(x: RunState) -> Json:
    stored: Json = {"total_steps": x.total_steps, "finished": x.finished and _encode_progress(x.finished)}
    stored |= {"published": x.published, "error": x.error}
    optional: Json = {"flow_run": x.flow_run, "diagnosed_at": x.diagnosed_at, "rerun": x.rerun}
    optional |= {"is_trial": x.is_trial, "saves_step_0": x.saves_step_0}
    optional |= {"stop_reason": x.stop_reason, "best": x.best and encode_best(x.best)}
    stored |= {key: value for key, value in optional.items() if value}
    if x.comparison is not None:  # A comparison that has begun and has no result is stored as null.
        stored["comparison"] = x.comparison or None
    return stored | _without_none({"promoted": x.promoted})


def decode_state(x: Json) -> RunState:
    return RunState(
        total_steps=x.get("total_steps"),
        finished=_decode_progress(x["finished"]) if x.get("finished") else None,
        stop_reason=x.get("stop_reason"),
        best=BestStep(best["metric"], best["step"], best["value"]) if (best := x.get("best")) else None,
        published=x.get("published", False),
        error=x.get("error"),
        flow_run=x.get("flow_run"),
        diagnosed_at=x.get("diagnosed_at", 0),
        is_trial=x.get("is_trial", False),
        saves_step_0=x.get("saves_step_0", False),
        rerun=x.get("rerun"),
        comparison=(x["comparison"] or {}) if "comparison" in x else None,
        promoted=x.get("promoted"),
    )


def _without_none(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}
