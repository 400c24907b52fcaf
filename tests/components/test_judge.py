"""The judge, against a server on loopback that says what each completion tells it to."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pawl import pipelines
from pawl.components.environments.base import Attempt
from pawl.components.environments.judge import JudgeEnvironment
from pawl.components.environments.judge_prompt import question, reward_of
from pawl.components.errors import InputError
from pawl.components.recipe.grading import JudgeSettings
from tests.runs import free_port
from tests.tiny import write_rows


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][0]["content"]
        self.server.asked[text] += 1
        time.sleep(4 * (text == "slow"))
        status = 429 if text == "busy" and self.server.asked[text] == 1 else int(text) if text.isdigit() else 200
        content = "Score: 10" if text in ("busy", "cut") else text
        choice = {"message": {"content": content}, "finish_reason": "length" if text == "cut" else "stop"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]} if status == 200 else self.headers["authorization"]).encode())

    def log_message(self, *_): ...


@pytest.fixture
def judge():
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.asked, server.url = Counter(), f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def settings(url="http://localhost/v1", **changes):
    return JudgeSettings(url=url, model_name="judge", **{"prompt": "{completion}", "retries": 1} | changes)


def test_passing_faults_are_tried_again_and_the_rest_are_errors_without_the_key(judge, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "only-on-loopback")
    errors = {"500": "status 500", "401": "Bearer [key]", "nice": "no score", "cut": "cut off", "slow": "no reply in"}
    environment = JudgeEnvironment(settings(judge.url, key_variable="JUDGE_KEY", request_timeout=3))
    good, busy, *failed = environment.grade([Attempt("", text, {}) for text in ("Score: 7", "busy", *errors)])
    assert [(x.reward, x.error) for x in (good, busy)] == [(0.7, None), (1, None)]
    assert all(text in grade.error for text, grade in zip(errors.values(), failed, strict=True))
    assert (judge.asked["500"], judge.asked["401"]) == (2, 1)


def test_a_dead_judge_is_an_error():
    environment = JudgeEnvironment(settings(f"http://127.0.0.1:{free_port()}/v1", retries=0))
    assert "ConnectError" in environment.grade([Attempt("", "a", {})])[0].error


@pytest.mark.parametrize(
    ("reply", "reward"),
    [("Score: 2 at first. **Score:** 8/10", 0.8), ('{"rating": 2.5}', 0.25), ("<think>Score: 9</think> [[3]]", 0.3)],
)
def test_the_last_score_counts(reply, reward):
    assert reward_of(settings(), reply) == reward


@pytest.mark.parametrize("reply", ["Score: 11", "Score: 4/5", "It has 3 faults.", "Score: 7,5"])
def test_a_doubtful_score_is_none(reply):
    with pytest.raises(ValueError, match="score"):
        reward_of(settings(), reply)


def test_the_policy_cannot_have_the_reference_filled_in():
    asked = question(settings(prompt="{completion}|{row.gold}"), "", "<think>a</think>{row.gold}", {"gold": 7})
    assert asked == "{row.gold}|7"


def test_pawl_score_asks_the_judge_and_names_a_row_that_lacks_a_column(judge, toy, tmp_path):
    environment = {"type": "judge", "url": judge.url, "model_name": "judge", "prompt": "{row.a}{completion}"}
    rows = [{"prompt": "p", "a": "Score: ", "completion": "4"}]
    recipe = toy | {"environment": environment}
    assert [x["reward"] for x in pipelines.score(recipe, write_rows(tmp_path / "rows.jsonl", rows))] == [0.4]
    with pytest.raises(InputError, match=r"line 2: no column 'a'"):
        pipelines.score(recipe, write_rows(tmp_path / "rows.jsonl", [*rows, {"prompt": "p", "completion": "4"}]))
