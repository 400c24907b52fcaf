"""LoRA, value heads and score models in the trainer, each against the stock libraries."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from pawl.components.losses.base import sum_counts
from pawl.components.packing.microbatches import Packing, lay_out
from pawl.components.records import REFERENCE_LOGPROBS, RETURNS, Annotation, Sampling
from pawl.components.runs.export import complete_model_folder
from pawl.components.trainers.snapshot import StoredSnapshot
from tests.lora import Rig, stock_logprobs
from tests.reference import graded_samples, uneven_samples
from tests.tiny import tiny_module

LORA = "model.lora={rank: 4, alpha: 8}"


def with_reference(samples):
    return [sample.annotated(Annotation({REFERENCE_LOGPROBS: sample.spread(-3)})) for sample in samples]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma2", "gpt2", "bloom"])
def test_the_merged_model_and_the_adapter_are_the_policy_and_the_base_is_the_reference(family, device, tmp_path):
    rig = Rig(tmp_path, family, device, "algorithm.type=dpo", LORA)
    samples = with_reference(rig.pairs()[1])
    rig.learn(samples, "policy")
    rig.trainer.export(tmp_path / "model")
    rig.trainer.export_adapter(tmp_path / "adapter")
    policy, start = rig.ask(samples, "policy"), stock_logprobs(tiny_module(family), samples)
    assert np.abs(policy - start).max() > 0.1
    np.testing.assert_allclose(rig.ask(samples, "reference"), start, atol=1e-4)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    for copy in (AutoModelForCausalLM.from_pretrained(tmp_path / "model"), adapted):
        np.testing.assert_allclose(stock_logprobs(copy, samples), policy, atol=1e-4)
    assert rig.trainer._reference is None


def test_a_lora_checkpoint_holds_only_adapters_and_goes_on_exactly(tmp_path):
    saved, loaded = (Rig(tmp_path, "llama", torch.device("cpu"), "algorithm.type=sft", LORA) for _ in range(2))
    samples = uneven_samples()
    saved.learn(samples, "policy")
    saved.ask(samples, "reference")  # Switching the adapters off and on must leave them learning.
    saved.trainer.snapshot()(tmp_path)
    assert {"lora_" in name for name in StoredSnapshot(tmp_path).shapes if name.startswith("weights/")} == {True}
    loaded.trainer.load(tmp_path)
    before = loaded.ask(samples, "policy")
    for rig in (saved, loaded):
        rig.learn(samples, "policy")
    np.testing.assert_array_equal(loaded.ask(samples, "policy"), saved.ask(samples, "policy"))
    assert loaded.ask(samples, "policy").mean() > before.mean()


@pytest.mark.parametrize(("family", "lora"), [("llama", False), ("qwen2", True), ("gpt2", False), ("bloom", False)])
def test_a_reward_model_gives_the_scores_of_the_stock_classifier(family, lora, device, tmp_path):
    rig = Rig(tmp_path, family, device, "algorithm.type=reward_model", *[LORA] * lora)
    plain, prepared = rig.pairs()
    first, second = rig.learn(prepared, "policy")
    assert first.tally.loss == pytest.approx(np.log(2)) and second.tally.loss < first.tally.loss
    rig.trainer.export(tmp_path / "model")
    complete_model_folder(tmp_path / "model", rig.recipe, rig.info)
    copies = [AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")]
    if lora:
        rig.trainer.export_adapter(tmp_path / "adapter")
        base = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
        copies.append(PeftModel.from_pretrained(base, tmp_path / "adapter"))
    for copy in copies:
        scores = [copy(input_ids=torch.tensor(sample.token_ids)[None]).logits.item() for sample in plain]
        np.testing.assert_allclose(rig.ask(prepared, "policy", "values"), scores, atol=1e-4)


def test_dpo_computes_each_prompt_once_and_gives_the_plain_loss(device, tmp_path):
    rig = Rig(tmp_path, "llama", device, "algorithm.type=dpo")
    samples, loss = with_reference(rig.pairs()[1]), rig.algorithm.loss
    margins = np.array([(stock_logprobs(tiny_module(), [sample]) + 3).sum() for sample in samples]).reshape(-1, 2)
    expected = np.logaddexp(0, -0.1 * (margins[:, 0] - margins[:, 1])).mean()
    assert rig.trainer.evaluate([samples], loss, sum_counts(loss, samples), Sampling()).loss == pytest.approx(expected)
    assert rig.learn(samples, "policy")[0].tally.loss == pytest.approx(expected)
    prompts = sum(sample.loss_mask.argmax() for sample in samples[::2])
    assert lay_out(samples, loss, Packing(1), 1).computed_tokens <= sum(len(s.token_ids) for s in samples) - prompts


def value_samples():
    return [sample.annotated(Annotation({RETURNS: sample.spread(1.0)})) for sample in graded_samples()]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("lora", [False, True])
def test_warming_up_a_value_head_leaves_the_policy_alone(family, lora, device, tmp_path):
    rig = Rig(
        tmp_path, family, device, "algorithm.type=ppo", "algorithm.critic={kind: head, clip: null}", *[LORA] * lora
    )
    samples = value_samples()
    first, second = rig.learn(samples, "critic")
    assert first.tally.loss == pytest.approx(0.5) and second.tally.loss < 0.5
    np.testing.assert_allclose(rig.ask(samples, "policy"), stock_logprobs(tiny_module(family), samples), atol=1e-4)


def test_a_value_is_read_before_its_token(device, tmp_path):
    rig = Rig(tmp_path, "llama", device, "algorithm.type=ppo", role="critic")
    rig.learn(value_samples(), "critic")
    sample = max(uneven_samples(), key=lambda sample: sample.num_trained)
    other = replace(sample, token_ids=np.concatenate([sample.token_ids[:-2], sample.token_ids[-2:] ^ 1]))
    differs = np.abs(rig.ask([sample], "critic", "values") - rig.ask([other], "critic", "values")) > 1e-5
    assert np.flatnonzero(differs).tolist() == [sample.num_trained - 1]
