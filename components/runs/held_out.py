"""One model's results on a recipe's held-out rows, computed in this process."""

from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import torch

from pawl.components.algorithms.base import build_algorithm
from pawl.components.algorithms.offline import prepared_groups
from pawl.components.config.derived import environments, ungraded_datasets
from pawl.components.config.model import ModelSettings
from pawl.components.config.schema import Recipe
from pawl.components.distillation.host import TeacherHost
from pawl.components.losses.base import LossBatch, sum_counts
from pawl.components.losses.tally import Tally
from pawl.components.metrics import summary
from pawl.components.metrics.evaluation import interval
from pawl.components.metrics.model_comparison import Results
from pawl.components.metrics.sample_scores import RowKey, correct_components, score_groups
from pawl.components.models.files import ModelFiles, find_model
from pawl.components.packing.microbatches import Packing, pack_samples
from pawl.components.records import OLD_LOGPROBS, REFERENCE_LOGPROBS, Annotation, Group, Row, Sample, samples_of
from pawl.components.rewards.failures import check_gradings, outcomes_of
from pawl.components.rewards.grader import AttemptReader, Grader
from pawl.components.rewards.maths.final_answer import final_answer
from pawl.components.rewards.maths.parts import vote_of
from pawl.components.rollout.episode_scheduler import build_episode_scheduler
from pawl.components.rollout.generation import roll_out
from pawl.components.runs.backends import build_engine, build_trainer
from pawl.components.runs.inputs import Inputs
from pawl.components.trainers.base import LogprobQuery

_OUTPUT = "output"


def sample_and_grade(inputs: Inputs, device: torch.device) -> Results:
    """Sample from the model on the held-out rows, and grade the samples or have the teachers score them."""
    assert inputs.validation is not None
    recipe, decode = inputs.recipe, inputs.tokenizer.decode
    prompts, spec = inputs.validation.draw(range(len(inputs.validation))), inputs.rollout_spec(held_out=True)
    with closing(build_engine(recipe, inputs.model, device, decode, image_inputs=inputs.image_inputs)) as engine:
        scheduler = build_episode_scheduler(recipe, inputs.model, inputs.train.renderer, inputs.episode_code)
        with closing(scheduler) if scheduler else nullcontext():
            groups = roll_out(engine, prompts, spec, partial(decode, skip_special_tokens=True), scheduler)
    with Grader(recipe, inputs.tokenizer) as grader:
        notes = grader.annotate(groups)
    check_gradings(recipe, outcomes_of(groups, notes))
    groups = [group.annotated(notes) for group in groups]
    if recipe.teachers:
        return _score_by_teachers(inputs, groups, device)
    ungraded = ungraded_datasets(recipe)
    groups = [group for group in groups if group.prompt.source not in ungraded]

    correct, reader = correct_components(recipe), AttemptReader(inputs.tokenizer)
    return Results(
        summary.summarise_validation(groups, correct).metrics,
        summary.validation_rows(groups, correct, ()),
        sample_scores=score_groups(groups, correct),
        votes=[answer for group in groups for answer in _answers(recipe, reader, group)],
    )


def _score_by_teachers(inputs: Inputs, groups: list[Group], device: torch.device) -> Results:
    """Measure the gap between a student and its teachers, for a recipe that has no reward."""
    images = inputs.image_inputs.store if inputs.image_inputs else None
    teachers, cache = inputs.algorithm.teachers, inputs.algorithm.teacher_cache
    for index in inputs.algorithm.teacher_hosts:
        host = TeacherHost(inputs.recipe, inputs.model, teachers, cache, index, device, images)
        notes = host.annotate(groups, held_out=True)
        groups = [group.annotated(notes) for group in groups]
    gaps = {_row_key(group): summary.teacher_metrics(group.samples).get("teacher_gap") for group in groups}
    rows = [summary.rollout_row(group, sample) for group in groups for sample in group.samples]
    scores = {row: gap for row, gap in gaps.items() if gap is not None}
    summarise = partial(summary.summarise_validation, correct=correct_components(inputs.recipe))
    metrics = summary.with_rewards_of_graded(summarise, groups, ungraded_datasets(inputs.recipe)).metrics
    return Results(metrics, rows, {"teacher_gap": scores})


