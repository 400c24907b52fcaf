"""QLoRA, dropout, trained embeddings and stored adapters, each against plain transformers, peft and bitsandbytes."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from pawl.components.core.pins import NO_PINS, pinned
from pawl.components.errors import InputError
from pawl.components.losses.base import sum_counts
from pawl.components.models import nf4
from pawl.components.models.adapter_files import adapter_digest, find_adapter
from pawl.components.models.merging import merged_weights
from pawl.components.packing.microbatches import Packing
from pawl.components.records import Sampling
from pawl.components.runs.backends import build_engine, trainer_settings
from pawl.components.runs.export import complete_adapter_folder, complete_model_folder
from pawl.components.trainers.checkpoint_export import export_checkpoint
from pawl.components.trainers.torch_building import ModelSpec
from tests.hub import hub  # noqa: F401
from tests.lora import Rig, bitsandbytes, gap_to_trainer, stock_logprobs, stock_model, stored_adapter
from tests.reference import uneven_samples
from tests.tiny import NOT_SHARING, SHARING, VOCAB_SIZE, save_tiny_model, shrunk_config, tiny_module, tiny_tokenizer

CPU, SFT = torch.device("cpu"), "algorithm.type=sft"
NF4, BF16, TOKENS = "model.lora.base=nf4", "model.precision=bfloat16", "model.lora.new_tokens=[<a>, <b>]"


def each(first, *others):
    """Return parameter sets, of which only the first is in the default suite."""
    return [first, *(pytest.param(*(x if isinstance(x, tuple) else [x]), marks=pytest.mark.families) for x in others)]


def rig_of(folder, family, *overrides):
    """Return a trainer for SFT. A family that `save_tiny_model` lacks is made from its real configuration."""
    if family not in SHARING | NOT_SHARING and not (folder / "base").exists():
        torch.manual_seed(0)
        changes = {"num_key_value_heads": 4} if family == "glm4_moe_lite" else {}
        AutoModelForCausalLM.from_config(shrunk_config(family, **changes)).save_pretrained(folder / "base")
        tiny_tokenizer().save_pretrained(folder / "base")
    return Rig(folder, family, CPU, SFT, "model.lora={}", *overrides)


def exported(rig, name="model"):
    """Export both forms, and return their folders."""
    model, adapter = rig.folder / name, rig.folder / f"{name}-adapter"
    rig.trainer.export(model)
    complete_model_folder(model, rig.recipe, rig.info)
    rig.trainer.export_adapter(adapter)
    complete_adapter_folder(adapter, rig.recipe, rig.info)
    return model, adapter


def assert_computes(module, samples, expected, tolerance=1e-4):
    np.testing.assert_allclose(stock_logprobs(module, samples), expected, atol=tolerance)


def with_new_tokens(samples):
    ids = (np.where(x.token_ids % 5 == 0, VOCAB_SIZE + np.arange(len(x.token_ids)) % 2, x.token_ids) for x in samples)
    return [replace(sample, token_ids=token_ids) for sample, token_ids in zip(samples, ids, strict=True)]


def round_trip(weight):
    functional = bitsandbytes.functional
    codes, state = functional.quantize_4bit(weight.reshape(-1, 64), blocksize=64, quant_type="nf4")
    return functional.dequantize_4bit(codes, state).view(weight.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_is_that_of_bitsandbytes_also_in_pieces(dtype, device, monkeypatch):
    monkeypatch.setattr(nf4, "_QUANTISED_AT_ONCE", 256)
    monkeypatch.setattr(nf4, "_EXPANDED_AT_ONCE", 640)
    weight = torch.randn(3, 20, 48, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight[0, :4] = 0
    packed = nf4.quantise(weight, device)
    assert packed.nbytes == weight.numel() * 0.5625
    torch.testing.assert_close(nf4.dequantise(packed, weight.shape, dtype).cpu(), round_trip(weight))


@pytest.mark.families
def test_adding_adapters_fetches_no_kernel_from_the_hub():
    code = """if True:
        import sys, types
        from pawl.components.models.adapter_config import inject
        from tests.tiny import tiny_module
        module = tiny_module("llama")
        assert "bitsandbytes" not in sys.modules
        sys.modules["kernels"] = kernels = types.ModuleType("kernels")
        kernels.get_kernel = lambda *args, **options: sys.exit("It asked the Hub.")
        inject(module, {"target_modules": "all-linear"}, "model.lora")
        assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0 and "gemm" not in done.stderr, done.stderr


