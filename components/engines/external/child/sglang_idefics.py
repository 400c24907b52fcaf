"""The decoder of Idefics3 and SmolVLM, which SGLang lacks: a Llama that takes features among its embeddings."""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.managers.mm_utils import general_mm_embed_routine, pad_mm_tokens
from sglang.srt.models.llama import LlamaForCausalLM


class Idefics3Decoder(LlamaForCausalLM):
    def __init__(self, config: Any, **options: Any) -> None:
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        super().__init__(config.text_config, **options)

    def pad_input_ids(self, input_ids: Any, mm_inputs: Any) -> Any:
        return pad_mm_tokens(input_ids, mm_inputs)

    def get_image_feature(self, items: Any) -> torch.Tensor:
        raise NotImplementedError("images come as features")

    @torch.no_grad()
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any, **_: Any) -> Any:
        hidden = general_mm_embed_routine(input_ids, forward_batch, self.model, self, positions=positions)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        text = ((name, x) for name, x in weights if not name.startswith(("model.vision_model.", "model.connector.")))
        super().load_weights((name.replace("model.text_model.", "model."), x) for name, x in text)
