"""Runs a file of golden cases through the functions that training uses: `python -m tests.golden FILE`.

Cases hold NeMo RL's results under its setting names, so its choices are selected wherever Pawl's default differs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from pawl.components.advantages.estimate import Estimator, prob_errors, shape_rewards
from pawl.components.advantages.groups import gdpo_advantages, grpo_advantages
from pawl.components.config.algorithms import (
    AdvantageSettings,
    CorrectionSettings,
    GaeSettings,
    KlSettings,
    LossSettings,
    ShapingSettings,
)
from pawl.components.config.teachers import TeacherSettings, TopKSettings, XTokenDivergenceSettings
from pawl.components.distillation.alignment import Chunk, align_like_nemo, chunk_numbers
from pawl.components.distillation.projection import Projection
from pawl.components.distillation.teacher_head import FrozenHead, TeacherHead, teacher_output_names
from pawl.components.distillation.xtoken import TeacherMix, XTokenLoss
from pawl.components.episodes.chat import splice
from pawl.components.kernels.distribution import log_distribution
from pawl.components.losses.base import LossBatch, sum_counts
from pawl.components.losses.clipped import ClippedLoss
from pawl.components.losses.kl import kl_estimate
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.losses.preference import DpoLoss, RewardModelLoss
from pawl.components.losses.tally import Tally
from pawl.components.losses.top_k import TOP_IDS, TOP_LOGPROBS, TopKLoss
from pawl.components.losses.value import ValueLoss, with_explained_variance
from pawl.components.packing.bins import length_buckets, pack_bins, padded_width, raise_to_multiple
from pawl.components.records import (
    ADVANTAGES,
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    RETURNS,
    SAMPLER_LOGPROBS,
    TEACHER_CHUNKS,
    TEACHER_LOGPROBS,
    VALUES,
    Annotation,
    Grade,
    Sample,
    Sampling,
)

CPU = torch.device("cpu")
COLUMNS = {
    "generation_logprobs": SAMPLER_LOGPROBS,
    "reference_logprobs": REFERENCE_LOGPROBS,
    "prev_logprobs": OLD_LOGPROBS,
    "teacher_logprobs": TEACHER_LOGPROBS,
    "teacher_chunks": TEACHER_CHUNKS,
    "advantages": ADVANTAGES,
    "returns": RETURNS,
    "values": VALUES,
    "old_values": VALUES,
}
OWN_FILE = Path(__file__).with_name("golden.json")
TEACHER = TeacherSettings(name="unused")


def _samples(inputs):
    mask = np.array(inputs.get("token_mask") or inputs["mask"], dtype=bool)
    rows = range(len(mask))
    groups, rewards = inputs.get("group_ids", rows), inputs.get("rewards", [0] * len(mask))
    return [
        Sample(
            str(row),
            groups[row],
            np.zeros(mask.shape[1], dtype=int),
            mask[row],
            {column: np.float32(inputs[name][row]) for name, column in COLUMNS.items() if name in inputs},
            grade=Grade(rewards[row]),
            weight=inputs["sample_mask"][row] if "sample_mask" in inputs else 1,
        )
        for row in rows
    ]


def _run_loss(loss, inputs, variable):
    """The output and totals, and the results that every loss has."""
    samples = _samples(inputs)
    given = {"tokens": inputs.get("global_valid_toks"), "samples": inputs.get("global_valid_seqs")}
    totals = sum_counts(loss, samples) | {name: value for name, value in given.items() if value is not None}
    values = torch.tensor(inputs[variable], dtype=torch.float32, requires_grad=True)
    trained = values.view(len(samples), -1)[torch.from_numpy(np.array([sample.loss_mask for sample in samples]))]
    output = loss(dict.fromkeys(loss.outputs, trained), LossBatch.of(samples, CPU), totals)
    output.loss.backward()
    metrics = with_explained_variance(Tally.of(output).metrics())
    metrics = {name.removeprefix("critic/"): value for name, value in metrics.items()}
    return output, totals, {"loss": output.loss.item(), f"grad_{variable}": values.grad, "metrics": metrics}


def _estimate(estimator, inputs):
    samples = _samples(inputs)
    notes = estimator(samples, CPU).notes
    return {name: np.array([notes[sample.id].columns[name] for sample in samples]) for name in notes["0"].columns}


def _group_settings(settings, **others):
    baseline = "leave_one_out" if settings["use_leave_one_out_baseline"] else "mean"
    return AdvantageSettings(baseline=baseline, scale="peer_std" if settings["normalize_rewards"] else "none", **others)


def _kl_in(place, settings):
    kl = KlSettings(estimator=settings["reference_policy_kl_type"], applied_to=place)
    return {"kl_coef": settings["reference_policy_kl_penalty"] * settings["use_kl_in_reward"], "kl": kl}


def grpo_advantage(settings, inputs):
    rewards = torch.tensor(inputs["rewards"], dtype=torch.float64)
    return grpo_advantages(rewards, torch.tensor(inputs["group_ids"]), _group_settings(settings))._asdict()


def gdpo_advantage(settings, inputs):
    components = {name: torch.tensor(rewards) for name, rewards in inputs["reward_components"].items()}
    weights = dict(zip(sorted(components), settings["reward_weights"] or (), strict=False))
    options = _group_settings(settings, weights=weights)
    return {"advantages": gdpo_advantages(components, torch.tensor(inputs["group_ids"]), options)}


def reinforce_plus_plus_advantage(settings, inputs):
    options = AdvantageSettings(baseline="mean" if settings["minus_baseline"] else "none", scale="none", whiten=True)
    return _estimate(Estimator(options, **_kl_in("advantage", settings)), inputs)


def raw_reward_advantage(settings, inputs):
    options = AdvantageSettings(baseline="none", scale="none", whiten=settings["normalize_advantages"])
    return _estimate(Estimator(options), inputs)


def opd_advantage(settings, inputs):
    chunks = np.cumsum(inputs["mask"], 1) - 1
    return _estimate(
        Estimator(AdvantageSettings(), reward_coef=0, adds_teacher_gap=True), inputs | {"teacher_chunks": chunks}
    )


def _run_on_logits(loss, samples, inputs):
    """For a loss with a reader. Its cross-entropy has no weight."""
    logits = torch.tensor(inputs["student_logits"], dtype=torch.float32, requires_grad=True)
    trained = logits.flatten(0, -2)[np.concatenate([sample.loss_mask for sample in samples])]
    outputs = {"terms": loss.reader(samples, CPU)(trained, slice(None)).double(), "logprobs": torch.zeros(len(trained))}
    output = loss(outputs, LossBatch.of(samples, CPU), sum_counts(loss, samples))
    (output.loss + 0 * logits.sum()).backward()  # Without a chunk, the loss does not depend on them.
    return {"loss": output.loss.item(), "grad_student_logits": logits.grad, "metrics": Tally.of(output).metrics()}


def distillation_loss(settings, inputs):
    options = TopKSettings(
        outside="zero" if settings["zero_outside_topk"] else "ignore",
        direction=settings["kl_type"],
        forward_weight=settings["mixed_kl_weight"],
    )
    samples = []
    for sample, ids, logits in zip(
        _samples(inputs), inputs["teacher_topk_indices"], inputs["teacher_topk_logits"], strict=True
    ):
        rest = np.pad(np.float32(logits), ((0, 0), (0, 1)))  # NeMo RL's variants do not read the remainder.
        teacher_outputs = {TOP_IDS: np.array(ids)[sample.loss_mask], TOP_LOGPROBS: rest[sample.loss_mask]}
        samples.append(sample.annotated(Annotation(teacher_outputs=teacher_outputs)))
    return _run_on_logits(TopKLoss(options, LikelihoodLoss(), 0), samples, inputs)


def _positions(chunk_ids, number):
    start = chunk_ids.index(number) if number in chunk_ids else 0
    return range(start, start + chunk_ids.count(number))


def xtoken_kd(settings, inputs):
    divergence = XTokenDivergenceSettings(
        method="gold_relaxed" if settings["xtoken_loss"] else "gold" if settings["gold_loss"] else "projected",
        direction="reverse" if settings["reverse_kl"] else "forward",
        temperature=settings["temperature"],
        vocab_top_k=settings["vocab_topk"],
        uncommon_top_k=settings["uncommon_topk"],
    )
    sides = [inputs[f"{side}_chunk_ids"] for side in ("student", "teacher")]
    chunks = [
        Chunk(*(_positions(ids, number) for ids in sides), is_exact)
        for number, is_exact in enumerate(inputs["chunk_is_correct"])
    ]
    own, theirs = chunk_numbers(chunks, tuple(map(len, sides)), settings["exact_token_match_only"])
    # Behind a last layer that changes nothing, the teacher's hidden states are its logits.
    logits, names = np.float32(inputs["teacher_logits"]), teacher_output_names(0)
    matrix = Projection(np.array(inputs["projection_indices"]), np.float32(inputs["projection_likelihoods"]), (), None)
    head = TeacherHead(0, TEACHER, FrozenHead(torch.eye(logits.shape[1])), matrix)
    teacher_outputs = {names.chunks: theirs, names.features: logits, names.targets: np.zeros_like(theirs)}
    sample = Sample(
        "0", 0, own, np.ones(len(own), dtype=bool), {names.student_chunks: own}, teacher_outputs=teacher_outputs
    )
    loss = XTokenLoss(divergence, TeacherMix(), 0, False, 1, [head])
    return _run_on_logits(loss, [sample], inputs)


def xtoken_alignment(settings, inputs):
    chunks = align_like_nemo(inputs["student_tokens"], inputs["teacher_tokens"])
    edges = [[x for side in chunk[:2] for x in ((side.start, side.stop) if side else (-1, -1))] for chunk in chunks]
    return {"chunks": edges, "chunk_is_correct": [chunk.is_exact for chunk in chunks]}


def gae(settings, inputs):
    stated = (settings[f"gae_lambda_{part}"] for part in ("policy", "value"))
    lam, value_lam = (settings["gae_lambda"] if value is None else value for value in stated)
    options = GaeSettings(
        gamma=settings["gae_gamma"],
        lam=lam,
        value_lam=value_lam,
        length_alpha=settings["length_adaptive_alpha"] or None,
        whiten=settings["normalize_advantages"],
    )
    return _estimate(Estimator(options, **_kl_in("reward", settings)), inputs)


def seq_logprob_error_mask(settings, inputs):
    samples = _samples(inputs)
    shaping = ShapingSettings(max_prob_error=settings["seq_logprob_error_threshold"])
    result = Estimator(AdvantageSettings(), shaping)(samples, CPU)
    trained = [sample for sample in samples if sample.weight and sample.num_trained]
    errors = prob_errors(LossBatch.of(trained, CPU)) if trained else torch.zeros(1)
    weights = [result.notes[sample.id].weight for sample in samples]
    return {
        "sample_mask": weights,
        "max_seq_mult_prob_error": result.metrics.get("max_seq_mult_prob_error", errors.max()),
        "mean_seq_mult_prob_error": errors.mean(),
        "min_seq_mult_prob_error": errors.min(),
        "num_masked_seqs": sum(sample.weight for sample in samples) - sum(weights),
    }


def reward_shaping(settings, inputs):
    options, shaping = {}, settings.get("reward_shaping", {})
    if scaling := settings.get("reward_scaling"):
        options["scale_from"], options["scale_to"] = (
            (scaling[f"{side}_min"], scaling[f"{side}_max"]) for side in ("source", "target")
        )
    if shaping.get("stop_properly_penalty_coef") is not None:  # In NeMo RL it switches the length penalty off.
        options |= {"truncated_factor": shaping["stop_properly_penalty_coef"], "truncated_negative": "scale"}
    elif shaping:
        options["overlong_buffer"] = shaping["overlong_buffer_length"]
        options["overlong_penalty"] = shaping["overlong_buffer_penalty"]
    rewards, lengths = torch.tensor(inputs["rewards"], dtype=torch.float64), torch.tensor(inputs["response_lengths"])
    truncated, limit = torch.tensor(inputs["truncated"], dtype=torch.bool), shaping.get("max_response_length", 1)
    return {"rewards": shape_rewards(rewards, lengths, truncated, ShapingSettings(**options), limit)}


def value_loss(settings, inputs):
    return _run_loss(ValueLoss(settings["scale"], settings["cliprange"]), inputs, "values")[2]


def sft_loss(settings, inputs):
    return _run_loss(LikelihoodLoss(), inputs, "logprobs")[2]


def _as_pairs(inputs):
    rows = range(len(inputs["sample_mask"]))
    return inputs | {"group_ids": [row // 2 for row in rows], "rewards": [1 - row % 2 for row in rows]}


def dpo_loss(settings, inputs):
    loss = DpoLoss(
        beta=settings["reference_policy_kl_penalty"],
        length_normalised=settings["preference_average_log_probs"],
        preference_coef=settings["preference_loss_weight"],
        sft_coef=settings["sft_loss_weight"],
        sft_length_normalised=settings["sft_average_log_probs"],
    )
    return _run_loss(loss, _as_pairs(inputs), "logprobs")[2]


def reward_model_loss(settings, inputs):
    return _run_loss(RewardModelLoss(), _as_pairs(inputs) | {"mask": [[1]] * len(inputs["scores"])}, "scores")[2]


def kl_estimator(settings, inputs):
    clamps = {name: settings[name] for name in ("input_clamp", "output_clamp")}
    options = KlSettings(estimator=settings["kl_type"], clamped_gradient="zero", **clamps)
    logprobs = torch.tensor(inputs["logprobs"], dtype=torch.float64, requires_grad=True)
    kl = kl_estimate(logprobs, torch.tensor(inputs["reference_logprobs"], dtype=torch.float64), options)
    kl.sum().backward()
    return {"kl": kl.detach(), "grad_logprobs": logprobs.grad}


def clipped_pg_loss(settings, inputs):
    loss = _clipped_loss(settings)
    if settings["force_on_policy_ratio"]:
        inputs = {name: values for name, values in inputs.items() if name != "prev_logprobs"}
    output, totals, results = _run_loss(loss, inputs, "logprobs")

    # A case reports its share of the whole batch's mean.
    divisors = {"positive_nll_loss": "positive_tokens"}
    if loss.settings.average == "sequence":
        divisors["kl_penalty"] = "samples"
    if loss.settings.correction.type == "seq-mask-tis":
        divisors["is_oob_ratio"] = "samples"
    metrics = {name: x.total.item() / (totals[divisors.get(name, "tokens")] or 1) for name, x in output.means.items()}
    return results | {"metrics": metrics | output.minima | output.maxima}


def _clipped_loss(settings):
    corrected = settings["use_importance_sampling_correction"]
    reinforce = settings["disable_ppo_ratio"] and not settings["force_on_policy_ratio"]
    policy = LossSettings(
        objective="cispo" if settings["use_cispo"] else "reinforce" if reinforce else "clipped",
        ratio="sequence" if settings["sequence_level_importance_ratios"] else "token",
        average="token" if settings["token_level_loss"] else "sequence",
        clip_low=settings["ratio_clip_min"],
        clip_high=settings["ratio_clip_max"],
        dual_clip=settings["ratio_clip_c"],
        positive_nll_coef=settings["positive_example_nll_weight"],
        correction=CorrectionSettings(
            type=(settings["truncated_importance_sampling_type"] or "untruncated") if corrected else "none",
            low=settings["truncated_importance_sampling_ratio_min"],
            high=settings["truncated_importance_sampling_ratio"],
            sequence_weight="product",
        ),
    )
    kl = KlSettings(
        estimator=settings["reference_policy_kl_type"],
        input_clamp=settings["kl_input_clamp_value"],
        output_clamp=settings["kl_output_clamp_value"],
        clamped_gradient="zero",
        sampler_weighted=settings["use_on_policy_kl_approximation"],
    )
    return ClippedLoss(policy, 0 if settings["use_kl_in_reward"] else settings["reference_policy_kl_penalty"], kl)


def sampling_logprobs(settings, inputs):
    top_k = settings["top_k"] if (settings["top_k"] or 0) > 0 else None
    sampling = Sampling(settings["temperature"], top_k, settings["top_p"] or 1.0)
    logprobs = log_distribution(torch.tensor(inputs["logits"], dtype=torch.float32), sampling)
    return {"logprobs": logprobs.gather(1, torch.tensor(inputs["tokens"])[:, None])[:, 0]}


def packing(settings, inputs):
    try:
        bins = pack_bins(inputs["lengths"], settings["bin_capacity"], settings["algorithm"])
    except ValueError:
        return {"error": True}
    return {"num_bins": len(raise_to_multiple(bins, settings["bin_count_multiple"] or 1))}


def dynamic_batching(settings, inputs):
    lengths, multiple = inputs["lengths"], settings["sequence_length_round"]
    ranks = length_buckets(lengths, settings["max_tokens_per_microbatch"], settings["dp_size"], multiple)
    longest = [max(lengths[row] for rows in turn for row in rows) for turn in zip(*ranks, strict=True)]
    return {"microbatches": ranks, "padded_lengths": [padded_width(length, multiple) for length in longest]}


def prefix_splice(settings, inputs):
    lists = (inputs[name] for name in ("model_prefix", "template_prefix", "template_full"))
    return {"token_ids": splice(*lists, {settings["eos_token_id"]})}


KINDS = {
    run.__name__: run
    for run in (
        *(grpo_advantage, gdpo_advantage, reinforce_plus_plus_advantage, raw_reward_advantage, gae, reward_shaping),
        *(kl_estimator, clipped_pg_loss, seq_logprob_error_mask, value_loss, sft_loss, dpo_loss, reward_model_loss),
        *(sampling_logprobs, packing, dynamic_batching, prefix_splice),
        *(opd_advantage, distillation_loss, xtoken_kd, xtoken_alignment),
    )
}


def mismatches(case, conventions):
    settings = conventions.get(f"{case['kind']}_defaults", {}) | case["settings"]
    expected = {name: value for name, value in case["expected"].items() if name != "bins"}  # For information only.
    return list(_compare(KINDS[case["kind"]](settings, case["inputs"]), expected, conventions["tolerance"]))


def _compare(results, expected, tolerance):
    for name, wanted in expected.items():
        if name not in results:
            yield f"{name} is missing"
        elif isinstance(wanted, dict):
            yield from _compare(results[name], wanted, tolerance)
        elif name == "microbatches":  # Ragged.
            if results[name] != wanted:
                yield f"{name} is {results[name]}, not {wanted}"
        else:
            got = torch.as_tensor(results[name], dtype=torch.float64).numpy()
            wanted = np.nan_to_num(np.array(wanted, dtype=float), nan=-np.inf)  # null means minus infinity.
            if got.shape != wanted.shape or not np.allclose(got, wanted, tolerance["rtol"], tolerance["atol"]):
                yield f"{name} is {got.tolist()}, not {wanted.tolist()}"


def main(path):
    golden = json.loads(Path(path).read_text())
    passed = failed = 0
    for case in golden["cases"]:
        try:
            problems = mismatches(case, golden["conventions"])
        except Exception as error:
            problems = [repr(error)]
        for problem in problems:
            print(f"FAILED {case['name']}: {problem}")
        passed, failed = passed + (not problems), failed + bool(problems)
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else OWN_FILE))
