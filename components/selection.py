"""Dynamic sampling: keeping the whole groups that have something to teach."""

from collections.abc import Sequence

from pawl.components.records import Group
from pawl.components.summary import sampling_figures


def has_signal(group: Group, per_component: bool) -> bool:
    """Whether its samples differ in reward, as graded."""
    grades = [sample.grade for sample in group.samples if sample.weight]
    return len({(grade.reward, *(sorted(grade.components.items()) if per_component else ())) for grade in grades}) > 1


def selection_figures(sampled: Sequence[Group], chosen: Sequence[Group]) -> dict[str, float]:
    """The reward is that of all the samples, as that of the chosen ones hardly moves while the model learns."""
    return sampling_figures(sampled) | {
        "filtered_reward": sampling_figures(chosen)["reward"],
        "kept_groups": len(chosen),
    }
