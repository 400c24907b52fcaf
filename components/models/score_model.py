"""A model with one number in place of its logits: a reward model or a critic."""

from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from pawl.components.models.language_model import LanguageModel, in_float32


class ScoreModel(LanguageModel):
    """A stock sequence classifier with one label, read at every token. Made from a language model, it scores 0."""

    auto_class = AutoModelForSequenceClassification
    config_changes: ClassVar[dict[str, Any]] = {"num_labels": 1}
    new_weights = ("score.",)

    @classmethod
    def _read(cls, folder: Path, **options: Any) -> tuple[Any, set[str]]:
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # It would report the change of head as a fault.
        try:
            return super()._read(folder, **options)
        finally:
            logging.set_verbosity(verbosity)

    def values(self, features: Tensor) -> Tensor:
        return in_float32(self.module.score, features)[:, 0]

    def _own_forward(self, token_ids: Tensor) -> Tensor:
        return self.module.base_model(input_ids=token_ids, use_cache=False).last_hidden_state

    def _as_own_forward(self, features: Tensor) -> Tensor:
        return features
