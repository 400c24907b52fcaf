"""Measures the gap between the sampler's and the trainer's logprobs in bfloat16, with and without router replay."""

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pawl.components.config.optimisation import OptimizerSettings
from pawl.components.engines.native.builtin import SharedWeightsEngine
from pawl.components.losses.base import sum_counts
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.models.language_model import LanguageModel
from pawl.components.packing.microbatches import Packing, pack_samples
from pawl.components.records import SAMPLER_LOGPROBS, Prompt, RolloutSpec, Sample, Sampling, samples_of
from pawl.components.rollout.generation import roll_out
from pawl.components.rollout.routes import SharedRoutes
from pawl.components.trainers.base import LogprobQuery, TrainerSettings
from pawl.components.trainers.torch_trainer import TorchTrainer

_VOCABULARY, _PROMPT_TOKENS, _SAMPLES_PER_PROMPT = 512, 24, 4
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
_SIZES |= {"vocab_size": _VOCABULARY, "num_experts_per_tok": 4}
_EXPERTS = {"moe_intermediate_size": 128, "norm_topk_prob": True}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": _EXPERTS | {"num_experts": 32, "head_dim": 32},
    "deepseek_v3": _EXPERTS | _LATENT | {"n_routed_experts": 32, "first_k_dense_replace": 1},
    "gpt_oss": {"num_local_experts": 32, "head_dim": 32, "intermediate_size": 128},
}


@dataclass(frozen=True)
class Gaps:
    """For each sampled token, the absolute difference between the sampler's and the trainer's logprob."""

    own_routes: np.ndarray
    replayed: np.ndarray
    router_mismatch: float


def save_random_mixture(family: str, layers: int, folder: Path) -> Path:
    sizes = _SIZES | FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes, num_hidden_layers=layers, initializer_range=0.08)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def measure_gaps(folder: Path, device: torch.device, prompts: int, new_tokens: int) -> Gaps:
    """Sample once, and let a trainer with the very same weights score the samples with and without their routes."""
    model = LanguageModel.load(folder, torch.bfloat16, device)
    model.tune_passes()
    openings = np.random.default_rng(0).integers(0, model.vocab_size, (prompts, _PROMPT_TOKENS)).tolist()
    spec = RolloutSpec(0, _SAMPLES_PER_PROMPT, new_tokens, 1 << 30, Sampling(), records_routes=True)
    engine = SharedWeightsEngine(model, str, prompts * _SAMPLES_PER_PROMPT)
    samples = samples_of(roll_out(engine, [Prompt(n, n, "", {}, tuple(x)) for n, x in enumerate(openings)], spec, str))
    samples = list(map(SharedRoutes(samples).agreed, samples))
    trainer, loss = TorchTrainer(model, TrainerSettings({"policy": OptimizerSettings()})), LikelihoodLoss()

    def gaps(given: list[Sample]) -> np.ndarray:
        found = trainer.logprobs(pack_samples(given, Packing(4096)), LogprobQuery("policy", Sampling()))
        return np.concatenate([np.abs(found[x.id] - x.columns[SAMPLER_LOGPROBS])[x.loss_mask] for x in given])

    tally = trainer.evaluate(pack_samples(samples, Packing(4096)), loss, sum_counts(loss, samples), Sampling())
    return Gaps(gaps([replace(x, routes=None) for x in samples]), gaps(samples), tally.metrics()["router_mismatch"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a real model's folder, in place of the random ones")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    print("| Model | Routes that differ | Replay | Mean gap | 99th percentile | Largest |\n|---|---|---|---|---|---|")
    for name in [arguments.model.name] if arguments.model else arguments.families:
        with tempfile.TemporaryDirectory() as scratch:
            folder = arguments.model or save_random_mixture(name, arguments.layers, Path(scratch))
            found = measure_gaps(folder, arguments.device, arguments.prompts, arguments.new_tokens)
        for replay, gaps in (("no", found.own_routes), ("yes", found.replayed)):
            figures = " | ".join(f"{x:.4f}" for x in (gaps.mean(), np.quantile(gaps, 0.99), gaps.max()))
            print(f"| `{name}` | {found.router_mismatch:.1%} | {replay} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
