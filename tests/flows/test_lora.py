"""Whole runs with QLoRA: only adapters travel, a run continues exactly, and peft loads what it writes."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from pawl import pipelines
from pawl.components.errors import InputError
from pawl.components.storage.run_directory import RunDirectory
from tests.lora import stock_model, stored_adapter
from tests.runs import untimed_metrics

pytestmark = [pytest.mark.algorithms, pytest.mark.usefixtures("prefect_server", "cluster")]


def adapter_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def test_a_run_from_a_stored_adapter_continues_by_another_route_and_exports_only_adapters(toy, tmp_path):
    stored_adapter(tmp_path, "llama", target_modules="all-linear")
    lora = f"adapter: {tmp_path / 'start'}, base: nf4, dropout: 0.1, new_tokens: [<a>], export_merged: false"
    settings = f"model.name={tmp_path / 'base'}", f"model.lora={{{lora}}}", "algorithm.kl_coef=0.1"
    settings += "resources.colocate=false", "checkpoint.every=3"
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    result = pipelines.train(toy, *settings, run_dir=whole, output=tmp_path / "copy")
    assert (result["state"], result["model"], result["adapter"]) == ("finished", None, str(whole / "adapter"))
    assert "starting adapter" in RunDirectory(whole).read_lineage().hashes
    for steps in (2, 4):
        pipelines.train(toy, *settings, "rollout.engine.weight_transport=files", f"train.steps={steps}", run_dir=parts)
    for other in (parts / "adapter", tmp_path / "copy"):
        torch.testing.assert_close(adapter_of(other), adapter_of(whole / "adapter"), atol=0, rtol=0)
    assert untimed_metrics(parts)[-1] == untimed_metrics(whole)[-1]

    pipelines.export(whole, tmp_path / "adapter", adapter_only=True)
    torch.testing.assert_close(adapter_of(tmp_path / "adapter"), adapter_of(whole / "adapter"), atol=0, rtol=0)
    assert "library_name: peft" in (tmp_path / "adapter/README.md").read_text()
    pipelines.export(whole, tmp_path / "merged")
    merged, base = stock_model(tmp_path / "merged"), stock_model(tmp_path / "base")
    base.resize_token_embeddings(merged.config.vocab_size)
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(adapted.lm_head.weight, merged.lm_head.weight)

    stored_adapter(tmp_path, "llama", target_modules=["q_proj"])
    with pytest.raises(InputError, match="the starting adapter differs"):
        pipelines.train(toy, *settings, "train.steps=5", run_dir=whole)
    with pytest.raises(InputError, match="The starting adapter of"):
        pipelines.export(whole, tmp_path / "refused")
