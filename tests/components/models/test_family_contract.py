"""The contract that every registered model family passes, and a toy family that one file and one line add."""

import runpy
import subprocess
import sys
from dataclasses import astuple

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from pawl.components.engines import ENGINES
from pawl.components.errors import InputError
from pawl.components.models import families
from pawl.components.models.families import family_of, model_types_with
from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.warnings import family_warnings
from pawl.components.models.language_model import LanguageModel
from pawl.components.trainers.megatron.stock_parts import kind_of, mixers_of
from pawl.components.trainers.megatron.support import require_support
from tests.tiny import shrunk_config

TOY_FAMILY = """
from pawl.components.models.families.base import MegatronLayers, ModelFamily


def _warnings(recipe, config):
    if recipe.rollout.max_new_tokens > config.sliding_window:
        yield "A completion may outgrow the sliding window."


FAMILY = ModelFamily(("ministral",), megatron=MegatronLayers(sliding_window="by_layer_type"), warnings=_warnings)
"""


def check_contract(model_type, recipe_with):
    """Check each thing that the family says about `model_type` against transformers' own model."""
    family = family_of(model_type)
    if family.native_config:
        model_type = family.native_config({"model_type": model_type})["model_type"]
    assert model_type in CONFIG_MAPPING
    assert model_types_with(bool).count(model_type) == 1
    config = AutoConfig.for_model(model_type)
    for warning in family_warnings(recipe_with(), config.get_text_config(), "<think>"):
        assert warning.endswith(".")
    for engine, refusal in family.refused_engines.items():
        assert engine in ENGINES
        assert isinstance(refusal(config), str | None)
    if family.image_format and "vision_config" in config.sub_configs:
        _check_image_format(
            family.image_format, AutoConfig.for_model(model_type, vision_config=config.vision_config or {})
        )
    if family.megatron:
        _check_megatron_layers(family.megatron, model_type, recipe_with("train.backend.type=megatron"))


def _check_image_format(image_format, config):
    config.get_text_config().pad_token_id = None  # Some default configurations have one beyond their vocabulary.
    with torch.device("meta"):
        names = dict(AutoModelForImageTextToText.from_config(config).named_modules())
    assert image_format.tower in names and any(prefix in names for prefix in image_format.connector)


def _check_megatron_layers(layers, model_type, recipe):
    """The record names every part of every layer, and its windows are those that the stock model uses."""
    text_type = AutoConfig.for_model(model_type).get_text_config().model_type
    changes = {"use_sliding_window": True, "max_window_layers": 2, "sliding_window": 5, "head_dim": 8}
    usual = AutoConfig.for_model(text_type).to_dict()
    changes = {key: value for key, value in changes.items() if key in usual} | dict.fromkeys(layers.lacks, 0)
    config = shrunk_config(text_type, **changes | ({"num_key_value_heads": 4} if "kv_lora_rank" in usual else {}))
    require_support(recipe, recipe.train.backend, config)
    model = LanguageModel(AutoModelForCausalLM.from_config(config))
    decoder, paths = model.module.get_decoder(), [path for residual in layers.residuals for path in residual.paths]
    named = {name for path in paths for name in astuple(path)} | {x.output_norm for x in layers.residuals}
    for layer in decoder.layers:
        assert {name.partition(".")[0] for name in layer.state_dict()} <= named | {layers.output_scale}
    assert hasattr(decoder, layers.final_norm)
    attending = [mixer.layer_idx for mixer in mixers_of(decoder) if kind_of(mixer).endswith("attention")]
    assert [layers.window(config, layer) for layer in attending] == [x.rule.window for x in model.attention_shapes]


@pytest.mark.parametrize("model_type", model_types_with(bool))
def test_a_registered_family_passes_the_contract(recipe_with, model_type):
    check_contract(model_type, recipe_with)


def test_one_file_and_one_line_add_a_family(recipe_with, tmp_path, monkeypatch):
    recipe, config = recipe_with("train.backend.type=megatron", "rollout.max_new_tokens=8"), shrunk_config("ministral")
    assert family_of("ministral") == ModelFamily(("ministral",))
    with pytest.raises(InputError, match="does not have ministral models"):
        require_support(recipe, recipe.train.backend, config)

    (tmp_path / "ministral.py").write_text(TOY_FAMILY)
    toy = runpy.run_path(str(tmp_path / "ministral.py"))["FAMILY"]
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, toy))

    check_contract("ministral", recipe_with)
    assert list(family_warnings(recipe, config, "")) == ["A completion may outgrow the sliding window."]


def test_sglang_is_refused_only_for_a_qwen3_moe_with_dense_layers():
    refusal = family_of("qwen3_moe").refused_engines["sglang"]
    assert refusal(shrunk_config("qwen3_moe")) is None
    assert "dense layers" in refusal(shrunk_config("qwen3_moe", mlp_only_layers=[0]))


def test_the_registry_imports_neither_torch_nor_transformers():
    code = "import sys, pawl.components.models.families; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
