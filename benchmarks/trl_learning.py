"""Trains with TRL's GRPOTrainer as a Pawl recipe says, and validates on the recipe's held-out rows."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.run_trl import best_settings
from pawl.components.core.hardware import choose_dtype
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Prompt
from pawl.components.rewards.base import Attempt
from pawl.components.runs.inputs import Inputs, open_inputs

_MICROBATCH_SAMPLES = 32
_VALIDATION_ROWS = 100  # In one call of `generate`.
Grader = Callable[[Sequence[Prompt], Sequence[str]], list[float]]


class Validating(TrainerCallback):
    """Validates as often as the recipe does and at the end, with the clock stopped. It stops after `limit` seconds."""

    def __init__(self, inputs: Inputs, grade: Grader, limit: float | None) -> None:
        assert inputs.validation is not None
        self.found: list[tuple[int, float, float, float]] = []
        self._inputs, self._grade, self._limit = inputs, grade, limit
        self._prompts, self._seconds = inputs.validation.draw(range(len(inputs.validation))), 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._validate(model, 0)
        self._since = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._seconds += time.perf_counter() - self._since
        control.should_training_stop |= self._limit is not None and self._seconds >= self._limit
        if control.should_training_stop or state.global_step % self._inputs.recipe.validation.every == 0:
            self._validate(model, state.global_step)
        self._since = time.perf_counter()

    @torch.no_grad()
    def _validate(self, model: Any, step: int) -> None:
        tokenizer, rewards, lengths = self._inputs.tokenizer, list[float](), list[int]()
        for start in range(0, len(self._prompts), _VALIDATION_ROWS):
            prompts = self._prompts[start : start + _VALIDATION_ROWS]
            ids = {"input_ids": [list(prompt.token_ids) for prompt in prompts]}
            batch = tokenizer.pad(ids, padding_side="left", return_tensors="pt").to(model.device)
            most = self._inputs.recipe.rollout.max_new_tokens
            answers = model.generate(**batch, do_sample=False, max_new_tokens=most)[:, batch.input_ids.shape[1] :]
            rewards += self._grade(prompts, tokenizer.batch_decode(answers, skip_special_tokens=True))
            lengths += ((answers != tokenizer.eos_token_id).sum(1) + 1).clamp(max=most).tolist()
        self.found.append((step, self._seconds, fmean(rewards), fmean(lengths)))


def validations(recipe_file: Path, limit: float | None) -> list[tuple[int, float, float, float]]:
    """Return the step, the seconds of training so far, the accuracy and the mean length of each validation."""
    recipe = load_recipe(recipe_file)
    inputs, reward, rollout = open_inputs(recipe), recipe.environment.build(recipe), recipe.rollout
    prompts = inputs.train.draw(range(recipe.train.steps * rollout.prompts_per_step), recipe.shuffle_seed)

    def grade(asked: Sequence[Prompt], completions: Sequence[str]) -> list[float]:
        attempts = [Attempt(x.text, text, x.row, x.source) for x, text in zip(asked, completions, strict=True)]
        return [found.reward for found in reward.grade(attempts)]

    def rewards(completions: list[str], draw: list[int], **_: Any) -> list[float]:
        return grade([prompts[number] for number in draw], completions)

    rows = Dataset.from_list([{"prompt": inputs.tokenizer.decode(x.token_ids), "draw": x.draw} for x in prompts])
    callback = Validating(inputs, grade, limit)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = str(choose_dtype(recipe.model.precision, device)).removeprefix("torch.")
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            **best_settings(precision, Path(scratch)),
            seed=recipe.seed,
            shuffle_dataset=False,
            max_steps=recipe.train.steps,
            num_generations=rollout.samples_per_prompt,
            per_device_train_batch_size=_MICROBATCH_SAMPLES,
            gradient_accumulation_steps=rollout.size // _MICROBATCH_SAMPLES,
            max_completion_length=rollout.max_new_tokens,
            temperature=rollout.temperature,
            beta=recipe.on_policy.kl_coef,
            learning_rate=recipe.train.optimizer.lr,
            lr_scheduler_type=recipe.train.schedule.decay,
            max_grad_norm=recipe.train.max_grad_norm,
        )
        GRPOTrainer(str(inputs.model.files.local_folder()), rewards, config, rows, callbacks=[callback]).train()
    return callback.found
