"""`pawl chat`, on copies of released runs that have neither their rows nor their rewards."""

import io
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.core.home import credential_file
from pawl.components.errors import InputError
from pawl.components.rows.messages import say
from tests.reference import plain_reply
from tests.runs import PAWL, eventually, free_port
from tests.stored_runs import copy_run
from tests.tiny import CHAT_TEMPLATE, SPECIAL, save_tiny_model, tiny_module

TOKENS = 12  # As many as `plain_reply` writes.


def run_with(name, folder, **sections):
    """Return a copy of a released run whose recipe has these changes, and the override that finds its base model."""
    run_dir, _ = copy_run(name, folder)
    for file in [*folder.glob("inputs/*.py"), *folder.glob("inputs/*.jsonl")]:
        file.unlink()
    recipe = yaml.safe_load((run_dir / "recipe.yaml").read_text())
    for section, changes in sections.items():
        recipe[section] |= changes
    (run_dir / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return run_dir, f"model.name={folder}/inputs/model"


def load(source, *overrides, **options):
    return pipelines.chat(source, "model.precision=float32", {"rollout.max_new_tokens": TOKENS}, *overrides, **options)


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("sharp"))


@pytest.fixture
def piped(monkeypatch, capsys):
    def run(lines, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines), "utf-8"))
        status = main(["chat", *map(str, arguments), "model.precision=float32", f"--max-new-tokens={TOKENS}"])
        return status, *capsys.readouterr()

    return run


def test_a_run_and_its_base_are_prompted_as_in_training_each_with_its_own_history(tmp_path):
    prompts = {"system_prompt": "be brief", "prompt_template": "q {prompt} a"}
    kwargs = {"enable_thinking": False}
    run_dir, moved = run_with("ppo", tmp_path, data=prompts, model={"chat_template_kwargs": kwargs})
    session = load(run_dir, moved, against="base")
    first, second = session.ask("a 1"), session.ask("b 7")
    for dialogue, folder in zip(session.dialogues, (run_dir / "model", tmp_path / "inputs/model"), strict=True):
        opening = [say("system", "be brief"), say("user", "q a 1 a")]
        assert first[dialogue.name] == plain_reply(folder, opening, **kwargs)
        history = [opening[0], say("user", "a 1"), say("assistant", first[dialogue.name]), say("user", "q b 7 a")]
        assert second[dialogue.name] == plain_reply(folder, history, **kwargs)
        dialogue.reset()
        prompt = AutoTokenizer.from_pretrained(folder).decode(dialogue.request("a 1").prompt_ids)
        assert prompt == "<s><|system|>be brief</s><|user|>q a 1 a</s><|assistant|>now "
    assert list(first) == [str(run_dir), "base"]


def logprobs(session):
    (dialogue,) = session.dialogues
    return dialogue.model.engine.generate([dialogue.request("a 1")])[0].logprobs.tolist()


@pytest.mark.workflow
def test_each_form_of_a_lora_run_is_the_same_model(tmp_path):
    run_dir, moved = run_with("dpo-lora", tmp_path)
    base, warm = tmp_path / "inputs/model", "validation.temperature=1"
    merged = pytest.approx(
        logprobs(load(shutil.copytree(run_dir / "model", tmp_path / "merged"), warm, "seed=0")), abs=1e-5
    )
    adapter = shutil.copytree(run_dir / "adapter", tmp_path / "elsewhere/adapter")
    assert logprobs(load(run_dir, warm, "seed=0")) == merged != logprobs(load(base, warm))
    assert logprobs(load(run_dir / "checkpoints/step-000002", moved, warm, "seed=0")) != merged
    shutil.rmtree(run_dir / "model")  # As in a run that is still training.
    for source in (run_dir, run_dir / "adapter", adapter):
        assert logprobs(load(source, moved, warm, "seed=0")) == merged
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    assert load(adapter, moved).ask("a 1") == {str(adapter): plain_reply(base, [say("user", "a 1")], plain)}
    with pytest.raises(InputError, match=r"Say where it is, with model\.name"):
        load(adapter)


@pytest.mark.workflow
def test_an_adapter_brings_the_tokens_that_it_added(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    torch.manual_seed(0)
    module, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<plan>"])
    module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    rows = {name: [len(tokenizer) - 1] for name in ("embed_tokens", "lm_head")}
    plain = get_peft_model(module, LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=rows)).eval()
    for tensor in (x for x in plain.parameters() if x.requires_grad):
        tensor.detach().add_(0.2 * torch.randn_like(tensor))
    plain.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(adapter)
    assert load(adapter, against="base").ask("a <plan>") == {
        str(adapter): plain_reply(adapter, [say("user", "a <plan>")], plain),
        "base": plain_reply(base, [say("user", "a <plan>")]),
    }


