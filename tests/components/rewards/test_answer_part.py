"""What graders read of a completion that reasons first."""

import numpy as np
import pytest
from tokenizers import AddedToken

from pawl.components.records import Prompt, Sample
from pawl.components.rewards.grader import AttemptReader
from pawl.components.rewards.reasoning import answer_part
from tests.tiny import tiny_tokenizer

SPECIAL = ["[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
ANALYSIS = "<|channel|>analysis<|message|>try 11"


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("12", "12"),
        ("<think>11</think>12", "12"),
        ("11</think>12", "12"),
        ("<think>it is \\boxed{12}, but", ""),
        ("<think>11</think>12<think>or", ""),
        ("<thinking>11</thinking>12", "12"),
        ("<reasoning>12", ""),
        ("print('<reasoning>')", "print('<reasoning>')"),
        (f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>12<|return|>", "12"),
    ],
)
def test_only_closed_reasoning_has_an_answer(reply, answer):
    assert answer_part(reply) == answer


@pytest.fixture(scope="module")
def read():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(x, special=True) for x in SPECIAL] + ["<think>", "</think>"])

    def read(prompt, completion):
        before, own = (tokenizer.encode(x, add_special_tokens=False) for x in (prompt, completion))
        ids, text = np.array(before + own), tokenizer.decode(own, skip_special_tokens=True)
        sample = Sample("0-0", 0, ids, np.arange(len(ids)) >= len(before), completion=text)
        return AttemptReader(tokenizer).of_sample(Prompt(0, 0, "q", {}, tuple(before)), sample)

    return read


@pytest.mark.parametrize(
    ("prefix", "completion", "answer"),
    [
        ("", "12</s>", "12"),
        ("<think>\n", "try 12", ""),
        ("<think>\nlet me", " try 12", ""),
        ("<think>\n", "try 11</think>12</s>", "12"),
        ("<think>\n\n</think>\n\n", "12", "12"),
        ("", "[THINK]try 12", ""),
        ("", "[THINK]try 11[/THINK]12</s>", "12"),
        ("<|channel>thought\n", "try 12", ""),
        ("<|channel>thought\n<channel|>", "12", "12"),
        ("", "<|channel>thought\ntry 11<channel|>12</s>", "12"),
        ("", f"{ANALYSIS}<|end|>", ""),
        ("", f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>12</s>", "12"),
        ("<|channel|>analysis<|message|>", "try 12", ""),
        ("<|channel|>final<|message|>", "12", "12"),
    ],
)
def test_reasoning_is_found_in_the_prompt_and_in_special_tokens(read, prefix, completion, answer):
    attempt = read(f"<|system|>begin with\n<think></s><|user|>q</s><|assistant|>{prefix}", completion)
    assert (attempt.answer_part, attempt.raw_completion) == (answer, completion)


def test_a_prompt_without_a_template_may_open_reasoning_or_only_mention_it(read):
    assert read("<s>use <think> tags\nq\nassistant <think>", "try 12").answer_part == ""
    assert read("<s>use <think> tags\nq\nassistant", " 12").answer_part == " 12"
