"""The policy over HTTP, called with the official client: by outsiders, and by agents that are trained."""

import threading
import time
from functools import partial

import httpx
import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from pawl.components.config.episodes import EndpointSettings
from pawl.components.core.home import credential_file
from pawl.components.errors import InputError, PawlError
from pawl.components.losses.base import sum_counts
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.packing.microbatches import Packing, pack_samples
from pawl.components.records import Sampling
from pawl.components.rollout.generation import Rollouts
from pawl.components.runs.backends import build_trainer
from pawl.components.serving.access import endpoint_note
from tests.reference import plain_logprobs
from tests.runs import free_port
from tests.tiny import save_tiny_model, write_rows
from tests.tool_model import LESSONS, staged

AGENT = {"type": "agent", "function": "OWN:run"}
TOOLS = [{"type": "function", "function": {"name": "double", "parameters": {"properties": {"x": {"type": "integer"}}}}}]
WITH_IDS = {"logprobs": True, "top_logprobs": 0, "extra_body": {"return_tokens_as_token_ids": True}}


def ask(text):
    return [{"role": "user", "content": text}]


def open_recipe(model, folder, port):
    return {
        "model": {"name": str(model), "precision": "float32", "max_length": 96},
        "data": {"train": str(write_rows(folder / "rows.jsonl", [{"prompt": "a", "answer": "1"}]))},
        "environment": {"type": "math"},
        "rollout": {"max_new_tokens": 40, "temperature": 0.3, "endpoint": {"port": port, "max_request_mb": 1}},
    }


@pytest.fixture(scope="module")
def client(tool_model, tmp_path_factory):
    def serve():
        while not stopping.is_set():
            rollouts.step(serves=True)

    port, stopping = free_port(), threading.Event()
    with staged(open_recipe(tool_model, tmp_path_factory.mktemp("open"), port)) as stage:
        rollouts, thread = Rollouts(stage.engine, stage.decode, stage.episode_scheduler), threading.Thread(target=serve)
        thread.start()
        key = credential_file("endpoint").read_text()
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=60)
        stopping.set()
        thread.join()


def post(client, path, **options):
    options.setdefault("headers", {"authorization": f"Bearer {client.api_key}"})
    return httpx.post(str(client.base_url.join(path)), trust_env=False, timeout=60, **options)


@torch.no_grad()
def test_a_conversation_goes_on_from_the_ids_that_were_sampled(client, tool_model):
    (model,) = client.models.list()
    messages = ask("one")
    (first,) = client.chat.completions.create(model=model.id, messages=messages, tools=TOOLS, **WITH_IDS).choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name, call.function.arguments) == ("tool_calls", "double", '{"x": 2}')
    sampled = first.message.prompt_token_ids + first.message.generation_token_ids
    assert [x.token for x in first.logprobs.content] == [f"token_id:{x}" for x in first.message.generation_token_ids]

    messages += [first.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "4"}]
    second = client.chat.completions.create(model=model.id, messages=messages, tools=TOOLS, **WITH_IDS)
    reply = second.choices[0].message
    assert reply.content == "got 4" and reply.prompt_token_ids[: len(sampled)] == sampled
    ids = reply.prompt_token_ids + reply.generation_token_ids
    mask = np.arange(len(ids)) >= second.usage.prompt_tokens
    wanted = plain_logprobs(AutoModelForCausalLM.from_pretrained(tool_model), ids, mask, Sampling(0.3))
    np.testing.assert_allclose(reply.generation_log_probs, wanted, atol=1e-4)

    def tokenised(**body):
        return post(client, "/tokenize", json={"messages": messages, "tools": TOOLS} | body).json()

    assert tokenised() == {"tokens": reply.prompt_token_ids, "count": len(reply.prompt_token_ids), "max_model_len": 96}
    del messages[1]["generation_token_ids"]
    assert tokenised()["tokens"][: len(sampled)] != sampled
    assert tokenised(required_prefix_token_ids=sampled)["tokens"] == reply.prompt_token_ids


def test_plain_completions_with_ids_choices_stops_and_streams(client):
    prompt, calls = "<s><|system|>double</s><|user|>two</s><|assistant|>", LESSONS["two"][0]
    ids = post(client, "/tokenize", json={"prompt": prompt}).json()["tokens"]
    assert [x.text for x in client.completions.create(model="", prompt=ids, n=2, seed=1).choices] == [calls] * 2
    assert client.completions.create(model="", prompt=prompt, stop="double").choices[0].text == calls.split("double")[0]
    cut = client.completions.create(model="", prompt=[7] * 95, max_tokens=500, logprobs=0)
    assert cut.usage.completion_tokens == len(cut.choices[0].logprobs.token_logprobs) == 1
    with client.chat.completions.stream(model="", messages=ask("two"), tools=TOOLS) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [call.function.arguments for call in message.tool_calls] == ['{"x": 3}', '{"x": 4}']


