"""Models as they are released: quantised, or with a configuration that a recipe changes."""

import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pawl.components.config.model import ModelSettings
from pawl.components.errors import InputError
from pawl.components.models.dequantising import dequantised
from pawl.components.models.edited_folders import with_overrides, without_quantisation
from pawl.components.models.files import inspect_model
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.layerwise import stored_weights
from pawl.components.trainers.model_writer import write_model
from tests.tiny import save_tiny_model, shrunk_config, tiny_tokenizer

CPU = torch.device("cpu")
FP8_GROUP = {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}}}


def rewrite(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def save_fp8_release(folder):
    """A mixture of experts in blocks of 16 x 16, laid out as Qwen's and DeepSeek's FP8 releases are."""
    tensors = {
        name: x.bfloat16() for name, x in load_file(save_tiny_model(folder, "qwen3_moe") / "model.safetensors").items()
    }
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        blocks = tensors[name].float().unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).view_as(tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    rewrite(folder, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return transformers.FineGrainedFP8Config(dequantize=True)


def save_mxfp4_release(folder):
    torch.manual_seed(0)
    config = shrunk_config("gpt_oss", intermediate_size=64, num_hidden_layers=2)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    rewrite(folder, tensors, quantization_config={"quant_method": "mxfp4"})
    return transformers.Mxfp4Config(dequantize=True)


@pytest.mark.parametrize("save", [save_fp8_release, save_mxfp4_release])
def test_a_quantised_release_loads_whole_and_by_layer_as_transformers_dequantises_it(save, tmp_path):
    options = {"quantization_config": save(tmp_path), "dtype": torch.bfloat16}
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).state_dict()
    folder = inspect_model(ModelSettings(name=str(tmp_path)))[0].files.local_folder()
    whole = LanguageModel.load(folder, torch.bfloat16, CPU)
    by_layer = dict(stored_weights(LanguageModel.blank(folder), LanguageModel.blank(folder).module, folder))
    assert whole.weights().keys() == by_layer.keys() == expected.keys()
    for name, values in expected.items():
        assert whole.weights()[name].equal(values) and by_layer[name].equal(values.float()), name
    assert whole.read_unrounded(folder) == {}
    assert "quantization_config" not in whole.module.config.to_dict()
    assert "quantization_config" not in (without_quantisation(folder) / "config.json").read_text()


@pytest.mark.parametrize(
    ("ending", "shape", "block"),
    [
        ("_scale_inv", (2, 3), (128, 128)),  # The last blocks are short, though 2 divides 192.
        ("_scale", (192, 1), (1, 512)),
        ("_scale", (192,), (1, 512)),
        ("_scale", (), (512, 512)),
        ("_scale", (192, 10), (1, 32)),
    ],
)
def test_each_fp8_value_is_multiplied_by_the_scale_of_its_block(ending, shape, block):
    torch.manual_seed(0)
    values, scales = torch.randn(192, 320).to(torch.float8_e4m3fn), torch.rand(shape) + 0.5
    stored = scales
    if block == (1, 32):  # MXFP8
        stored = torch.randint(120, 130, shape, dtype=torch.uint8)
        scales = 2.0 ** (stored.float() - 127)
    weights = dequantised({"up.weight": values, f"up.weight{ending}": stored, "up.input_scale": torch.ones(())})
    grid = scales.reshape(-(-192 // block[0]), -1)
    expected = values.float() * grid[torch.arange(192)[:, None] // block[0], torch.arange(320) // block[1]]
    assert list(weights) == ["up.weight"] and weights["up.weight"][...].equal(expected.bfloat16())
    assert weights["up.weight"][130:150, 5:300].equal(expected.bfloat16()[130:150, 5:300])


def test_a_slice_of_fused_experts_equals_that_of_the_whole():
    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (4, 6, 2, 16), dtype=torch.uint8), torch.randint(120, 124, (4, 6, 2))
    fp8 = {"b": torch.randn(4, 64, 6).to(torch.float8_e4m3fn), "b_scale": torch.rand(())}
    for weight in dequantised({"a_blocks": blocks, "a_scales": scales} | fp8).values():
        assert weight[...].shape == weight.shape == (4, 64, 6)
        assert weight[1:3, 10:40].equal(weight[...][1:3, 10:40])


@pytest.mark.parametrize(
    ("quantisation", "loads"),
    [
        ({"quant_method": "compressed-tensors"} | FP8_GROUP, True),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}} | FP8_GROUP, False),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}}}},
            False,
        ),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, False),
        ({"quant_method": "awq"}, False),
    ],
)
def test_other_kinds_of_quantisation_are_refused(quantisation, loads, tmp_path):
    rewrite(save_tiny_model(tmp_path), load_file(tmp_path / "model.safetensors"), quantization_config=quantisation)
    if loads:
        assert inspect_model(ModelSettings(name=str(tmp_path)))[0].files.folder == tmp_path
    else:
        with pytest.raises(InputError, match="not to FP8 or MXFP4"):
            inspect_model(ModelSettings(name=str(tmp_path)))


