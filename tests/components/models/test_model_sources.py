"""Models load from wherever transformers loads them, and a run keeps the commit that it began with."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from pawl.components.config.model import ModelSettings
from pawl.components.core.pins import NO_PINS, current_pins, pinned
from pawl.components.errors import InputError
from pawl.components.models.files import find_files, inspect_model, model_digest
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.layerwise import stored_weights
from pawl.components.models.precision import is_stored_in_bfloat16
from pawl.components.models.weight_files import weight_files
from tests.hub import hub  # noqa: F401
from tests.tiny import save_tiny_model, tiny_module


def save_as_bin(folder, shards, **options):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"pytorch_model-{index % shards}.bin" for index, name in enumerate(tensors)}
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", **options)
        return
    for file in set(places.values()):
        torch.save({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def found(revision=None):
    return find_files("me/model", revision, "model.name", with_weights=True)


@pytest.mark.parametrize("lists", [True, False])
def test_a_new_run_gets_the_current_commit_and_an_old_one_its_own(hub, tmp_path, lists):  # noqa: F811
    hub.lists = lists
    first = hub.push("me/model", save_tiny_model(tmp_path / "first"))
    with pinned(NO_PINS):
        assert inspect_model(ModelSettings(name="me/model"))[0].files.commit == first
        second = hub.push("me/model", save_tiny_model(tmp_path / "second", seed=1))
        assert found().commit == first
        pins = current_pins()
    assert found().commit == found("main").commit == second
    assert model_digest(found().folder) == model_digest(tmp_path / "second")
    hub.close()  # What is cached needs no Hub.
    with pinned(pins):
        assert model_digest(found().folder) == model_digest(tmp_path / "first")
    assert found().commit == second


@pytest.mark.parametrize("lists", [True, False])
def test_only_what_loading_needs_is_fetched(hub, tmp_path, lists):  # noqa: F811
    hub.lists = lists
    save_as_bin(save_tiny_model(tmp_path), shards=2)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "own.Model"}}))
    (tmp_path / "additional_chat_templates").mkdir()
    extra = {"own.py": "from .part import x\n", "part.py": "", "additional_chat_templates/tool_use.jinja": "tools"}
    for name, text in (extra | {"model.onnx": "", "optimizer.bin": ""}).items():
        (tmp_path / name).write_text(text)
    hub.push("me/model", tmp_path)

    folder = find_files("me/model", None, "model.name", with_weights=False).folder
    assert all((folder / name).read_text() == text for name, text in extra.items())
    assert not any(name.endswith((".bin", ".onnx")) for name in hub.downloads)
    assert model_digest(found().folder) == model_digest(tmp_path)
    assert sorted(x for x in hub.downloads if x.endswith((".bin", ".onnx"))) == [f"pytorch_model-{x}.bin" for x in "01"]


def test_a_model_or_revision_that_the_hub_lacks_is_named(hub, tmp_path):  # noqa: F811
    with pytest.raises(InputError, match="me/model is not a folder, nor found on the Hub"):
        found()
    hub.push("me/model", save_tiny_model(tmp_path))
    with pytest.raises(InputError, match="v9 is not a valid git identifier"):
        found("v9")


@pytest.mark.parametrize(("shards", "options"), [(1, {}), (2, {}), (1, {"_use_new_zipfile_serialization": False})])
def test_bin_weights_are_read_as_transformers_reads_them(tmp_path, shards, options):
    save_as_bin(save_tiny_model(tmp_path), shards, **options)
    inspect_model(ModelSettings(name=str(tmp_path)))
    assert not is_stored_in_bfloat16(tmp_path)
    read = dict(
        stored_weights(LanguageModel.blank(tmp_path, False), LanguageModel.blank(tmp_path, False).module, tmp_path)
    )
    expected = dict(AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters())
    torch.testing.assert_close(read, expected, atol=0, rtol=0)

    weight_files(tmp_path)[0].write_bytes(weight_files(tmp_path)[0].read_bytes()[:100])
    with pytest.raises(InputError, match=r"cannot read the weights in .*\.bin"):
        inspect_model(ModelSettings(name=str(tmp_path)))


def test_a_leftover_index_does_not_hide_the_file_that_transformers_loads(tmp_path):
    tiny_module().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "old.safetensors"}}))
    assert weight_files(tmp_path) == [tmp_path / "model.safetensors"]


def test_a_teacher_with_a_damaged_file_is_not_blamed_on_the_policy(tmp_path):
    folder = save_tiny_model(tmp_path / "teacher")
    (folder / "generation_config.json").write_text("{")
    with pytest.raises(InputError, match=r"generation_config\.json is damaged") as caught:
        inspect_model(ModelSettings(name=str(folder)), "algorithm.teacher")
    assert "model.name" not in str(caught.value)
