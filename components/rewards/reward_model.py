"""Rewards from a reward model: its score for the prompt and the answer, rendered as it was trained on them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from pawl.components.chat.rendering import Renderer, require_template_uses
from pawl.components.config.data import DataSource
from pawl.components.config.model import ModelSettings
from pawl.components.core.files import digest_of
from pawl.components.core.hardware import choose_dtype
from pawl.components.errors import InputError, RowError, brief
from pawl.components.models.files import find_files, load_tokenizer, model_digest
from pawl.components.models.weight_files import require_readable_weights
from pawl.components.records import Grade
from pawl.components.rewards.base import Attempt, RewardFunction
from pawl.components.rewards.settings import ScorerSettings
from pawl.components.rows.columns import Columns
from pawl.components.rows.messages import say
from pawl.components.rows.shapes import framed, read_prompt

_KEY = "environment.model"


class RewardModelFiles(NamedTuple):
    folder: Path
    tokenizer: Any
    context: int | None
    digest: str  # A hash of the weights, the vocabulary and the chat template.


def inspect_reward_model(settings: ScorerSettings) -> RewardModelFiles:
    """Find and check a reward model's files, without loading its weights."""
    files = find_files(settings.model, settings.revision, _KEY, with_weights=True)
    if settings.revision and not files.commit:
        raise InputError(f"environment.revision is for Hub models, and {settings.model} is a folder")
    try:
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # transformers raises many types of error for a config that it cannot read.
        raise InputError(f"cannot read {settings.model} ({brief(error)})", key=_KEY) from None
    require_readable_weights(files.folder, _KEY)
    is_custom = "AutoModelForSequenceClassification" in (getattr(config, "auto_map", None) or {})
    is_classifier = is_custom or any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    if not is_classifier or config.num_labels != 1:
        raise InputError(f"{settings.model} is not a sequence classifier with one label", key=_KEY)
    model = ModelSettings(name=settings.model, trust_remote_code=settings.trust_remote_code)
    try:
        tokenizer = load_tokenizer(files, model)
    except InputError as error:  # Its hint is about the policy's keys.
        raise InputError(error.message, key=_KEY) from None
    require_template_uses(tokenizer, settings.chat_template_kwargs, "environment")
    digest = digest_of(model_digest(files.folder), tokenizer.get_vocab(), tokenizer.chat_template)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return RewardModelFiles(files.folder, tokenizer, context, digest)


class ModelReward(RewardFunction):
    batched = True

    def __init__(self, settings: ScorerSettings, sources: Mapping[str, DataSource], may_use_gpu: bool) -> None:
        files = inspect_reward_model(settings)
        self.code_digest = files.digest
        self._sources, self._context, self._budget = sources, files.context, settings.microbatch_tokens
        self._renderer = Renderer(files.tokenizer, settings.chat_template_kwargs)
        self._device = torch.device("cuda" if may_use_gpu and torch.cuda.is_available() else "cpu")
        transformers.logging.disable_progress_bar()
        module, report = transformers.AutoModelForSequenceClassification.from_pretrained(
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
        whole = prompt._replace(messages=[*prompt.messages, say("assistant", attempt.answer_part)])
        token_ids = self._renderer.token_ids(whole)
        if self._context and len(token_ids) > self._context:  # Truncating would leave the answer's end unjudged.
            raise RowError(f"it has {len(token_ids)} tokens, and the model's context is {self._context}")
        return token_ids

    def _microbatches(self, sequences: Mapping[int, list[int]]) -> Iterator[list[int]]:
        """Yield batches of similar lengths, or single rows if the model has no padding token to find a row's end by."""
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
