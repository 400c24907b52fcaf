"""Summaries of a batch of graded groups: metrics, histograms, and the rows of rollout files."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import fmean

import numpy as np

from pawl.components.core.handles import Metrics
from pawl.components.metrics.sample_scores import score_groups, score_metrics
from pawl.components.records import (
    ADVANTAGES,
    SAMPLER_LOGPROBS,
    TEACHER_CHUNKS,
    TEACHER_LOGPROBS,
    WEIGHT_VERSION,
    Group,
    Row,
    Sample,
    samples_of,
    true_spans,
)
from pawl.components.rewards.identity import row_hash
from pawl.components.storage.formats import encode_episode

_HISTOGRAM_BINS = 20
_REWARD_METRICS = ("reward", "accuracy", "pass_k", "graded_rows", "correct_samples", "groups/")


@dataclass(frozen=True)
class Histogram:
    counts: list[int]
    edges: list[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Histogram":
        low, high = min(values), max(values)
        margin = max(0.5, abs(high) / 2) if math.isclose(low, high, abs_tol=1e-12) else 0  # Bins need some width.
        counts, edges = np.histogram(values, _HISTOGRAM_BINS, (low - margin, high + margin))
        return cls(counts.tolist(), edges.tolist())


@dataclass(frozen=True)
class Summary:
    metrics: Metrics
    histograms: dict[str, Histogram] = field(default_factory=dict)
    examples: list[Row] = field(default_factory=list)


def prefixed(prefix: str, values: Mapping[str, float]) -> Metrics:
    """Prefix the metrics' names, and convert their values to what JSON can hold. Non-finite values become None."""
    plain = {name: value if isinstance(value, int) else float(value) for name, value in values.items()}
    return {f"{prefix}/{name}": value if math.isfinite(value) else None for name, value in plain.items()}


def sampling_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Return the metrics of all that was sampled and graded, whether or not it is trained on."""
    samples = samples_of(groups)
    rewards, spreads = _rewards(samples), [set(_rewards(group.samples)) for group in groups]
    kinds = ["mixed" if len(seen) > 1 else "all_right" if min(seen) > 0 else "all_wrong" for seen in spreads if seen]
    logprobs = np.concatenate([sample.columns[SAMPLER_LOGPROBS][sample.loss_mask] for sample in samples])
    return {
        "reward": fmean(rewards),
        "reward_range": max(rewards) - min(rewards),
        "entropy": -fmean(logprobs.tolist()),  # An unbiased estimate that needs no forward pass.
        "generated_samples": len(samples),
        "generated_tokens": len(logprobs),
        "prompt_tokens": sum(len(sample.token_ids) for sample in samples) - len(logprobs),
        "mean_gen_tokens_per_sample": len(logprobs) / len(samples),
        **{f"groups/{kind}": kinds.count(kind) / len(kinds) for kind in ("all_wrong", "mixed", "all_right")},
        **_grading_metrics(samples),
    }


def age_metrics(groups: Sequence[Group], step: int) -> Metrics:
    """Return how many steps old the weights that sampled each token were when this step began."""
    ages = [step - 1 - sample.columns[WEIGHT_VERSION][sample.loss_mask] for sample in samples_of(groups)]
    tokens, mixed = np.concatenate(ages), fmean(age[0] != age[-1] for age in ages if len(age))
    return prefixed("train", {"age/mean": tokens.mean(), "age/max": int(tokens.max()), "age/mixed_samples": mixed})


def summarise_training(groups: Sequence[Group], num_examples: int) -> Summary:
    samples = samples_of(groups)
    counted = [sample for sample in samples if sample.weight]
    advantages = [_advantage(sample) for sample in counted] or [0.0]
    metrics = sampling_metrics(groups) | {
        "advantages/mean": fmean(advantages),
        "advantages/min": min(advantages),
        "advantages/max": max(advantages),
        "global_valid_toks": sum(sample.num_trained for sample in counted),
    }
    # Take one sample from each group in turn, which shows more than a whole group does.
    turns = sorted(((turn, group.id), group, s) for group in groups for turn, s in enumerate(group.samples))
    examples = [rollout_row(group, sample) for _, group, sample in turns[:num_examples]]
    histograms = {"reward": Histogram.of(_rewards(samples)), "advantage": Histogram.of(advantages)}
    return Summary(prefixed("train", metrics), histograms, examples)


def summarise_validation(groups: Sequence[Group], correct: Mapping[str, str] | None = None) -> Summary:
    """Summarise held-out groups. `correct` names, by dataset, the component that means a correct answer."""
    samples = samples_of(groups)
    metrics = {
        **score_metrics(score_groups(groups, correct or {})),
        "avg_length": fmean([sample.num_trained for sample in samples]),
        "samples": len(groups),
        **_grading_metrics(samples),
    }
    return Summary(prefixed("validation", metrics))


def with_rewards_of_graded(
    summarise: Callable[[Sequence[Group]], Summary], groups: Sequence[Group], ungraded: Collection[str]
) -> Summary:
    """Summarise the groups, leaving the `ungraded` datasets out of the reward metrics, which may then be absent."""
    whole, graded = summarise(groups), [group for group in groups if group.prompt.source not in ungraded]
    if len(graded) == len(groups):
        return whole
    part = summarise(graded) if graded else Summary({})
    metrics = {name: x for name, x in whole.metrics.items() if not name.partition("/")[2].startswith(_REWARD_METRICS)}
    histograms = part.histograms | {name: x for name, x in whole.histograms.items() if name != "reward"}
    return Summary(part.metrics | metrics, histograms, whole.examples)


def validation_rows(groups: Sequence[Group], correct: Mapping[str, str], ungraded: Collection[str]) -> list[Row]:
    """Return a line for each held-out sample, including what the sample contributes to the metrics."""
    scores = iter(score_groups([group for group in groups if group.prompt.source not in ungraded], correct))
    return [
        rollout_row(group, x) | ({"left_out": True} if group.prompt.source in ungraded else next(scores).as_columns())
        for group in groups
        for x in group.samples
    ]


def rollout_row(group: Group, sample: Sample) -> Row:
    """Return a sample's line in `rollouts/`. The keys are a stored format."""
    return {
        "id": sample.id,
        "group_id": sample.group_id,
        "source": group.prompt.source,
        "row": group.prompt.row_index,
        "row_hash": _row_hash(group),
        "prompt": group.prompt.text,
        "completion": sample.completion,
        "reward": sample.grade.reward if sample.grade.applies else None,
        "components": dict(sample.grade.components),
        **({"logged": logged} if (logged := {**sample.grade.logged, **sample.grade.remarks}) else {}),
        "error": sample.grade.error,
        "advantage": _advantage(sample) if ADVANTAGES in sample.columns else None,
        **({} if sample.weight else {"masked": True}),
        "finish_reason": sample.finish_reason,
        "prompt_length": int(sample.loss_mask.argmax()),
        "token_ids": sample.token_ids.tolist(),
        **({"media": list(sample.media)} if sample.media else {}),
    } | _episode_row(sample)


