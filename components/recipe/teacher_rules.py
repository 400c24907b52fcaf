"""Which teacher a sample has, and the conflicts among the settings of distillation."""

from collections.abc import Iterator
from dataclasses import fields

from pawl.components.recipe.algorithms import TaughtOfflineSettings, TaughtOnPolicySettings, XTokenSettings
from pawl.components.recipe.data_rules import environments
from pawl.components.recipe.episodes import GymSettings
from pawl.components.recipe.keys import is_json
from pawl.components.recipe.rollout_rules import Idle
from pawl.components.recipe.schema import Recipe
from pawl.components.recipe.teachers import TaughtSettings, TeacherSettings, TopKSettings


def teacher_key(recipe: Recipe, index: int) -> str:
    """As the recipe spells it."""
    assert isinstance(recipe.algorithm, TaughtSettings)
    return f"algorithm.teachers.{index}" if isinstance(recipe.algorithm.teachers, tuple) else "algorithm.teachers"


def teachers_of(recipe: Recipe, dataset: str, agent: str) -> list[int]:
    """In `xtoken` all of them. Otherwise the agent's, or else the dataset's, or else the default one, if any."""
    teachers = list(enumerate(recipe.teachers))
    if isinstance(recipe.algorithm, XTokenSettings):
        return [index for index, _ in teachers]
    return (
        [index for index, teacher in teachers if agent in teacher.agents]
        or [index for index, teacher in teachers if dataset in teacher.datasets]
        or [index for index, teacher in teachers if teacher.is_default]
    )


def hosts_by_name(recipe: Recipe) -> list[int]:
    """The teachers that need a pool, as far as names show it: the first to name each checkpoint."""
    names = [(x.name, x.revision, x.precision or recipe.model.precision) for x in recipe.teachers]
    return sorted({names.index(name) for name in names})


def idle_teacher_keys(recipe: Recipe) -> Iterator[Idle]:
    algorithm, prefix = recipe.algorithm, "algorithm.divergence."
    yield algorithm.type not in ("opd", "xtoken"), "health.", "untaught_steps", "where no teacher has another tokenizer"
    if isinstance(divergence := getattr(algorithm, "divergence", None), TopKSettings):
        yield divergence.direction != "mixed", prefix, "forward_weight", "unless the direction is mixed"
    if isinstance(algorithm, TaughtOfflineSettings):
        yield not algorithm.cache_gb, "algorithm.", "cache", "while algorithm.cache_gb is 0"
    if isinstance(algorithm, TaughtOnPolicySettings):
        no_reward, no_advantage = not algorithm.learns_from_rewards, not algorithm.learns_from_advantages
        reason = "while algorithm.reward_coef is 0"
        yield no_reward, "algorithm.advantage.", "baseline scale per_component weights function", reason
        yield no_reward, "algorithm.shaping.", "scale_to overlong_buffer truncated_factor", reason
        yield no_advantage, "algorithm.advantage.", "whiten clip", reason
        yield no_advantage, "algorithm.loss.", "objective ratio clip_low clip_high dual_clip correction", reason
        has_terms = algorithm.kl_coef or algorithm.loss.entropy_coef or algorithm.loss.function
        yield no_advantage and not has_terms, "algorithm.loss.", "average", reason
    if isinstance(algorithm, XTokenSettings):
        methods = {(x.method or algorithm.divergence.method, x.projection is not None) for x in recipe.teachers}
        averages = algorithm.combine == "mean_logits"
        cuts = any(x == "projected" or (x != "boundary" and not is_projected) for x, is_projected in methods)
        is_gold = any(x.startswith("gold") and is_projected for x, is_projected in methods)
        yield not cuts, prefix, "vocab_top_k", "with this method"
        yield not is_gold, prefix, "uncommon_top_k", "without a gold method and a projection"
        yield averages, prefix, "method", "with combine mean_logits, which takes the whole KL"
        yield not any(x for _, x in methods), "algorithm.", "alignment exact_chunks_only", "without a projection"
        yield len(recipe.teachers) == 1, "algorithm.", "combine weigh_by scale_by_vocabulary", "with one teacher"
        yield algorithm.combine != "sum", "algorithm.", "weigh_by scale_by_vocabulary", "unless combine is sum"
        yield not algorithm.weigh_by, "algorithm.", "sharpness", "without weigh_by"


