"""A tiny model that really calls tools, and a way to play a recipe's episodes in this process."""

import contextlib
import string
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pawl.components.recipe.load import load_recipe
from pawl.components.records import SAMPLER_LOGPROBS, Sampling, samples_of
from pawl.components.rollout.episode_scheduler import build_episode_scheduler
from pawl.components.rollout.generation import roll_out
from pawl.components.runs.backends import build_engine
from pawl.components.runs.inputs import Inputs, open_inputs
from pawl.infra.workers.gym import GymProcess
from tests.reference import plain_logprobs
from tests.tiny import SPECIAL, tiny_module

# Like Qwen3's, it drops the reasoning of every turn that is over.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|system|>{{ tools | map(attribute='function.name') | join(' ') }}</s>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}{% for call in m.tool_calls or [] %}"
    "<call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# The model spells "got" letter by letter, which the tokenizer would not.
_WORDS = ["<think>", "</think>", "<call>", "</call>", '{"name": "', '", "arguments": {"', "got", "the tool call could"]


def _call(name, arguments):
    return f'<call>{{"name": "{name}", "arguments": {{{arguments}}}}}</call>'


# For each prompt, what the model says and what it is told, in turn.
LESSONS = {
    "one": ["<think>hm</think>" + _call("double", '"x": 2'), "4", "got 4"],
    "two": [_call("double", '"x": 3') + _call("double", '"x": 4'), "6</s><|tool|>8", "got 14"],
    "bad": [_call("double", '"x" 1'), "Error: the tool call could not be read: invalid JSON", "no"],
    "gym": [
        _call("get_weather", '"city": "sf"'),
        '{"city":"sf","weather_description":"The weather in sf is cold."}',
        "no",
    ],
}
DOUBLE = """
    def double(x: int) -> int:
        "Twice x."
        return 2 * x

    def score(prompt, completion, row):
        return 0
"""
WITH_TOOL = {"type": "python", "function": "OWN:score", "tools": ["OWN:double"]}


def tool_tokenizer():
    vocabulary = [*SPECIAL, "<|tool|>", *string.printable[:-3]]
    core = Tokenizer(models.WordLevel({token: id for id, token in enumerate(vocabulary)}, "<pad>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    core.add_special_tokens([*SPECIAL, "<|tool|>"])
    core.add_tokens(_WORDS)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **tokens)


def save_tool_model(folder):
    tokenizer = tool_tokenizer()
    encode, rows = partial(tokenizer.encode, add_special_tokens=False), []
    for prompt, (calls, results, answer) in LESSONS.items():
        spelt = [id for letter in answer for id in encode(letter)] + encode("</s>")
        opening = f"<s><|system|>{'get_weather' if prompt == 'gym' else 'double'}</s><|user|>"
        given = encode(f"{opening}{prompt}</s><|assistant|>"), encode(f"<|tool|>{results}</s><|assistant|>")
        said = encode(f"{calls}</s>")
        rows.append(
            (given[0] + said + given[1] + spelt, [-100] * len(given[0]) + said + [-100] * len(given[1]) + spelt)
        )
        if "</think>" in calls:  # The history as the template rewrites it.
            history = given[0] + encode(f"{calls.split('</think>')[-1]}</s>") + given[1]
            rows.append((history + spelt, [-100] * len(history) + spelt))
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row[part]) for row in rows], True, padding)
        for part, padding in ((0, 0), (1, -100))
    )
    module = tiny_module(vocab_size=len(tokenizer), hidden_size=64, initializer_range=0.05)
    optimizer = torch.optim.Adam(module.parameters(), 5e-3)
    while (loss := module(input_ids=ids, labels=labels).loss) > 0.01:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class Stage:
    """A recipe's engine and episode scheduler."""

    inputs: Inputs
    engine: object
    episode_scheduler: object

    def decode(self, token_ids):
        return self.inputs.tokenizer.decode(token_ids)

    def play(self, draws=None):
        """The samples of the first rows, in the order of the file."""
        prompts = self.inputs.train.draw(draws or range(len(self.inputs.train)), None)
        decode = partial(self.inputs.tokenizer.decode, skip_special_tokens=True)
        return samples_of(roll_out(self.engine, prompts, self.inputs.rollout_spec(), decode, self.episode_scheduler))

    def trained_text(self, sample):
        return self.decode(sample.token_ids[sample.loss_mask])

    @torch.no_grad()
    def assert_sampled_as_stored(self, samples):
        """Plain transformers, given the stored ids, finds the logprobs that the engine reported."""
        recipe = self.inputs.recipe
        module = transformers.AutoModelForCausalLM.from_pretrained(recipe.model.name)
        sampling = Sampling(recipe.rollout.temperature)
        for sample in samples:
            wanted = [plain_logprobs(module, x.token_ids, x.loss_mask, sampling) for x in sample.contexts()]
            np.testing.assert_allclose(sample.columns[SAMPLER_LOGPROBS][sample.loss_mask], torch.cat(wanted), atol=2e-4)


@contextlib.contextmanager
def staged(recipe, *overrides):
    inputs = open_inputs(load_recipe(recipe, overrides))
    recipe, model, cpu = inputs.recipe, inputs.model, torch.device("cpu")
    with (
        contextlib.closing(
            build_engine(recipe, model, cpu, inputs.tokenizer.decode, image_inputs=inputs.image_inputs)
        ) as engine,
        contextlib.closing(
            build_episode_scheduler(recipe, model, inputs.train.renderer, inputs.episode_code, start_gym=GymProcess)
        ) as episode_scheduler,
    ):
        yield Stage(inputs, engine, episode_scheduler)
