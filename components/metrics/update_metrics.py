"""The metrics of a step's updates. The critic's are under `critic/`, and the rest are the policy's."""

from collections.abc import Sequence

from pawl.components.losses.tally import Tally
from pawl.components.losses.unpaired import with_margin
from pawl.components.losses.value import with_explained_variance
from pawl.components.records import Plan
from pawl.components.trainers.base import UpdateResult


def update_metrics(plan: Plan, results: Sequence[Sequence[Sequence[UpdateResult]]]) -> dict[str, float]:
    """Combine the results of a step's updates. `results` are indexed by pool, rank and update, in the plan's order."""
    if not plan:
        return {}
    by_update = [ranks for pool in results for ranks in zip(*pool, strict=True)]
    tallies, norms, applied = {"": Tally(), "critic/": Tally()}, dict[str, list[float]](), 0
    metrics: dict[str, float] = {}
    for (update, _), ranks in zip(plan, by_update, strict=True):
        prefix = "" if "policy" in update.rates else "critic/"
        for rank in ranks:
            tallies[prefix].add(rank.tally)
        norms.setdefault(prefix, []).append(ranks[0].grad_norm)
        applied += ranks[0].applied and "policy" in update.rates
        metrics |= {"lr" if role == "policy" else f"{role}/lr": lr for role, lr in update.rates.items()}
    for prefix, values in norms.items():
        tally = tallies[prefix]
        metrics |= {f"{prefix}loss": tally.loss / len(values), f"{prefix}grad_norm": sum(values) / len(values)}
        metrics |= tally.metrics()
    return with_margin(with_explained_variance(metrics)) | {
        "updates": applied,
        "skipped_updates": sum(not ranks[0].applied for ranks in by_update),
        "computed_samples": sum(layout.computed_samples for _, layout in plan),
        "computed_tokens": sum(layout.computed_tokens for _, layout in plan),
    }
