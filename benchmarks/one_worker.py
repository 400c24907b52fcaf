"""Times the stages that one worker does for the whole batch: `python -m benchmarks.one_worker`."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from pawl.components.algorithms.base import build_algorithm
from pawl.components.core.files import write_lines
from pawl.components.core.handles import Batch
from pawl.components.metrics.summary import rollout_row, summarise_training
from pawl.components.packing.microbatches import Packing, lay_out
from pawl.components.records import REFERENCE_LOGPROBS, SAMPLER_LOGPROBS, Grade, Group, Prompt, Sample, samples_of
from pawl.components.storage.journal import Journal
from pawl.pipelines.launch.recipe_source import resolve_recipe

_SAMPLES, _PROMPT_TOKENS, _NEW_TOKENS, _PROMPTS_PER_RANK = 16, 200, 1000, 8


def _group(draw: int) -> Group:
    random = np.random.default_rng(draw)
    prompt, samples = random.integers(150_000, size=_PROMPT_TOKENS, dtype=np.int32), []
    for index in range(_SAMPLES):
        ids = np.concatenate([prompt, random.integers(150_000, size=_NEW_TOKENS, dtype=np.int32)])
        columns = {name: -random.random(len(ids), np.float32) for name in (SAMPLER_LOGPROBS, REFERENCE_LOGPROBS)}
        mask, text = np.arange(len(ids)) >= _PROMPT_TOKENS, "word" * _NEW_TOKENS
        samples.append(Sample(f"{draw}-{index}", draw, ids, mask, columns, (), text, grade=Grade(index % 2)))
    return Group(Prompt(draw, draw, "word" * _PROMPT_TOKENS, {}, tuple(prompt.tolist())), tuple(samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=512)
    prompts, recipe = parser.parse_args().prompts, resolve_recipe("grpo-8b-8gpu", ())
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        algorithm, journal = build_algorithm(recipe), Journal(Path(scratch))
        sampled = Batch(1, range(prompts), ("generate",))
        for draw in sampled.group_ids:
            journal.write_group("generate", _group(draw))

        def advantage() -> None:
            groups = journal.read(sampled)
            notes = algorithm.estimator(samples_of(groups), torch.device("cpu")).notes
            journal.write_annotations("advantage", groups, notes)

        def pack() -> None:
            packing = Packing(recipe.train.microbatch_tokens, computes_prefix_once=False)
            samples = samples_of(journal.read(sampled.extended("advantage")))
            lay_out(samples, algorithm.loss, packing, max(prompts // _PROMPTS_PER_RANK, 1))

        def report() -> None:
            groups = journal.read(sampled.extended("advantage"))
            write_lines(Path(scratch, "rollouts"), (rollout_row(group, x) for group in groups for x in group.samples))
            summarise_training(groups, recipe.logging.sample_rollouts)

        for stage in (advantage, pack, report):
            began = time.process_time()
            stage()
            print(f"{stage.__name__}: {time.process_time() - began:.1f} s for {prompts * _SAMPLES} samples")


if __name__ == "__main__":
    main()