@pytest.mark.families
def test_qlora_is_that_of_transformers_and_peft(tmp_path):
    rig, samples = rig_of(tmp_path, "llama", NF4), uneven_samples()
    rig.learn(samples, "policy")
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = stock_model(rig.base, quantization_config=settings, device_map="cpu")
    base.train()  # Otherwise bitsandbytes repacks the weights for a kernel in bfloat16.
    assert_computes(base, samples, rig.ask(samples, "reference"))
    assert_computes(peft.PeftModel.from_pretrained(base, exported(rig)[1]).train(), samples, rig.ask(samples, "policy"))


@pytest.mark.parametrize(
    "family", each("qwen2", "qwen3_moe", "gpt_oss", "glm4_moe_lite", "nemotron_h", "qwen3_5_moe_text", "mamba")
)
def test_reference_engine_and_exports_have_the_quantised_base(family, tmp_path):
    if family in SHARING:  # These are stored as releases are.
        tiny_module(family).bfloat16().save_pretrained(save_tiny_model(tmp_path / "base", family))
    rig, samples = rig_of(tmp_path, family, NF4), uneven_samples()
    rig.learn(samples, "policy")
    base, policy = stock_model(rig.base), rig.ask(samples, "policy")
    unquantised, quantised = stock_logprobs(base, samples), rig.trainer._adapter.quantised
    for name in quantised:
        base.get_parameter(name).data = round_trip(base.get_parameter(name).data)
    assert {name for name, x in base.named_parameters() if x.ndim == 3 and ".experts." in name} <= set(quantised)
    reference = rig.ask(samples, "reference")
    assert_computes(base, samples, reference)
    assert min(np.abs(reference - unquantised).max(), np.abs(reference - policy).max()) > 0.01

    model, adapter = exported(rig)
    assert_computes(stock_model(model), samples, policy)
    assert_computes(peft.PeftModel.from_pretrained(base, adapter), samples, policy)
    engine = build_engine(rig.recipe, rig.info, CPU, str)
    assert all("lora_" in name for name in rig.send(engine, 1))
    assert gap_to_trainer(engine, rig) < 1e-4


@pytest.mark.parametrize("family", each("llama", "qwen3_moe"))
def test_the_backward_pass_keeps_no_expanded_weight(family, tmp_path):
    rig, kept = rig_of(tmp_path, family, NF4), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(tuple(sorted(x.shape))) or x, lambda x: x):
        rig.trainer.model.features([np.arange(7)])
    weights = {tuple(sorted(rig.trainer.model.slots[name].tensor.shape)) for name in rig.trainer._adapter.quantised}
    assert kept and not kept & weights


@pytest.mark.parametrize("base", each("compute", "nf4"))
def test_a_float32_checkpoint_is_held_only_in_bfloat16_and_exported_with_all_its_bits(base, tmp_path):
    rig = rig_of(tmp_path, "llama", BF16, f"model.lora.base={base}")
    rig.learn(uneven_samples(), "policy")
    assert {x.dtype for x in rig.trainer.model.parameters()} <= {torch.bfloat16, torch.uint8}
    assert all(x.requires_grad for x in rig.trainer._unrounded)
    model, _ = exported(rig)
    assert load_file(model / "model.safetensors")["lm_head.weight"].equal(stock_model(rig.base).lm_head.weight)

    rig.trainer.snapshot()(tmp_path)
    model_spec = ModelSpec(type(rig.trainer.model), rig.info.files, rig.recipe.model, rig.recipe.train.backend, CPU)
    export_checkpoint(model_spec, tmp_path, tmp_path / "later")
    for file in ("model.safetensors", "adapter/adapter_model.safetensors", "adapter/adapter_config.json"):
        first = tmp_path / (file.replace("adapter/", "model-adapter/") if "/" in file else f"model/{file}")
        assert (tmp_path / "later" / file).read_bytes() == first.read_bytes()


