"""Which metrics a recipe's run will log and which way each should move, for early stopping."""

import difflib
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from pawl.components.config.derived import balances_experts, episodic_environments, has_rewards
from pawl.components.config.schema import EarlyStoppingSettings, Recipe

_UPDATES = "loss grad_norm lr updates skipped_updates computed_samples computed_tokens global_valid_toks"
_GRADING = "truncation_rate grader_errors grader_timeouts"
_SAMPLING = (
    "entropy generated_samples generated_tokens prompt_tokens mean_gen_tokens_per_sample advantages/mean "
    "advantages/min advantages/max masked_samples"
)
_POLICY_GRADIENT = (
    "token_mult_prob_error gen_kl_error policy_kl_error js_divergence_error probs_ratio probs_ratio_clamped "
    "probs_ratio_min probs_ratio_max clipped_share approx_entropy sampling_importance_ratio filtered_share"
)
_CRITIC = "loss grad_norm lr values_mean returns_mean explained_var vf_clipfrac"
_HIGHER = re.compile(
    r"reward$|/rewards/|accuracy$|pass_k$|correct_samples$|all_right$|explained_var$|margin|chosen|_desirable|odds"
)
_LOWER = re.compile(r"loss$|teacher_gap$|_kl$|kl_common$|l1_uncommon$|truncation_rate$|all_wrong$|errors?$|timeouts$")


def logged_metrics(recipe: Recipe) -> set[str]:
    """Return the names that `metrics.jsonl` will have, apart from timings and the components of rewards."""
    algorithm, output = recipe.on_policy, recipe.algorithm.spec.teacher_output
    train, held_out, both = [_UPDATES], ["samples"], list[str]()
    if algorithm:
        has_advantages = output != "top_k" or vars(algorithm).get("reward_coef")
        rules: list[tuple[object, list[str], str]] = [
            (True, train, _SAMPLING),
            (True, both, _GRADING),
            (True, held_out, "avg_length"),
            (has_advantages, train, _POLICY_GRADIENT),
            (has_advantages and (algorithm.kl_coef or algorithm.kl.applied_to == "loss"), train, "kl_penalty"),
            (recipe.rollout.curriculum, train, "curriculum/new curriculum/skipped curriculum/set_aside"),
            (has_rewards(recipe, "train"), train, "reward reward_range groups/all_wrong groups/mixed groups/all_right"),
            (has_rewards(recipe, "validation"), held_out, "reward accuracy pass_k graded_rows correct_samples"),
            (algorithm.shaping != type(algorithm.shaping)(), train, "shaped_reward max_seq_mult_prob_error"),
            (algorithm.dynamic_sampling, train, "filtered_reward kept_groups sampling_rounds"),
            (recipe.rollout.max_age, train, "age/mean age/max age/mixed_samples"),
            (algorithm.loss.correction.high is not None, train, "is_oob_ratio"),
            (algorithm.loss.positive_nll_coef, train, "positive_nll_loss"),
            (recipe.model.router_replay, train, "router_mismatch"),
            (episodic_environments(recipe), both, "avg_turns_per_sample tool_calls tool_errors episode_retries"),
            (recipe.critic, train, " ".join(f"critic/{name}" for name in _CRITIC.split())),
            (output, both, "teacher_gap teacher_coverage"),
        ]
    else:
        rules = [(True, train, "rows total_tokens"), (True, held_out, "loss")]
        pair_metrics = "accuracy rewards_chosen_mean rewards_rejected_mean preference_loss sft_loss"
        rules.append((recipe.algorithm.spec.row_kind == "pair", both, pair_metrics))
        rules.append((True, both, recipe.algorithm.spec.metrics))
    of_loss = train if algorithm else both
    rules += [
        (output == "top_k", of_loss, "kd_loss forward_kl reverse_kl"),
        (output == "top_k" and not algorithm, both, "ce_loss"),
        (output == "hidden_states", of_loss, "ce_loss"),
        (balances_experts(recipe), train, "load_balancing_loss"),
    ]
    for index, teacher in enumerate(recipe.teachers if output == "hidden_states" else ()):
        is_gold = teacher.projection is not None and "gold" in (
            teacher.method or vars(recipe.algorithm)["divergence"].method
        )
        own = ["kd_loss", "teacher_coverage", *(["kl_common", "l1_uncommon"] if is_gold else [])]
        prefix = f"teacher_{index}/" if len(recipe.teachers) > 1 else ""
        rules.append((True, of_loss, " ".join(prefix + name for name in own)))
    for applies, names, more in rules:
        names += [more] if applies else []
    sections = {"train": train + both} | ({"validation": held_out + both} if recipe.data.has_validation else {})
    return {f"{section}/{name}" for section, names in sections.items() for name in " ".join(names).split()}


def usual_direction(metric: str) -> bool | None:
    """Return True if a metric should rise, False if it should fall, and None if that depends on the run."""
    return False if _LOWER.search(metric) and "/rewards/" not in metric else True if _HIGHER.search(metric) else None


def stopping_rule(recipe: Recipe) -> EarlyStoppingSettings | None:
    """Return `train.early_stopping` with its metric and direction filled in, or None if the run does not stop early."""
    rule = recipe.train.early_stopping
    if rule is None or recipe.mode != "train":
        return None
    metric = rule.metric
    if metric is None:
        names = ("accuracy", "teacher_gap") if recipe.on_policy else ("loss",)
        choices = [f"validation/{name}" for name in names] + ["train/reward", "train/teacher_gap", "train/loss"]
        metric = next(filter(logged_metrics(recipe).__contains__, choices))
    usual = usual_direction(metric)
    return replace(
        rule, metric=metric, higher_is_better=usual if rule.higher_is_better is None else rule.higher_is_better
    )


def stopping_conflicts(recipe: Recipe) -> Iterator[str]:
    if (rule := stopping_rule(recipe)) is None:
        return
    if rule.patience is None and rule.target is None:
        yield "train.early_stopping needs a patience or a target"
    if rule.patience is None and rule.min_delta:
        yield "train.early_stopping.min_delta has no effect without train.early_stopping.patience"
    if not math.isfinite((rule.target or 0) + rule.min_delta):
        yield "train.early_stopping.target and min_delta must be finite"
    metric, logged = str(rule.metric), logged_metrics(recipe)
    section, _, name = metric.partition("/")
    is_component = name.startswith("rewards/") and f"{section}/reward" in logged
    if section == "validation" and not recipe.data.has_validation:
        yield f"train.early_stopping.metric {metric} needs data.validation or data.validation_split"
    elif not is_component and metric not in logged:
        close = sorted(x for x in logged if x.endswith(f"/{metric}")) or difflib.get_close_matches(metric, logged, 3)
        advice = f"Did you mean {' or '.join(close)}?" if close else "The manual's page on metrics lists the names."
        yield f"train.early_stopping.metric: this run never logs {metric}. {advice}"
    elif rule.higher_is_better is None:
        yield f"train.early_stopping.higher_is_better is required, since {metric} has no usual direction"
