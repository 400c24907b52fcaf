"""The memory estimate of LoRA, hybrids and latent attention, against the tensors that trainer and engine hold."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM

from pawl import pipelines
from pawl.components.algorithms.base import build_algorithm
from pawl.components.engines.base import Request
from pawl.components.kernels import blocked_attention, fused_head, pointwise
from pawl.components.kernels.attention_hook import IMPLEMENTATION
from pawl.components.losses.base import sum_counts
from pawl.components.losses.tally import DeviceTally
from pawl.components.models import token_outputs
from pawl.components.models.files import find_model
from pawl.components.models.precision import round_parameters
from pawl.components.recipe.load import load_recipe
from pawl.components.records import ADVANTAGES, REFERENCE_LOGPROBS, SAMPLER_LOGPROBS, Sample
from pawl.components.runs.backends import build_engine_on, trainer_settings
from pawl.components.runs.dry_build import dry_build
from pawl.components.runs.memory_estimate import Device, engine_memory, trainer_memory
from pawl.components.trainers.torch_trainer import TorchTrainer
from pawl.infra.pools.sizing import fits_together
from pawl.pipelines.launch.recipe_source import shipped_recipes
from tests.components.trainers.test_step_on_a_fake_device import QWEN3_8B, _PeakMemory
from tests.fake_device import in_fresh_process
from tests.parity import BF16, Case
from tests.tiny import shrunk_config

RECIPE, NF4 = "qlora-8b-24gb", "model.lora.base=nf4"
_WIDER = {"hidden_size": 64, "max_position_embeddings": 256}
_CHANGES = {"glm4_moe_lite": {"num_key_value_heads": 4}, "llama": {"intermediate_size": 192}}


@pytest.fixture
def qwen3_8b(tmp_path):
    AutoConfig.for_model("qwen3", **QWEN3_8B, max_position_embeddings=40960).save_pretrained(tmp_path)
    return f"model.name={tmp_path}"


def test_grpo_on_qwen3_8b_fits_in_24_gb_with_qlora(qwen3_8b):
    pools = pipelines.check(RECIPE, qwen3_8b, layout_only=True)["layout"]
    embeddings, adapters = 2 * 151936 * 4096, 43_646_976
    linear = 8_190_735_360 - embeddings
    assert pools["trainer"]["parts"]["weights"] == pytest.approx(
        0.5625 * linear + 2 * (embeddings + adapters), rel=1e-3
    )
    assert "weights" not in pools["engine"]["parts"] and fits_together(pools, 24e9)


def _peak_and_estimate(recipe):
    """Measure a pass of the whole model on tensors without values, with a GPU's block sizes."""
    for table in (blocked_attention.BLOCK_QUERIES, fused_head._TILE, token_outputs.LOGITS_PER_CHUNK):
        table["cpu"] = table["cuda"]
    model, algorithm = dry_build(recipe, find_model(recipe.model, False), "policy"), build_algorithm(recipe)
    estimate = trainer_memory(recipe, model, "policy", 1, Device("cuda", 2), recipe.model.max_length)
    round_parameters(model.module, torch.bfloat16)
    model.module.set_attn_implementation(IMPLEMENTATION)
    pointwise.replace_layers(model.module, pointwise.EAGER)
    length, random = recipe.train.microbatch_tokens // 4, np.random.default_rng(0)
    samples = [Sample(str(n), n, random.integers(9, 10**5, length), np.arange(length) > 0) for n in range(4)]
    samples = [
        replace(x, columns=dict.fromkeys((ADVANTAGES, SAMPLER_LOGPROBS, REFERENCE_LOGPROBS), x.spread(1)))
        for x in samples
    ]
    with FakeTensorMode(allow_non_fake_inputs=True), _PeakMemory() as memory, mock.patch.object(DeviceTally, "read"):
        model.to_empty(device="cpu").device = torch.device("cpu")
        trainer = TorchTrainer(model, trainer_settings(recipe))
        trainer.accumulate(
            [samples], algorithm.loss, sum_counts(algorithm.loss, samples), algorithm.sampling, ["policy"]
        )
    moments = 8 * sum(x.numel() for x in model.parameters() if x.requires_grad)  # A first pass lacks Adam's.
    return memory.peak_bytes + moments, sum(estimate.values())