@pytest.mark.families
@pytest.mark.parametrize(
    ("family", "base"), [("qwen3_moe", "compute"), ("glm4_moe_lite", "compute"), ("qwen3_moe", "nf4")]
)
def test_a_merge_for_an_engine_is_the_exported_one_in_the_trainers_types(family, base, tmp_path):
    rig = rig_of(tmp_path, family, BF16, f"model.lora.base={base}")
    assert all(x.applied for x in rig.learn(uneven_samples(), "policy"))  # GLM's adapted routers stay in float32.
    adapter, held = rig.trainer._adapter, rig.trainer.model.weights()
    random = torch.Generator().manual_seed(0)
    trained = {name: 0.1 * torch.randn(x.shape, generator=random) for name, x in adapter.trained().items()}
    exact, rounded = (dict(merged_weights(adapter, trained, CPU, x)) for x in (torch.float32, torch.bfloat16))
    for name in adapter.quantised or held:
        assert rounded[name].dtype == held[name].dtype
        torch.testing.assert_close(rounded[name].float(), exact[name], atol=2**-6 * exact[name].abs().max(), rtol=0)


def test_an_update_too_small_for_a_merge_reaches_the_engine_which_keeps_its_base_through_sleep(tmp_path):
    rig = rig_of(tmp_path, "llama", BF16)
    engine, token_ids = build_engine(rig.recipe, rig.info, CPU, str), [np.arange(40)]
    before = engine.model.features(token_ids)[0]
    for name, tensor in rig.trainer._adapter.trained().items():
        if "lora_B" in name:
            tensor.detach().fill_(1e-4)
    for version in range(3):
        engine.sleep()
        engine.wake()
        rig.send(engine, version)
        after = engine.model.features(token_ids)[0]
        assert after.equal(rig.trainer.model.features(token_ids)[0]) and not after.equal(before)


def gradient(rig, samples, packing, seed=1):
    rig.trainer.configure(replace(trainer_settings(rig.recipe), seed=seed))
    loss, rig.packing = rig.algorithm.loss, packing
    parts = [samples[start : start + packing.budget] for start in range(0, len(samples), packing.budget)]
    rig.trainer.accumulate(parts, loss, sum_counts(loss, samples), Sampling(), ["policy"])
    flat = torch.cat([x.grad.flatten() for x in rig.trainer._adapter.trained().values()])
    rig.trainer.model.zero_grad()
    return flat


@pytest.mark.parametrize(
    ("family", "side"),
    each(("llama", "input"), ("qwen3_moe", "output"), ("bloom", "input"), ("qwen3_5_moe_text", "input")),
)
def test_a_dropout_mask_depends_on_the_seed_but_not_on_sharing_microbatches_or_recomputation(family, side, tmp_path):
    settings = "model.lora.dropout=0.3", f"model.lora.dropout_on={side}"
    rig, recomputing = (
        rig_of(tmp_path, family, *settings, f"train.activation_checkpointing={x}") for x in (False, True)
    )
    samples = uneven_samples()
    for one in (rig, recomputing):
        for name, tensor in one.trainer._adapter.trained().items():
            tensor.detach().copy_(0.1 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(len(name))))
    together = gradient(rig, samples, Packing(99))
    alone = sum(gradient(rig, [x], Packing(1)) * x.num_trained for x in samples) / sum(x.num_trained for x in samples)
    for other in (alone, gradient(rig, samples, Packing(2)), gradient(recomputing, samples, Packing(2))):
        torch.testing.assert_close(other, together, atol=1e-5, rtol=1e-3)
    assert (gradient(rig, samples, Packing(99), seed=2) - together).norm() > 0.1 * together.norm()

    plain = stock_logprobs(peft.PeftModel.from_pretrained(stock_model(rig.base), exported(rig)[1]), samples)
    np.testing.assert_allclose(rig.ask(samples, "policy"), plain, atol=1e-4)
    loss = rig.trainer.evaluate([samples], rig.algorithm.loss, sum_counts(rig.algorithm.loss, samples), Sampling()).loss
    assert loss == pytest.approx(-plain.mean(), abs=1e-4)


