"""Training and sampling in bfloat16: the fast path's probe, master weights, and the ratio of an on-policy update."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from pawl.components.algorithms.base import build_algorithm
from pawl.components.kernels.tree_attention import TreeAttention
from pawl.components.losses.base import sum_counts
from pawl.components.models.files import find_files
from pawl.components.models.language_model import LanguageModel
from pawl.components.packing.microbatches import Packing, pack_samples
from pawl.components.records import (
    ADVANTAGES,
    OLD_LOGPROBS,
    SAMPLER_LOGPROBS,
    Annotation,
    Prompt,
    RolloutSpec,
    Sampling,
    samples_of,
)
from pawl.components.rollout.generation import roll_out
from pawl.components.runs.backends import build_engine_on, build_trainer
from pawl.components.trainers.base import LogprobQuery
from tests.parity import BF16, LORA, Case, saved_model
from tests.reference import plain_logprobs
from tests.tiny import tiny_module

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSPO = "algorithm={type: grpo, loss: {ratio: sequence, average: sequence, clip_low: 3.0e-4, clip_high: 4.0e-4}}"


def built(folder, device, *overrides):
    case = Case("sft", folder, (BF16, GSPO, "train.passes=2", *overrides))
    trainer = build_trainer(case.recipe(), case.files, device)
    return case.recipe(), trainer, build_engine_on(trainer, case.recipe(), str)


def sampled(engine, prompt_ids, new_tokens=24):
    prompts = [Prompt(draw, 0, "", {}, tuple(ids)) for draw, ids in enumerate(prompt_ids)]
    samples = samples_of(roll_out(engine, prompts, RolloutSpec(0, 4, new_tokens, 500, Sampling()), str))
    return [x.annotated(Annotation({ADVANTAGES: x.spread(n % 2 - 0.5)})) for n, x in enumerate(samples)]


def updated(recipe, trainer, samples, lr=1e-3, is_first_update=True):
    """Return the metrics of an update whose old logprobs come from a pass that was packed differently."""
    old = trainer.logprobs(pack_samples(samples, Packing(40)), LogprobQuery("policy", Sampling()))
    samples = [sample.annotated(Annotation({OLD_LOGPROBS: old[sample.id]})) for sample in samples]
    loss = build_algorithm(recipe, is_first_update=is_first_update).loss
    result = trainer.update([samples], loss, sum_counts(loss, samples), Sampling(), {"policy": lr})
    return result.tally.metrics()


@pytest.mark.gpu_path
@pytest.mark.pretrained
def test_smollm2_takes_the_fast_path_and_its_sampler_trainer_and_float32_agree(device):
    plain = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    chats = [[{"role": "user", "content": text}] for text in ("What is 17 times 3?", "Name three rivers.")]
    prompt_ids = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(chats, add_generation_prompt=True)
    folder = find_files(SMOLLM2, None, "model.name", with_weights=True).folder
    recipe, trainer, engine = built(folder, device, "algorithm.kl_coef=0")
    assert trainer.slow_reason is None and not trainer.kernel_notes
    samples = sampled(engine, prompt_ids["input_ids"])
    with torch.no_grad():
        exact = torch.cat([plain_logprobs(plain, x.token_ids, x.loss_mask, Sampling()) for x in samples]).numpy()
    assert np.abs(np.concatenate([x.columns[SAMPLER_LOGPROBS][x.loss_mask] for x in samples]) - exact).mean() < 0.05

    noisy = updated(recipe, trainer, samples, lr=0, is_first_update=False)
    assert noisy["probs_ratio_min"] < 1 < noisy["probs_ratio_max"]
    first = updated(recipe, trainer, samples)
    assert (first["probs_ratio_min"], first["probs_ratio_max"], first["clipped_share"]) == (1, 1, 0)
    assert first["token_mult_prob_error"] < 1.05


def test_a_model_with_large_queries_and_keys_takes_the_fast_path_and_samples_on_policy(tmp_path, device):
    """As in Qwen2, biases make q.k some thousands, in the dimensions that the rotary embedding hardly turns."""
    module = tiny_module("qwen2", hidden_size=128, initializer_range=0.06, rope_theta=1e9)
    for layer in module.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.data.view(-1, 2, 16)[..., -4:] = 24
            projection.weight.data.view(-1, 2, 16, 128)[:, :, -4:] = 0
    module.save_pretrained(tmp_path)
    recipe, trainer, engine = built(tmp_path, device)
    assert trainer.slow_reason is None
    metrics = updated(recipe, trainer, samples := sampled(engine, [(1, 9, 10), (1, 7)]))
    assert (metrics["probs_ratio_min"], metrics["probs_ratio_max"]) == (1, 1)
    assert metrics["token_mult_prob_error"] < 1.02
    for sample in samples:
        exact = plain_logprobs(module, sample.token_ids, sample.loss_mask, Sampling()).detach().numpy()
        assert np.abs(sample.columns[SAMPLER_LOGPROBS][sample.loss_mask] - exact).mean() < 0.03


def test_a_model_that_mixes_neighbouring_tokens_is_found_out_in_bfloat16():
    module = tiny_module().bfloat16()
    module.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden + hidden.roll(1, 1) / 2)
    assert "logits change" in LanguageModel(module).slow_reason


def test_running_out_of_memory_in_the_probe_does_not_choose_the_slow_path(monkeypatch):
    monkeypatch.setattr(TreeAttention, "__call__", lambda *_: torch.empty(1 << 60))
    with pytest.raises(RuntimeError, match="allocate"):
        LanguageModel(tiny_module())


@pytest.mark.parametrize("overrides", [("algorithm.kl_coef=0.1",), (LORA,)], ids=["reference", "lora"])
def test_models_are_held_in_bfloat16_and_exported_without_rounding(tmp_path, device, overrides):
    folder = saved_model(tmp_path, "qwen2")
    recipe, trainer, engine = built(folder, device, *overrides)
    models = [trainer.model, *filter(None, [trainer._reference])]
    assert engine.model is trainer.model and len(models) == 1 + (LORA not in overrides)
    assert {x.dtype for model in models for x in model.parameters()} == {torch.bfloat16}
    trainer.export(tmp_path / "start")
    torch.testing.assert_close(
        *(load_file(x / "model.safetensors") for x in (tmp_path / "start", folder)), atol=0, rtol=0
    )

    updated(
        replace(recipe, algorithm=replace(recipe.algorithm, kl_coef=0)), trainer, sampled(engine, [(1, 9)]), lr=0.02
    )
    trainer.export(tmp_path / "end")
    exported, before = (AutoModelForCausalLM.from_pretrained(x) for x in (tmp_path / "end", folder))
    assert exported.dtype == torch.float32
    engine.commit_weights(1)
    samples = sampled(engine, [(1, 9), (1, 12)])
    gaps = [
        np.mean(
            [
                np.abs(
                    x.columns[SAMPLER_LOGPROBS][x.loss_mask]
                    - plain_logprobs(each, x.token_ids, x.loss_mask, Sampling()).detach().numpy()
                ).mean()
                for x in samples
            ]
        )
        for each in (exported, before)
    ]
    assert gaps[0] < 0.03 < gaps[1] / 2  # The engine has the new weights, though nothing was sent to it.


def test_a_sleeping_trainer_holds_only_the_policy_that_it_keeps_and_wakes_unchanged(tmp_path, device):
    folder, weights = saved_model(tmp_path, "qwen2"), []
    for sleeps in (False, True):
        recipe, trainer, engine = built(folder, device)
        updated(recipe, trainer, sampled(engine, [(1, 9)]))
        if sleeps:
            state = trainer._optimizers["policy"].tensors()
            trainer.sleep()
            assert not any(x.untyped_storage().nbytes() for x in (*state, *trainer.model.parameters()))
            trainer.sleep(keeps_policy=True)
            assert not any(x.untyped_storage().nbytes() for x in state)
        engine.commit_weights(1)
        samples = sampled(engine, [(1, 12)])
        trainer.wake()
        updated(recipe, trainer, samples)
        weights.append(trainer.model.weights())
    torch.testing.assert_close(*weights, **({"atol": 0, "rtol": 0} if device.type == "cpu" else {}))


def test_experts_take_grouped_products_in_bfloat16(tmp_path, device):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "grouped_mm" in operator.__name__:
                grouped.append({x.dtype for x in args[:2]})
            return operator(*args, **kwargs or {})

    (recipe, trainer, engine), grouped = built(saved_model(tmp_path, "qwen3_moe"), device), []
    samples = sampled(engine, [(1, 9)])
    loss = build_algorithm(recipe).loss
    with Products():
        trainer.update([samples], loss, sum_counts(loss, samples), Sampling(), {"policy": 1e-3})
    assert grouped == [{torch.bfloat16}] * 12  # Two layers of two products, each once forward and twice backward.


def test_sampling_leaves_the_compiled_layers_to_training(tmp_path, monkeypatch):
    def counted(function, **_):
        return lambda *args, **kwargs: modes.append(torch.is_inference_mode_enabled()) or function(*args, **kwargs)

    modes = []
    monkeypatch.setattr(torch, "compile", counted)
    recipe, trainer, engine = built(saved_model(tmp_path), torch.device("cpu"), "train.backend.compile=true")
    updated(recipe, trainer, sampled(engine, [(1, 9)]))
    assert modes and not any(modes)
