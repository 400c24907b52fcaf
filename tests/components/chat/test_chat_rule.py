"""The rule for every row, as a property over random conversations and the habits of many templates.

Each conversation is made in the plain form that transformers' `apply_chat_template` takes, which is the reference, and
is then written down in a random one of the forms that people publish.
"""

import json
import random
from dataclasses import replace
from itertools import count

import pytest

from pawl.components.chat.rendering import Renderer
from pawl.components.chat.stop_tokens import with_turn_ends
from pawl.components.episodes.chat import Chat
from pawl.components.errors import InputError
from pawl.components.records import true_spans
from pawl.components.serving.requests import read_turn_request
from tests.components.chat_templates import FAMILIES, tokenizer_of
from tests.components.datasets import dataset_of

SFT, DPO = "algorithm.type=sft", "algorithm.type=dpo"
ROWS = 12
each_family = pytest.mark.parametrize("name", FAMILIES)


class Author:
    """Every text that it writes is unlike any other."""

    def __init__(self, name):
        self.family, self.chooser, self._numbers = FAMILIES[name], random.Random(name), count(100)

    def words(self, kind):
        return f"{kind}{next(self._numbers)}{self.chooser.choice(['', ' é', ' a b'])}"

    def answer(self, tools=()):
        message = {"role": "assistant", "content": self.words("said")}
        if self.chooser.random() < 0.5:
            message["reasoning"] = self.words("thought")
        if tools:
            number = 1 if self.family.one_call else self.chooser.randint(1, 2)
            message["tool_calls"] = [self._call(self.chooser.choice(tools)) for _ in range(number)]
            message["content"] *= not self.family.mute_calls and self.chooser.random() < 0.5
        return message

    def conversation(self):
        """Return messages that end on an answer, and tools."""
        schema = {"description": "A tool.", "parameters": {"type": "object", "properties": {}}}
        names = [f"tool{next(self._numbers)}" for _ in range(self.chooser.randrange(3))]
        messages = [{"role": "system", "content": self.words("rule")}] * self.chooser.randrange(2)
        for _ in range(self.chooser.randint(1, 3)):
            messages.append({"role": "user", "content": self.words("asked")})
            while names and self.chooser.random() < 0.4:
                messages.append(calling := self.answer(names))
                results = ({"tool_call_id": x["id"], "content": f"got{x['id']}"} for x in calling["tool_calls"])
                messages += [{"role": "tool"} | result for result in results]
            messages.append(self.answer())
        return messages, [{"type": "function", "function": {"name": name} | schema} for name in names]

    def published(self, messages, tools, skipped=()):
        row = {"messages": [self._published(x, turn in skipped) for turn, x in enumerate(messages)]}
        bare = [tool["function"] for tool in tools]
        return row | self.chooser.choice([{"tools": tools}, {"tools": json.dumps(bare)}, {"functions": bare}])

    def _call(self, name):
        function = {"name": name, "arguments": {"x": f"value{next(self._numbers)}"}}
        return {"id": f"call{next(self._numbers):05d}", "type": "function", "function": function}

    def _published(self, message, is_skipped):
        choose, written = self.chooser.choice, dict(message)
        others = {
            "system": ["developer"] * ("'developer'" not in self.family.template),
            "tool": ["function", "ipython"],
        }
        written["role"] = choose([message["role"], *others.get(message["role"], [])])
        if text := message["content"]:
            written["content"] = choose([text, [{"type": "text", choose(["text", "value"]): text}]])
        if "reasoning" in message:
            written[choose(["reasoning", "reasoning_content", "thinking"])] = written.pop("reasoning")
        if "tool_calls" in message and choose([True, False]):
            written["tool_calls"] = [
                x | {"function": x["function"] | {"arguments": json.dumps(x["function"]["arguments"])}}
                for x in message["tool_calls"]
            ]
        flag = choose([{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}])
        return written | (flag if is_skipped else {})


@pytest.fixture
def rows_of(toy, tmp_path):
    """A base model's tokenizer, which knows none of the family's stop tokens."""

    def load(name, rows, *overrides):
        tokenizer = tokenizer_of(FAMILIES[name].template)
        return dataset_of(toy, tmp_path, rows, *overrides, tokenizer=tokenizer, max_length=4000)

    return load


def prompt_ids(name, messages, tools):
    tokenizer = tokenizer_of(FAMILIES[name].template)
    return tokenizer.apply_chat_template(messages, tools=tools or None, add_generation_prompt=True, return_dict=False)


