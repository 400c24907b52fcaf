"""The maths rewards of published recipes."""

import pytest
from math_verify import ExprExtractionConfig, LatexExtractionConfig, math_metric

from pawl.components.rewards.base import Attempt
from pawl.components.rewards.maths.reward import PublishedMathReward
from pawl.components.rows.columns import Columns


def grade(verifier, answer, reply):
    return PublishedMathReward({"train": Columns()}, verifier).grade_one(Attempt("q", reply, {"answer": answer}))


def test_math_verify_gives_what_its_own_metric_does():
    metric = math_metric([LatexExtractionConfig()], [ExprExtractionConfig(), LatexExtractionConfig()])
    cases = [(r"\frac{1}{2}", r"So \boxed{0.5}."), ("7", "It is 3, or 7"), ("7", "It is 7, or 3"), ("x+1", "$1+x$")]
    rewards = [grade("math_verify", *case).reward for case in cases]
    assert rewards == [metric([rf"\boxed{{{answer}}}"], [reply])[0] for answer, reply in cases] == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("answer", "reply", "reward"),
    [
        ("1234", "Answer: 5\nanswer : $x = 1,234$ dollars", 1),
        (r"\frac{1}{2}", r"Answer: $\boxed{\frac12}$", 1),
        (r"\frac{1}{2}", "Answer: 0.5", 0),
        ("7", r"\boxed{7}", 0),
        ("7", "Answer: 7\n" + "more " * 60, 0),
    ],
)
def test_dapo_wants_the_spelling_in_a_last_answer_line(answer, reply, reward):
    assert grade("dapo", answer, reply).reward == reward


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ("<think>a\nb</think>\n<answer> 18 </answer>", (1, 1, 1)),
        ("<think>a</think><answer>17</answer>", (0, 1, 0)),
        ("<think><answer></think>\n<answer>18</answer>", (1, 1, 0)),
        ("<think>a</think>\n<answer>18.0</answer>", (0, 0, 1)),
    ],
)
def test_answer_tags_give_three_rewards(reply, parts):
    result = grade("answer_tags", "9 x 2 = 18\n#### 18", reply)
    assert result.components == dict(zip(("correctness", "integer", "format"), parts, strict=True))
    assert result.reward == sum(parts)