@pytest.mark.gpu_path
def test_the_trainer_of_the_qlora_recipe_peaks_near_its_estimate(qwen3_8b):
    peak, estimate = in_fresh_process(_peak_and_estimate, load_recipe(shipped_recipes()[RECIPE], [qwen3_8b]))
    print(f"peak {peak / 1e9:.1f} GB, estimate {estimate / 1e9:.1f} GB")
    assert 0.8 * estimate < peak < 1.05 * estimate


def case_of(folder, family, *overrides):
    torch.manual_seed(0)
    config = shrunk_config(family, **_WIDER | _CHANGES.get(family, {}))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return Case("sft", folder, (BF16, "train.microbatch_tokens=128", *overrides))


@pytest.mark.families
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, ()) for family in ("qwen3_5_text", "nemotron_h", "glm4_moe_lite")),
        *(("llama", (x,)) for x in ("model.lora={}", NF4, "model.lora.dropout=0.1")),
        ("qwen3_moe", ("model.lora.rank=1",)),
    ],
)
def test_a_pass_keeps_about_what_is_estimated(tmp_path, family, overrides):
    case, kept = case_of(tmp_path, family, *overrides), {}
    recipe, samples = case.recipe(), [Sample("0", 0, np.arange(129) % 40, np.arange(129) > 0)]
    parts = trainer_memory(recipe, dry_build(recipe, case.files, "policy"), "policy", 1, Device("cpu", 2), 128)
    trainer, algorithm = case.trainer(), build_algorithm(recipe)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        trainer.accumulate(
            [samples], algorithm.loss, sum_counts(algorithm.loss, samples), algorithm.sampling, ["policy"]
        )
    for parameter in trainer.model.parameters():
        kept.pop(parameter.data_ptr(), None)
    assert parts["weights"] == pytest.approx(sum(x.nbytes for x in trainer.model.parameters()), rel=0.02)
    estimated = parts["activations"] + parts["logits"] + parts.get("expanded weights", 0)
    assert estimated == pytest.approx(sum(x.nbytes() for x in kept.values()), rel=0.25)


@pytest.mark.families
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "glm4_moe_lite", "gemma4_text"])
def test_the_engines_caches_are_as_estimated(tmp_path, family):
    rollout = "rollout={prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 64}"
    case = replace(case_of(tmp_path, family), scenario="value_head", overrides=(BF16, rollout))
    recipe = case.recipe()
    parts = engine_memory(recipe, dry_build(recipe, case.files, "policy"), Device("cpu", 2), 128)
    engine = build_engine_on(case.trainer(), recipe, str)
    engine.submit({n: Request((5 + n // 4,) * 64, n, 64) for n in range(8)})
    engine.step()
    decoder = engine._decoder
    pages = sum(x[1:].nbytes for layer in decoder._attention.cache.layers for x in layer)  # The first page is idle.
    assert parts["cache"] == pages
    if decoder._recurrence:
        slots = sum(x.nbytes for x in decoder._recurrence.cache.slots)
        assert 3 * slots < parts["recurrent states"] < 3.2 * slots  # At this size, folding copies them all twice.
    else:
        assert "recurrent states" not in parts


@pytest.mark.families
@pytest.mark.parametrize(("family", "numbers"), [("qwen3_5_text", 32), ("glm4_moe_lite", 4 * 16)])
def test_an_external_engine_caches_only_attention_layers_and_keeps_latents_compressed(tmp_path, family, numbers):
    rollout = "rollout={prompts_per_step: 1, samples_per_prompt: 2, max_new_tokens: 10, engine: {type: vllm}}"
    case = replace(case_of(tmp_path, family), scenario="value_head", overrides=(BF16, rollout))
    parts = engine_memory(case.recipe(), dry_build(case.recipe(), case.files, "policy"), Device("cuda", 2), 30)
    assert parts["cache"] == (20 + 2 * 10) * numbers * 2
    assert ("recurrent states" in parts) == (family == "qwen3_5_text")
