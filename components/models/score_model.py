"""The wrapper for a model that gives one number in place of its logits: a reward model or a critic."""

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from pawl.components.models.language_model import LanguageModel
from pawl.components.models.loading import StockLoader


class ScoreModel(LanguageModel):
    """A stock sequence classifier with one label, read at every token. Made from a language model, it scores 0."""

    loader = StockLoader(AutoModelForSequenceClassification, {"num_labels": 1}, new_weights=("score.",))

    def values(self, features: Tensor) -> Tensor:
        return self.module.score(features.float())[:, 0]

    def _stock_forward(self, token_ids: Tensor) -> Tensor:
        return self.module.base_model(input_ids=token_ids, use_cache=False).last_hidden_state

    def _as_stock_output(self, features: Tensor) -> Tensor:
        return features
