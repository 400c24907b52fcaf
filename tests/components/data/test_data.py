"""Prompts for algorithms that sample."""

import re

import pytest

from pawl.components.data.encoding import Fit
from pawl.components.data.generators import word_problems
from pawl.components.errors import InputError
from pawl.components.rows.columns import Columns
from pawl.components.rows.shapes import read_answer, read_prompt
from tests.components.datasets import dataset_of
from tests.tiny import tiny_tokenizer

MATH = "environment={type: math}"
ASK, SEVEN = {"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}


@pytest.fixture
def prompts(toy, tmp_path):
    return lambda rows, *overrides, **options: dataset_of(toy, tmp_path, rows, *overrides, **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "answer": 1}, "no prompt column.*text"),
        ({"prompt": " ", "answer": 1}, "the prompt is empty"),
        ({"prompt": 5, "answer": 1}, "'prompt' must be text"),
        ({"prompt": [{"role": "user"}], "answer": 1}, "'prompt' must be text"),
        ({"prompt": "a", "question": "b", "answer": 1}, "data.prompt_key"),
        ({"prompt": "a"}, "no answer column"),
        ({"prompt": "a", "answer": None}, "'answer' must be"),
        ({"prompt": "\ud800", "answer": 1}, "surrogates"),
    ],
)
def test_a_malformed_row_is_reported_with_its_line(prompts, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        prompts([{"prompt": "fine", "answer": 1}, row], MATH)


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "q", "Answer": 7},
        {"question": "q", "solution": "long", " Ground Truth": "7"},
        {"input": "q", "output": "7"},
        {"instruction": "q", "input": "", "output": "7"},
        {"messages": [ASK, SEVEN]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "7"}]},
        {"prompt": None, "question": "q", "answer": None, "solution": "7"},
        {"data_source": "x", "prompt": [ASK], "reward_model": {"style": "rule", "ground_truth": "7"}},
        {"responses_create_params": {"input": [ASK], "tools": []}, "expected_answer": "7"},
        {"prompt": [{"role": "User", "content": [{"type": "text", "text": "q"}]}], "answer": "7"},
    ],
)
def test_the_usual_shapes_are_recognised(row):
    assert (read_prompt(row, Columns()).messages, read_answer(row, Columns())) == ([ASK], "7")


def test_columns_may_be_named():
    row = {"prompt": "no", "answer": "no", "A": "q", "extra": {"b": 1e-7}}
    columns = Columns("a", "extra.b")
    assert (read_prompt(row, columns).messages, read_answer(row, columns)) == ([ASK], "0.0000001")


@pytest.mark.parametrize(
    ("overrides", "rendered"),
    [
        ([], "<s><|user|>hi</s><|assistant|>"),
        (["model.chat_template_kwargs={enable_thinking: false}"], "<s><|user|>hi</s><|assistant|>now "),
        (
            ["data.system_prompt=be", "data.prompt_template=a {prompt}"],
            "<s><|system|>be</s><|user|>a hi</s><|assistant|>",
        ),
        (["model.chat_template=q {{ messages[0].content }} a"], "q hi a"),
        (["model.chat_template=none"], "<s>hi"),
    ],
)
@pytest.mark.parametrize("wrapping", ["<s> $A", "<s> $A </s>"])
def test_special_tokens_are_neither_lost_nor_doubled(prompts, overrides, rendered, wrapping):
    (prompt,) = prompts([{"prompt": "hi"}], *overrides, tokenizer=tiny_tokenizer(wrapping=wrapping)).draw([0])
    assert tiny_tokenizer().decode(prompt.token_ids) == rendered
    assert prompt.text == "hi"


def test_a_base_model_reads_plain_text_unless_given_a_template_file(prompts, tmp_path):
    (tmp_path / "t.jinja").write_text("q {{ messages[0].content }}")
    for overrides, rendered in (([], "hi"), ([f"model.chat_template={tmp_path / 't.jinja'}"], "q hi")):
        (prompt,) = prompts([{"prompt": "hi"}], *overrides, tokenizer=tiny_tokenizer(None, "$A")).draw([0])
        assert tiny_tokenizer().decode(prompt.token_ids) == rendered


def test_a_template_argument_that_does_nothing_is_refused(prompts):
    with pytest.raises(InputError, match="enable_thinkng"):
        prompts([{"prompt": "hi"}], "model.chat_template_kwargs={enable_thinkng: false}")


def test_prompts_at_the_length_limit_follow_the_policy(prompts):
    rows = [{"prompt": "a" * (length - 4)} for length in (17, 18, 19, 20, 21)]  # The template adds four tokens.
    found = prompts(rows, max_length=20)
    assert found.parts[0].fits.tolist() == [Fit.WHOLE, Fit.SHORTENED, Fit.SHORTENED, Fit.OVERLONG, Fit.OVERLONG]
    assert [prompt.row_index for prompt in found.draw(range(len(found)))] == [0, 1, 2]
    with pytest.raises(InputError, match="line 4: the prompt has 20 tokens"):
        prompts(rows, "data.overlong=error", max_length=20)
    with pytest.raises(InputError, match="nor any other fits"):
        prompts(rows, max_length=17)


def test_each_epoch_draws_every_row_once_in_its_own_order(prompts):
    found = prompts([{"prompt": str(number)} for number in range(10)])
    first, second, other_seed, unshuffled = (
        [prompt.row_index for prompt in found.draw(range(start, start + 10), seed)]
        for start, seed in ((0, 0), (10, 0), (0, 1), (10, None))
    )
    assert sorted(first) == sorted(second) == unshuffled == list(range(10))
    assert len({tuple(first), tuple(second), tuple(other_seed)}) == 3
    assert found.draw([13], 0)[0].row_index == second[3]


def test_word_problems_are_right_and_validation_shares_no_numbers_with_training():
    numbers = {}
    for split in word_problems.SPLITS:
        for row in word_problems.generate(split):
            a, b = map(int, re.findall(r"\d+", row["question"]))
            assert int(row["answer"]) == (a - b if re.search("left|remain", row["question"]) else a + b)
            assert numbers.setdefault(frozenset((a, b)), split) == split
