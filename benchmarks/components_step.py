"""Times a GRPO step on the components alone, with a random model. Needs only torch and transformers."""

import argparse
import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pawl.components.algorithm import build_algorithm
from pawl.components.backends import trainer_settings
from pawl.components.engines.builtin import BuiltinEngine
from pawl.components.models.hardware import choose_dtype, keep_freed_memory
from pawl.components.models.language_model import LanguageModel
from pawl.components.packing.microbatches import Packing
from pawl.components.packing.plan import lay_out, pack_samples
from pawl.components.recipe import schema
from pawl.components.recipe.data import DataSource
from pawl.components.records import Annotation, Grade, Prompt, samples_of
from pawl.components.rollout import RolloutSpec, roll_out
from pawl.components.trainers.torch_trainer import TorchTrainer

_DIMENSIONS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1.5b": (1536, 8960, 28, 12, 2, 151936),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto")
    sizes = {"prompts": 4, "samples": 8, "prompt-tokens": 96, "new-tokens": 64, "microbatch-tokens": 1024, "steps": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device, packing = torch.device(arguments.device), Packing(arguments.microbatch_tokens)
    dtype = choose_dtype(arguments.precision, device)
    keep_freed_memory()
    torch.manual_seed(0)
    *dimensions, vocab = SHAPES[arguments.shape]
    shape = dict(zip(_DIMENSIONS, dimensions, strict=True))
    with device:
        config = AutoConfig.for_model("llama", vocab_size=vocab, tie_word_embeddings=True, **shape)
        module = AutoModelForCausalLM.from_config(config)
    sampler = copy.deepcopy(module)
    for parameter in sampler.parameters():  # Not `to`, which would round the rotary frequencies as well.
        parameter.data = parameter.data.to(dtype)

    unused = {"model": schema.ModelSettings(name="-"), "data": schema.DataSettings(train=DataSource(name="-"))}
    recipe = schema.Recipe(**unused, algorithm=schema.GrpoSettings(kl_coef=0.01))
    algorithm, sampling = build_algorithm(recipe), recipe.rollout.sampling
    engine = BuiltinEngine(LanguageModel(sampler), str, arguments.prompts * arguments.samples)
    reference = LanguageModel(copy.deepcopy(module).requires_grad_(False))
    trainer = TorchTrainer(LanguageModel(module), trainer_settings(recipe), dtype, reference)
    spec = RolloutSpec(0, arguments.samples, arguments.new_tokens, 1 << 30, sampling)
    random = np.random.default_rng(0)
    seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds[stage].append(time.perf_counter() - began)

    for step in range(arguments.steps + 1):
        rows = random.integers(vocab, size=(arguments.prompts, arguments.prompt_tokens)).tolist()
        prompts = [Prompt(step * len(rows) + index, index, "", {}, tuple(row)) for index, row in enumerate(rows)]
        with timed("generate"):
            samples = samples_of(roll_out(engine, prompts, spec, str))
            samples = [sample.annotated(Annotation(grade=Grade(random.random()))) for sample in samples]
        with timed("logprob"):
            for name, query in algorithm.queries.items():
                columns = trainer.logprobs(pack_samples(samples, packing), query)
                samples = [sample.annotated(Annotation({name: columns[sample.id]})) for sample in samples]
        with timed("train"):
            notes = algorithm.estimator(samples, device).notes
            by_id = {sample.id: sample.annotated(notes[sample.id]) for sample in samples}
            layout = lay_out(list(by_id.values()), algorithm.loss, packing, 1)
            microbatches = [[by_id[id] for id in ids] for ids in layout.microbatches[0]]
            result = trainer.update(microbatches, algorithm.loss, layout.totals, sampling, {"policy": 1e-6})
        with timed("sync_weights"):
            for bucket in trainer.weight_buckets(1 << 27):
                engine.load_weights(bucket)
            engine.commit_weights(step + 1)

    means = {stage: float(np.mean(times[1:])) for stage, times in seconds.items()}  # The first step warms up.
    print(f"{arguments.shape} on {device} in {dtype}: {sum(means.values()):.2f} s a step")
    print(", ".join(f"{stage} {mean:.2f} s" for stage, mean in means.items()))
    error = result.tally.metrics()["token_mult_prob_error"]
    print(f"{layout.totals['tokens']:.0f} generated tokens, token_mult_prob_error {error:.5f}")


if __name__ == "__main__":
    main()