@pytest.mark.families
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next", "lfm2"])
def test_later_turns_are_right_whatever_the_model_caches(tmp_path, family):
    session, history = load(save_tiny_model(tmp_path, family)), []
    for text in ("a 1", "b 7", "c"):
        expected = plain_reply(tmp_path, [*history, say("user", text)])
        assert session.ask(text) == {str(tmp_path): expected}
        history += [say("user", text), say("assistant", expected)]


def test_a_killed_run_gives_its_newest_checkpoint_and_is_not_touched(tmp_path):
    run_dir, moved = run_with("grpo-killed", tmp_path)
    before = {path: path.stat().st_mtime_ns for path in run_dir.rglob("*")}
    step = pipelines.export(run_dir, tmp_path / "out", moved)["step"]
    session = load(run_dir, moved)
    assert session.ask("a 1") == {str(run_dir): plain_reply(tmp_path / "out", [say("user", "a 1")])}
    assert session.notes == [f"{run_dir} has the weights of step {step}."]
    (plain,) = load(run_dir, moved, "model.chat_template=none").dialogues
    assert plain.model.renderer.tokenizer.decode(plain.request("a 1").prompt_ids) == "<s>a 1"
    assert before == {path: path.stat().st_mtime_ns for path in run_dir.rglob("*")}


def test_a_reply_comes_in_pieces_and_one_that_is_ended_stays_as_far_as_it_got(sharp):
    (dialogue,) = load(sharp).dialogues
    whole, pieces = plain_reply(sharp, [say("user", "a 1")]), dialogue.stream("a 1")
    start = next(pieces) + next(pieces)
    pieces.close()
    assert whole.startswith(start) and len(start) < len(whole)
    assert (dialogue.ending, dialogue.messages) == ("interrupted", [say("user", "a 1"), say("assistant", start)])
    expected = plain_reply(sharp, [*dialogue.messages, say("user", "b")])
    assert "".join(dialogue.stream("b")) == expected


def test_piped_lines_are_turns_until_a_reset(sharp, piped):
    status, out, _ = piped(b"a 1\r\n\nb\\\nc\n/reset\nb\\\nc\n/exit\nnever\n", sharp, "--system", "be brief")
    history = [say("system", "be brief"), say("user", "a 1")]
    first = plain_reply(sharp, history)
    second = plain_reply(sharp, [*history, say("assistant", first), say("user", "b\nc")])
    afresh = plain_reply(sharp, [history[0], say("user", "b\nc")])
    assert (status, out) == (0, f"{first}\n{second}\n{afresh}\n") and second != afresh


def test_a_message_that_cannot_be_sent_is_refused_and_the_chat_goes_on(sharp, piped):
    lines = b"a 1\n" + b"b" * 25 + b"\n/reset\n" + b"c" * 200_000 + b"\n\xff\na 1\n"
    status, out, err = piped(lines, sharp, "model.max_length=30")
    assert (status, out) == (2, 2 * (plain_reply(sharp, [say("user", "a 1")]) + "\n"))
    assert f"the conversation would outgrow the context of {sharp}, 30 tokens. It was not sent. /reset" in err
    assert all(text in err for text in ("This message would outgrow", "not UTF-8", "3 of the messages got no reply"))


def test_characters_of_several_tokens_arrive_whole_and_control_characters_are_spelled_out(tmp_path, piped):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    marks = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, **marks)
    chain = tokenizer.encode("<|assistant|>é\x1b[2J\r\x9b€</s>")
    module = tiny_module(vocab_size=len(tokens)).requires_grad_(False)
    for name, weight in module.named_parameters():  # Each token of the chain then predicts the next.
        weight.fill_("norm" in name)
    module.model.embed_tokens.weight[chain[:-1]] = module.lm_head.weight[chain[1:]] = torch.eye(32)[: len(chain) - 1]
    module.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert piped(b"a\n", tmp_path)[:2] == (0, "é\\x1b[2J\\r\\x9b€\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{model} --against base", "has no base"),
        ("{model} --against {model}", "the source itself"),
        ("{model} --against ./absent", "./absent is not a folder"),
        ("{model} train.steps=3", "train.steps: a chat has no use for this key"),
        ("{model} --port 8001", "for --serve"),
        ("{model} --serve rollout.endpoint.host=0.0.0.0", "needs a key"),
        ("{model} --temperature -1", "validation.temperature"),
        ("{model} rollout.top_p=0.5", "need a --temperature"),
        ("{model} data.prompt_template=hello", "lacks {prompt}"),
        ("{tmp}", "is no run, checkpoint, model or adapter"),
        ("{tmp}/ppo model.lora.base=nf4", "as it was trained"),
        ("{tmp}/ppo/recipe.yaml", "is a recipe"),
        ("{tmp}/ppo/checkpoints/step-000099", "no checkpoint of step 99"),
    ],
)
def test_bad_input_is_named(sharp, tmp_path, piped, monkeypatch, arguments, message):
    monkeypatch.delenv("PAWL_API_KEY", raising=False)
    if "ppo" in arguments:
        copy_run("ppo", tmp_path)
    status, _, err = piped(b"", *arguments.format(model=sharp, tmp=tmp_path).split())
    assert status == 2 and message in err


