"""Reading the routes that vLLM and SGLang report."""

import numpy as np
import pytest

from pawl.components.engines.external.routes import RouteLayout
from pawl.components.errors import PawlError
from pawl.components.models.language_model import LanguageModel
from tests.tiny import tiny_module


def test_dense_layers_and_tokens_ahead_are_dropped_and_missing_routes_are_an_error():
    layout = RouteLayout.of(LanguageModel(tiny_module("qwen3_moe", mlp_only_layers=[0])))
    reported = np.array([[[0, 0], [3, 1]], [[0, 0], [2, 0]], [[0, 0], [0, 0]]], dtype=np.int16).tobytes()
    assert layout.read(reported, 2).tolist() == [[[3, 1]], [[2, 0]]]
    assert layout.read(b"", 2).shape == (0, 1, 2)
    with pytest.raises(PawlError, match="records no routes"):
        layout.read(reported, 3)
