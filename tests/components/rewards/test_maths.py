import pytest

from pawl.components.data.tables import read_table
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.maths.reward import MathReward
from pawl.components.rows.columns import Columns


def reward(completion, answer):
    (grade,) = MathReward({"train": Columns()}).grade([Attempt("", completion, {"answer": answer})])
    assert grade.error is None
    return grade.reward


EIGHTEEN = [
    "18",
    "$18",
    "18.00",
    "18 eggs",
    r"So 9 * 2 = \boxed{18}, which took 3 steps.",
    r"First \boxed{17}, no: \boxed{\frac{36}{2}}",
    r"\boxed{\$18}",
    r"\boxed{18 \text{ dollars}}",
    "9 * 2 = <<9*2=18>>18\n#### 18",
    "#### 18\nThat took 3 steps.",
    "She has 16 eggs and sells 9.\nA: 18",
    "A: 18 (from 9 and 2)",
    "A: She starts with 16 eggs. She sells 9 at $2 each, making $18.",
    "Plan A: 5 boxes\nPlan B: 13 boxes\nTogether they hold 18",
    "The answer is 18.",
    "The answer is 18. I checked it 2 times.",
    "The answer is 18 because 9 * 2 = 18, not 20.",
    "The answer is 3 + 15 = 18.",
    "The final answer is: $18$. I hope it is correct.",
    "**Answer:** Janet makes $18 every day.",
    "Final answer:\n**18**",
    "The answer is 17. Wait, the answer is 18.",
    "It comes to 18. I hope the answer is correct.",
    "#### Step 1: add 9 and 9\nWe get 18 eggs.",
    "#### 1. Add the two\nWe get 18 eggs.",
    "<think>The answer is 5.</think>There are 18.",
    "<answer>18</answer> after 4 tries",
    "She pays $9 and $9, so $18 in all.",
    r"Thus \(x = 18\).",
    "There are 12 + 6 = 18 shells.",
    "Answer: The farmer has 15 apples and buys 3, so he has 18.",
    "A: She has 16 eggs and sells 9 for 18 dollars.",
    "To find the answer: first add 2 and 7.\nThat gives 9, times 2 is 18.",
    "The answer is 18 eggs, since 9*2 = 18 and 1+2 = 3.",
    "The answer is 18 (9 * 2).",
    "The answer is 18 - she sells 9.",
    "The answer is about 18. That took 3 steps.",
]


@pytest.mark.parametrize("text", EIGHTEEN)
def test_the_answer_is_found_in_a_completion_and_in_the_answer_column(text):
    assert (reward(text, 18), reward("#### 18", text)) == (1, 1)
    assert [reward(text, other) for other in (17, 9, 2, 3, 180)] == [0] * 5


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("The answer is 1,234,567.", "1234567", 1),
        ("It costs $70,000 in all.", "#### 70,000", 1),
        ("The answer is 234.", "#### 1,234", 0),
        ("It falls to -3 degrees.", "-3", 1),
        ("The answer is \N{MINUS SIGN}3.", "-3", 1),
        ("The answer is 3.", "-3", 0),
        ("The answer is 0.5.", r"\frac{1}{2}", 1),
        ("She eats 1/2 of it.", "0.5", 1),
        ("The answer is 25%.", "25", 1),
        (r"\boxed{1 + x^2}", "x^2+1", 1),
        (r"The answer is $2\sqrt{2}$.", r"\sqrt{8}", 1),
        (r"\boxed{(1, 2)}", "(2, 1)", 0),
        ("The answer is Yes.", "yes", 1),
        ("The answer is on.", "no", 0),
        ("The answer is 18.5.", 18, 0),
        ("The answer is 18 or 19.", 18, 0),
        ("The answer is not 18.", 18, 0),
        ("17 18 19", 18, 0),
        ("9 9", 18, 0),
        (r"\boxed{9 9}", 18, 0),
        ("The answer is 70 000.", 70000, 1),
        ("The answer is 2 1/2.", 2.5, 1),
        ("She has 18 eggs. The answer is 20.", 18, 0),
        (r"\boxed{20} and not 18", 18, 0),
        ("", 18, 0),
        (r"\boxed{", 18, 0),
        ("I do not know.", 0, 0),
    ],
)
def test_equivalent_answers_pass_and_others_fail(completion, answer, expected):
    assert reward(completion, answer) == expected


@pytest.mark.parametrize(
    ("answer", "part"),
    [
        ("2xy + 3", "3"),
        ("x^2+2xy+y^2", "2"),
        ("6xy", "6"),
        ("4 cm^2", "2"),
        ("3:45 pm", "45"),
        ("1 and 3", "3"),
        ("5!", "5"),
    ],
)
def test_a_bare_answer_is_not_cut_down_to_a_number(answer, part):
    assert (reward(f"\\boxed{{{answer}}}", answer), reward(f"\\boxed{{{part}}}", answer)) == (1, 0)


def test_a_question_may_ask_for_the_number_of_millions():
    attempts = [Attempt(x, "It costs $3 million.", {"answer": 3}) for x in ("How many millions?", "How much?")]
    assert [grade.reward for grade in MathReward({"train": Columns()}).grade(attempts)] == [1, 0]


@pytest.mark.gsm8k
def test_gsm8k_solutions_are_right_and_stop_being_so_with_another_result(gsm8k):
    for row in read_table(gsm8k / "test.jsonl"):
        result = int(row["answer"].rpartition("#### ")[2].replace(",", ""))
        assert reward(f"The answer is {result}.", row["answer"]) == 1
        assert reward(f"\\boxed{{{result:,}}}", row["answer"]) == 1
        assert reward(row["answer"], result + 1) == 0
