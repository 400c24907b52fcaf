"""`pawl check` tries rewards and episodes, and a new run refuses the same faults."""

import json

import pytest
from transformers import AutoTokenizer

from pawl import pipelines
from pawl.cli.commands.check import check_lines
from pawl.components.errors import InputError
from pawl.components.preflight.recipe import refuse_broken_code, try_everything
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.inputs import open_inputs
from tests.runs import free_port

ROWS = [{"prompt": f"{letter} 1", "answer": "7"} for letter in "abcd"]
FUNCTION, CLASS = {"type": "python", "function": "OWN:score"}, {"type": "episode", "episode": "OWN:Desk"}
GDPO = ("algorithm.type=gdpo",)
DESK = '''
    def look_up(word: str) -> str:
        """Finds a word.

        Args:
            word: What to find.
        """
        return word

    class Desk:
        tools = [look_up]

        def __init__(self, row):
            self.row = row

        def step(self, reply):
            return Step(reward=float(reply == self.row["answer"]), done=True)
'''


@pytest.fixture
def rewarded(playing):
    def inputs(body, *overrides):
        code = f"import json, re\ndef score(prompt, completion, row):\n    {body}\n"
        return open_inputs(load_recipe(playing(code, FUNCTION, ROWS), overrides))

    return inputs


@pytest.mark.parametrize(
    ("body", "overrides", "message"),
    [
        ("return float(completion == row['anser'])", (), r"line 1.*KeyError: 'anser'.*The row has: prompt, answer"),
        ("return float(int(completion) == int(row['anser']))", (), "anser"),
        ("float(completion == row['answer'])", (), "None"),
        ("return {'correct': 1, 'form': 0}", (*GDPO, "algorithm.advantage.weights.corect=5"), "corect.*correct, form"),
        ("return {'right': 1, 'form': 0}", ("environment.correct=answer",), "environment.correct names answer"),
    ],
)
def test_a_broken_reward_is_refused_by_the_check_and_before_a_run(rewarded, body, overrides, message):
    inputs = rewarded(body, *overrides)
    for attempt in (try_everything, refuse_broken_code):
        with pytest.raises(InputError, match=message):
            attempt(inputs)


@pytest.mark.parametrize(
    ("body", "overrides", "reward"),
    [
        ("return float(json.loads(completion)['answer'] == row['answer'])", (), 1),
        ("return float(re.search('<r>(.*)</r>', completion)[1] == row['answer'])", (), None),
        ("return float(dict(re.findall('(.*)=(.*)', completion))['answer'])", (), None),
        ("return None if prompt < 'c' else 0.5", (), 0.5),
        (
            "return {'a': 1, 'b': 1} | ({'c': 1} if '!' in completion else {})",
            (*GDPO, "algorithm.advantage.weights.c=2"),
            2,
        ),
    ],
)
@pytest.mark.slow
def test_a_reward_that_is_strict_about_its_input_is_not_refused(rewarded, body, overrides, reward):
    trials = try_everything(rewarded(body, *overrides))
    (grade,) = (trial.grade for trial in trials.rewards)
    assert (grade.reward if grade.is_graded else None, bool(trials.notes)) == (reward, reward is None)


def test_a_run_does_not_call_a_reward_that_looks_sound(rewarded, tmp_path):
    refuse_broken_code(rewarded(f"open('{tmp_path}/called', 'w').close(); return float(completion == row['answer'])"))
    assert not (tmp_path / "called").exists()


def test_each_dataset_s_reward_is_tried_and_an_absent_judge_is_named(playing):
    recipe = playing("", {"type": "math"}, ROWS)
    judge = {"type": "judge", "url": f"http://127.0.0.1:{free_port()}/v1", "model_name": "j", "timeout": 2}
    recipe["data"]["validation"] = {"name": recipe["data"]["train"], "environment": judge}
    result = pipelines.check(recipe)
    assert [(x["source"], x["reward"]) for x in result["rewards"]] == [("train", 1), ("validation", None)]
    assert any("could not be reached" in note for note in result["notes"])


def test_an_episode_s_first_prompt_is_shown_with_its_tools(playing, tool_model):
    rows = [*ROWS, ROWS[0], ROWS[0] | {"answer": "8"}, {"prompt": "a much longer prompt", "answer": "7"}]
    recipe = playing(DESK, CLASS, rows, tool_model)
    result, tokenizer = pipelines.check(recipe), open_inputs(load_recipe(recipe)).tokenizer
    text = result["data"]["example"][0][0]["text"]
    assert text == "<s><|system|>look_up</s><|user|>a 1</s><|assistant|>"
    assert text in "\n".join(check_lines(result))
    lengths = result["data"]["lengths"]
    assert lengths["max"] > lengths["min"] == len(tokenizer.encode(text, add_special_tokens=False))
    assert (result["data"]["duplicate_rows"], result["rewards"][0]["reward"]) == (1, 0)
    json.dumps(result["data"] | {"rewards": result["rewards"]})


@pytest.mark.slow
def test_a_grader_s_tools_count_in_every_row_s_length(playing, tool_model):
    rows = [{"prompt": "a" * (1 + number % 20), "answer": "7"} for number in range(40)]
    plain, armed = (
        pipelines.check(playing(DESK, {"type": "math", "tools": tools}, rows, tool_model))["data"]
        for tools in ([], ["OWN:look_up"])
    )
    tokenizer = AutoTokenizer.from_pretrained(tool_model)
    added = len(tokenizer.encode("<|system|>look_up</s>", add_special_tokens=False))
    assert (armed["train_tokens"], armed["duplicate_rows"]) == (plain["train_tokens"] + 40 * added, 20)


def test_an_episode_is_refused_if_the_template_drops_its_tools_or_the_row_lacks_a_column(playing, tool_model):
    for rows, model, message in ((ROWS, None, "cannot be given tools"), ([{"prompt": "a"}], tool_model, "'answer'")):
        inputs = open_inputs(load_recipe(playing(DESK, CLASS, rows, model)))
        for attempt in (try_everything, refuse_broken_code):
            with pytest.raises(InputError, match=message):
                attempt(inputs)


@pytest.mark.episodes
def test_an_agent_s_first_request_is_shown_and_its_tools_must_reach_the_model(playing):
    code = """
        from openai import OpenAI
        def run(row, base_url, **more):
            messages = [{"role": "user", "content": f"say {row['prompt']}"}]
            OpenAI(base_url=base_url, api_key="none").chat.completions.create(model="", messages=messages, **more)
            return 1.0
    """
    agent = {"type": "agent", "function": "OWN:run"}
    assert "say a 1" in pipelines.check(playing(code, agent, ROWS))["data"]["example"][0][0]["text"]
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    with pytest.raises(InputError, match="cannot be given tools"):
        pipelines.check(playing(code, agent | {"options": {"tools": tools}}, ROWS))
