import copy
import json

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
