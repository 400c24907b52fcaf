"""Runs a file of golden cases through the functions that training uses: `python -m tests.golden FILE`.

Cases hold NeMo RL's results under its setting names, so its choices are selected wherever Pawl's default differs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from pawl.components.advantages import grpo_advantages
from pawl.components.losses.base import LossBatch, sum_counts
from pawl.components.losses.clipped import ClippedLoss
from pawl.components.losses.kl import kl_estimate
from pawl.components.models.distribution import log_distribution
from pawl.components.packing.bins import first_fit_decreasing
from pawl.components.recipe.algorithms import AdvantageSettings, CorrectionSettings, KlSettings, LossSettings
from pawl.components.records import (
    ADVANTAGES,
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    SAMPLER_LOGPROBS,
    Grade,
    Sample,
    Sampling,
)

OWN_FILE = Path(__file__).with_name("golden.json")


class NotBuiltError(Exception):
    pass


def grpo_advantage(settings, inputs):
    baseline = "leave_one_out" if settings["use_leave_one_out_baseline"] else "mean"
    options = AdvantageSettings(baseline=baseline, scale="peer_std" if settings["normalize_rewards"] else "none")
    rewards = torch.tensor(inputs["rewards"], dtype=torch.float64)
    return grpo_advantages(rewards, torch.tensor(inputs["group_ids"]), options)._asdict()


def kl_estimator(settings, inputs):
    clamps = {name: settings[name] for name in ("input_clamp", "output_clamp")}
    options = KlSettings(estimator=settings["kl_type"], clamped_gradient="zero", **clamps)
    logprobs = torch.tensor(inputs["logprobs"], dtype=torch.float64, requires_grad=True)
    kl = kl_estimate(logprobs, torch.tensor(inputs["reference_logprobs"], dtype=torch.float64), options)
    kl.sum().backward()
    return {"kl": kl.detach(), "grad_logprobs": logprobs.grad}


def clipped_pg_loss(settings, inputs):
    loss = _clipped_loss(settings)
    columns = {SAMPLER_LOGPROBS: "generation_logprobs", REFERENCE_LOGPROBS: "reference_logprobs"}
    columns |= {ADVANTAGES: "advantages"} | (
        {} if settings["force_on_policy_ratio"] else {OLD_LOGPROBS: "prev_logprobs"}
    )
    mask = np.array(inputs["token_mask"], dtype=bool)
    samples = [
        Sample(
            str(row),
            row,
            np.zeros(mask.shape[1], dtype=int),
            mask[row],
            {column: np.array(inputs[name][row]) for column, name in columns.items() if name in inputs},
            grade=Grade(inputs["rewards"][row] if "rewards" in inputs else 0),
            weight=inputs["sample_mask"][row],
        )
        for row in range(len(mask))
    ]
    own = sum_counts(loss, samples)
    given = {"tokens": inputs.get("global_valid_toks"), "samples": inputs.get("global_valid_seqs")}
    totals = own | {name: value for name, value in given.items() if value is not None}
    logprobs = torch.tensor(inputs["logprobs"], dtype=torch.float32, requires_grad=True)
    trained = logprobs[torch.from_numpy(mask)]
    output = loss(dict.fromkeys(loss.outputs, trained), LossBatch.of(samples, torch.device("cpu")), totals)
    output.loss.backward()

    # A case reports its share of the whole batch's mean.
    divisors = {"positive_nll_loss": "positive_tokens"}
    if loss.settings.average == "sequence":
        divisors["kl_penalty"] = "samples"
    if loss.settings.correction.type == "seq-mask-tis":
        divisors["is_oob_ratio"] = "samples"
    metrics = {name: x.total.item() / (totals[divisors.get(name, "tokens")] or 1) for name, x in output.means.items()}
    return {
        "loss": output.loss.item(),
        "grad_logprobs": logprobs.grad,
        "metrics": metrics | output.minima | output.maxima,
    }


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
    if settings["algorithm"] != "first_fit_decreasing" or settings["min_bin_count"] or settings["bin_count_multiple"]:
        raise NotBuiltError
    try:
        bins = first_fit_decreasing(inputs["lengths"], settings["bin_capacity"])
    except ValueError:
        return {"error": True}
    return {"num_bins": len(bins)}


KINDS = {run.__name__: run for run in (grpo_advantage, kl_estimator, clipped_pg_loss, sampling_logprobs, packing)}


def mismatches(case, conventions):
    if case["kind"] not in KINDS:
        raise NotBuiltError
    settings = conventions.get(f"{case['kind']}_defaults", {}) | case["settings"]
    expected = {name: value for name, value in case["expected"].items() if name != "bins"}  # For information only.
    return list(_compare(KINDS[case["kind"]](settings, case["inputs"]), expected, conventions["tolerance"]))


def _compare(results, expected, tolerance):
    for name, wanted in expected.items():
        if name not in results:
            yield f"{name} is missing"
        elif isinstance(wanted, dict):
            yield from _compare(results[name], wanted, tolerance)
        else:
            got = torch.as_tensor(results[name], dtype=torch.float64).numpy()
            wanted = np.nan_to_num(np.array(wanted, dtype=float), nan=-np.inf)  # null means minus infinity.
            if got.shape != wanted.shape or not np.allclose(got, wanted, tolerance["rtol"], tolerance["atol"]):
                yield f"{name} is {got.tolist()}, not {wanted.tolist()}"


def main(path):
    golden = json.loads(Path(path).read_text())
    passed = failed = skipped = 0
    for case in golden["cases"]:
        try:
            problems = mismatches(case, golden["conventions"])
        except NotBuiltError:
            skipped += 1
            continue
        except Exception as error:
            problems = [repr(error)]
        for problem in problems:
            print(f"FAILED {case['name']}: {problem}")
        passed, failed = passed + (not problems), failed + bool(problems)
    print(f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else ""))
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else OWN_FILE))