def teacher_conflicts(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    if not isinstance(algorithm, TaughtSettings):
        return
    if not recipe.teachers:
        yield "algorithm.teachers is an empty list"
        return
    for index, teacher in enumerate(recipe.teachers):
        yield from (f"{teacher_key(recipe, index)}.{problem}" for problem in _own_conflicts(recipe, teacher))
    if not isinstance(algorithm, XTokenSettings):
        yield from _routing_conflicts(recipe)
    elif algorithm.combine == "mean_logits" and any(teacher.projection for teacher in recipe.teachers):
        yield "algorithm.combine mean_logits needs teachers with the student's tokenizer, and so no projection"
    if isinstance(algorithm, TaughtOnPolicySettings) and algorithm.kl_coef:
        place = algorithm.kl.applied_to
        if place == "reward" and not algorithm.learns_from_rewards:
            yield "algorithm.kl.applied_to reward needs an algorithm.reward_coef above 0"


def _own_conflicts(recipe: Recipe, teacher: TeacherSettings) -> Iterator[str]:
    algorithm, plain = recipe.algorithm, TeacherSettings(name=teacher.name)
    stated = {field.name for field in fields(teacher) if getattr(teacher, field.name) != getattr(plain, field.name)}
    idle = dict.fromkeys(("weight", "projection", "method"), f"with algorithm.type {algorithm.type}: it is for xtoken")
    if isinstance(algorithm, XTokenSettings):
        idle = dict.fromkeys(("datasets", "agents"), "with algorithm.type xtoken, where every teacher sees every row")
        if algorithm.weigh_by or algorithm.combine == "best":
            idle["weight"] = "where the samples decide the teachers' weights"
        if algorithm.balance and len(recipe.teachers) == 1:
            idle["weight"] = "on a lone teacher with balance"
        if algorithm.combine == "mean_logits":
            idle["method"] = "with combine mean_logits, which takes the whole KL"
    if teacher.workers == 1:
        idle["shard"] = "on one worker"
    yield from (f"{name} has no effect {reason}" for name, reason in idle.items() if name in stated)
    if not is_json(teacher.chat_template_kwargs):
        yield "chat_template_kwargs may hold only JSON values: put quotes around a date"


def _routing_conflicts(recipe: Recipe) -> Iterator[str]:
    """Datasets and agents are all named in the recipe, so no row can later prove to have no teacher."""
    agents = {x: list(used.agents) if isinstance(used, GymSettings) else [] for x, used in environments(recipe).items()}
    known = {"datasets": list(agents), "agents": sorted({name for names in agents.values() for name in names})}
    problems = []
    for kind, names in known.items():
        claimed = [(name, index) for index, x in enumerate(recipe.teachers) for name in getattr(x, kind)]
        for name, index in claimed:
            if name not in names:
                others = ", ".join(names) or "none"
                problems.append(f"{teacher_key(recipe, index)}.{kind} names {name}, but the recipe has {others}")
            elif any(name == other and earlier < index for other, earlier in claimed):
                problems.append(f"{teacher_key(recipe, index)}.{kind}: {name} has a teacher already")
    if sum(teacher.is_default for teacher in recipe.teachers) > 1:
        problems.append("algorithm.teachers: a sample has one teacher, so all but one need datasets or agents")
    yield from problems
    if problems:
        return
    routes = {(x, agent): teachers_of(recipe, x, agent) for x, names in agents.items() for agent in names or [""]}
    for (dataset, agent), found in routes.items():
        if not found:
            whose, kind = (f"agent {agent} of data.{dataset}", "agents") if agent else (f"data.{dataset}", "datasets")
            yield f"{whose} has no teacher: add it to the {kind} of one, or list a teacher with neither as the default"
    for index in range(len(recipe.teachers)):
        if [index] not in routes.values():
            yield f"{teacher_key(recipe, index)} has no effect: every sample has another teacher"