def compute_loss(inputs: Inputs, base: ModelSettings, device: torch.device) -> Results:
    """Compute the algorithm's loss on the held-out rows. `base` is the reference model, for a loss that has one."""
    assert inputs.validation is not None
    algorithm = build_algorithm(inputs.recipe)
    groups = list(prepared_groups(algorithm, inputs.validation, range(len(inputs.validation))))
    (output,), samples = algorithm.loss.outputs, samples_of(groups)
    models = {_OUTPUT: (inputs.recipe.model, inputs.model.files)}
    if REFERENCE_LOGPROBS in algorithm.queries:
        base = replace(base, vision=inputs.recipe.model.vision)
        models[REFERENCE_LOGPROBS] = base, find_model(base, with_weights=True)
    for column, (settings, files) in models.items():  # With LoRA, these are the policy that a run starts from.
        query, of_model = LogprobQuery("policy", algorithm.sampling, output), replace(inputs.recipe, model=settings)
        samples = _with_column(replace(inputs, recipe=of_model), files, device, samples, column, query)

    mismatched = (x.annotated(Annotation({OLD_LOGPROBS: x.columns[_OUTPUT]})) for x in samples if not x.weight)
    measured = sum_counts(algorithm.loss, mismatched)
    by_id, total, divisor, rows = {sample.id: sample for sample in samples}, Tally(), 0.0, list[Row]()
    for group in groups:
        members = [by_id[sample.id] for sample in group.samples if sample.weight]
        batch, counts = LossBatch.of(members, torch.device("cpu")), sum_counts(algorithm.loss, members)
        tally = Tally.of(algorithm.loss({output: batch.columns[_OUTPUT]}, batch, dict.fromkeys(counts, 1.0) | measured))
        total.add(tally)
        divisor += sum(counts.values())
        about = {"source": group.prompt.source, "row": group.prompt.row_index, "prompt": group.prompt.text}
        rows.append(about | algorithm.held_out_metrics(tally, sum(counts.values())))
    metrics = algorithm.held_out_metrics(total, divisor)
    metrics["samples"] = len(groups)
    if "accuracy" in metrics:
        metrics["accuracy_low"], metrics["accuracy_high"] = interval([row["accuracy"] for row in rows])
    # Compare by loss, not accuracy: a base model ties on every pair, and so would seem to lose to any other.
    scores = {_row_key(group): row["loss"] for group, row in zip(groups, rows, strict=True)}
    return Results(summary.prefixed("validation", metrics), rows, {"loss": scores})


def _with_column(
    inputs: Inputs, files: ModelFiles, device: torch.device, samples: Sequence[Sample], column: str, query: LogprobQuery
) -> list[Sample]:
    recipe, image_inputs = inputs.recipe, inputs.image_inputs
    trainer = build_trainer(recipe, files, device, to_train=False, image_inputs=image_inputs)
    budget = recipe.train.logprob_tokens or recipe.train.microbatch_tokens
    packing = Packing(budget, trainer.slow_reason is None, keys=image_inputs.keys if image_inputs else None)
    values = trainer.logprobs(pack_samples(samples, packing), query)
    return [sample.annotated(Annotation({column: values[sample.id]})) for sample in samples]


def _answers(recipe: Recipe, reader: AttemptReader, group: Group) -> Iterator[str | None]:
    """Yield each sample's vote: the final answer of a maths problem, or else all that follows the reasoning."""
    is_maths = environments(recipe)[group.prompt.source].spec.reads_answer
    for sample in group.samples:
        text = reader.of_sample(group.prompt, sample).answer_part
        answer = vote_of(final_answer(text) or "") if is_maths else text
        yield " ".join((answer or "").split()) or None


def _row_key(group: Group) -> RowKey:
    return group.prompt.source, group.prompt.row_index
