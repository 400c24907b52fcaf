"""One model's results on a recipe's held-out rows, computed in this process."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import torch

from pawl.components.algorithm import build_algorithm
from pawl.components.backends import build_engine, build_trainer
from pawl.components.distillation.host import TeacherHost
from pawl.components.environments.failures import check_gradings, outcomes_of
from pawl.components.environments.final_answer import final_answer
from pawl.components.environments.grader import Grader
from pawl.components.episodes.building import build_director
from pawl.components.evaluation import interval, majority_reward, pass_at
from pawl.components.handles import Metrics
from pawl.components.inputs import Inputs
from pawl.components.losses.base import LossBatch, sum_counts
from pawl.components.losses.tally import Tally
from pawl.components.models.files import ModelFiles, find_files
from pawl.components.packing.microbatches import Packing
from pawl.components.packing.plan import pack_samples
from pawl.components.recipe.data_rules import environments, ungraded_datasets
from pawl.components.recipe.schema import ModelSettings, Recipe
from pawl.components.records import REFERENCE_LOGPROBS, Annotation, Group, Row, Sample, samples_of
from pawl.components.rollout import roll_out
from pawl.components.summary import prefixed, rollout_row, summarise_validation, teacher_figures, with_rewards_of_graded
from pawl.components.trainers.base import LogprobQuery

_OUTPUT = "output"


@dataclass(frozen=True)
class Results:
    metrics: Metrics
    measure: str  # What two models are compared by: `accuracy`, `loss` or `teacher_gap`.
    scores: dict[tuple[str, int], float]  # By dataset and row.
    samples: list[Row]


def sample_and_grade(inputs: Inputs, device: torch.device) -> Results:
    assert inputs.validation is not None
    recipe, decode = inputs.recipe, inputs.tokenizer.decode
    prompts, spec = inputs.validation.draw(range(len(inputs.validation))), inputs.rollout_spec(held_out=True)
    with ExitStack() as stack:
        engine = stack.enter_context(closing(build_engine(recipe, inputs.model, device, decode, sight=inputs.sight)))
        if director := build_director(recipe, inputs.model, inputs.train.renderer, inputs.episode_code):
            stack.callback(director.close)
        groups = roll_out(engine, prompts, spec, partial(decode, skip_special_tokens=True), director)
    with Grader(recipe) as grader:
        notes = grader.annotate(groups)
    check_gradings(recipe, outcomes_of(groups, notes))
    groups = _annotated(groups, notes)
    if recipe.teachers:
        return _beside_teachers(inputs, groups, device)
    ungraded = ungraded_datasets(recipe)
    groups = [group for group in groups if group.prompt.source not in ungraded]

    rewards, count = [[sample.grade.reward for sample in group.samples] for group in groups], spec.samples_per_prompt
    scores = {_place(group): statistics.fmean(own) for group, own in zip(groups, rewards, strict=True)}
    figures = _accuracy_interval(list(scores.values()))
    if count > 1:
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            figures[f"pass@{k}"] = statistics.fmean(pass_at(k, own) for own in rewards)
        votes = (list(_answers(recipe, group)) for group in groups)
        figures[f"majority@{count}"] = statistics.fmean(map(majority_reward, votes, rewards))
    rows = [rollout_row(group, sample) for group in groups for sample in group.samples]
    return Results(summarise_validation(groups).metrics | prefixed("validation", figures), "accuracy", scores, rows)


def _beside_teachers(inputs: Inputs, groups: list[Group], device: torch.device) -> Results:
    """The measure of a student whose samples nothing grades."""
    images = inputs.sight.store if inputs.sight else None
    for index in inputs.algorithm.teacher_hosts:
        host = TeacherHost(inputs.recipe, inputs.model, inputs.algorithm, index, device, images)
        groups = _annotated(groups, host.annotate(groups, held_out=True))
    gaps = {_place(group): teacher_figures(group.samples).get("teacher_gap") for group in groups}
    rows = [rollout_row(group, sample) for group in groups for sample in group.samples]
    scores = {place: gap for place, gap in gaps.items() if gap is not None}
    summary = with_rewards_of_graded(summarise_validation, groups, ungraded_datasets(inputs.recipe))
    return Results(summary.metrics, "teacher_gap", scores, rows)


def _annotated(groups: Sequence[Group], notes: Mapping[str, Annotation]) -> list[Group]:
    return [Group(group.prompt, tuple(x.annotated(notes[x.id]) for x in group.samples)) for group in groups]


def compute_loss(inputs: Inputs, base: ModelSettings, device: torch.device) -> Results:
    """`base` is DPO's reference."""
    assert inputs.validation is not None
    algorithm, examples = build_algorithm(inputs.recipe), inputs.validation.examples(range(len(inputs.validation)))
    groups = [algorithm.prepare(group, inputs.model.pad_token_id) for group in examples]
    (output,), samples = algorithm.loss.outputs, samples_of(groups)
    models = {_OUTPUT: inputs.model.files}
    if REFERENCE_LOGPROBS in algorithm.queries:
        models[REFERENCE_LOGPROBS] = find_files(base.name, base.revision, "model.name", with_weights=True)
    for column, files in models.items():
        query = LogprobQuery("policy", algorithm.sampling, output)
        samples = _with_column(inputs, files, device, samples, column, query)

    by_id, total, rows = {sample.id: sample for sample in samples}, Tally(), list[Row]()
    for group in groups:
        own = [by_id[sample.id] for sample in group.samples]
        batch, counts = LossBatch.of(own, torch.device("cpu")), sum_counts(algorithm.loss, own)
        tally = Tally.of(algorithm.loss({output: batch.columns[_OUTPUT]}, batch, dict.fromkeys(counts, 1.0)))
        total.add(tally)
        about = {"source": group.prompt.source, "row": group.prompt.row_index, "prompt": group.prompt.text}
        rows.append(about | tally.metrics() | {"loss": tally.loss / sum(counts.values())})
    figures = total.metrics() | {"loss": total.loss / sum(sum_counts(algorithm.loss, samples).values())}
    figures["samples"] = len(groups)
    if "accuracy" in figures:
        figures |= _accuracy_interval([row["accuracy"] for row in rows])
    # Not by accuracy: a base model ties on every pair, and so would seem to lose to any other.
    scores = {_place(group): row["loss"] for group, row in zip(groups, rows, strict=True)}
    return Results(prefixed("validation", figures), "loss", scores, rows)


