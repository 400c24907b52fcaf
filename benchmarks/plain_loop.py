"""A GRPO step as plain calls of the components in one process. Needs only torch and transformers."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.workload import WARM_UP_STEPS, TimedStep, Workload, reward
from pawl.components.algorithms.base import build_algorithm
from pawl.components.algorithms.grpo import GrpoSettings
from pawl.components.config import schema
from pawl.components.config.data import DataSource
from pawl.components.config.engine import EngineSettings
from pawl.components.core.hardware import prepare_device
from pawl.components.models.files import ModelFiles, find_files
from pawl.components.packing.microbatches import Packing, lay_out, pack_samples
from pawl.components.records import Annotation, Grade, Prompt, RolloutSpec, Sample
from pawl.components.rewards.settings import MathSettings
from pawl.components.rollout.generation import request_for, sample_of
from pawl.components.runs.backends import build_engine_on, build_trainer


def recipe_of(workload: Workload, **train: Any) -> schema.Recipe:
    """Build the workload's recipe without the loader, which needs pydantic."""
    return schema.Recipe(
        model=schema.ModelSettings(name=workload.model, precision=workload.precision),
        data=schema.DataSettings(train=DataSource(name="-")),
        environment=MathSettings(),
        algorithm=GrpoSettings(kl_coef=workload.kl_coef),
        rollout=schema.RolloutSettings(
            prompts_per_step=workload.prompts,
            samples_per_prompt=workload.samples,
            max_new_tokens=workload.new_tokens,
            engine=EngineSettings(max_sequences=workload.prompts * workload.samples),
        ),
        train=schema.TrainSettings(microbatch_tokens=workload.microbatch_tokens, **train),
    )


def files_of(workload: Workload) -> ModelFiles:
    return find_files(workload.model, None, "--model", with_weights=True)


class PlainLoop:
    """A GRPO loop over the trainer and the engine of a run on one device."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        decode: Callable[[list[int]], str] = str,
        stops: tuple[int, ...] = (),
    ) -> None:
        prepare_device(device)
        self._workload, self._decode, self._device = workload, decode, device
        self.recipe = recipe = recipe_of(workload)
        self._algorithm = build_algorithm(recipe)
        self.trainer: Any = build_trainer(recipe, files_of(workload), device)
        self.engine: Any = build_engine_on(self.trainer, recipe, decode)
        self._spec = RolloutSpec(0, workload.samples, workload.new_tokens, 1 << 30, recipe.rollout.sampling, stops)
        self._steps_done = 0
        self._stages: dict[str, float] = {}
        self.metrics: dict[str, float] = {}  # Of the last step, as is the next.
        self.computed_tokens = 0

    def step(
        self, prompt_ids: Sequence[Sequence[int]], lengths: Sequence[int] | None = None, sleeps: bool = False
    ) -> TimedStep:
        """Take a step. `lengths` ends each sample early, and with `sleeps` the trainer sleeps during sampling."""
        algorithm, trainer, packing = self._algorithm, self.trainer, Packing(self._workload.microbatch_tokens)
        self._steps_done, self._stages = self._steps_done + 1, {}
        if sleeps:
            with self._timed("sleep"):
                trainer.sleep(keeps_policy=True)
        with self._timed("generate"):
            samples = self.sample(prompt_ids, lengths)
        if sleeps:
            with self._timed("wake"):
                self.engine.sleep()
                trainer.wake()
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
            self.engine.commit_weights(self._steps_done)
        self.metrics, self.computed_tokens = result.tally.metrics(), layout.computed_tokens
        prompt_tokens = sum(map(len, prompt_ids)) * self._workload.samples
        return TimedStep(sum(self._stages.values()), prompt_tokens, int(layout.totals["tokens"]), self._stages)

    def sample(self, prompt_ids: Sequence[Sequence[int]], lengths: Sequence[int] | None = None) -> list[Sample]:
        """Return graded samples, in the order of their prompts."""
        prompts = [Prompt(index, index, "", {}, tuple(ids)) for index, ids in enumerate(prompt_ids)]
        slots = [(prompt, index) for prompt in prompts for index in range(self._workload.samples)]
        specs = [
            replace(self._spec, seed=self._steps_done, max_new_tokens=length)
            for length in lengths or [self._spec.max_new_tokens] * len(slots)
        ]
        self.engine.submit({number: request_for(*slot, specs[number]) for number, slot in enumerate(slots)})
        completions = {}
        while self.engine.is_busy:
            completions |= self.engine.step()
        samples = (sample_of(*slot, completions[number], self._decode) for number, slot in enumerate(slots))
        return [x.annotated(Annotation(grade=Grade(reward("", x.completion, {})))) for x in samples]

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        self._stages[stage] = time.perf_counter() - began


def pretrained_loop(workload: Workload) -> tuple[PlainLoop, list[list[list[int]]]]:
    """Return a CPU loop on the workload's model, and each step's prompts, beginning with the warm-up steps."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    loop = PlainLoop(workload, torch.device("cpu"), tokenizer.decode, (tokenizer.eos_token_id,))
    return loop, workload.prompt_ids(WARM_UP_STEPS + workload.steps, tokenizer)