def assert_trains(name, sample, messages, tools, turns):
    family = FAMILIES[name]
    tokenizer = tokenizer_of(family.template)
    runs = [(x.token_ids.tolist(), *run) for x in sample.contexts() for run in true_spans(x.loss_mask)]
    for turn, (ids, start, end) in zip(turns, runs, strict=True):
        assert ids[:start] == prompt_ids(name, messages[:turn], tools)
        *body, last = tokenizer.convert_ids_to_tokens(ids[start:end])
        assert last == family.stops[-1 if "tool_calls" in messages[turn] else 0]
        assert not set(body) & set(family.stops)
        text, message = tokenizer.decode(ids[start:end]), messages[turn]
        calls = [x["function"] for x in message.get("tool_calls", [])]
        parts = [message.get("reasoning"), message["content"], *(x["arguments"]["x"] for x in calls)]
        places = [text.index(part) for part in parts if part]
        assert places == sorted(places)
        assert "\\" not in text and "asked" not in text and "got" not in text
        whole = tokenizer.decode(ids[:end]).rpartition("asked")[2]
        assert whole.count("<think>") == whole.count("</think>")


@each_family
def test_each_answer_follows_its_prompt_keeps_its_reasoning_and_stops(rows_of, name):
    author, cases = Author(name), []
    for messages, tools in (author.conversation() for _ in range(ROWS)):
        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        optional = answers[name == "mistral" : -1]  # Its system message may be in the first answer's prompt alone.
        cases.append((messages, tools, [turn for turn in optional if author.chooser.random() < 0.2], answers))
    found = rows_of(name, [author.published(*case[:3]) for case in cases], SFT)
    for group, (messages, tools, skipped, answers) in zip(found.examples(range(ROWS)), cases, strict=True):
        assert_trains(name, group.samples[0], messages, tools, [turn for turn in answers if turn not in skipped])
    stops = found.renderer.tokenizer.convert_ids_to_tokens(found.parts[0].encoder.model.stop_token_ids)
    assert set(stops) == {"</s>", *FAMILIES[name].stops}


@each_family
def test_both_sides_of_a_pair_and_a_prompt_to_sample_from_keep_the_rule(rows_of, name):
    author, rows, cases = Author(name), [], []
    for messages, tools in (author.conversation() for _ in range(4)):
        # Mistral's template shows the system message only while a question is the last message.
        messages = [x for x in messages if name != "mistral" or x["role"] != "system" or not tools]
        row, other = author.published(messages, tools), author.answer()
        *prompt, chosen = row.pop("messages")
        rows.append(row | {"prompt": prompt, "chosen": [chosen], "rejected": [other]})
        cases.append((messages, other, tools))
    pairs, prompts = rows_of(name, rows, DPO).examples(range(4)), rows_of(name, rows).draw(range(4))
    for pair, prompt, (messages, other, tools) in zip(pairs, prompts, cases, strict=True):
        for sample, whole in zip(pair.samples, (messages, [*messages[:-1], other]), strict=True):
            assert_trains(name, sample, whole, tools, [len(messages) - 1])
        assert list(prompt.token_ids) == prompt_ids(name, messages[:-1], tools)


@each_family
def test_reasoning_in_the_content_is_trained_too(rows_of, name):
    messages = [
        {"role": "user", "content": "asked 1"},
        {"role": "assistant", "content": "<think>thought 1</think>said 1"},
        {"role": "user", "content": "asked 2"},
        {"role": "assistant", "content": "<think>\nthought 2\n</think>\n\nsaid 2"},
    ]
    found = rows_of(name, [{"messages": messages}], SFT)
    (sample,), decode = found.examples([0])[0].samples, found.renderer.tokenizer.decode
    runs = [(x.token_ids.tolist(), *run) for x in sample.contexts() for run in true_spans(x.loss_mask)]
    for number, (ids, start, end) in zip((1, 2), runs, strict=True):
        assert ids[:start] == prompt_ids(name, messages[: 2 * number - 1], None)
        text = decode(ids[start:end])
        assert text.index(f"thought {number}") < text.index(f"said {number}")
        assert text.count("</think>") == (name != "gpt-oss")


