"""Checks on what algorithms share: losses, optimisers and teachers. An algorithm's own checks are in its file."""

from collections.abc import Iterator
from itertools import pairwise

from pawl.components.config.algorithms import (
    LossSettings,
    OfflineTeacherSettings,
    OnPolicySettings,
    OnPolicyTeacherSettings,
)
from pawl.components.config.derived import (
    custom_functions,
    environments,
    has_rewards,
    most_sampled_tokens,
    optimisers,
    teacher_key,
    teachers_of,
)
from pawl.components.config.episodes import GymSettings
from pawl.components.config.optimisation import OptimizerSettings, ScheduleSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import IdleKeys
from pawl.components.config.teachers import TeacherSettings, TopKSettings
from pawl.components.core.user_code import is_reference
from pawl.components.recipe.presets import stated_keys
from pawl.components.recipe.rollout_rules import idle_rollout_keys, sampling_conflicts


def keys_without_effect(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yield each key that the recipe sets but that has no effect, with the reason."""
    stated = stated_keys(recipe)
    for holds, prefix, names, reason in _idle_keys(recipe):
        starts = tuple(f"{prefix}{name}." for name in names.split())
        yield from ((key, reason) for key in stated if holds and f"{key}.".startswith(starts))


def algorithm_conflicts(recipe: Recipe) -> Iterator[str]:
    yield from (f"{key} has no effect {reason}" for key, reason in keys_without_effect(recipe))
    for prefix, optimizer, schedule in optimisers(recipe):
        yield from _optimiser_conflicts(prefix, optimizer, schedule)
    yield from _teacher_conflicts(recipe)
    if recipe.model.router_bias_update_rate and recipe.model.lora:
        yield "model.router_bias_update_rate cannot be combined with model.lora, which leaves the base model as it is"
    for key, reference in custom_functions(recipe).items():
        if not is_reference(reference):
            yield f"algorithm.{key}.function must look like my_maths.py:{key}"
    yield from recipe.algorithm.validate(recipe)
    if recipe.on_policy:
        yield from _rollout_conflicts(recipe, recipe.on_policy)
        yield from sampling_conflicts(recipe)
        yield from _loss_conflicts(recipe.on_policy.loss)
    elif recipe.train.batch_size is None:
        yield f"algorithm.type {recipe.algorithm.type} needs train.batch_size, the rows of a step"


def _idle_keys(recipe: Recipe) -> Iterator[IdleKeys]:
    algorithm = recipe.algorithm
    for prefix, optimizer, schedule in optimisers(recipe):
        is_class, in_schedule = optimizer.name not in ("adamw", "muon"), f"{prefix}schedule."
        yield is_class, f"{prefix}optimizer.", "betas eps weight_decay", "on a named class: put it in options"
        yield is_class, in_schedule, "final_weight_decay", "on a named class"
        yield schedule.final_weight_decay is None, in_schedule, "weight_decay_shape", "without final_weight_decay"
        yield optimizer.name == "adamw", f"{prefix}optimizer.", "options", "on adamw"
        yield schedule.phases, in_schedule, "warmup decay final_factor", "beside phases"
        yield schedule.decay == "constant" and not schedule.phases, in_schedule, "final_factor", "without a decay"
    backend, prefix = recipe.train.backend, "train.backend."
    yield backend.tensor_parallel == 1, prefix, "sequence_parallel plan", "without tensor_parallel"
    if backend.type == "megatron":
        uneven = "first_stage_layers last_stage_layers"
        yield backend.pipeline_parallel == 1, prefix, uneven, "without pipeline_parallel"
        yield not backend.overlap, prefix, "bucket_size", "without overlap"
    yield from _idle_teacher_keys(recipe)
    yield from algorithm.idle_keys(recipe)
    if not isinstance(algorithm, OnPolicySettings):
        reason = f"with algorithm.type {algorithm.type}, which samples nothing"
        yield True, "", "mode rollout environment train.passes model.router_replay", reason
        yield not recipe.teachers, "resources.", "colocate", reason
        yield True, "validation.", "samples_per_prompt max_new_tokens temperature top_k top_p", reason
        yield True, "health.", "flat_reward_steps failing_grader_steps drift_steps max_prob_error", reason
        yield True, "logging.", "sample_rollouts keep_rollouts", reason
        return
    yield from idle_rollout_keys(recipe)
    loss, shaping = algorithm.loss, algorithm.shaping
    yield not algorithm.kl_coef, "algorithm.", "kl", "while algorithm.kl_coef is 0"
    yield algorithm.kl.applied_to != "loss", "algorithm.kl.", "clamped_gradient sampler_weighted", "outside the loss"
    yield not shaping.scale_to, "algorithm.shaping.", "scale_from", "without scale_to"
    overlong = "overlong_penalty overlong_limit"
    yield not shaping.overlong_buffer, "algorithm.shaping.", overlong, "without overlong_buffer"
    yield shaping.truncated == "exclude", "algorithm.shaping.", "truncated_factor", "with truncated exclude"
    yield shaping.truncated_factor == 1, "algorithm.shaping.", "truncated_negative", "without truncated_factor"
    yield loss.objective == "reinforce", "algorithm.loss.", "clip_low clip_high", "with objective reinforce"
    yield loss.function, "algorithm.loss.", "objective clip_low clip_high dual_clip", "beside your own function"
    is_unbounded = loss.correction.type in ("none", "untruncated")
    yield is_unbounded, "algorithm.loss.correction.", "low high", f"with type {loss.correction.type}"
    if advantage := recipe.group_advantage:
        custom, by_component = advantage.function, advantage.per_component
        yield custom, "algorithm.advantage.", "baseline scale per_component", "beside your own function"
        yield custom or not by_component, "algorithm.advantage.", "weights", "without per_component"
        shapers = "scale_to overlong_buffer truncated_factor"
        yield by_component and not custom, "algorithm.shaping.", shapers, "on named rewards: return it as one of them"


def _optimiser_conflicts(prefix: str, optimizer: OptimizerSettings, schedule: ScheduleSettings) -> Iterator[str]:
    if not all(0 <= beta < 1 for beta in optimizer.betas):
        yield f"{prefix}optimizer.betas must each be at least 0 and below 1"
    if optimizer.name not in ("adamw", "muon") and "." not in optimizer.name:
        yield f"{prefix}optimizer.name must be adamw, muon or an import path such as torch.optim.SGD"
    if any(a.until is None or (b.until is not None and b.until <= a.until) for a, b in pairwise(schedule.phases)):
        yield f"{prefix}schedule.phases: each but the last needs an until, and these must rise"
    if any(phase.shape == "constant" and phase.end is not None for phase in schedule.phases):
        yield f"{prefix}schedule.phases: a constant phase has no end"


def _rollout_conflicts(recipe: Recipe, algorithm: OnPolicySettings) -> Iterator[str]:
    train, rollout, shaping = recipe.train, recipe.rollout, algorithm.shaping
    if train.batch_size and rollout.size % train.batch_size:
        yield (
            f"train.batch_size ({train.batch_size}) must divide the {rollout.size} samples of a rollout "
            "(rollout.prompts_per_step x rollout.samples_per_prompt)"
        )
    compares = algorithm.dynamic_sampling is not None
    if (advantage := recipe.group_advantage) and not advantage.function:
        compares |= advantage.baseline != "none" and recipe.mode == "train" and algorithm.learns_from_rewards
        if advantage.per_component and algorithm.kl_coef and algorithm.kl.applied_to == "reward":
            yield "algorithm.kl.applied_to reward cannot be combined with algorithm.advantage.per_component"
    needs_rewards = algorithm.dynamic_sampling or (algorithm.learns_from_rewards and recipe.mode == "train")
    if needs_rewards and not has_rewards(recipe, "train"):
        yield "environment.type is none, but the algorithm needs rewards: name an environment, such as math"
    if compares and rollout.samples_per_prompt == 1:
        yield "rollout.samples_per_prompt is 1, but a baseline and dynamic sampling compare the samples of a prompt"
    if algorithm.dynamic_sampling and train.epochs:
        yield "algorithm.dynamic_sampling needs train.steps, since the steps of an epoch are not known in advance"
    for key in ("advantage.clip", "shaping.scale_from", "shaping.scale_to"):
        section, name = key.split(".")
        bounds = getattr(getattr(algorithm, section, None), name, None)
        if bounds and bounds[0] >= bounds[1]:
            yield f"algorithm.{key} must be [low, high], with low below high"
    most = most_sampled_tokens(recipe)
    limit = shaping.overlong_limit or most
    if shaping.overlong_buffer and not 0 <= limit - shaping.overlong_buffer < most:
        yield (
            f"algorithm.shaping.overlong_buffer: the penalty would begin after {limit - shaping.overlong_buffer} "
            f"tokens, which is not within rollout.max_new_tokens, over all turns ({most})"
        )


def _loss_conflicts(loss: LossSettings) -> Iterator[str]:
    correction = loss.correction
    if loss.ratio == "sequence" and (loss.average, loss.objective) != ("sequence", "clipped"):
        yield "algorithm.loss.ratio sequence needs average sequence and objective clipped"
    if loss.ratio == "sequence" and correction.type == "seq-mask-tis":
        yield "algorithm.loss.correction.type seq-mask-tis needs algorithm.loss.ratio token"
    if loss.objective == "cispo" and loss.average != "token":
        yield "algorithm.loss.objective cispo needs average token"
    if loss.objective != "clipped" and loss.dual_clip:
        yield "algorithm.loss.dual_clip needs objective clipped"
    if correction.sequence_weight == "product" and (loss.ratio != "sequence" or correction.type == "none"):
        yield "algorithm.loss.correction.sequence_weight needs a correction type and algorithm.loss.ratio sequence"
    if correction.type in ("none", "untruncated"):
        return
    if correction.high is None or (correction.low is None and correction.type != "tis"):
        needed = "high" if correction.type == "tis" else "low and high"
        yield f"algorithm.loss.correction.type {correction.type} needs {needed}"
    elif (correction.low or 0) > correction.high:
        yield "algorithm.loss.correction.low is above high"


def _idle_teacher_keys(recipe: Recipe) -> Iterator[IdleKeys]:
    algorithm = recipe.algorithm
    has_one_tokenizer = algorithm.spec.teacher_output in (None, "top_k")
    yield has_one_tokenizer, "health.", "untaught_steps", "where no teacher has another tokenizer"
    if isinstance(top_k := getattr(algorithm, "divergence", None), TopKSettings):
        yield top_k.direction != "mixed", "algorithm.divergence.", "forward_weight", "unless the direction is mixed"
    if isinstance(algorithm, OfflineTeacherSettings):
        yield not algorithm.cache_gb, "algorithm.", "cache", "while algorithm.cache_gb is 0"
    if isinstance(algorithm, OnPolicyTeacherSettings):
        no_reward, no_advantage = not algorithm.learns_from_rewards, not algorithm.learns_from_advantages
        reason = "while algorithm.reward_coef is 0"
        yield no_reward, "algorithm.advantage.", "baseline scale per_component weights function", reason
        yield no_reward, "algorithm.shaping.", "scale_to overlong_buffer truncated_factor", reason
        yield no_advantage, "algorithm.advantage.", "whiten clip", reason
        yield no_advantage, "algorithm.loss.", "objective ratio clip_low clip_high dual_clip correction", reason
        has_terms = algorithm.kl_coef or algorithm.loss.entropy_coef or algorithm.loss.function
        yield no_advantage and not has_terms, "algorithm.loss.", "average", reason


def _teacher_conflicts(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    if algorithm.spec.needs_teachers and not recipe.teachers:
        yield "algorithm.teachers is an empty list"
    for index, teacher in enumerate(recipe.teachers):
        yield from (f"{teacher_key(recipe, index)}.{problem}" for problem in _one_teacher_conflicts(recipe, teacher))
    if recipe.teachers and not algorithm.spec.needs_teacher_heads:
        yield from _routing_conflicts(recipe)
    on_policy = recipe.on_policy
    if on_policy and on_policy.kl_coef and on_policy.kl.applied_to == "reward" and not on_policy.learns_from_rewards:
        yield "algorithm.kl.applied_to reward needs an algorithm.reward_coef above 0"


def _one_teacher_conflicts(recipe: Recipe, teacher: TeacherSettings) -> Iterator[str]:
    if recipe.algorithm.spec.needs_teacher_heads:
        idle, reason = "datasets agents", ", where every teacher sees every row"
    else:
        idle, reason = "weight projection method", ": it is for xtoken"
    for name in idle.split():
        if getattr(teacher, name) != getattr(TeacherSettings, name):  # The class attribute is the default.
            yield f"{name} has no effect with algorithm.type {recipe.algorithm.type}{reason}"
    if teacher.shard and teacher.workers == 1:
        yield "shard has no effect on one worker"


def _agents(recipe: Recipe, environment: object) -> list[str]:
    """Return an environment's Gym agents. Those that Pawl starts are not known yet, and their rows are checked then."""
    if not isinstance(environment, GymSettings):
        return []
    if not environment.starts_servers:
        return list(environment.agents)
    has_default = any(teacher.is_default for teacher in recipe.teachers)
    return [name for teacher in recipe.teachers for name in teacher.agents] + [""] * has_default


def _routing_conflicts(recipe: Recipe) -> Iterator[str]:
    """Check that each dataset and agent has exactly one teacher, so that no row can lack one during the run."""
    agents = {x: _agents(recipe, used) for x, used in environments(recipe).items()}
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