@contextmanager
def serving(session):
    stop, notes = threading.Event(), []
    with ThreadPoolExecutor(1) as thread:
        served = thread.submit(session.serve, notes.append, stop)
        try:
            eventually(lambda: notes or served.done())
            url, key = f"http://127.0.0.1:{session.endpoint.port}/v1", credential_file("endpoint").read_text()
            assert url in notes[0] and key not in notes[0]
            yield openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60)
        finally:
            stop.set()
            served.result()


@pytest.mark.workflow
def test_both_models_are_served_by_name_and_only_with_the_key(sharp, tmp_path, monkeypatch):
    monkeypatch.delenv("PAWL_API_KEY", raising=False)
    run_dir, _ = run_with("ppo", tmp_path, data={"system_prompt": "be brief", "prompt_template": "q {prompt}"})
    framed = [say("system", "be brief"), say("user", "q a 1")]
    expected = {str(run_dir): plain_reply(run_dir / "model", framed), str(sharp): plain_reply(sharp, framed)}
    with serving(load(run_dir, f"rollout.endpoint.port={free_port()}", against=sharp)) as client:

        def ask(model, client=client, **options):
            return client.chat.completions.create(model=model, messages=[say("user", "a 1")], **options)

        assert {x.id: ask(x.id).choices[0].message.content for x in client.models.list()} == expected
        assert len(set(expected.values())) == 2
        assert "".join(x.choices[0].delta.content for x in ask(str(sharp), stream=True)) == expected[str(sharp)]
        warm, again = ([x.message.content for x in ask(str(sharp), temperature=0.7, n=3, seed=1).choices] for _ in "12")
        assert warm == again and len(set(warm)) == 3
        with pytest.raises(openai.NotFoundError, match="The models are"):
            ask("other")
        with pytest.raises(openai.BadRequestError, match="temperature must be a number from 0 up"):
            ask(str(sharp), temperature=-1)
        with pytest.raises(openai.AuthenticationError):
            ask(str(sharp), client.with_options(api_key="wrong"))


def test_a_cancelled_request_leaves_the_others_as_they_were(sharp):
    (dialogue,) = load(sharp).dialogues
    engine, requests = dialogue.model.engine, {text: dialogue.request(text) for text in ("a 1", "b 7")}
    (alone,) = engine.generate([requests["b 7"]])
    engine.submit(requests)
    finished = engine.step()
    engine.cancel("a 1")
    while engine.is_busy:
        finished |= engine.step()
    assert {name: x.token_ids.tolist() for name, x in finished.items()} == {"b 7": alone.token_ids.tolist()}


@pytest.mark.workflow
def test_at_a_terminal_lines_are_edited_ctrl_c_ends_a_reply_and_ctrl_d_the_chat(tmp_path):
    module = tiny_module(max_position_embeddings=200_000).requires_grad_(False)
    module.lm_head.weight[[*range(len(SPECIAL)), -2, -1]] = 0  # It never stops, and writes no blanks.
    model = save_tiny_model(tmp_path)
    module.save_pretrained(model)
    ours, theirs = os.openpty()
    command = [*PAWL, "chat", model, "--max-new-tokens=100000", "model.precision=float32"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def read_until(text):
        seen = ""
        while text not in seen.replace("\r", ""):
            assert select.select([ours], [], [], 180)[0], seen
            seen += os.read(ours, 4096).decode()
        return seen

    with subprocess.Popen(command, **streams, env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}) as process:
        os.close(theirs)
        try:
            read_until(">>> ")
            os.write(ours, b" 1\x01a\n")  # Ctrl-A goes to the start of the line.
            read_until(plain_reply(model, [say("user", "a 1")]).rstrip())
            process.send_signal(signal.SIGINT)
            assert "(Interrupted.)" in read_until(">>> ")
            os.write(ours, b"\x04")
            assert process.wait(180) == 0
        finally:
            process.kill()
            os.close(ours)