@each_family
def test_a_row_that_is_already_templated_or_prefilled_gives_the_tokens_of_its_messages(rows_of, name):
    question = [{"role": "user", "content": "asked"}]
    tokenizer, stop = tokenizer_of(FAMILIES[name].template), FAMILIES[name].stops[0]
    text = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    begun = [*question, {"role": "assistant", "content": "It is: "}]
    rows = [{"prompt": text, "completion": f"12{end}"} for end in ("", stop, f"{stop}\n")]
    *templated, prefilled = rows_of(name, [*rows, {"prompt": begun, "completion": "12"}], SFT).examples(range(4))
    for (sample,) in (group.samples for group in templated):
        assert sample.token_ids[: sample.loss_mask.argmax()].tolist() == prompt_ids(name, question, None)
        assert tokenizer.decode(sample.token_ids[sample.loss_mask]).removeprefix("\n</think>\n\n") == f"12{stop}"
    (sample,) = prefilled.samples
    assert tokenizer.decode(sample.token_ids[sample.loss_mask]) == f"12{stop}"
    as_is, continued = rows_of(name, [{"prompt": text}, {"prompt": begun, "answer": "12"}]).draw(range(2))
    assert list(as_is.token_ids) == prompt_ids(name, question, None)
    assert continued.token_ids == prefilled.prompt.token_ids
    assert tokenizer.decode(continued.token_ids) == text + tokenizer.decode(continued.token_ids)[len(text) :]
    assert tokenizer.decode(continued.token_ids).endswith("It is: ")


def chat_of(template):
    tokenizer = tokenizer_of(template)
    return Chat(Renderer(tokenizer, {}), with_turn_ends(tokenizer, {}, [tokenizer.eos_token_id]), len(tokenizer))


def asked(chat, messages, tools=None, **body):
    """Return a request as the endpoint reads it. Tools are added afterwards, as no reply's calls will be parsed."""
    return replace(chat.checked(read_turn_request({"messages": messages} | body, is_chat=True)), tools=tools or [])


@each_family
def test_a_request_gets_the_prompt_of_training_and_an_episode_goes_on_from_what_was_sampled(rows_of, name):
    author, chat = Author(name), chat_of(FAMILIES[name].template)
    for messages, tools in (author.conversation() for _ in range(ROWS)):
        messages = [x for x in messages if name != "mistral" or x["role"] != "system"]
        written = author.published(messages, tools)["messages"]
        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        (sample,) = rows_of(name, [{"messages": written, "tools": tools}], SFT).examples([0])[0].samples
        ends = [x.token_ids[:end].tolist() for x in sample.contexts() for _, end in true_spans(x.loss_mask)]
        for number, turn in enumerate(answers):
            ask, wanted = asked(chat, written[:turn], tools), prompt_ids(name, messages[:turn], tools)
            assert chat.prompt_ids(ask) == wanted
            if number:
                sampled, covered = ends[number - 1], answers[number - 1] + 1
                ids = chat.prompt_ids(ask, sampled, covered)
                rest = ids[len(sampled) :]
                assert ids[: len(sampled)] == sampled and wanted[-len(rest) :] == rest
                assert all(x["content"] in chat.decode(rest) for x in messages[covered:turn])


