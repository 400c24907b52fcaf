"""Conflicts among the settings of an algorithm and its optimisers."""

from collections.abc import Iterator
from itertools import pairwise

from pawl.components.recipe.algorithms import CriticFreeSettings, LossSettings, OnPolicySettings, PpoSettings
from pawl.components.recipe.data_rules import has_rewards, most_sampled_tokens
from pawl.components.recipe.keys import is_json
from pawl.components.recipe.optimisation import OptimizerSettings, ScheduleSettings
from pawl.components.recipe.presets import stated_keys
from pawl.components.recipe.rollout_rules import Idle, idle_rollout_keys, sampling_conflicts
from pawl.components.recipe.schema import Recipe
from pawl.components.recipe.teacher_rules import idle_teacher_keys, teacher_conflicts
from pawl.components.user_code import is_reference


def keys_without_effect(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Those that are stated, each with the reason."""
    stated = stated_keys(recipe)
    for holds, prefix, names, reason in _idle_keys(recipe):
        starts = tuple(f"{prefix}{name}." for name in names.split())
        yield from ((key, reason) for key in stated if holds and f"{key}.".startswith(starts))


def algorithm_conflicts(recipe: Recipe) -> Iterator[str]:
    yield from (f"{key} has no effect {reason}" for key, reason in keys_without_effect(recipe))
    for prefix, optimizer, schedule in optimisers(recipe):
        yield from _optimiser_conflicts(prefix, optimizer, schedule)
    yield from teacher_conflicts(recipe)
    for key, reference in own_functions(recipe).items():
        if not is_reference(reference):
            yield f"algorithm.{key}.function must look like my_maths.py:{key}"
    if isinstance(recipe.algorithm, CriticFreeSettings | PpoSettings):
        yield from _rollout_conflicts(recipe, recipe.algorithm)
        yield from sampling_conflicts(recipe)
        yield from _loss_conflicts(recipe.algorithm.loss)
    elif recipe.train.batch_size is None:
        yield f"algorithm.type {recipe.algorithm.type} needs train.batch_size, the rows of a step"


def optimisers(recipe: Recipe) -> Iterator[tuple[str, OptimizerSettings, ScheduleSettings]]:
    yield "train.", recipe.train.optimizer, recipe.train.schedule
    if recipe.critic:
        yield "algorithm.critic.", recipe.critic.optimizer, recipe.critic.schedule


def follows_length(recipe: Recipe) -> bool:
    return any(schedule.follows_length for _, _, schedule in optimisers(recipe))


def own_functions(recipe: Recipe) -> dict[str, str]:
    """The references to the user's maths, by the section of `algorithm` that holds each."""
    named = {key: getattr(getattr(recipe.algorithm, key, None), "function", None) for key in ("advantage", "loss")}
    return {key: reference for key, reference in named.items() if reference is not None}


def _idle_keys(recipe: Recipe) -> Iterator[Idle]:
    algorithm = recipe.algorithm
    for prefix, optimizer, schedule in optimisers(recipe):
        is_named = optimizer.name not in ("adamw", "muon")
        yield is_named, f"{prefix}optimizer.", "betas eps weight_decay", "on a named class: put it in options"
        yield is_named, f"{prefix}schedule.", "final_weight_decay", "on a named class"
        yield (
            schedule.final_weight_decay is None,
            f"{prefix}schedule.",
            "weight_decay_shape",
            "without final_weight_decay",
        )
        yield optimizer.name == "adamw", f"{prefix}optimizer.", "options", "on adamw"
        yield schedule.phases, f"{prefix}schedule.", "warmup decay final_factor", "beside phases"
        yield (
            schedule.decay == "constant" and not schedule.phases,
            f"{prefix}schedule.",
            "final_factor",
            "without a decay",
        )
    backend, prefix = recipe.train.backend, "train.backend."
    yield backend.tensor_parallel == 1, prefix, "sequence_parallel plan", "without tensor_parallel"
    if backend.type == "megatron":
        uneven = "first_stage_layers last_stage_layers"
        yield backend.pipeline_parallel == 1, prefix, uneven, "without pipeline_parallel"
        yield not backend.overlap, prefix, "bucket_size", "without overlap"
    yield from idle_teacher_keys(recipe)
    if not isinstance(algorithm, OnPolicySettings):
        reason = f"with algorithm.type {algorithm.type}, which samples nothing"
        yield True, "", "mode rollout environment train.passes", reason
        yield not recipe.teachers, "resources.", "colocate", reason
        yield True, "validation.", "samples_per_prompt max_new_tokens temperature top_k top_p", reason
        yield True, "health.", "flat_reward_steps failing_grader_steps drift_steps max_prob_error", reason
        yield True, "logging.", "sample_rollouts keep_rollouts", reason
        is_off = algorithm.type == "dpo" and not algorithm.sft_coef
        yield is_off, "algorithm.", "sft_length_normalised", "while algorithm.sft_coef is 0"
        return
    yield from idle_rollout_keys(recipe)
    loss, shaping = algorithm.loss, algorithm.shaping
    yield not algorithm.kl_coef, "algorithm.", "kl", "while algorithm.kl_coef is 0"
    yield algorithm.kl.applied_to != "loss", "algorithm.kl.", "clamped_gradient sampler_weighted", "outside the loss"
    yield not shaping.scale_to, "algorithm.shaping.", "scale_from", "without scale_to"
    yield (
        not shaping.overlong_buffer,
        "algorithm.shaping.",
        "overlong_penalty overlong_limit",
        "without overlong_buffer",
    )
    yield shaping.truncated == "exclude", "algorithm.shaping.", "truncated_factor", "with truncated exclude"
    yield shaping.truncated_factor == 1, "algorithm.shaping.", "truncated_negative", "without truncated_factor"
    yield loss.objective == "reinforce", "algorithm.loss.", "clip_low clip_high", "with objective reinforce"
    yield loss.function, "algorithm.loss.", "objective clip_low clip_high dual_clip", "beside your own function"
    is_unbounded = loss.correction.type in ("none", "untruncated")
    yield is_unbounded, "algorithm.loss.correction.", "low high", f"with type {loss.correction.type}"
    if isinstance(algorithm, PpoSettings):
        gae = algorithm.advantage
        yield algorithm.critic.kind == "head", "algorithm.critic.", "model workers", "with kind head"
        is_replaced = gae.length_alpha and gae.value_lam is not None
        yield is_replaced, "algorithm.advantage.", "lam", "beside length_alpha and value_lam"
    elif isinstance(algorithm, CriticFreeSettings):
        own, by_component = algorithm.advantage.function, algorithm.advantage.per_component
        yield own, "algorithm.advantage.", "baseline scale per_component", "beside your own function"
        yield own or not by_component, "algorithm.advantage.", "weights", "without per_component"
        shapers = "scale_to overlong_buffer truncated_factor"
        yield by_component and not own, "algorithm.shaping.", shapers, "on named rewards: return it as one of them"


def _optimiser_conflicts(prefix: str, optimizer: OptimizerSettings, schedule: ScheduleSettings) -> Iterator[str]:
    if not all(0 <= beta < 1 for beta in optimizer.betas):
        yield f"{prefix}optimizer.betas must each be at least 0 and below 1"
    if optimizer.name not in ("adamw", "muon") and "." not in optimizer.name:
        yield f"{prefix}optimizer.name must be adamw, muon or an import path such as torch.optim.SGD"
    if not is_json(optimizer.options):
        yield f"{prefix}optimizer.options may hold only JSON values"
    if any(a.until is None or (b.until is not None and b.until <= a.until) for a, b in pairwise(schedule.phases)):
        yield f"{prefix}schedule.phases: each but the last needs an until, and these must rise"
    if any(phase.shape == "constant" and phase.end is not None for phase in schedule.phases):
        yield f"{prefix}schedule.phases: a constant phase has no end"


def _rollout_conflicts(recipe: Recipe, algorithm: CriticFreeSettings | PpoSettings) -> Iterator[str]:
    train, rollout, shaping = recipe.train, recipe.rollout, algorithm.shaping
    if train.batch_size and rollout.size % train.batch_size:
        yield (
            f"train.batch_size ({train.batch_size}) must divide the {rollout.size} samples of a rollout "
            "(rollout.prompts_per_step x rollout.samples_per_prompt)"
        )
    compares = algorithm.dynamic_sampling is not None
    if isinstance(algorithm, CriticFreeSettings) and not algorithm.advantage.function:
        compares |= algorithm.advantage.baseline != "none" and recipe.mode == "train" and algorithm.learns_from_rewards
        if algorithm.advantage.per_component and algorithm.kl_coef and algorithm.kl.applied_to == "reward":
            yield "algorithm.kl.applied_to reward cannot be combined with algorithm.advantage.per_component"
    needs_rewards = algorithm.dynamic_sampling or (algorithm.learns_from_rewards and recipe.mode == "train")
    if needs_rewards and not has_rewards(recipe, "train"):
        yield "environment.type is none, but the algorithm needs rewards: name an environment, such as math"
    if compares and rollout.samples_per_prompt == 1:
        yield "rollout.samples_per_prompt is 1, but a baseline and dynamic sampling compare the samples of a prompt"
    if recipe.critic and train.steps and recipe.critic.warmup_steps >= train.steps:
        yield "algorithm.critic.warmup_steps leaves the policy none of train.steps"
    if recipe.critic and recipe.critic.kind == "head" and recipe.critic.optimizer.name == "muon":
        yield "algorithm.critic.optimizer.name muon is for hidden layers, and a value head has none"
    if algorithm.dynamic_sampling and train.epochs:
        yield "algorithm.dynamic_sampling needs train.steps, since the steps of an epoch are not known in advance"
    ranges = {"advantage.clip": algorithm.advantage.clip, "shaping.scale_from": shaping.scale_from}
    for key, bounds in (ranges | {"shaping.scale_to": shaping.scale_to}).items():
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
