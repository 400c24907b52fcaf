"""The recipe's `rollout.curriculum` section."""

from dataclasses import dataclass

from pawl.components.config.section import Section, key


@dataclass(frozen=True, kw_only=True)
class CurriculumSettings(Section):
    pass_reward: float | None = key(
        None,
        "The least reward that passes, unless `environment.correct` decides. Unset: 1, or for a list of rewards the "
        "sum of their positive weights.",
    )
    solved_rate: float = key(0.9, "A prompt whose recent pass rate reaches this is set aside.", gt=0, le=1)
    recheck_after: int = key(50, "Steps after which a prompt that was set aside is sampled again.", ge=1)
    min_chance: float = key(0.1, "The least chance that an unsolved prompt is sampled when its turn comes.", gt=0, le=1)
    memory: float = key(0.5, "The weight of a prompt's earlier pass rate against that of its newest group.", ge=0, lt=1)