def test_a_request_may_prefill_or_set_the_template_and_is_refused_if_a_message_would_be_lost():
    chat, question = chat_of(FAMILIES["qwen3"].template), {"role": "user", "content": "asked"}
    quiet = asked(chat, [question], chat_template_kwargs={"enable_thinking": False})
    assert chat.decode(chat.prompt_ids(quiet)).endswith("assistant\n<think>\n\n</think>\n\n")
    begun = asked(chat, [question, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    assert chat.decode(chat.prompt_ids(begun)).endswith("assistant\n<think>\n\n</think>\n\nIt is")
    chat = chat_of(FAMILIES["gpt-oss"].template)
    with pytest.raises(ValueError, match=r"leaves out message 2 \(system\)"):
        chat.prompt_ids(asked(chat, [question, {"role": "system", "content": "late"}, question]))


_CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
# As Gemma 4's: results follow the calls under their names, and then come the words that were said beside them.
WORDS_LAST = (
    "{% for m in messages if m.role != 'tool' %}<|turn|>" + _CALLS + "{{ '<|response|>' if m.tool_calls }}"
    "{% for r in messages if m.tool_calls and r.role == 'tool' %}"
    "{{ m.tool_calls | selectattr('id', '==', r.tool_call_id) | map(attribute='function.name') | join }}="
    "{{ r.content }};{% endfor %}{{ m.content ~ '</s>' if m.content }}{% endfor %}"
)
# As OLMo 3's: only the last turn ends on the stop token, even if it is a call.
LAST_STOPS = (
    "{% for m in messages %}<|open|>{{ m.content }}" + _CALLS + "{{ '</s>' if loop.last and m.role == 'assistant' "
    "else '<|shut|>' }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "end", "rest"),
    [(WORDS_LAST, "<|response|>", "f=1;g=2;"), (LAST_STOPS, "</s>", "<|open|>1<|shut|><|open|>2<|shut|>")],
)
def test_only_the_results_follow_a_sampled_call(template, end, rest):
    chat, calls = chat_of(template), [{"id": x, "function": {"name": x, "arguments": {"x": 1}}} for x in "fg"]
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in ("f1", "g2")]
    ask = asked(chat, [{"role": "user", "content": "asked"}, {"role": "assistant", "tool_calls": calls}, *results])
    sampled = tokenizer_of(template).encode(f"calls{end}")
    assert chat.decode(chat.prompt_ids(ask, sampled, 2)) == f"calls{end}{rest}"


def test_each_format_of_one_exchange_gives_the_same_tokens(rows_of):
    def say(role, content, **others):
        return {"role": role, "content": content} | others

    def parts(text, kind="text"):
        return [{"type": kind, "text": text}]

    calls = [{"name": name, "arguments": '{"x": 1}'} for name in "fg"]
    rule, question, results = say("system", "rule"), say("user", "asked"), [say("tool", "1"), say("tool", "2")]
    answer, thought = say("assistant", "said"), say("assistant", "", reasoning_content="thought")
    turns = [
        [thought | {"tool_calls": calls}, *results],
        [thought, *(say("tool_call", json.dumps(call)) for call in calls), *results],
        [say("assistant", [{"type": "thinking", "thinking": parts("thought")}], tool_calls=calls), *results],
        [
            {"type": "reasoning", "summary": parts("thought", "summary_text")},
            *({"type": "function_call", "call_id": call["name"]} | call for call in calls),
            *({"type": "function_call_output", "call_id": id, "output": text} for id, text in ("f1", "g2")),
        ],
        [
            say("assistant", parts("thought"), channel="analysis"),
            *(say("assistant", '{"x": 1}', channel="commentary", recipient=f"functions.{name}") for name in "fg"),
            *results,
        ],
    ]
    rows = [{"messages": [rule, question, *each, answer]} for each in turns]
    rows.append({"system": parts("rule"), "messages": [question, *turns[0], answer]})
    rows.append({"system": "rule"} | rows[0])
    found = rows_of("qwen3", rows, SFT)
    plain, *others = (group.samples[0] for group in found.examples(range(len(rows))))
    assert len(true_spans(plain.loss_mask)) == 2
    for sample in others:
        assert sample.token_ids.tolist() == plain.token_ids.tolist()
        assert true_spans(sample.loss_mask) == true_spans(plain.loss_mask)

    pair = {"preferred_output": [answer], "non_preferred_output": [say("assistant", "no")]}
    row = {"system": "other", "input": {"messages": [rule, question], "tools": [{"name": "tool1"}]}} | pair
    text = found.renderer.tokenizer.decode(rows_of("qwen3", [row], DPO).examples([0])[0].samples[0].token_ids)
    assert all(word in text for word in ("other", "rule", "tool1", "asked", "said"))


CALL = {"function": {"name": "f", "arguments": {"x": 1}}}


@pytest.mark.parametrize(
    ("name", "middle", "cause"),
    [
        ("gpt-oss", {"role": "assistant", "tool_calls": [CALL, CALL]}, r"leaves out call 2 \(f\) of message 2"),
        ("gpt-oss", {"role": "system", "content": "a"}, r"leaves out message 2 \(system\)"),
        ("llama3", {"role": "assistant", "tool_calls": [CALL, CALL]}, "one call at a time"),
        ("llama3", {"role": "assistant", "content": "a", "tool_calls": [CALL]}, "beside the calls of message 2"),
        ("qwen3", {"role": "assistant", "function_call": {"name": "f", "arguments": "{x"}}, "call of 'f' must be an"),
        ("qwen3", {"role": "assistant", "content": "a", "function_calls": "f(x=1)"}, 'out the "function_calls" of'),
        ("qwen3", {"role": "assistant", "content": "a", "loss_weight": 0.5}, '"loss_weight": 0.5'),
    ],
)
@pytest.mark.parametrize("algorithm", [[SFT], []])
def test_what_cannot_reach_the_text_is_refused_by_name_however_late_in_a_large_file(
    rows_of, name, middle, cause, algorithm
):
    asked, said = {"role": "user", "content": "asked"}, {"role": "assistant", "content": "said"}
    rows = [{"messages": [asked, said, asked, said]}] * 1100 + [{"messages": [asked, middle, asked, said]}]
    with pytest.raises(InputError, match=f"rows.jsonl, line 1101: .*{cause}"):
        rows_of(name, rows, *algorithm)