@pytest.mark.slow
def test_compiled_layers_have_the_same_base_and_masks(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    rigs = [
        rig_of(tmp_path, "llama", NF4, "model.lora.dropout=0.3", f"train.backend.compile={x}") for x in (False, True)
    ]
    for seed in (1, 2):
        plain, compiled = (gradient(rig, uneven_samples(), Packing(99), seed) for rig in rigs)
        torch.testing.assert_close(compiled, plain, atol=1e-5, rtol=1e-3)


def test_dropout_zeroes_its_share_of_each_input_and_scales_the_rest_as_torch_does(tmp_path):
    rig, seen = rig_of(tmp_path, "llama", "model.lora.dropout=0.25"), {}
    adapter = rig.trainer._adapter
    for name in ("q_proj", "k_proj"):
        down, _ = adapter.matrices(f"model.layers.0.self_attn.{name}.weight")
        down.register_forward_hook(lambda _, inputs, __, name=name: seen.setdefault(name, []).append(inputs[0][0]))
    rig.trainer.model.features([np.arange(400) % 3])
    with adapter.dropping(0, CPU):
        rig.trainer.model.features([np.arange(400) % 3])
    whole, dropped = seen["q_proj"]
    kept, other = dropped != 0, seen["k_proj"][1] != 0
    torch.testing.assert_close(dropped, whole * kept / 0.75)
    is_real = whole.any(1)  # The padding token's embedding is zero.
    assert kept[is_real].float().mean() == pytest.approx(0.75, abs=0.02)
    assert (kept & other)[is_real].float().mean() == pytest.approx(0.75**2, abs=0.02)
    assert len(kept[is_real].unique(dim=0)) > 0.9 * is_real.sum()


@pytest.mark.parametrize(
    ("family", "overrides"),
    each(
        ("gemma2", (TOKENS,)),
        ("llama", (TOKENS, NF4)),
        ("gemma4_text", (TOKENS,)),
        ("gemma2", (TOKENS, "model.lora.train_embeddings=true", NF4)),
        ("llama", (TOKENS, "model.lora.train_embeddings=true")),
    ),
)
def test_new_tokens_learn_and_every_copy_of_the_policy_agrees(family, overrides, tmp_path):
    rig, samples = rig_of(tmp_path, family, *overrides), with_new_tokens(uneven_samples())
    start = rig.ask(samples, "policy")
    rig.learn(samples, "policy")
    policy, (model, adapter) = rig.ask(samples, "policy"), exported(rig)
    np.testing.assert_allclose(rig.ask(samples, "reference"), start, atol=1e-5)
    for folder in (model, adapter):
        assert AutoTokenizer.from_pretrained(folder).encode("<b>a<a>") == [1, VOCAB_SIZE + 1, 6, VOCAB_SIZE]

    merged, base = stock_model(model), stock_model(rig.base)
    assert_computes(merged, samples, policy)
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == (family != "llama")
    for get in (type(base).get_input_embeddings, type(base).get_output_embeddings):
        table, first = get(merged).weight, get(base).weight
        assert table[:VOCAB_SIZE].equal(first) != rig.recipe.model.lora.train_embeddings
        assert 1e-3 < (table[VOCAB_SIZE:] - first.mean(0)).abs().max() < 0.05
    if family != "gemma4_text":  # Its second table gets random rows here.
        base.resize_token_embeddings(VOCAB_SIZE + 2, mean_resizing=False)
        for name in rig.trainer._adapter.quantised:
            base.get_parameter(name).data = round_trip(base.get_parameter(name).data)
        assert_computes(peft.PeftModel.from_pretrained(base, adapter), samples, policy)
    engine = build_engine(rig.recipe, rig.info, CPU, str)
    rig.send(engine, 1)
    assert gap_to_trainer(engine, rig, (1, VOCAB_SIZE, 7, VOCAB_SIZE + 1)) < 1e-4

    kept = [x for x in overrides if "embeddings" not in x]
    continued = rig_of(tmp_path, family, *kept, f"model.lora.adapter={adapter}")
    continued.learn(samples, "policy")
    np.testing.assert_allclose(continued.ask(samples, "reference"), policy, atol=1e-5)
    assert_computes(stock_model(exported(continued, "second")[0]), samples, continued.ask(samples, "policy"))
    with pytest.raises(InputError, match="tokens that the model's tokenizer lacks") as refusal:
        rig_of(tmp_path, family, f"model.lora.adapter={adapter}")
    assert "['<a>', '<b>']" in refusal.value.hint


@pytest.mark.parametrize(
    ("family", "options"),
    each(
        ("llama", {"target_modules": r".*\.(q|down)_proj", "rank_pattern": {"q_proj": 5}, "use_rslora": True}),
        ("llama", {"target_modules": ["v_proj"], "layers_to_transform": [1], "modules_to_save": ["lm_head", "norm"]}),
        ("qwen2", {"target_modules": ["v_proj"], "trainable_token_indices": [9, 7]}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
    ),
)
def test_a_run_starts_from_a_peft_adapter_which_stays_its_reference(family, options, tmp_path):
    samples = uneven_samples()
    start = stock_logprobs(stored_adapter(tmp_path, family, **options), samples)
    rig = rig_of(tmp_path, family, f"model.lora.adapter={tmp_path / 'start'}")
    np.testing.assert_allclose(rig.ask(samples, "policy"), start, atol=1e-4)
    for _ in range(2):
        before = rig.ask(samples, "policy")
        rig.learn(samples, "policy")
        np.testing.assert_allclose(rig.ask(samples, "reference"), start, atol=1e-4)
        assert rig.ask(samples, "policy").mean() > before.mean()
    (model, adapter), policy = exported(rig), rig.ask(samples, "policy")
    assert_computes(stock_model(model), samples, policy)
    assert_computes(peft.PeftModel.from_pretrained(stock_model(rig.base), adapter), samples, policy)


@pytest.mark.parametrize(
    ("family", "options", "other_model", "reason"),
    each(
        ("llama", {"use_dora": True}, None, "use_dora=True, and Pawl trains plain LoRA"),
        ("llama", {"init_lora_weights": "pissa"}, None, "init_lora_weights=pissa"),
        ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"]}, None, "unties the model's embeddings"),
        ("llama", {}, {"hidden_size": 64}, "has the shape"),
        ("llama", {}, {"num_hidden_layers": 3}, "lacks base_model.model.model.layers.2"),
        ("llama", {}, {"num_hidden_layers": 1}, "has no place for"),
    ),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_would_compute_otherwise_is_refused(family, options, other_model, reason, tmp_path):
    stored_adapter(tmp_path, family, target_modules=["q_proj"], **options)
    if other_model:
        save_tiny_model(tmp_path / "base", family, **other_model)
    with pytest.raises(InputError, match=reason):
        rig_of(tmp_path, family, f"model.lora.adapter={tmp_path / 'start'}")


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    each(
        ("llama", "all-linear", "down_proj gate_proj k_proj o_proj q_proj up_proj v_proj"),
        ("nemotron_h", "all-linear", "down_proj in_proj k_proj o_proj q_proj up_proj v_proj"),
        ("gpt_oss", "[experts.down_proj, q_proj]", "down_proj q_proj"),
    ),
)
def test_the_targets_are_what_the_recipe_names_and_are_saved_in_order(family, targets, expected, tmp_path):
    rig = rig_of(tmp_path, family, f"model.lora.target_modules={targets}", "model.lora.init=xavier")
    adapted = {name.removesuffix(".weight").rpartition(".")[2] for name in rig.trainer._adapter.layers}
    assert sorted(adapted) == expected.split()
    saved = json.loads((exported(rig)[1] / "adapter_config.json").read_text())
    assert saved["target_modules"] == sorted(saved["target_modules"])
    drawn = [x.flatten() for name, x in rig.trainer._adapter.trained().items() if "lora_A" in name and x.shape[1] == 32]
    assert torch.cat(drawn).std().item() == pytest.approx((2 / (32 + 8)) ** 0.5, rel=0.1)


def test_an_adapter_on_the_hub_stays_at_the_commit_that_the_run_began_with(hub):  # noqa: F811
    def push(weights):
        return hub.push("me/adapter", {"adapter_config.json": "{}", "adapter_model.safetensors": weights})

    first = push("first")
    with pinned(NO_PINS):
        digest = adapter_digest(find_adapter("me/adapter"))
        push("second")
        assert find_adapter("me/adapter").name == first
    assert adapter_digest(find_adapter("me/adapter")) != digest
    hub.push("me/model", {"config.json": "{}"})
    with pytest.raises(InputError, match="nor an adapter on the Hub"):
        find_adapter("me/model")