def test_a_malformed_call_reaches_the_client_as_text(client):
    (choice,) = client.chat.completions.create(model="", messages=ask("bad"), tools=TOOLS).choices
    assert (choice.message.tool_calls, choice.message.content) == (None, LESSONS["bad"][0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"temperature": 0.9}, "those of training or of validation"),
        ({"top_k": 5}, "top_k"),
        ({"messages": ask("a" * 100)}, "maximum context length is 96"),
        ({"messages": []}, "messages"),
        ({"messages": [7]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}, "text"),
        ({"frequency_penalty": 1}, "not supported"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 2.0}, "max_completion_tokens must"),
        ({"stop": ["a", ""]}, "stop must"),
        ({"messages": None}, "messages must be a list"),
        ({"chat_template_kwargs": [1]}, "chat_template_kwargs must"),
        ({"n": True}, "n must"),
        ({"n": 1000}, "n must"),
        ({"tools": ["double"]}, "tools must"),
        ({"required_prefix_token_ids": [1]}, "assistant"),
        ({"messages": [*ask("a"), {"role": "assistant", "content": "b"}], "required_prefix_token_ids": [999]}, "below"),
    ],
)
def test_a_bad_request_is_a_400_that_says_why(client, body, message):
    response = post(client, "/v1/chat/completions", json={"messages": ask("a")} | body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("/tokenize", {"content": b"{"}, 400),
        ("/tokenize", {"content": b'{"prompt": "\\ud800"}'}, 400),
        ("/tokenize", {"content": b" " * (2**20 + 1)}, 413),
        ("/tokenize", {"json": {"prompt": "a"}, "headers": {}}, 401),
        ("/v1/completions", {"json": {"prompt": "a"}, "headers": {"authorization": "Bearer unused"}}, 401),
        ("/episodes/none/tokenize", {"json": {"prompt": "a"}, "headers": {}}, 401),
        ("/v1/responses", {"json": {}}, 404),
        ("/episodes/none/v1/completions", {"json": {"prompt": "a"}}, 404),
    ],
)
def test_other_refusals(client, path, options, status):
    assert post(client, path, **options).status_code == status


def test_empty_and_overridden_fields_are_not_checked(client):
    unset = {"stop": "", "n": None, "chat_template_kwargs": [], "tool_choice": "none", "tools": 7, "max_tokens": 0}
    response = post(client, "/v1/chat/completions", json={"messages": ask("a"), "max_completion_tokens": 1} | unset)
    assert response.json()["usage"]["completion_tokens"] == 1


def test_the_owner_is_told_where_the_key_is_but_not_the_key(client):
    note = endpoint_note(EndpointSettings())
    assert str(credential_file("endpoint")) in note and client.api_key not in note


def test_a_key_is_needed_beyond_loopback_and_is_then_checked(toy, tmp_path, monkeypatch):
    recipe = open_recipe(toy["model"]["name"], tmp_path, port := free_port())
    monkeypatch.delenv("PAWL_API_KEY", raising=False)
    with (
        pytest.raises(InputError, match=r"needs a key\. Set PAWL_API_KEY"),
        staged(recipe, "rollout.endpoint.host=0.0.0.0"),
    ):
        pass
    monkeypatch.setenv("PAWL_API_KEY", "only-on-loopback")
    with staged(recipe):
        for key, status in (("wrong", 401), ("only-on-loopback", 200)):
            headers = {"authorization": f"Bearer {key}"}
            assert (
                httpx.get(f"http://127.0.0.1:{port}/v1/models", headers=headers, trust_env=False).status_code == status
            )
        with pytest.raises(PawlError, match=f"cannot listen on 127.0.0.1, port {port}"), staged(recipe):
            pass


def test_an_agent_with_tools_gets_a_new_context_only_where_the_template_drops_reasoning(playing, tool_model):
    code = f"""
        import json, openai
        def run(row):
            client, messages = openai.OpenAI(), [{{"role": "user", "content": row["task"]}}]
            while True:
                reply = client.chat.completions.create(model="gpt", messages=messages, tools={TOOLS}, temperature=2)
                messages.append(message := reply.choices[0].message)
                if not message.tool_calls:
                    return {{"length": len(message.content)}}
                for call in message.tool_calls:
                    result = str(2 * json.loads(call.function.arguments)["x"])
                    messages.append({{"role": "tool", "tool_call_id": call.id, "content": result}})
    """
    rows = [{"task": "one"}, {"task": "two"}]
    with staged(playing(code, AGENT, rows, tool_model, max_new_tokens=40, temperature=0.3)) as stage:
        samples = stage.play()
    stage.assert_sampled_as_stored(samples)
    for row, sample in zip(rows, samples[::2], strict=True):
        calls, _, answer = LESSONS[row["task"]]
        assert stage.trained_text(sample) == f"{calls}</s>{answer}</s>"
        assert len(sample.contexts()) == 1 + ("<think>" in calls)
        assert "<think>" not in stage.decode(sample.contexts()[-1].token_ids)
        assert [message["role"] for message in sample.episode.messages].count("user") == 1
        assert sample.grade.components == {"length": len(answer)}


