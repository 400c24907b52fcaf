"""Rewards from a reward model: its score for the prompt and the completion, rendered as it was trained on them."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from pawl.components.data.columns import Columns
from pawl.components.data.messages import say
from pawl.components.data.rendering import Renderer
from pawl.components.data.shapes import framed, read_prompt
from pawl.components.environments.base import Attempt
from pawl.components.environments.scorer_files import inspect_scorer
from pawl.components.errors import InputError
from pawl.components.models.hardware import choose_dtype
from pawl.components.recipe.data import DataSource
from pawl.components.recipe.grading import ScorerSettings
from pawl.components.records import Grade


class ScorerEnvironment:
    batched = True

    def __init__(self, settings: ScorerSettings, sources: Mapping[str, DataSource], may_use_gpu: bool) -> None:
        files = inspect_scorer(settings)
        self.code_digest = files.digest
        self._sources, self._context, self._budget = sources, files.context, settings.microbatch_tokens
        self._renderer = Renderer(files.tokenizer, settings.chat_template_kwargs)
        self._device = torch.device("cuda" if may_use_gpu and torch.cuda.is_available() else "cpu")
        logging.disable_progress_bar()
        module, report = AutoModelForSequenceClassification.from_pretrained(
            files.folder,
            dtype=choose_dtype(settings.precision, self._device),
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise InputError(f"its files have no weights for {min(report['missing_keys'])}")
        self._module = module.to(self._device).eval()
        self._module.config.use_cache = False
        self._pad: int | None = module.config.get_text_config().pad_token_id

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        grades: dict[int, Grade] = {}
        sequences: dict[int, list[int]] = {}
        for index, attempt in enumerate(attempts):
            try:
                sequences[index] = self._token_ids(attempt)
            except ValueError as error:
                grades[index] = Grade(error=f"the reward model cannot read it: {error}")
        for indices in self._microbatches(sequences):
            for index, score in zip(indices, self._scores([sequences[index] for index in indices]), strict=True):
                grades[index] = Grade(score) if math.isfinite(score) else Grade(error=f"the reward model gave {score}")
        return [grades[index] for index in range(len(attempts))]

    def _token_ids(self, attempt: Attempt) -> list[int]:
        source = self._sources[attempt.source]
        prompt = framed(read_prompt(attempt.row, Columns.of(source)), source)
        whole = prompt._replace(messages=[*prompt.messages, say("assistant", attempt.completion)])
        token_ids = self._renderer.token_ids(whole)
        if self._context and len(token_ids) > self._context:  # Cutting it would leave the answer's end unjudged.
            raise ValueError(f"it has {len(token_ids)} tokens, and the model's context is {self._context}")
        return token_ids

    def _microbatches(self, sequences: Mapping[int, list[int]]) -> Iterator[list[int]]:
        """Of similar lengths. A model with no padding token cannot find the end of a padded row."""
        waiting = sorted(sequences, key=lambda index: -len(sequences[index]))
        while waiting:
            size = 1 if self._pad is None else max(1, self._budget // len(sequences[waiting[0]]))
            yield waiting[:size]
            waiting = waiting[size:]

    @torch.inference_mode()
    def _scores(self, sequences: list[list[int]]) -> list[float]:
        rows = [torch.tensor(sequence, device=self._device) for sequence in sequences]
        token_ids = pad_sequence(rows, batch_first=True, padding_value=self._pad or 0)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        return self._module(input_ids=token_ids, attention_mask=mask).logits[:, 0].float().tolist()