def test_fp8_values_without_a_scale_are_never_read_as_weights(tmp_path):
    tensors = load_file(save_tiny_model(tmp_path) / "model.safetensors")
    rewrite(tmp_path, tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.float8_e4m3fn)})
    with pytest.raises(InputError, match=r"lm_head\.weight is quantised"):
        LanguageModel.load(tmp_path, torch.float32, CPU)


@pytest.mark.parametrize(("spelling", "kind"), [("rope_parameters", "rope_type"), ("rope_scaling", "type")])
def test_overrides_reach_the_model_and_leave_the_release_alone(spelling, kind, tmp_path):
    stated = (save_tiny_model(tmp_path, rope_theta=500.0) / "config.json").read_text()
    yarn = {kind: "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    overrides = {"max_position_embeddings": 2048, spelling: yarn}
    info, _ = inspect_model(ModelSettings(name=str(tmp_path), config_overrides=overrides))
    model = LanguageModel.load(info.files.local_folder(), torch.float32, CPU)
    changes = {"max_position_embeddings": 2048, "rope_parameters": yarn | {"rope_type": "yarn", "rope_theta": 500.0}}
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **changes)
    assert info.max_length == 2048 and (tmp_path / "config.json").read_text() == stated
    assert model.module.model.rotary_emb.inv_freq.equal(expected.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"max_positions": 9}, "max_positions: .* no such key"), ({"hidden_size": "wide"}, "cannot read")],
)
def test_a_bad_override_is_refused_by_its_key(overrides, message, tmp_path):
    with pytest.raises(InputError, match=rf"model\.config_overrides.*{message}"):
        inspect_model(ModelSettings(name=str(save_tiny_model(tmp_path)), config_overrides=overrides))


