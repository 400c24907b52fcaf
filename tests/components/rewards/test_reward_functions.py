"""Reward functions in Pawl's, TRL's and verl's forms: what they are given, and how their results are read."""

import textwrap

import numpy as np
import pytest

from pawl.components.config.section import as_mapping
from pawl.components.errors import InputError
from pawl.components.records import WEIGHT_VERSION, Group, Prompt, Sample
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.functions.reward import PythonReward
from pawl.components.rewards.grader import Grader
from pawl.components.rewards.identity import reward_key
from pawl.components.runs.inputs import open_inputs
from pawl.pipelines.commands.score import score
from tests.tiny import tiny_tokenizer, write_rows

ROW = {"prompt": "q", "answer": "7", "city": "oslo", "task": "sum"}
CHAT = ROW | {"prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]}
VERL = {"prompt": CHAT["prompt"], "data_source": "d", "reward_model": {"ground_truth": [7]}, "extra_info": {"n": 1}}


@pytest.fixture
def recipe_of(recipe_with, tmp_path):
    def build(code, *overrides):
        (tmp_path / "own.py").write_text(textwrap.dedent(code))
        return recipe_with(f"environment.function={tmp_path}/own.py:f", *overrides)

    return build


@pytest.fixture
def grade(recipe_of):
    def grade(code, row=ROW, *overrides):
        recipe = recipe_of(code, *overrides)
        attempt = Attempt("q", "7", row, raw_completion="7</s>", completion_ids=[9, 2], finish_reason="length")
        return PythonReward(recipe, recipe.environment).grade([attempt])[0]

    return grade


@pytest.mark.parametrize(
    ("parameters", "row", "check"),
    [
        ("p, c, r", ROW, f"(p, c, r) == ('q', '7', {ROW})"),
        ("question, answer, example", ROW, "(question, answer, example['city']) == ('q', '7', 'oslo')"),
        ("prompt, completion, task", ROW, "task['task'] == 'sum'"),
        ("prompt, completion, puzzle", ROW, "puzzle['city'] == 'oslo'"),
        ("prompt, completion, row, city='rome', **more", ROW, "(city, more) == ('rome', {})"),
        ("*args, **more", ROW, "args[:2] == ('q', '7') and len(args) == 3 and not more"),
        ("prompt, completion, answer", ROW, "answer == completion"),
        ("prompt, completion, city", ROW, "city == 'oslo'"),
        ("row, completion, prompt", ROW, "(prompt, completion, row['city']) == ('q', '7', 'oslo')"),
        ("completion, answer, **more", ROW, "(completion, answer, more['city']) == ('7', '7', 'oslo')"),
        (
            "p, c, row, raw_completion, completion_ids",
            ROW,
            "(c, raw_completion, completion_ids) == ('7', '7</s>', [9, 2])",
        ),
        ("completion, *, finish_reason", ROW, "finish_reason == 'length'"),
        (
            "data_source, solution_str, ground_truth, extra_info=None",
            VERL,
            "(data_source, solution_str, ground_truth, extra_info) == ('d', '7', [7], {'n': 1})",
        ),
        ("solution_str, ground_truth, city='rome'", ROW, "(solution_str, ground_truth, city) == ('7', '7', 'rome')"),
        ("solution_str, **more", VERL, "more.keys() == {'data_source', 'ground_truth', 'extra_info'}"),
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_of_one_sample_gets_what_it_names(grade, kind, parameters, row, check):
    result = grade(f"{kind} f({parameters}): return {check}", row)
    assert (result.reward, result.error) == (1, None)


@pytest.mark.parametrize(
    ("parameters", "row", "check"),
    [
        ("prompts, completions, rows", CHAT, f"(prompts, completions, rows) == (['q'], ['7'], [{CHAT}])"),
        ("a, completions, b", CHAT, "(a, completions, b[0]['city']) == (['q'], ['7'], 'oslo')"),
        ("completions, **kw", ROW, "(completions, kw['prompts'], kw['answer']) == (['7'], ['q'], ['7'])"),
        ("prompts, completions, answer=None, **kw", ROW, "completions == answer == ['7']"),
        ("prompts, completions, task, **kw", ROW, "task == ['sum'] and 'task' not in kw and 'prompt' not in kw"),
        ("completions, ground_truth, **kw", {"prompt": "q", "ground_truth": 3}, "ground_truth == [3]"),
        ("completions, scale=2, **kw", ROW, "scale == 2"),
        ("completion_ids, **kw", ROW, "completion_ids == [[9, 2]] and kw['finish_reasons'] == ['length']"),
        (
            "prompts, completions, **kw",
            CHAT,
            f"(prompts, completions) == ([{CHAT['prompt']}], [[dict(role='assistant', content='7')]])",
        ),
        (
            "data_sources, solution_strs, ground_truths, extra_infos",
            VERL,
            "(data_sources, solution_strs, ground_truths, extra_infos) == (['d'], ['7'], [[7]], [{'n': 1}])",
        ),
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_of_lists_gets_what_it_names(grade, kind, parameters, row, check):
    result = grade(f"{kind} f({parameters}): return [{check}]", row)
    assert (result.reward, result.error) == (1, None)


def test_the_ground_truth_is_the_column_of_that_name(grade):
    code, both = "def f(solution_str, ground_truth): return ground_truth", {"answer": 1, "ground_truth": 2}
    assert grade(code, both).reward == 2
    with pytest.raises(ValueError, match="Name one column ground_truth"):
        grade(code, {"answer": 1, "final_answer": 2})


def test_results_are_read_by_the_functions_own_convention(grade):
    verl = grade("def f(solution_str): return {'score': -1, 'acc': True, 'size': 7, 'pred': '7', 'none': None}")
    assert (verl.reward, verl.components, verl.logged, verl.remarks) == (-1, {}, {"acc": 1, "size": 7}, {"pred": "7"})
    assert grade("def f(solution_str): return {'score': 1, 'acc': 1}").reward == 1
    assert '"score"' in grade("def f(solution_str): return {'acc': 1}").error
    assert grade("def f(p, c, row): return {'score': 1, 'form': 0.5, }").reward == 1.5
    assert grade("def f(p, c, row): return {'right': 1, 'form': None}").components == {"right": 1}
    assert "returned None" in grade("def f(p, c, row): pass").error
    declined = grade("def f(completions, **kw): return [None]")
    assert (declined.applies, declined.error) == (False, None)


def test_a_list_of_functions_is_a_weighted_sum_of_those_that_apply(grade):
    code = """
        def right(completions, log_metric, **kw): log_metric("seen", 4); return [1]
        def coding(completions, **kw): return [None]
        def size(completion, unit): return len(completion) * unit
        f = [right, coding, size]
    """
    result = grade(code, ROW, "environment.weights=[2, 1, 0]", "environment.options={unit: 5}")
    assert (result.reward, result.components, result.logged) == (2, {"right": 2}, {"seen": 4, "size": 5})


@pytest.mark.parametrize(
    ("code", "overrides", "message"),
    [
        ("def f(a, b): pass", [], "No parameter of .* is the completion"),
        ("def f(predict_str, ground_truth, boxed=True): pass", [], "is the completion"),
        ("def f(data_source, text, ground_truth, extra_info): pass", [], "is the completion"),
        ("def f(p, c, row): pass", ["environment.options={unit: 1}"], "options.unit"),
        ("f = [lambda p, c, row: 1]", ["environment.weights=[1, 2]"], "each of its 1 functions"),
    ],
)
def test_what_cannot_be_bound_is_refused(grade, code, overrides, message):
    with pytest.raises(InputError, match=message):
        grade(code, ROW, *overrides)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("prompts, completions, anser, **kw", "line 1: .* takes 'anser'"),
        ("solution_str, ground_truth", "line 2: .*ground_truth"),
    ],
)
def test_rows_that_lack_an_argument_are_refused_before_training(recipe_of, tmp_path, parameters, message):
    rows = write_rows(tmp_path / "rows.jsonl", [ROW | {"completion": "7"}, {"prompt": "q", "completion": "7"}])
    recipe = recipe_of(f"def f({parameters}): pass", f"data.train={rows}")
    with pytest.raises(InputError, match=f"rows.jsonl, {message}"):
        score(as_mapping(recipe), rows)
    with pytest.raises(InputError, match=f"rows.jsonl, {message}"):
        open_inputs(recipe)


def test_a_reward_sees_a_samples_tokens_and_the_step(recipe_of):
    code = """
        def f(raw_completions, completions, completion_ids, finish_reasons, trainer_state, **kw):
            seen = raw_completions, completions, completion_ids, finish_reasons, trainer_state.global_step
            return [seen == (["<|user|>a"], ["a"], [[3, 6]], ["length"], 4)]
    """
    ids = np.array([1, 3, 6])
    sample = Sample("0-0", 0, ids, ids > 1, {WEIGHT_VERSION: np.array([0, 4, 4])}, (), "a", "length")
    with Grader(recipe_of(code), tiny_tokenizer()) as grader:
        assert grader.annotate([Group(Prompt(0, 0, "q", ROW, (1,)), (sample,))])["0-0"].grade.reward == 1


def test_pawl_score_reads_a_completion_as_if_it_were_sampled(recipe_of, tmp_path):
    code = """
        def f(completions, answer_parts, completion_ids, log_extra, **kw):
            log_extra("tokens", [len(ids) for ids in completion_ids])
            return [len(text) or None for text in answer_parts]
    """
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}<|assistant|>[THINK]")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    recipe = recipe_of(code, f"model.chat_template={tmp_path}/chat.jinja", f"model.tokenizer={tmp_path}/tokenizer")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "completion": x} for x in ("ab", "a[/THINK]bc</s>")])
    scored = score(as_mapping(recipe), rows)
    assert [(x["reward"], x["logged"]) for x in scored] == [(None, {"tokens": 2}), (2, {"tokens": 5})]


def test_only_settings_that_change_a_reward_change_its_identity(recipe_of):
    def key(*overrides):
        return reward_key(recipe_of("", *overrides), None)

    assert key() == key("environment.on_error=exclude") == key("environment.correct=acc")
    assert len({key(), key("environment.options={unit: 1}"), key("environment.weights=[2]")}) == 3
