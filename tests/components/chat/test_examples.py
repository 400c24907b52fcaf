"""Conversations and pairs for algorithms that do not sample. Expected masks are written out as [trained] text."""

import json
import random
from itertools import groupby

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from pawl.components.data.token_stats import notes_on
from pawl.components.errors import InputError
from tests.components.datasets import dataset_of
from tests.tiny import tiny_tokenizer

SFT, DPO = "algorithm.type=sft", "algorithm.type=dpo"
TURNS = "{% for m in messages %}"
CHATML = (
    "{% if tools %}<im>system\n{{ tools | tojson }}</s>\n{% endif %}" + TURNS + "<im>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<im>assistant\n{% endif %}"
)
# Like Qwen3's: only the last answer keeps its reasoning, and it gets an empty block if it has none.
DROPS_REASONING = (
    TURNS + "<im>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ '' if '</think>' in m.content else '<think></think>' }}{{ m.content }}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<im>assistant\n{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
# Like DeepSeek-R1's: the prompt for an answer ends on something that no finished turn has.
OPENS_REASONING = (
    "<s>" + TURNS + "{% if m.role == 'user' %}U:{{ m.content }}{% else %}A:{{ m.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}A:<think>{% endif %}"
)
# Like Mistral's: the system message moves to the last user turn, turns are trimmed, and nothing prompts an answer.
MOVES_SYSTEM = (
    "<s>{% for m in messages[1:] %}{% if m.role == 'user' %}(I){{ messages[0].content ~ '|' if loop.revindex < 3 }}"
    "{{ m.content | trim }}(/I){% else %} {{ m.content | trim }} </s>{% endif %}{% endfor %}"
)
# Like Phi-3's: turns end on a token that is not the tokenizer's EOS, which ends the conversation.
TWO_ENDINGS = (
    TURNS
    + "<im>{{ m.role }} {{ m.content }}<end>\n{% endfor %}{{ '<im>assistant ' if add_generation_prompt else '</s>' }}"
)
ONE_ENDING = (
    TURNS + "{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant: ' if add_generation_prompt else '</s>' }}"
)
WITH_MARKERS = (
    TURNS + "<im>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<im>assistant\n{% endif %}"
)
WORDS = ["the", "sky", "is", "blue", "green", "assistant", "user", "café", "\n", "</s>", "<im>", " "]


def byte_tokenizer(template, merges=False, wrapping="<s> $A"):
    """Can spell anything: a token for each byte and, with `merges`, for each word with the space before it."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<pad>", "<s>", "</s>", "<im>", "<end>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([" ".join(WORDS[:8] * 2)] if merges else [], trainer)
    wrap = processors.TemplateProcessing(single=wrapping, special_tokens=[("<s>", 1), ("</s>", 2)])
    core.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), wrap])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def shown(sample, tokenizer):
    runs = groupby(zip(sample.token_ids.tolist(), sample.loss_mask.tolist(), strict=True), lambda pair: pair[1])
    return "".join(("[{}]" if on else "{}").format(tokenizer.decode([id for id, _ in run])) for on, run in runs)


@pytest.fixture
def examples(toy, tmp_path):
    return lambda rows, *overrides, **options: dataset_of(toy, tmp_path, rows, *overrides, **options)


@pytest.fixture
def marked(examples):
    """A row's samples, with short names for the tiny tokenizer's roles."""

    def read(row, *overrides, tokenizer=None, **options):
        tokenizer = tokenizer or tiny_tokenizer()
        (group,) = examples([row], *overrides, tokenizer=tokenizer, **options).examples([0])
        text = " ".join(shown(sample, tokenizer) for sample in group.samples)
        return text.replace("<|user|>", "U").replace("<|assistant|>", "A").replace("<|system|>", "S")

    return read


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (CHATML, chat("a", "a", "a", "a"), "<im>user\na</s>\n<im>assistant\n[a</s>]\n" * 2),
        (CHATML, chat("a", "b</s>c", "d"), "<im>user\na</s>\n<im>assistant\n[b</s>c</s>]\n<im>user\nd</s>\n"),
        (
            DROPS_REASONING,
            chat("a", "<think>x</think>b", "c", "<think>y</think>d"),
            "<im>user\na</s>\n<im>assistant\n[<think>x</think>b</s>]"
            "<im>user\na</s>\n<im>assistant\nb</s>\n<im>user\nc</s>\n<im>assistant\n[<think>y</think>d</s>]\n",
        ),
        (
            OPENS_REASONING,
            chat("a", "<b>", "c", "<think>t</think><t>"),
            "<s>U:aA:<think>[\n</think>\n\n<b></s>]<s>U:aA:<b></s>U:cA:<think>[t</think><t></s>]",
        ),
        (
            MOVES_SYSTEM,
            chat("a ", " b\n", "c", "d", system="s"),
            "<s>(I)s|a(/I)[ b </s>]<s>(I)a(/I) b </s>(I)s|c(/I)[ d </s>]",
        ),
        (TWO_ENDINGS, chat("a", "b", "a", "b"), "<im>user a<end>\n<im>assistant [b<end>]\n" * 2 + "</s>"),
        (
            ONE_ENDING,
            chat("a", "b", "c", "d"),
            "user: a;assistant: [b;</s>]user: a;assistant: b;user: c;assistant: [d;</s>]",
        ),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("wrapping", ["$A", "<s> $A </s>"])
def test_each_answer_and_its_end_are_trained_after_its_own_prompt(examples, template, messages, expected, wrapping):
    tokenizer = byte_tokenizer(template, wrapping=wrapping)
    (sample,) = examples([{"messages": messages}], SFT, tokenizer=tokenizer).examples([0])[0].samples
    if not sample.context_starts:
        assert sample.token_ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    assert shown(sample, tokenizer) == expected


def test_what_the_prompt_supplies_is_not_trained(marked):
    row, tokenizer = {"messages": chat("a", "b", "c", "d")}, byte_tokenizer(DROPS_REASONING)
    assert marked(row, SFT, tokenizer=tokenizer).endswith("assistant\n[<think></think>d</s>]\n")
    quiet = marked(row, SFT, "model.chat_template_kwargs={enable_thinking: false}", tokenizer=tokenizer)
    assert quiet == (
        "<im>user\na</s>\n<im>assistant\n<think></think>[b</s>]"
        "<im>user\na</s>\n<im>assistant\nb</s>\n<im>user\nc</s>\n<im>assistant\n<think></think>[d</s>]\n"
    )
    with pytest.raises(InputError, match=r"line 1: an answer has reasoning, but .* turns reasoning off"):
        thinking = {"messages": chat("a", "<think>x</think>b")}
        marked(thinking, SFT, "model.chat_template_kwargs={enable_thinking: false}", tokenizer=tokenizer)


def test_random_conversations_get_the_mask_that_generation_markers_give(examples):
    chooser, reference = random.Random(0), byte_tokenizer(WITH_MARKERS)
    rows = []
    for _ in range(40):
        roles = ["user", *chooser.choices(["user", "assistant", "tool", "system"], k=chooser.randrange(5)), "assistant"]
        texts = ("".join(chooser.choices(WORDS, k=3)) + "x" + chooser.choice(WORDS[:9]) for _ in roles)
        rows.append({"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]})
    for group in examples(rows, SFT, tokenizer=byte_tokenizer(CHATML)).examples(range(40)):
        expected = reference.apply_chat_template(group.prompt.row["messages"], return_assistant_tokens_mask=True)
        assert group.samples[0].token_ids.tolist() == expected["input_ids"]
        assert group.samples[0].loss_mask.tolist() == expected["assistant_masks"]


def test_tool_calls_are_trained_and_definitions_and_results_are_not(examples, marked):
    tools, call = [{"name": "add", "about": "sum"}], {"name": "add", "arguments": {"x": "</s>"}}
    calling = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]}
    row = {"messages": [*chat("a"), calling, {"role": "tool", "content": "3"}, chat("", "b")[1]], "tools": tools}
    turns = zip(("human", "function_call", "observation", "gpt"), ("a", json.dumps(call), "3", "b"), strict=True)
    share_gpt = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps(tools)}
    for shape in (row, share_gpt):
        assert marked(shape, SFT, tokenizer=byte_tokenizer(CHATML)) == (
            f"<im>system\n{json.dumps([{'type': 'function', 'function': tools[0]}])}</s>\n<im>user\na</s>\n"
            f"<im>assistant\n[<call>{json.dumps(call)}</call></s>]\n"
            "<im>tool\n3</s>\n<im>assistant\n[b</s>]\n"
        )
    for shape, name in ((row, "tools"), ({"messages": row["messages"]}, "tool_calls")):
        with pytest.raises(InputError, match=f"line 1: the conversation has {name}, which the chat template leaves"):
            examples([shape], SFT)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, "Ua</s>A[b</s>]"),
        ({"Input": "a", "Output": 7}, "Ua</s>A[7</s>]"),
        ({"prompt": "a", "messages": chat("a", "b")}, "Ua</s>A[b</s>]"),
        ({"messages": json.dumps(chat("a", "b")), "system": "s"}, "Ss</s>Ua</s>A[b</s>]"),
        ({"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}, "Ua</s>Ab</s>Uc</s>A[d</s>]"),
        ({"instruction": "a", "input": "b", "output": "c", "text": "no"}, "Ua\n\nb</s>A[c</s>]"),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, "Ua</s>Ab</s>Uc</s>A[d</s>]"),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, "Ua</s>A[b</s>]"),
        ({"messages": [*chat("a"), {**chat("", "b")[1], "weight": 0}, *chat("c", "d")]}, "Ua</s>Ab</s>Uc</s>A[d</s>]"),
        ({"prompt": "a", "response": chat("a", "b")}, "Ua</s>A[b</s>]"),
        ({"text": "a b"}, "[a b</s>]"),
    ],
)
def test_the_usual_shapes_of_demonstrations_are_recognised(marked, row, expected):
    assert marked(row, SFT) == f"<s>{expected}"


def test_the_recipe_frames_the_prompt_and_chooses_the_turns(marked):
    row, framing = {"messages": chat("a", "b", "c", "d")}, ("data.system_prompt=s", "data.prompt_template=q {prompt}")
    assert marked(row, SFT, *framing) == "<s>Ss</s>Ua</s>A[b</s>]Uq c</s>A[d</s>]"
    assert marked(row, SFT, "algorithm.turns=last") == "<s>Ua</s>Ab</s>Uc</s>A[d</s>]"


@pytest.mark.parametrize(("wrapping", "opening"), [("$A", ""), ("<s> $A", "<s>"), ("<s> $A </s>", "<s>")])
def test_a_base_model_reads_plain_text_and_is_taught_to_stop(marked, wrapping, opening):
    tokenizer = tiny_tokenizer(None, wrapping)
    assert marked({"prompt": "a", "completion": " b</s>"}, SFT, tokenizer=tokenizer) == f"{opening}a[ b</s>]"
    assert marked({"messages": chat("a", "b", "c", "d")}, SFT, tokenizer=tokenizer) == f"{opening}a[b</s>]\n\nc[d</s>]"
    assert marked({"text": "<s>a"}, SFT, tokenizer=tokenizer) == "<s>[a</s>]"


def test_a_tokenizer_without_offsets_gives_the_same_mask(marked):
    tokenizer = transformers.ByT5Tokenizer(chat_template=CHATML)
    assert not tokenizer.is_fast
    assert "assistant\n[b</s>]" in marked({"messages": chat("a", "b", "c")}, SFT, tokenizer=tokenizer)


def test_a_call_is_taught_to_stop_where_its_result_follows_within_the_turn(marked):
    template = (
        TURNS + "{% if m.tool_calls %}A:call({{ m.tool_calls[0].arguments.x }})?{% elif m.role == 'tool' %}"
        "={{ m.content }} {% else %}{{ m.role[0] | upper }}:{{ m.content }}</s>{% endif %}{% endfor %}"
        "{{ 'A:' if add_generation_prompt }}"
    )
    calling = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    row = {"messages": [*chat("a"), calling, {"role": "tool", "content": "3"}, chat("", "b")[1]]}
    assert (
        marked(row, SFT, tokenizer=byte_tokenizer(template)) == "U:a</s>A:[call(1)?</s>]U:a</s>A:call(1)?=3 A:[b</s>]"
    )


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"Question": "a", "system": "", "Chosen": "b", "Rejected": "c"},
        {"prompt": chat("a"), "chosen": chat("", "b")[1:], "rejected": chat("", "c")[1:]},
        {"chosen": chat("a", "b"), "rejected": chat("a", "c")},
        {"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c"), "messages": chat("a", "b")},
        {
            "conversations": chat("a"),
            "chosen": {"from": "gpt", "value": "b"},
            "rejected": {"from": "gpt", "value": "c"},
        },
        {
            "context": chat("a"),
            "completions": [{"rank": r, "completion": chat("", x)[1:]} for r, x in ((1, "c"), (0, "b"))],
        },
    ],
)
@pytest.mark.parametrize("algorithm", [DPO, "algorithm.type=reward_model"])
def test_the_usual_shapes_of_pairs_are_recognised(marked, row, algorithm):
    assert marked(row, algorithm) == "<s>Ua</s>A[b</s>] <s>Ua</s>A[c</s>]"


def test_only_what_differs_in_a_pair_is_an_answer(marked):
    row = {"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "b", "c", "")}
    assert marked(row, DPO) == "<s>Ua</s>Ab</s>Uc</s>A[d</s>] <s>Ua</s>Ab</s>Uc</s>A[</s>]"
    assert (
        marked({"chosen": "it is blue", "rejected": "it is black"}, DPO) == "<s>it is[ blue</s>] <s>it is[ black</s>]"
    )
    named = marked({"q": "a", "x": "b", "y": "c"}, DPO, "data.prompt_key=q", "data.chosen_key=y", "data.rejected_key=x")
    assert named == "<s>Ua</s>A[c</s>] <s>Ua</s>A[b</s>]"


def test_a_pair_shares_its_prompt_even_where_one_answer_merges_with_it(examples):
    tokenizer, row = byte_tokenizer(None, merges=True), {"prompt": "the sky is ", "chosen": "blue", "rejected": "?"}
    (group,) = examples([row], DPO, tokenizer=tokenizer).examples([5])
    assert [shown(x, tokenizer) for x in group.samples] == ["<s>the sky is[ blue</s>]", "<s>the sky is[ ?</s>]"]
    assert [(x.id, x.group_id, x.completion) for x in group.samples] == [("5-0", 5, "blue"), ("5-1", 5, "?")]
    assert list(group.prompt.token_ids) == tokenizer.encode("the sky is")


@pytest.mark.parametrize(
    ("algorithm", "row", "message"),
    [
        (SFT, {"prompt": "a"}, "no answer column.*data.answer_key"),
        (SFT, {"prompt": "a", "completion": " "}, "an answer is empty"),
        (SFT, {"problem": "a", "solution": "b", "answer": "c"}, "'solution' or 'answer'; choose with data.answer_key"),
        (SFT, {"prompt": "a", "completion": "b", "messages": chat("a", "c")}, "data.prompt_key"),
        (SFT, {"messages": chat("a", system="s")}, "no assistant turn"),
        (SFT, {"messages": chat("", "b", "c", "d")[1:]}, "begins with an assistant turn"),
        (SFT, {"messages": [*chat("a"), {"role": "asistant", "content": "b"}]}, "a turn by 'asistant'"),
        (SFT, {"messages": chat([{"type": "image", "image": "a.png"}], "b")}, "type 'image'"),
        (DPO, {"prompt": "a", "chosen": "b"}, "data.rejected_key"),
        (DPO, {"prompt": "a", "chosen": "b", "rejected": "b"}, "are the same"),
        (DPO, {"ask": "what is it", "chosen": "it is", "rejected": "it was"}, "no prompt column"),
        (DPO, {"chosen": chat("a", "b"), "rejected": chat("c", "d")}, "the same up to"),
        (DPO, {"context": "a", "completions": [{"rank": 0, "completion": x} for x in "bc"]}, "same rank"),
        (DPO, {"context": "a", "completions": [{"rank": 0, "completion": "b"}]}, "exactly two"),
    ],
)
def test_a_row_with_nothing_to_learn_is_named_or_dropped_and_counted(examples, algorithm, row, message):
    rows = [{"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"}, row]
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        examples(rows, algorithm)
    found = examples(rows, algorithm, "data.malformed=drop")
    (note,) = notes_on(found)
    assert len(found) == 1
    assert "Dropped 1 malformed rows" in note and "line 2" in note
    with pytest.raises(InputError, match=f"every row is malformed.*{message}"):
        examples([row], algorithm, "data.malformed=drop")


def test_a_template_that_leaves_the_answer_out_is_refused(examples):
    with pytest.raises(InputError, match=r"leaves out message 2 \(assistant\)"):
        examples([{"prompt": "a", "completion": "b"}], SFT, "model.chat_template=q {{ messages[0].content }} a")


def test_examples_at_the_length_limit_follow_the_policy(examples):
    rows = [{"prompt": "a" * length, "completion": "bb"} for length in (12, 13, 14, 15, 16)]  # Seven tokens more.
    dropped, cut = (examples(rows, SFT, f"data.overlong={policy}", max_length=20) for policy in ("drop", "truncate"))
    assert [len(group.samples[0].token_ids) for group in dropped.examples(range(len(dropped)))] == [19, 20]
    samples = [group.samples[0] for group in cut.examples(range(len(cut)))]
    assert [(x.num_trained, x.finish_reason) for x in samples] == [
        (3, "stop"),
        (3, "stop"),
        (2, "length"),
        (1, "length"),
    ]
    assert "Dropped 3 rows" in next(notes_on(dropped))
    assert ["Dropped 1 rows" in note or "cut 2 rows" in note for note in notes_on(cut)] == [True, True]
    with pytest.raises(InputError, match="line 3: the row has 21 tokens"):
        examples(rows, SFT, "data.overlong=error", max_length=20)
    with pytest.raises(InputError, match="nor any other fits"):
        examples(rows, SFT, "data.overlong=truncate", max_length=16)


def test_a_pair_that_is_cut_before_its_answers_differ_is_dropped(examples):
    rows = [{"prompt": "a", "chosen": "bbbc", "rejected": answer} for answer in ("bbbd", "bbd")]
    found = examples(rows, DPO, "data.overlong=truncate", max_length=8)
    (group,) = found.examples(range(len(found)))
    assert group.prompt.row_index == 1
    assert not np.array_equal(*(sample.token_ids for sample in group.samples))
