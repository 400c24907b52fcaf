"""What `3,5` and `1.200` mean is settled by the file that they stand in, or the row is refused by name."""

import json
import pickle

import pytest

from pawl.components.data.decimal_marks import settle_decimal_marks
from pawl.components.data.tables import read_table
from pawl.components.errors import InputError
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.maths.expected_answer import read_expected
from pawl.components.rewards.maths.reward import MathReward
from pawl.components.rows.columns import Columns
from tests.components.datasets import dataset_of


def write(path, answers, delimiter=None):
    if delimiter:
        path = path.with_suffix(".csv")
        path.write_text(f"question{delimiter}answer\n" + "".join(f'q{delimiter}"{x}"\n' for x in answers))
    else:
        path.write_text("".join(json.dumps({"question": "q", "answer": x}) + "\n" for x in answers))
    return path


def settled(path):
    table = read_table(path)
    settle_decimal_marks(table, Columns())
    return table


def rewards(row, *boxes):
    attempts = [Attempt("", f"\\boxed{{{box}}}", row) for box in boxes]
    return [grade.reward for grade in MathReward({"train": Columns()}).grade(attempts)]


@pytest.mark.parametrize(
    ("answers", "delimiter", "right", "wrong"),
    [
        (["3,5"], ";", "3.5", "3, 5"),
        (["1.200", "7"], ";", "1200", "1.2"),
        (["1,200", "3,5"], ";", "1.2", "1200"),
        (["1,200", "2.5"], ";", "1200", "1.2"),
        (["1.200", "7"], ",", "1.2", "1200"),
        (["3,5", "1.200,5"], ",", "3.5", "5"),
        (["3,5", "0,05"], None, "3,5", "35"),
        (["3,5", "2,5 kg"], None, r"\frac72", "3"),
        (["1.200", "12,50 €"], None, "1,200", "1.2"),
        (["1200", "0,05"], None, "1.200", "12"),
        (["(1,5; 2)", "0,05"], None, "(1.5, 2)", "(1, 5, 2)"),
        (["Rechnung\n#### 3,5", "Rechnung\n#### 1.000.000"], None, "3.5", "5"),
        ([1.125, "0,05"], None, r"\frac98", "1125"),
        (["3,5", "2.5"], None, "5, 3", "3.5"),
        (["3,5", "(1,2)"], None, "5, 3", "3.5"),
        (["3,5", "1,2,3"], None, "3,5", "3.5"),
        (["1.200", "0.25"], None, "1.2", "1200"),
        (["1.200", "1,000,000"], None, "1.2", "1200"),
        (["1,200", "7"], None, "1200", "1.2"),
        (["3.142", "7"], None, "3.142", "3142"),
        (["1,200", "0,05", *["0.5"] * 4], None, "1200", "1.2"),
        (["0,05", *["0.5"] * 4], None, "0.05", "0, 5"),
    ],
)
def test_the_file_settles_its_first_answer(tmp_path, answers, delimiter, right, wrong):
    assert rewards(settled(write(tmp_path / "rows.jsonl", answers, delimiter))[0], right, wrong) == [1, 0]


@pytest.mark.parametrize(
    ("answers", "delimiter"),
    [
        (["3,5", "7"], None),
        (["3,5", "7"], ","),
        (["x = 3,5", "7"], "\t"),
        (["1.200", "7"], None),
        (["3,5", "7.0"], ";"),
        (["1,200", "0,05", "0.5"], None),
    ],
)
def test_an_answer_that_the_file_does_not_settle_is_named(tmp_path, answers, delimiter):
    first, *others = settled(write(tmp_path / "rows.jsonl", answers, delimiter))
    with pytest.raises(ValueError, match=f"^{answers[0].split()[-1]} in 'answer' is ambiguous"):
        read_expected(first, Columns())
    assert [read_expected(row, Columns()).text for row in others] == answers[1:]


def test_each_file_has_its_own_mark_which_reaches_other_processes_and_no_digest(tmp_path):
    (tmp_path / "rows").mkdir()
    write(tmp_path / "rows" / "a.jsonl", ["1.200", "0,05"])
    write(tmp_path / "rows" / "b.jsonl", ["1.200", "0.05"])
    table = settled(tmp_path / "rows")
    assert table.digest() == read_table(tmp_path / "rows").digest()
    table = pickle.loads(pickle.dumps(table.copied_to(tmp_path / "copy")))
    assert (rewards(table[0], "1200"), rewards(table[2], "1200")) == ([1], [0])


@pytest.mark.parametrize(
    "answer",
    [None, " ", [], "[]", [""], {"a": 1}, float("nan"), "$$", r"\boxed{}", r"\frac{1}{2", "N/A", "#DIV/0!", "proof"],
)
def test_an_answer_that_nothing_could_match_is_refused(answer):
    with pytest.raises(ValueError, match=r"^'answer' (must be|holds no final answer)"):
        read_expected({"answer": answer}, Columns())


def test_training_draws_rows_with_their_mark_and_names_an_ambiguous_one(toy, tmp_path):
    def rows(*answers):
        return dataset_of(toy, tmp_path, [{"prompt": "a", "answer": x} for x in answers], "environment={type: math}")

    assert rewards(rows("1.200", ["0,05"]).draw([0])[0].row, "1200") == [1]
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: 3,5 in 'answer' is ambiguous"):
        rows("7", "3,5")
