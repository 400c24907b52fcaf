import copy
import json

import numpy as np
import pytest

from tests import golden

GOLDEN = json.loads(golden.OWN_FILE.read_text())


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_case(case):
    assert golden.mismatches(case, GOLDEN["conventions"]) == []


def test_runner_counts_wrong_results_and_unknown_kinds_as_failures(tmp_path, capsys):
    good = GOLDEN["cases"][0]
    wrong = copy.deepcopy(good)
    wrong["expected"]["advantages"][0] += 0.01
    file = tmp_path / "cases.json"
    file.write_text(json.dumps(GOLDEN | {"cases": [good, wrong, good | {"kind": "unheard_of"}]}))
    assert golden.main(file) == 1
    assert capsys.readouterr().out.splitlines()[-1] == "1 passed, 2 failed"


def case_named(name):
    return copy.deepcopy(next(case for case in GOLDEN["cases"] if case["name"] == name))


def mismatches(case, **changes):
    return golden.mismatches(case | changes, GOLDEN["conventions"])


def test_a_lambda_of_0_gives_the_one_step_error():
    case = case_named("gae/plain")
    case["settings"] |= {"gae_lambda_policy": 0, "gae_lambda_value": 0}
    inputs = {"mask": [[1, 1, 1]], "values": [[0.5, 0.25, 2.0]], "rewards": [1]}
    expected = {"advantages": [[-0.25, 1.75, -1.0]], "returns": [[0.25, 2.0, 1.0]]}
    assert mismatches(case, inputs=inputs, expected=expected) == []


@pytest.mark.parametrize("side", ["student", "teacher"])
@pytest.mark.parametrize("name", ["xtoken_kd/projected_kl", "xtoken_kd/gold"])
def test_a_chunk_with_an_empty_side_does_not_count(name, side):
    case = case_named(name)
    case["inputs"][f"{side}_chunk_ids"][-1] = 3
    case["inputs"]["chunk_is_correct"].append(1)
    assert mismatches(case) == []


def test_without_a_whole_chunk_the_loss_is_0():
    case = case_named("xtoken_kd/projected_kl")
    case["inputs"]["teacher_chunk_ids"] = [-1] * 5
    assert mismatches(case, expected={"loss": 0}) == []


@pytest.mark.parametrize("weights", [[1, 1, 1, 1], [0.5, 0.25, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]])
def test_errors_by_sequence_cover_the_rows_with_trained_tokens(weights):
    case = case_named("seq_logprob_error_mask/threshold")
    inputs, limit = case["inputs"], case["settings"]["seq_logprob_error_threshold"]
    inputs["token_mask"][2], inputs["sample_mask"] = [0] * 5, weights
    mask = np.array(inputs["token_mask"]) * np.array(weights)[:, None]
    gaps = np.abs(np.subtract(inputs["generation_logprobs"], inputs["prev_logprobs"]))
    errors = (mask * np.exp(mask * gaps)).sum(1) / mask.sum(1).clip(min=1)
    counted = errors[mask.any(1)] if mask.any() else np.zeros(1)
    expected = {f"{name}_seq_mult_prob_error": getattr(counted, name)() for name in ("max", "mean", "min")}
    expected |= {"sample_mask": weights * (errors <= limit), "num_masked_seqs": np.dot(weights, errors > limit)}
    assert mismatches(case, expected=expected) == []


def test_the_error_by_token_takes_fractional_weights_as_the_reference_does():
    case = case_named("clipped_pg_loss/defaults")
    inputs = case["inputs"]
    inputs["sample_mask"] = np.linspace(0.25, 1, len(inputs["sample_mask"])).tolist()
    mask = np.array(inputs["token_mask"]) * np.array(inputs["sample_mask"])[:, None]
    gaps = np.abs(np.subtract(inputs["generation_logprobs"], inputs["prev_logprobs"]))
    error = (mask * np.exp(mask * gaps)).sum() / mask.sum()
    assert mismatches(case, expected={"metrics": {"token_mult_prob_error": error}}) == []
