"""Rows of several contexts in the trainer, and the prompting of the exported model, against plain transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from pawl.components.algorithms.base import build_algorithm
from pawl.components.core.pins import Pins, pinned
from pawl.components.packing.microbatches import Packing, lay_out
from pawl.components.recipe.load import load_recipe
from pawl.components.records import REFERENCE_LOGPROBS, Annotation, Sampling, samples_of
from pawl.components.runs.backends import build_trainer
from pawl.components.runs.export import complete_adapter_folder, complete_model_folder
from pawl.components.runs.inputs import open_inputs
from tests.components.chat_templates import FAMILIES, tokenizer_of
from tests.reference import plain_logprobs
from tests.tiny import tiny_module, write_rows


def inputs_of(folder, name, rows, *overrides):
    """Open a base model, which does not know the tokens at which the family's chat models stop."""
    tokenizer = tokenizer_of(FAMILIES[name].template)
    tiny_module(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    model = {"name": str(folder / "base"), "precision": "float32"}
    data = {"train": str(write_rows(folder / "rows.jsonl", rows))}
    return open_inputs(load_recipe({"model": model, "data": data}, overrides))


def turns(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


@pytest.mark.parametrize("shares_prefixes", [True, False])
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_loss_of_several_contexts_is_that_of_each_one_alone(kind, shares_prefixes, tmp_path):
    first = turns("a", "<think>b</think>c", "d", "<think>e</think>f", "g", "h")
    second = turns("a", "<think>i</think>j", "k", "l")
    rows = [{"messages": first}, {"messages": second}] if kind == "sft" else [{"chosen": first, "rejected": second}]
    inputs = inputs_of(tmp_path, "qwen3", rows, f"algorithm.type={kind}")
    algorithm, groups = build_algorithm(inputs.recipe), inputs.train.examples(range(len(rows)))
    samples = samples_of(algorithm.prepare(group, inputs.model.pad_token_id) for group in groups)
    samples = [x.annotated(Annotation({REFERENCE_LOGPROBS: x.spread(-6)})) for x in samples]
    assert [len(x.contexts()) for x in samples] == [3, 2]

    module = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    with torch.no_grad():
        chosen, rejected = (
            torch.cat([plain_logprobs(module, x.token_ids, x.loss_mask, Sampling()) for x in sample.contexts()]).numpy()
            for sample in samples
        )
    margin = (chosen + 6).sum() - (rejected + 6).sum()
    wanted = -np.concatenate([chosen, rejected]).mean() if kind == "sft" else np.logaddexp(0, -0.1 * margin)

    trainer = build_trainer(inputs.recipe, inputs.model.files, torch.device("cpu"))
    layout, by_id = lay_out(samples, algorithm.loss, Packing(100, shares_prefixes), 1), {x.id: x for x in samples}
    parts = [[by_id[id] for id in ids] for ids in layout.microbatches[0]]
    tally = trainer.accumulate(parts, algorithm.loss, layout.totals, Sampling(), ["policy"])
    assert tally.loss == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("complete", [complete_model_folder, complete_adapter_folder])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("qwen3", {"enable_thinking": False}), ("llama3", {"date_string": 'a "day"'}), ("glm", {})],
)
def test_an_export_prompts_and_stops_as_it_was_trained(complete, name, arguments, tmp_path):
    settings = "algorithm.type=sft", f"model.chat_template_kwargs={json.dumps(arguments)}"
    inputs = inputs_of(tmp_path, name, [{"messages": turns("a", "b")}], *settings)
    (folder := tmp_path / "export").mkdir()
    complete(folder, inputs.recipe, inputs.model)
    tokenizer, (group,) = AutoTokenizer.from_pretrained(folder), inputs.train.examples([0])
    prompt = tokenizer.apply_chat_template(turns("a"), add_generation_prompt=True, return_dict=False)
    assert prompt == list(group.prompt.token_ids)
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"</s>", *FAMILIES[name].stops}
    assert group.samples[0].token_ids[group.samples[0].loss_mask][-1] in stops


def test_a_template_writes_the_date_of_the_run(tmp_path):
    with pinned(Pins(date="2020-02-29")):
        inputs = inputs_of(tmp_path, "llama3", [{"messages": turns("a", "b")}], "algorithm.type=sft")
    assert "Today: 29 Feb 2020" in inputs.tokenizer.decode(inputs.train.examples([0])[0].prompt.token_ids)
