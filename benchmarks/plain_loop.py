"""A GRPO step as plain calls of the components in one process. Needs only torch and transformers."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workload import WARM_UP_STEPS, TimedStep, Workload, reward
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


class PlainLoop:
    def __init__(
        self, module: Any, workload: Workload, decode: Callable[[list[int]], str] = str, stops: tuple[int, ...] = ()
    ) -> None:
        keep_freed_memory()
        self._workload, self._decode, self._device = workload, decode, module.device
        self.dtype = choose_dtype(workload.precision, self._device)
        sampler, reference = copy.deepcopy(module), copy.deepcopy(module).requires_grad_(False)
        for parameter in sampler.parameters():  # Not `to`, which would round the rotary frequencies as well.
            parameter.data = parameter.data.to(self.dtype)
        unused = {"model": schema.ModelSettings(name="-"), "data": schema.DataSettings(train=DataSource(name="-"))}
        recipe = schema.Recipe(**unused, algorithm=schema.GrpoSettings(kl_coef=workload.kl_coef))
        self._algorithm, settings = build_algorithm(recipe), trainer_settings(recipe)
        self._engine = BuiltinEngine(LanguageModel(sampler), decode, workload.prompts * workload.samples)
        self._trainer = TorchTrainer(LanguageModel(module), settings, self.dtype, LanguageModel(reference))
        self._spec = RolloutSpec(0, workload.samples, workload.new_tokens, 1 << 30, recipe.rollout.sampling, stops)
        self._steps_done = 0
        self._stages: dict[str, float] = {}
        self.metrics: dict[str, float] = {}  # Of the last step.

    def step(self, prompt_ids: Sequence[Sequence[int]]) -> TimedStep:
        algorithm, trainer, packing = self._algorithm, self._trainer, Packing(self._workload.microbatch_tokens)
        self._steps_done += 1
        prompts = [Prompt(index, index, "", {}, tuple(ids)) for index, ids in enumerate(prompt_ids)]
        with self._timed("generate"):
            samples = samples_of(
                roll_out(self._engine, prompts, replace(self._spec, seed=self._steps_done), self._decode)
            )
            samples = [x.annotated(Annotation(grade=Grade(reward("", x.completion, {})))) for x in samples]
        with self._timed("logprob"):
            for name, query in algorithm.queries.items():
                columns = trainer.logprobs(pack_samples(samples, packing), query)
                samples = [sample.annotated(Annotation({name: columns[sample.id]})) for sample in samples]
        with self._timed("train"):
            notes = algorithm.estimator(samples, self._device).notes
            by_id = {sample.id: sample.annotated(notes[sample.id]) for sample in samples}
            layout = lay_out(list(by_id.values()), algorithm.loss, packing, 1)
            microbatches = [[by_id[id] for id in ids] for ids in layout.microbatches[0]]
            rates = {"policy": self._workload.lr}
            result = trainer.update(microbatches, algorithm.loss, layout.totals, algorithm.sampling, rates)
        with self._timed("sync_weights"):
            for bucket in trainer.weight_buckets(1 << 27):
                self._engine.load_weights(bucket)
            self._engine.commit_weights(self._steps_done)
        self.metrics = result.tally.metrics()
        prompt_tokens = sum(map(len, prompt_ids)) * self._workload.samples
        return TimedStep(sum(self._stages.values()), prompt_tokens, int(layout.totals["tokens"]), dict(self._stages))

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        self._stages[stage] = time.perf_counter() - began


def pretrained_loop(workload: Workload) -> tuple[PlainLoop, list[list[list[int]]]]:
    """On the workload's model, with the prompts of each step. Those for warming up come first."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    module = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    loop = PlainLoop(module, workload, tokenizer.decode, (tokenizer.eos_token_id,))
    return loop, workload.prompt_ids(WARM_UP_STEPS + workload.steps, tokenizer)
