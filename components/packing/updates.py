"""A step's optimiser updates: which samples each takes, and at what learning rates."""

import math
from collections.abc import Sequence

from pawl.components.config.optimisation import OptimizerSettings, Phase, ScheduleSettings
from pawl.components.config.schema import Recipe
from pawl.components.records import Role, Update


def plan_updates(sample_ids: Sequence[str], recipe: Recipe, step: int, total_steps: int) -> list[Update]:
    """Return a step's updates in order. A critic that is a separate model gets its own update for each batch."""
    train, critic, per_step = recipe.train, recipe.critic, recipe.updates_per_step
    size = (train.batch_size if recipe.on_policy else None) or len(sample_ids)
    batches = [list(sample_ids[start : start + size]) for start in range(0, len(sample_ids), size)] * train.passes
    # Each part's schedule counts its own updates, so the policy's begins when the critic's warm-up ends.
    parts: dict[Role, tuple[OptimizerSettings, ScheduleSettings, int]] = {
        "policy": (train.optimizer, train.schedule, critic.warmup_steps if critic else 0)
    }
    if critic:
        parts["critic"] = critic.optimizer, critic.schedule, 0

    def update(index: int, roles: list[Role]) -> Update:
        rates, decays = {}, {}
        for role in roles:
            optimizer, schedule, idle = parts[role]
            done, total = (step - 1 - idle) * per_step + index, (total_steps - idle) * per_step
            rates[role] = optimizer.lr * rate_factor(schedule, done, total)
            if (final := schedule.final_weight_decay) is not None:
                phase = Phase(shape=schedule.weight_decay_shape, start=optimizer.weight_decay, end=final)
                decays[role] = rate_factor(ScheduleSettings(phases=(phase,)), done, total)
        return Update(batches[index], rates, decays)

    learning = [role for role, (_, _, idle) in parts.items() if step > idle]
    models = [learning] if critic is None or critic.kind == "head" else [[role] for role in learning]
    return [update(index, roles) for index in range(len(batches)) for roles in models]


def rate_factor(schedule: ScheduleSettings, done: int, total: int) -> float:
    """Return the schedule's factor for the update that follows `done` others, in a run of `total` updates."""
    begin, factor = 0, 1.0
    for phase in schedule.phases or _phases(schedule):
        start = factor if phase.start is None else phase.start
        factor, end = start if phase.end is None else phase.end, phase.until or total
        if done < end:
            progress = (done - begin) / (end - begin)
            left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
            return factor + (start - factor) * left[phase.shape]
        begin = end
    return factor


def _phases(schedule: ScheduleSettings) -> list[Phase]:
    phases = [Phase(until=schedule.warmup, start=1 / (schedule.warmup + 1), end=1.0)] if schedule.warmup else []
    return phases if schedule.decay == "constant" else [*phases, Phase(shape=schedule.decay, end=schedule.final_factor)]