def _with_column(
    inputs: Inputs, files: ModelFiles, device: torch.device, samples: Sequence[Sample], column: str, query: LogprobQuery
) -> list[Sample]:
    recipe, sight = replace(inputs.recipe, model=replace(inputs.recipe.model, lora=None)), inputs.sight
    trainer = build_trainer(recipe, files, device, to_train=False, sight=sight)
    budget = recipe.train.logprob_tokens or recipe.train.microbatch_tokens
    packing = Packing(budget, trainer.slow_reason is None, keys=sight.keys if sight else None)
    values = trainer.logprobs(pack_samples(samples, packing), query)
    return [sample.annotated(Annotation({column: values[sample.id]})) for sample in samples]


def _answers(recipe: Recipe, group: Group) -> Iterator[str | None]:
    """What the samples vote with: a maths problem's final answer, and otherwise the whole text."""
    is_maths = environments(recipe)[group.prompt.source].type == "math"
    for sample in group.samples:
        answer = final_answer(sample.completion) if is_maths else sample.completion
        yield " ".join((answer or "").split()) or None


def _place(group: Group) -> tuple[str, int]:
    return group.prompt.source, group.prompt.row_index


def _accuracy_interval(scores: Sequence[float]) -> dict[str, float]:
    low, high = interval(scores)
    return {"accuracy_low": low, "accuracy_high": high}