def test_conversations_side_by_side_are_each_trained_in_their_own_context(playing, tmp_path):
    code = """
        import asyncio, openai
        async def run(row, base_url):
            client = openai.AsyncOpenAI(base_url=base_url)

            async def talk(*texts):
                messages = []
                for text in texts:
                    messages.append({"role": "user", "content": text})
                    reply = await client.chat.completions.create(model="", messages=messages)
                    messages.append({"role": "assistant", "content": reply.choices[0].message.content})

            await asyncio.gather(talk("a", "b"), talk("c"), client.completions.create(model="", prompt="d"))
            return 1
    """
    model = save_tiny_model(tmp_path / "model")
    with staged(playing(code, AGENT, model=model)) as stage:
        samples = stage.play()
    assert [(len(x.contexts()), x.episode.turns) for x in samples] == [(3, 4)] * 2
    stage.assert_sampled_as_stored(samples)

    trainer, loss = build_trainer(stage.inputs.recipe, stage.inputs.model.files, torch.device("cpu")), LikelihoodLoss()
    tally = trainer.accumulate(
        pack_samples(samples, Packing(20)), loss, sum_counts(loss, samples), Sampling(), ["policy"]
    )
    sampled = np.concatenate([x.columns["sampler_logprobs"][x.loss_mask] for x in samples])
    assert tally.loss == pytest.approx(-sampled.mean(), abs=1e-5)


def test_an_agent_that_runs_on_gets_reward_0_and_one_that_never_asks_has_failed(playing):
    code = """
        import openai
        def run(row):
            while row["prompt"] == "on":
                openai.OpenAI().completions.create(model="", prompt="a")
            return 1
    """
    with staged(playing(code, AGENT, [{"prompt": "on"}, {"prompt": "off"}]), "rollout.episodes.max_turns=2") as stage:
        endless, silent = stage.play()[::2]
    assert (endless.episode.turns, endless.finish_reason, endless.grade.reward, endless.grade.error) == (
        2,
        "length",
        0,
        None,
    )
    assert "without a call of the policy" in silent.grade.error and not silent.num_trained


def test_an_agent_that_recovers_from_a_refusal_can_still_fail(playing):
    code = """
        import contextlib, openai
        def run(row):
            ask = openai.OpenAI().completions.create
            with contextlib.suppress(openai.BadRequestError):
                ask(model="", prompt="a" * 600)
            ask(model="", prompt="a")
            raise OSError("the database is down")
    """
    with staged(playing(code, AGENT), "rollout.episodes.retries=0") as stage:
        assert all("the database is down" in sample.grade.error for sample in stage.play())


def test_a_reply_that_the_agent_did_not_wait_for_is_not_trained(playing, monkeypatch):
    code = """
        import contextlib, openai
        def run(row):
            ask = openai.OpenAI(max_retries=0).completions.create
            with contextlib.suppress(openai.APITimeoutError):
                ask(model="", prompt="a", timeout=0.3)
            ask(model="", prompt="b")
            return 1
    """
    with staged(playing(code, AGENT, max_new_tokens=1)) as stage:
        step = stage.engine.step
        monkeypatch.setattr(stage.engine, "step", lambda: time.sleep(1.5 * stage.engine.is_busy) or step())
        assert [(x.episode.turns, stage.decode(x.token_ids[:-1])) for x in stage.play()] == [(1, "<s>b")] * 2


def test_reasoning_is_set_apart_on_request_and_a_ban_must_be_the_recipe_s(client):
    call = partial(client.chat.completions.create, model="any", messages=ask("one"), tools=TOOLS)
    whole = call(extra_body={"separate_reasoning": True}).choices[0].message
    cut = call(extra_body={"separate_reasoning": True}, max_tokens=2).choices[0].message
    assert (whole.reasoning_content, whole.content, len(whole.tool_calls)) == ("hm", None, 1)
    assert (cut.reasoning_content, cut.content) == ("h", "")
    with pytest.raises(openai.BadRequestError, match="bad_words may hold only"):
        call(extra_body={"bad_words": ["a"]})


def test_a_banned_token_is_never_sampled_and_the_rest_are_renormalised(tool_model, tmp_path):
    recipe = open_recipe(tool_model, tmp_path, free_port())
    settings = "rollout.temperature=5", "rollout.max_new_tokens=4", "rollout.samples_per_prompt=16"
    with staged(recipe, *settings, "rollout.banned_tokens=['</s>', '<call>', '<think>']") as stage:
        samples, banned = stage.play(), list(stage.inputs.rollout_spec().sampling.banned_ids)
    module = AutoModelForCausalLM.from_pretrained(tool_model)
    for sample in samples:
        ids = torch.tensor(sample.token_ids).long()
        logits = module(ids[None, :-1]).logits[0].detach().index_fill(1, torch.tensor(banned), -torch.inf) / 5
        wanted = logits.log_softmax(-1).gather(1, ids[1:, None])[sample.loss_mask[1:], 0]
        np.testing.assert_allclose(sample.columns["sampler_logprobs"][sample.loss_mask], wanted, atol=2e-4)
    with pytest.raises(InputError, match="banned_tokens: 'ab' is 2 of"), staged(recipe, "rollout.banned_tokens=[ab]"):
        pass