@lru_cache(maxsize=1)  # A row may be large, and the lines of a group follow each other.
def _row_hash(group: Group) -> str:
    return row_hash(group.prompt.row)


def usual_version(step: int, held_out: bool) -> int:
    """Return the step of the weights that sampled a line of this step's file, unless the line says otherwise."""
    return step if held_out else step - 1


def with_versions(rows: Sequence[Row], groups: Sequence[Group], usual: int) -> list[Row]:
    """Add `policy_version` to the lines of the samples that other weights finished, as in an asynchronous run."""
    last = (x.columns[WEIGHT_VERSION][x.loss_mask][-1] if x.num_trained else usual for x in samples_of(groups))
    return [row if x == usual else row | {"policy_version": int(x)} for row, x in zip(rows, last, strict=True)]


def _episode_row(sample: Sample) -> Row:
    if sample.episode is None:
        return {}
    spans = {"trained_spans": true_spans(sample.loss_mask), "restarts": [start for start, _ in sample.context_starts]}
    return encode_episode(sample.episode) | spans


def _rewards(samples: Sequence[Sample]) -> list[float]:
    """Return the rewards that count in training, without those of failed gradings that were left out."""
    return [x.grade.reward for x in samples if x.weight or x.grade.is_graded or x.grade.floored]


def component_means(components: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each reward component, over the samples that have that component."""
    names = sorted({name for values in components for name in values})
    return {f"rewards/{name}": fmean(values[name] for values in components if name in values) for name in names}


def _grading_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    grades = [sample.grade for sample in samples]
    metrics = component_means([{**grade.logged, **grade.components} for grade in grades if grade.is_graded])
    if episodes := [sample.episode for sample in samples if sample.episode]:
        metrics["avg_turns_per_sample"] = fmean(episode.turns for episode in episodes)
        metrics["tool_calls"] = sum(episode.tool_calls for episode in episodes)
        metrics["tool_errors"] = sum(episode.tool_errors for episode in episodes)
        metrics["episode_retries"] = sum(episode.retries for episode in episodes)
    return metrics | {
        **teacher_metrics(samples),
        "truncation_rate": fmean(sample.finish_reason == "length" for sample in samples),
        "grader_errors": sum(grade.error is not None and not grade.timed_out for grade in grades),
        "grader_timeouts": sum(grade.timed_out for grade in grades),
    }


def teacher_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    """Return the teachers' coverage and gap. At a temperature above 0, the gap estimates KL(student, teacher)."""
    taught, gaps = [sample for sample in samples if TEACHER_LOGPROBS in sample.columns], list[float]()
    for sample in taught:
        is_scored = sample.loss_mask & (sample.columns[TEACHER_CHUNKS] >= 0)
        gaps += (sample.columns[SAMPLER_LOGPROBS] - sample.columns[TEACHER_LOGPROBS])[is_scored].tolist()
    metrics = {"teacher_gap": fmean(gaps)} if gaps else {}
    if tokens := sum(sample.num_trained for sample in taught):
        metrics["teacher_coverage"] = len(gaps) / tokens
    return metrics


def _advantage(sample: Sample) -> float:
    return float(sample.columns[ADVANTAGES][sample.loss_mask].mean(dtype=np.float64)) if sample.num_trained else 0.0


def has_signal(group: Group, per_component: bool) -> bool:
    """Return whether dynamic sampling keeps the group: its rewards differ, or with `per_component` a component."""
    grades = [sample.grade for sample in group.samples if sample.weight]
    return len({(grade.reward, *(sorted(grade.components.items()) if per_component else ())) for grade in grades}) > 1


def selection_metrics(sampled: Sequence[Group], chosen: Sequence[Group]) -> dict[str, float]:
    """Return dynamic sampling's metrics. `reward` covers all samples, as that of the chosen ones hardly moves."""
    return sampling_metrics(sampled) | {
        "filtered_reward": sampling_metrics(chosen)["reward"],
        "kept_groups": len(chosen),
    }
