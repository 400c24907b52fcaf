"""A GRPO step on a device without values, for its host reads, its operators and its memory.

The plain kernels run there. FlexAttention, the Triton kernels and compiled code would lower each count.
"""

import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.plain_loop import recipe_of
from benchmarks.workload import Workload
from pawl.components.algorithms.base import build_algorithm
from pawl.components.engines.native.builtin import SharedWeightsEngine
from pawl.components.kernels import blocked_attention, fused_head, pointwise
from pawl.components.kernels.attention_hook import IMPLEMENTATION
from pawl.components.losses.base import sum_counts
from pawl.components.losses.tally import DeviceTally
from pawl.components.models import fast_path_probe, token_outputs
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.precision import round_parameters
from pawl.components.packing.microbatches import Packing, pack_samples
from pawl.components.records import (
    ADVANTAGES,
    REFERENCE_LOGPROBS,
    SAMPLER_LOGPROBS,
    Annotation,
    Prompt,
    RolloutSpec,
    Sample,
    samples_of,
)
from pawl.components.rollout.generation import roll_out
from pawl.components.runs.backends import trainer_settings
from pawl.components.runs.memory_estimate import Device, trainer_memory
from pawl.components.trainers.sharding.plan import make_plan
from pawl.components.trainers.sharding.rank_group import ShardedRankGroup
from pawl.components.trainers.torch_trainer import TorchTrainer
from tests.fake_device import fake_device, in_fresh_process, module_on
from tests.tiny import SHARING

pytestmark = pytest.mark.gpu_path

LAYERS, NEW_TOKENS = 3, 64
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
QWEN3_8B |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}


def _costs_of_a_step():
    """Return each stage's operators and the lines that made the host wait, and the number of microbatches."""
    recipe, costs = recipe_of(Workload("-", "", 0, 0, "bfloat16", 4, 4, NEW_TOKENS, microbatch_tokens=300)), {}
    algorithm, config = build_algorithm(recipe), SHARING["qwen2"] | {"num_hidden_layers": LAYERS}

    def note(stage):
        costs[stage] = watch.operators.total(), dict(watch.reads)
        watch.reset()

    with fake_device() as watch:
        with mock.patch.object(fast_path_probe, "excess_error", lambda *_: torch.zeros(())):
            policy, reference = (
                LanguageModel(module_on(watch.device, AutoConfig.for_model("qwen2", **config))) for _ in "ab"
            )
        assert policy.slow_reason is None
        with mock.patch("torch.optim.adam._device_dtype_check_for_fused"):
            trainer = TorchTrainer(policy, trainer_settings(recipe), reference.requires_grad_(False))
            engine, prompts = (
                SharedWeightsEngine(policy, str, 16),
                [Prompt(n, n, "", {}, (1, 7, 8 + n)) for n in range(4)],
            )
            watch.reset()
            samples = samples_of(roll_out(engine, prompts, RolloutSpec(0, 4, NEW_TOKENS, 500, algorithm.sampling), str))
            note("generate")
            # Whatever is read from this device is 1, so the samples are made to differ here.
            samples = [replace(x, token_ids=np.where(x.loss_mask, 6 + n, x.token_ids)) for n, x in enumerate(samples)]
            columns = trainer.logprobs(pack_samples(samples, Packing(300)), algorithm.queries[REFERENCE_LOGPROBS])
            note("logprob")
            samples = [
                x.annotated(Annotation({REFERENCE_LOGPROBS: columns[x.id], ADVANTAGES: x.spread(1)})) for x in samples
            ]
            microbatches, totals = pack_samples(samples, Packing(300)), sum_counts(algorithm.loss, samples)
            assert trainer.update(microbatches, algorithm.loss, totals, algorithm.sampling, {"policy": 1e-6}).applied
            note("train")
    return costs, len(microbatches)


def test_a_step_keeps_to_its_budgets_of_host_reads_and_operators():
    costs, microbatches = in_fresh_process(_costs_of_a_step)
    (generate, generate_reads), (logprob, logprob_reads), (train, train_reads) = costs.values()
    assert microbatches == 4
    assert sum(generate_reads.values()) <= 2 + NEW_TOKENS / 16, generate_reads
    assert sum(logprob_reads.values()) == 1, logprob_reads
    assert sum(train_reads.values()) == 2, train_reads  # The loss's figures, and the gradient's norm.
    assert generate / NEW_TOKENS < 280
    assert logprob / microbatches < 230
    assert train / microbatches < 920


class _PeakMemory(TorchDispatchMode):
    """FSDP2 frees a storage by resizing it, so the sizes are read anew at each large allocation."""

    def __init__(self):
        super().__init__()
        self.peak_bytes, self._storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result) and not result.is_meta and not operator.is_view:
            self._storages.add(result.untyped_storage())
            if result.nbytes > 1 << 25:
                self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._storages))
        return result


def _peak_and_estimate_of_the_8b_recipe(recipe):
    """Measure the first of 8 ranks with a GPU's block sizes, adding Adam's moments, which a first pass lacks."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    for table in (blocked_attention.BLOCK_QUERIES, fused_head._TILE, token_outputs.LOGITS_PER_CHUNK):
        table["cpu"] = table["cuda"]
    cpu, longest, algorithm = torch.device("cpu"), recipe.model.max_length, build_algorithm(recipe)
    with torch.device("meta"):
        policy, reference = (
            LanguageModel(AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **QWEN3_8B))) for _ in "ab"
        )
    estimate = trainer_memory(recipe, policy, "policy", 8, Device("cuda", 2), longest)
    round_parameters(reference.requires_grad_(False).module, torch.bfloat16)
    rank_group = ShardedRankGroup(recipe.train.backend, cpu, torch.bfloat16)
    for model in (policy, reference):
        model.module.set_attn_implementation(IMPLEMENTATION)
        pointwise.replace_layers(model.module, pointwise.EAGER)
        rank_group.shard(model, make_plan(model, recipe.train.backend))
    rank_group.rounds = lambda _, microbatches: iter(microbatches)
    count, random = max(recipe.train.microbatch_tokens // longest, 1), np.random.default_rng(0)
    samples = [Sample(str(n), n, random.integers(9, 10**5, longest), np.arange(longest) > 0) for n in range(count)]
    names = (ADVANTAGES, SAMPLER_LOGPROBS, REFERENCE_LOGPROBS)
    samples = [replace(x, columns=dict.fromkeys(names, x.spread(1))) for x in samples]
    with FakeTensorMode(allow_non_fake_inputs=True), _PeakMemory() as memory, mock.patch.object(DeviceTally, "read"):
        policy, reference = (model.to_empty(device="cpu") for model in (policy, reference))
        trainer = TorchTrainer(policy, trainer_settings(recipe), reference, rank_group=rank_group)
        totals = sum_counts(algorithm.loss, samples)
        trainer.accumulate([samples] * 2, algorithm.loss, totals, algorithm.sampling, ["policy"])
    moments = 2 * sum(x.to_local().nbytes for x in policy.parameters())
    return memory.peak_bytes + moments, sum(estimate.values())


def test_the_8b_recipe_peaks_near_its_estimate():
    from pawl.components.recipe.load import load_recipe
    from pawl.pipelines.launch.recipe_source import shipped_recipes

    peak, estimate = in_fresh_process(
        _peak_and_estimate_of_the_8b_recipe, load_recipe(shipped_recipes()["grpo-8b-8gpu"])
    )
    print(f"peak {peak / 1e9:.1f} GB, estimate {estimate / 1e9:.1f} GB")
    assert 0.8 * estimate < peak < 1.05 * estimate
