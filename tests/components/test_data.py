import json
import re

import pytest

from pawl.components.data import word_problems
from pawl.components.data.columns import Columns
from pawl.components.data.prompts import scan_prompts
from pawl.components.data.rendering import Renderer, apply_template_setting
from pawl.components.data.tables import open_table, read_table
from pawl.components.errors import InputError
from pawl.components.recipe.data import DataSource
from tests.tiny import tiny_tokenizer, write_rows

ROWS = [{"prompt": "caf\u00e9 \u2028 one", "answer": "007"}, {"prompt": "two", "answer": 2, "extra": [None]}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
MATH = "environment={type: math}"


@pytest.fixture
def prompts(recipe_with, tmp_path):
    def scan(rows, *overrides, tokenizer=None, max_length=100, **options):
        recipe, tokenizer = recipe_with(*overrides), tokenizer or tiny_tokenizer()
        apply_template_setting(tokenizer, recipe.model)
        table = read_table(write_rows(tmp_path / "rows.jsonl", rows))
        renderer = Renderer(tokenizer, recipe.data, recipe.model.chat_template_kwargs)
        return scan_prompts(table, recipe, renderer, max_length, 3, **options)

    return scan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["\n".join(LINES), "\r\n\r\n".join(["", *LINES, " "]), json.dumps(ROWS, indent=2)])
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "saved.jsonl").write_bytes(text.encode(encoding))
    table = read_table(tmp_path / "saved.jsonl")
    assert list(table) == ROWS
    assert table.digest() == read_table(write_rows(tmp_path / "clean.jsonl", ROWS)).digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": ', "line 3: not valid JSON"),
        (b'{"a": 1}\n"text"', "line 2: a row must be a JSON object"),
        (b'[{"a": 1}, 3]', "row 2: a row must be"),
        (b'{"a": 1}\n{"a": "caf\xe9"}', "line 2: .*UTF-8"),
        (b'{"a": ' + b"[" * 100_000, "line 1: not valid JSON"),
        (b"\n", "has no rows"),
    ],
    ids=range(6),
)
def test_a_malformed_file_is_reported_with_its_place(tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.jsonl.*{message}"):
        list(read_table(tmp_path / "bad.jsonl"))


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


def test_columns_are_recognised_or_named():
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}]
    for row in ({"Question": "q", "Answer": 7}, {"input": "q", "output": "7"}, {"messages": turns}):
        assert (Columns().messages(row), Columns().answer(row)) == (turns[:1], "7")
    assert Columns().answer({"solution": "long", "answer": 1e-7}) == "0.0000001"
    row = {"prompt": "no", "answer": "no", "a": "q", "b": "7"}
    assert (Columns("a", "b").prompt_text(row), Columns("a", "b").answer(row)) == ("q", "7")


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
    assert (found.usable, found.overlong, found.num_cramped) == ([0, 1, 2], [3, 4], 2)
    with pytest.raises(InputError, match="line 4: the prompt has 20 tokens"):
        prompts(rows, "data.overlong=error", max_length=20)
    with pytest.raises(InputError, match="nor any other fits"):
        prompts(rows, max_length=17)


def test_each_epoch_draws_every_row_once_in_its_own_order(prompts):
    found = prompts([{"prompt": str(number)} for number in range(12)], max_rows=10)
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


def test_hub_splits_are_chosen_by_role_or_by_name(tmp_path, monkeypatch):
    import datasets

    for split in ("train", "test"):
        write_rows(tmp_path / f"{split}.jsonl", [{"question": split}])
    stored = datasets.load_dataset(str(tmp_path), cache_dir=tmp_path / "cache")
    monkeypatch.setattr(datasets, "load_dataset", lambda *asked: {("org/set", "main"): stored}[asked])
    assert list(open_table(DataSource(name="org/set", subset="main"), held_out=False)) == [{"question": "train"}]
    assert list(open_table(DataSource(name="org/set", subset="main"), held_out=True)) == [{"question": "test"}]
    with pytest.raises(InputError, match="no split dev, only train, test"):
        open_table(DataSource(name="org/set", subset="main", split="dev"), held_out=True)
