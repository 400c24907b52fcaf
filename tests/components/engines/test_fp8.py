import numpy as np
import pytest
import torch

from pawl.components.config.engine import Fp8Settings
from pawl.components.engines.external.fp8 import Fp8Layout, quantise_blocks, quantise_mx
from pawl.components.engines.external.weights import CheckpointFormat
from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from tests.tiny import tiny_module

# E4M3 from its definition: a bias of 7, subnormal numbers, and the last code for NaN.
E4M3 = np.array([(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)][:-1])
SIZES = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 3}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(256, 384), (130, 5)])
def test_each_value_is_the_nearest_e4m3_under_its_own_blocks_scale(shape, dtype):
    random = np.random.default_rng(0)
    weight = torch.tensor(random.normal(size=shape) * 10.0 ** random.uniform(-6, 0, shape)).to(dtype)
    weight[128:] *= 1e-3
    weight[:, 128:256] *= 50
    values, scales = quantise_blocks(weight)
    assert (values.dtype, values.shape, scales.dtype) == (torch.float8_e4m3fn, shape, torch.float32)
    assert scales.shape == tuple(-(-size // 128) for size in shape)
    for (row, column), scale in np.ndenumerate(scales.double().numpy()):
        where = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
        block = weight[where].double().numpy()
        np.testing.assert_allclose(scale, np.abs(block).max() / 448, rtol=1e-7)
        exact = block / scale
        least_error = np.abs(np.abs(exact)[..., None] - E4M3).min(-1)
        assert (np.abs(values[where].double().numpy() - exact) <= least_error + 1e-6 * np.abs(exact)).all()


@pytest.mark.parametrize("size", [0.0, 1e-44, 3e38])
def test_empty_tiny_and_huge_blocks_stay_finite(size):
    values, scales = quantise_blocks(torch.full((128, 128), -size))
    assert scales.item() > 0
    np.testing.assert_allclose(values.double() * scales.double(), -size, rtol=1e-6, atol=1e-40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mx_takes_the_smallest_power_of_two_that_clips_nothing_in_each_32(dtype):
    random = np.random.default_rng(0)
    weight = torch.tensor(random.normal(size=(5, 4, 32)) * 10.0 ** random.uniform(-20, 20, (5, 4, 1))).to(dtype)
    weight[0, :3] = torch.tensor([[448 / 8], [450 / 8], [0]])
    values, exponents = quantise_mx(weight.flatten(1))
    assert (values.dtype, exponents.dtype, exponents.shape) == (torch.float8_e4m3fn, torch.uint8, (5, 4))
    assert exponents[0, :2].tolist() == [124, 125]
    exact = weight.double().numpy() / 2.0 ** (exponents.numpy()[..., None] - 127.0)
    largest = np.abs(exact).max(-1)
    assert ((largest <= 448) & ((largest > 224) | (largest == 0))).all()
    least_error = np.abs(np.abs(exact)[..., None] - E4M3).min(-1)
    np.testing.assert_array_equal(np.abs(values.double().numpy().reshape(exact.shape) - exact), least_error)


def converted(family, changes=(), **settings):
    model = LanguageModel(tiny_module(family, **SIZES | dict(changes)))
    weights = CheckpointFormat(model, torch.bfloat16, torch.device("cpu"), Fp8Settings(**settings))
    return dict(weights.convert(model.weights())), weights.fp8.quantization_config["ignored_layers"]


def test_only_the_chosen_projections_are_quantised_and_the_engine_is_told_the_rest():
    tensors, ignored = converted("llama", first_layers=1, last_layers=1, exclude_modules=("self_attn",))
    expected = {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert {name for name, x in tensors.items() if x.dtype == torch.float8_e4m3fn} == expected
    assert {name for name, x in tensors.items() if x.dtype == torch.float32} == {f"{x}_scale_inv" for x in expected}
    plain = {name for name, x in tensors.items() if x.dtype == torch.bfloat16 and x.ndim == 2}
    assert {f"{name}.weight" for name in ignored} == plain


def test_experts_are_quantised_one_by_one_and_routers_are_not():
    tensors, ignored = converted("mixtral")
    assert tensors["model.layers.2.block_sparse_moe.experts.3.w2.weight_scale_inv"].shape == (1, 2)
    assert "model.layers.2.block_sparse_moe.gate" in ignored


def test_experts_that_a_checkpoint_stacks_are_refused():
    with pytest.raises(InputError, match="stacks them"):
        Fp8Layout({"model.layers.0.mlp.experts.gate_up_proj": (4, 128, 256)}, Fp8Settings())


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("llama", {}, {"exclude_modules": ("proj",)}, "no layer whose name ends with proj"),
        ("llama", {}, {"exclude_modules": ("k_proj",)}, "joins .*k_proj with"),
        ("llama", {}, {"exclude_modules": ("up_proj",)}, "joins .*up_proj with .*gate_proj"),
        ("mixtral", {}, {"exclude_modules": ("w2",)}, "joins .*w2 with"),
        ("llama", {}, {"first_layers": 2, "last_layers": 1}, "leaves no layer"),
        ("llama", {"intermediate_size": 192}, {}, "192 x 128, which blocks of 128 do not divide"),
        ("llama", {"intermediate_size": 48}, {"scaling": "mx"}, "128 x 48, which blocks of 32 do not divide"),
    ],
)
def test_a_choice_that_the_engines_cannot_hold_is_refused(family, changes, settings, message):
    with pytest.raises(InputError, match=message):
        converted(family, changes, **settings)