def save_multimodal_release(folder, model_type):
    text = shrunk_config(f"{model_type}_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model(model_type, text_config=text.to_dict(), vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    rewrite(folder, load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(32, 64).bfloat16()})
    return transformers.AutoModelForImageTextToText, "model.language_model.norm.weight"


def save_release_with_a_drafting_layer(folder, model_type):
    transformers.AutoModelForCausalLM.from_config(shrunk_config(model_type)).save_pretrained(folder)
    extra = {"model.layers.4.eh_proj.weight": torch.randn(32, 64)}
    rewrite(folder, load_file(folder / "model.safetensors") | extra, num_nextn_predict_layers=1)
    return transformers.AutoModelForCausalLM, "model.norm.weight"


@pytest.mark.parametrize(
    ("save", "model_type"),
    [
        (save_multimodal_release, "qwen3_5"),
        (save_multimodal_release, "qwen3_5_moe"),
        (save_release_with_a_drafting_layer, "glm4_moe"),
    ],
)
def test_an_export_is_the_whole_release_with_the_trained_weights(save, model_type, tmp_path):
    auto_class, changed = save(release := tmp_path / "release", model_type)
    loaded = LanguageModel.load(release, torch.float32, CPU)
    loaded.weights()["model.norm.weight"].add_(1)
    expected = auto_class.from_pretrained(release).state_dict()
    expected[changed] = expected[changed] + 1
    for name, module in (("whole", loaded.module), ("sharded", LanguageModel.blank(release).module)):
        write_model(folder := tmp_path / name, module, loaded.weights(), loaded.weights().items())
        exported, report = auto_class.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and exported.config.architectures == [type(exported).__name__]
        torch.testing.assert_close(exported.state_dict(), expected, atol=0, rtol=0)
        before, after = (load_file(x / "model.safetensors") for x in (release, folder))
        assert before.keys() == after.keys() and all(after[x].equal(before[x]) for x in before if x != changed)


def test_an_export_lacks_the_layers_that_an_override_cut_off_but_none_of_a_deeper_tower(tmp_path):
    tensors = load_file(save_tiny_model(release := tmp_path / "release") / "model.safetensors")
    rewrite(release, tensors := tensors | {"vision_model.model.layers.9.fc.weight": torch.ones(2)}, layer_types=None)
    model = LanguageModel.load(with_overrides(release, {"num_hidden_layers": 1}), torch.float32, CPU)
    write_model(tmp_path / "export", model.module, model.weights(), model.weights().items())
    lost = tensors.keys() - load_file(tmp_path / "export/model.safetensors").keys()
    assert lost and lost == {name for name in tensors if re.match(r"model\.layers\.[1-9]", name)}


def test_the_export_of_a_quantised_release_is_unquantised(tmp_path):
    save_fp8_release(release := tmp_path / "release")
    model = LanguageModel.load(release, torch.float32, CPU)
    write_model(tmp_path / "export", model.module, model.weights(), model.weights().items())
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(exported.state_dict(), model.weights(), atol=0, rtol=0)
    assert not any("scale" in name for name in load_file(tmp_path / "export/model.safetensors"))


def test_a_quantised_multimodal_release_exports_with_its_tower_and_its_drafting_layer(tmp_path):
    auto_class, _ = save_multimodal_release(release := tmp_path / "release", "qwen3_5_moe")
    plain = load_file(release / "model.safetensors") | {"mtp.layers.0.self_attn.q_proj.weight": torch.randn(8, 32)}
    rounded = {name: (8 * x).to(torch.float8_e4m3fn) for name, x in plain.items() if name.endswith("_proj.weight")}
    scales = {f"{name}_scale_inv": torch.full((1, 1), 1 / 8) for name in rounded}
    scales["mtp.layers.0.self_attn.q_scale"] = torch.ones(())
    rewrite(release, plain | rounded | scales, quantization_config={"quant_method": "fp8"})
    (release / "generation_config.json").write_text('{"top_p": 0.95}')  # transformers calls this invalid.
    model = LanguageModel.load(release, torch.float32, CPU)
    for name, module in (("whole", model.module), ("sharded", LanguageModel.blank(release).module)):
        write_model(folder := tmp_path / name, module, model.weights(), model.weights().items())
        exported = {name: x.float() for name, x in load_file(folder / "model.safetensors").items()}
        expected = {name: rounded[name].float() / 8 if name in rounded else x.float() for name, x in plain.items()}
        torch.testing.assert_close(exported, expected, atol=0, rtol=0)
        assert not auto_class.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("text_config", [None, {"unused": 1}])
def test_an_export_names_no_code_that_it_lacks_whatever_else_its_release_states(text_config, tmp_path):
    tensors = load_file(save_tiny_model(release := tmp_path / "release") / "model.safetensors")
    model = LanguageModel.load(release, torch.float32, CPU)
    model.module.config.auto_map = code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    rewrite(release, tensors, auto_map=code, text_config=text_config, model_type="own")
    write_model(tmp_path / "export", model.module, model.weights(), model.weights().items())
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    torch.testing.assert_close(exported.state_dict(), model.weights(), atol=0, rtol=0)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_a_release_with_code_of_its_own_exports_with_that_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    tensors = load_file(save_tiny_model(release := tmp_path / "release", "llama") / "model.safetensors")
    (release / "own.py").write_text(OWN_CODE)
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    rewrite(release, tensors, auto_map=code, model_type="own")
    model = LanguageModel.load(release, torch.float32, CPU, trust_remote_code=True)
    write_model(tmp_path / "export", model.module, model.weights(), model.weights().items())
    assert json.loads((tmp_path / "export/config.json").read_text())["auto_map"] == code
    assert (tmp_path / "export/own.py").read_text() == OWN_CODE
