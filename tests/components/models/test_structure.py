"""The size of a token's cache, against the keys and values of a real pass."""

import pytest
import torch

from pawl.components.models.language_model import LanguageModel
from pawl.components.models.structure import attention_widths, cache_bytes_per_token
from tests.mixtures import family_module
from tests.tiny import shrunk_config


@pytest.mark.families
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "nemotron_h", "deepseek_v3", "gemma4_text"])
def test_a_tokens_cache_is_what_the_attention_layers_are_given(family):
    model = LanguageModel(family_module(family))
    expected = sum(x.key_heads * (x.key_width + x.value_width) for x in model.attention_shapes)
    assert cache_bytes_per_token(model, torch.float32.itemsize, 1) == 4 * expected > 0


def test_layers_with_heads_of_other_widths_count_by_their_mean():
    config = shrunk_config("gemma4_text", global_head_dim=16, layer_types=["sliding_attention", "full_attention"] * 2)
    assert attention_widths(config) == (4 * 12, 2 * 12)
