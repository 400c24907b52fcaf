"""QLoRA, dropout, trained embeddings and starting adapters under each layout, against one process."""

from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file

from tests.lora import stored_adapter
from tests.parity import BF16, LORA, SP, Case, assert_same, on, saved_model, train

NF4, DROPOUT, EMBEDDINGS = "model.lora.base=nf4", "model.lora.dropout=0.3", "model.lora.train_embeddings=true"
_RECOMPUTE, _TP = "train.activation_checkpointing=true", "tensor_parallel=2"


@dataclass(frozen=True)
class CaseWithRows(Case):
    """A case that also trains two tokens' rows, unless the embeddings train in full."""

    @property
    def files(self):
        return replace(super().files, new_token_ids=(9, 7))


def assert_like_one_process(ranks, case, folder):
    got = ranks(2).run(train, case, (0, 1), None, None, folder / "sharded")[0]
    assert_same(got, train(replace(case, layout=""), export=folder / "whole"))
    for file in ("/model.safetensors", "-adapter/adapter_model.safetensors"):
        tensors = (load_file(f"{folder / name}{file}") for name in ("sharded", "whole"))
        torch.testing.assert_close(*tensors, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "overrides", "layout"),
    on(
        "torch",
        ("qwen2", (NF4, DROPOUT, _RECOMPUTE), ""),
        ("qwen3_moe", (NF4,), "cpu_offload=true"),
        ("qwen3_5_text", (NF4, DROPOUT), "context_parallel=2"),
        ("llama", (DROPOUT,), _TP),
        ("qwen2", (DROPOUT, "model.lora.dropout_on=output", EMBEDDINGS), SP),
    ),
)
def test_two_ranks_train_and_export_as_one_does(ranks, tmp_path, family, overrides, layout):
    case = CaseWithRows("grpo", saved_model(tmp_path, family), overrides, layout)
    assert_like_one_process(ranks, case, tmp_path)


@pytest.mark.parametrize("layout", [*on("torch", (_TP,), ("",)), *on("megatron", (_TP,))])
def test_two_ranks_start_from_an_adapter_as_one_does(ranks, tmp_path, layout):
    stored_adapter(tmp_path, "llama", target_modules=["q_proj", "down_proj"], rank_pattern={"q_proj": 6})
    case = Case("dpo", tmp_path / "base", (f"model.lora.adapter={tmp_path / 'start'}",), layout)
    assert_like_one_process(ranks, case, tmp_path)


def _frozen_bytes(case):
    frozen = (x.to_local() for x in case.trainer().model.parameters() if not x.requires_grad)
    return sum(x.nbytes for x in frozen)


@pytest.mark.parallel
def test_a_float32_base_is_sharded_in_bfloat16_or_nf4(ranks, tmp_path):
    folder = saved_model(tmp_path)
    weights = load_file(folder / "model.safetensors")
    linear = sum(x.numel() for name, x in weights.items() if "_proj" in name)
    others = sum(x.numel() for x in weights.values()) - linear
    for setting, width in ((LORA, 2), (NF4, 0.5625)):
        held = ranks(2).run(_frozen_bytes, Case("sft", folder, (setting, BF16)))
        assert held == [(linear * width + others * 2) / 2] * 2
