"""What a batch of graded groups looks like, as figures, histograms and rows."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from pawl.components.handles import Metrics
from pawl.components.records import (
    ADVANTAGES,
    SAMPLER_LOGPROBS,
    TEACHER_CHUNKS,
    TEACHER_LOGPROBS,
    WEIGHT_VERSION,
    Group,
    Row,
    Sample,
    runs_of,
    samples_of,
)

_HISTOGRAM_BINS = 20
_OF_REWARDS = ("reward", "accuracy", "pass_k", "groups/")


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
    """Metrics as plain numbers that JSON can hold."""
    plain = {name: value if isinstance(value, int) else float(value) for name, value in values.items()}
    return {f"{prefix}/{name}": value if math.isfinite(value) else None for name, value in plain.items()}


def sampling_figures(groups: Sequence[Group]) -> dict[str, float]:
    """Of what was sampled and graded, whether or not it is trained on."""
    samples = samples_of(groups)
    rewards, spreads = _rewards(samples), [set(_rewards(group.samples)) for group in groups]
    kinds = ["mixed" if len(seen) > 1 else "all_right" if min(seen) > 0 else "all_wrong" for seen in spreads if seen]
    logprobs = np.concatenate([sample.columns[SAMPLER_LOGPROBS][sample.loss_mask] for sample in samples])
    return {
        "reward": _mean(rewards),
        "reward_range": max(rewards) - min(rewards),
        "entropy": -_mean(logprobs.tolist()),  # An unbiased estimate that needs no pass of its own.
        "generated_samples": len(samples),
        "generated_tokens": len(logprobs),
        "prompt_tokens": sum(len(sample.token_ids) for sample in samples) - len(logprobs),
        "mean_gen_tokens_per_sample": len(logprobs) / len(samples),
        **{f"groups/{kind}": kinds.count(kind) / len(kinds) for kind in ("all_wrong", "mixed", "all_right")},
        **_grading(samples),
    }


def age_figures(groups: Sequence[Group], step: int) -> Metrics:
    """By how many steps the weights that sampled each token were behind those that the step began with."""
    ages = [step - 1 - sample.columns[WEIGHT_VERSION][sample.loss_mask] for sample in samples_of(groups)]
    tokens, mixed = np.concatenate(ages), _mean([own[0] != own[-1] for own in ages if len(own)])
    return prefixed("train", {"age/mean": tokens.mean(), "age/max": int(tokens.max()), "age/mixed_samples": mixed})


def summarise_training(groups: Sequence[Group], num_examples: int) -> Summary:
    samples = samples_of(groups)
    counted = [sample for sample in samples if sample.weight]
    advantages = [_advantage(sample) for sample in counted] or [0.0]
    metrics = sampling_figures(groups) | {
        "advantages/mean": _mean(advantages),
        "advantages/min": min(advantages),
        "advantages/max": max(advantages),
        "global_valid_toks": sum(sample.num_trained for sample in counted),
    }
    # One from each group in turn shows more than a whole group does.
    turns = sorted(((turn, group.id), group, s) for group in groups for turn, s in enumerate(group.samples))
    examples = [rollout_row(group, sample) for _, group, sample in turns[:num_examples]]
    histograms = {"reward": Histogram.of(_rewards(samples)), "advantage": Histogram.of(advantages)}
    return Summary(prefixed("train", metrics), histograms, examples)


def summarise_validation(groups: Sequence[Group]) -> Summary:
    samples = samples_of(groups)
    metrics = {
        "accuracy": _mean([sample.grade.reward for sample in samples]),
        "pass_k": _mean([any(sample.grade.reward > 0 for sample in group.samples) for group in groups]),
        "avg_length": _mean([sample.num_trained for sample in samples]),
        "samples": len(groups),
        **_grading(samples),
    }
    return Summary(prefixed("validation", metrics))


def with_rewards_of_graded(
    summarise: Callable[[Sequence[Group]], Summary], groups: Sequence[Group], ungraded: Collection[str]
) -> Summary:
    """The figures on rewards leave out the groups from these datasets, and are absent if no other is left."""
    whole, graded = summarise(groups), [group for group in groups if group.prompt.source not in ungraded]
    if len(graded) == len(groups):
        return whole
    part = summarise(graded) if graded else Summary({})
    metrics = {name: x for name, x in whole.metrics.items() if not name.partition("/")[2].startswith(_OF_REWARDS)}
    histograms = part.histograms | {name: x for name, x in whole.histograms.items() if name != "reward"}
    return Summary(part.metrics | metrics, histograms, whole.examples)


def rollout_row(group: Group, sample: Sample) -> Row:
    return {
        "id": sample.id,
        "group_id": sample.group_id,
        "source": group.prompt.source,
        "row": group.prompt.row_index,
        "prompt": group.prompt.text,
        "completion": sample.completion,
        "reward": sample.grade.reward,
        "components": dict(sample.grade.components),
        "error": sample.grade.error,
        "advantage": _advantage(sample) if ADVANTAGES in sample.columns else None,
        "finish_reason": sample.finish_reason,
        "prompt_length": int(sample.loss_mask.argmax()),
        "token_ids": sample.token_ids.tolist(),
        **({"media": list(sample.media)} if sample.media else {}),
    } | _episode_row(sample)


def _episode_row(sample: Sample) -> Row:
    if sample.episode is None:
        return {}
    spans = {"trained_spans": runs_of(sample.loss_mask), "restarts": [start for start, _ in sample.restarts]}
    return asdict(sample.episode) | spans


def _rewards(samples: Sequence[Sample]) -> list[float]:
    """Without those of failed gradings, unless these count as 0."""
    return [sample.grade.reward for sample in samples if sample.weight or sample.grade.error is None]


def _grading(samples: Sequence[Sample]) -> dict[str, float]:
    grades = [sample.grade for sample in samples]
    components = {
        f"rewards/{name}": _mean([grade.components[name] for grade in grades if name in grade.components])
        for name in sorted({name for grade in grades for name in grade.components})
    }
    return (
        components
        | _episode_figures(samples)
        | teacher_figures(samples)
        | {
            "truncation_rate": _mean([sample.finish_reason == "length" for sample in samples]),
            "grader_errors": sum(grade.error is not None and not grade.timed_out for grade in grades),
            "grader_timeouts": sum(grade.timed_out for grade in grades),
        }
    )


def teacher_figures(samples: Sequence[Sample]) -> dict[str, float]:
    """The gap estimates KL(student, teacher) per token, if the samples were drawn at a temperature above 0."""
    gaps, tokens = [np.zeros(0)], 0
    for sample in (sample for sample in samples if TEACHER_LOGPROBS in sample.columns):
        columns, tokens = sample.columns, tokens + sample.num_trained
        gaps.append(
            (columns[SAMPLER_LOGPROBS] - columns[TEACHER_LOGPROBS])[sample.loss_mask & (columns[TEACHER_CHUNKS] >= 0)]
        )
    found = np.concatenate(gaps).tolist()
    return ({"teacher_gap": _mean(found)} if found else {}) | (
        {"teacher_coverage": len(found) / tokens} if tokens else {}
    )


def _episode_figures(samples: Sequence[Sample]) -> dict[str, float]:
    episodes = [sample.episode for sample in samples if sample.episode]
    if not episodes:
        return {}
    return {
        "avg_turns_per_sample": _mean([episode.turns for episode in episodes]),
        "tool_calls": sum(episode.tool_calls for episode in episodes),
        "tool_errors": sum(episode.tool_errors for episode in episodes),
        "episode_retries": sum(episode.retries for episode in episodes),
    }


def _advantage(sample: Sample) -> float:
    return float(sample.columns[ADVANTAGES][sample.loss_mask].mean(dtype=np.float64)) if sample.num_trained else 0.0


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)
