"""A model with one number in place of its logits: a reward model or a critic."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from pawl.components.models.language_model import LanguageModel, in_float32


class ScoreModel(LanguageModel):
    """A stock sequence classifier with one label, read at every token. Made from a language model, it scores 0."""

    @staticmethod
    def _read(folder: Path, **options: Any) -> tuple[Any, set[str]]:
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # It would report the change of head as a fault.
        try:
            module, report = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, **options)
        finally:
            logging.set_verbosity(verbosity)
        new = {name for name in report["missing_keys"] if name.startswith("score.")}
        for name in new:
            module.get_parameter(name).detach().zero_()
        return module, set(report["missing_keys"]) - new

    def values(self, features: Tensor) -> Tensor:
        return in_float32(self.module.score, features)[:, 0]

    def _own_forward(self, token_ids: Tensor) -> Tensor:
        return self.module.base_model(input_ids=token_ids, use_cache=False).last_hidden_state

    def _as_own_forward(self, features: Tensor) -> Tensor:
        return features
