"""The precision and the card of an export, and its push to a mock of the Hub with the real client."""

import hashlib
import json
import re
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.config.model import ModelSettings
from pawl.components.errors import InputError
from pawl.components.models.edited_folders import restore_stated_config
from pawl.components.models.files import find_model, model_digest, policy_class
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.model_source import ModelSource
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.export import state_precision
from pawl.components.runs.model_card import model_card
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.trainers.checkpoint_export import round_model
from tests.hub import hub  # noqa: F401
from tests.stored_runs import copy_run
from tests.tiny import tiny_module
from tests.tiny_releases import RELEASES
from tests.tiny_vlm import save_tiny_vlm

WEIGHTS = "model.safetensors"


@pytest.fixture
def lora_run(tmp_path):
    return copy_run("dpo-lora", tmp_path)[0], f"model.name={tmp_path}/inputs/model"


@pytest.fixture
def signed_in(hub, monkeypatch):  # noqa: F811
    hub.tokens = {"writing-token": "write", "reading-token": "read"}
    monkeypatch.setenv("HF_TOKEN", "writing-token")
    return hub


def assert_rounded(folder, exact, dtype, file=WEIGHTS):
    expected = {name: x.to(dtype) for name, x in load_file(exact / file).items()}
    torch.testing.assert_close(load_file(folder / file), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("run", "step", "precision"),
    [("ppo", None, "float16"), ("grpo-killed", None, "bfloat16"), ("dpo-lora", 2, "bfloat16")],
)
def test_the_weights_are_those_of_float32_rounded_once(tmp_path, run, step, precision):
    run_dir, moved = copy_run(run, tmp_path)[0], f"model.name={tmp_path}/inputs/model"
    exact, rounded, dtype = tmp_path / "exact", tmp_path / "rounded", getattr(torch, precision)
    pipelines.export(run_dir, exact, moved, step=step)
    pipelines.export(run_dir, rounded, moved, step=step, precision=precision)
    assert_rounded(rounded, exact, dtype)
    assert [AutoModelForCausalLM.from_pretrained(x).dtype for x in (exact, rounded)] == [torch.float32, dtype]
    assert {x.name for x in exact.rglob("*")} == {x.name for x in rounded.rglob("*")}
    assert (exact / "generation_config.json").read_text() == (rounded / "generation_config.json").read_text()


def test_an_adapter_alone_is_rounded_and_one_beside_its_model_is_not(lora_run, tmp_path):
    run_dir, file = lora_run[0], "adapter_model.safetensors"
    assert main(["export", str(run_dir), f"{tmp_path}/alone", "--adapter-only", "--precision", "float16"]) == 0
    assert main(["export", str(run_dir), f"{tmp_path}/both", "--precision", "float16"]) == 0
    assert_rounded(tmp_path / "alone", run_dir / "adapter", torch.float16, file)
    assert_rounded(tmp_path / "both/adapter", run_dir / "adapter", torch.float32, file)
    assert_rounded(tmp_path / "both", run_dir / "model", torch.float16)


def rounded_copy(module, folder, dtype):
    module.save_pretrained(folder / "exact")
    settings = ModelSettings(name=str(folder / "exact"))
    round_model(ModelSource(LanguageModel, find_model(settings, True), settings, torch.float32), folder / "out", dtype)
    return folder / "out"


@pytest.mark.parametrize(("family", "dtype"), [("nemotron_h", torch.bfloat16), ("gpt_oss", torch.float16)])
def test_what_transformers_keeps_in_float32_is_not_rounded(tmp_path, family, dtype):
    module = tiny_module(family)
    for tensor in module.state_dict().values():
        tensor.add_(torch.rand_like(tensor) / 3)
    ours = AutoModelForCausalLM.from_pretrained(rounded_copy(module, tmp_path, dtype)).state_dict()
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "exact", dtype=dtype).state_dict()
    torch.testing.assert_close(ours, plain, atol=0, rtol=0)
    assert {x.dtype for x in ours.values()} == {dtype, torch.float32}


@pytest.mark.families
@pytest.mark.parametrize("release", RELEASES)
def test_a_multimodal_release_is_rounded_whole_and_every_part_of_its_config_says_so(tmp_path, release):
    exact, out = save_tiny_vlm(tmp_path / "exact", release), tmp_path / "out"
    files = find_model(settings := ModelSettings(name=str(exact)), True)
    round_model(ModelSource(policy_class(files), files, settings, torch.float32), out, torch.bfloat16)
    restore_stated_config(out, exact, {})
    state_precision(out, "bfloat16")
    before, after, config = load_file(exact / WEIGHTS), load_file(out / WEIGHTS), (out / "config.json").read_text()
    torch.testing.assert_close(after, {name: x.to(after[name].dtype) for name, x in before.items()}, atol=0, rtol=0)
    assert sum(x.nbytes for x in after.values()) < 0.55 * sum(x.nbytes for x in before.values())
    assert set(re.findall(r'"(?:torch_)?dtype": "(\w+)"', config)) == {"bfloat16"} and str(tmp_path) not in config


def test_a_weight_beyond_float16_is_refused(tmp_path):
    module = tiny_module().requires_grad_(False)
    module.model.norm.weight[3] = -70_000
    with pytest.raises(InputError, match=r"model\.norm\.weight holds 70000, and float16 only numbers up to 65504"):
        rounded_copy(module, tmp_path, torch.float16)


def test_the_card_tells_the_export_s_hash_from_the_base_s(lora_run, tmp_path):
    pipelines.export(lora_run[0], out := tmp_path / "out", precision="bfloat16")
    card = (out / "README.md").read_text()
    assert f"| SHA-256 of `{WEIGHTS}` | `{hashlib.sha256((out / WEIGHTS).read_bytes()).hexdigest()}` |" in card
    assert f"| SHA-256 of this model, with its config.json | `{model_digest(out)}` |" in card
    assert f"| SHA-256 of the base model | `{model_digest(tmp_path / 'inputs/model')}` |" in card


def test_the_card_has_no_path_or_secret_of_the_settings(toy, tmp_path):
    run_dir, _ = copy_run("ppo", tmp_path)
    options = {"table": "/home/ann/my files/t.csv", "api_key": "opensesame", "hint": "see /home/ann/notes.txt or 1/2/3"}
    recipe = load_recipe(toy | {"environment": toy["environment"] | {"options": options}})
    card = model_card(recipe, RunDirectory(run_dir).read_lineage(), [], 4, run_dir / "model", "float32")
    settings = yaml.safe_load(card.split("````")[1].removeprefix("yaml"))
    shown = {name: settings[f"environment.options.{name}"] for name in options}
    assert shown == {"table": "t.csv", "api_key": "***", "hint": "see notes.txt or 1/2/3"}


def test_a_push_is_private_loads_and_has_only_what_pawl_wrote(signed_in, lora_run, tmp_path, capsys):
    run_dir, out = lora_run[0], tmp_path / "out"
    (run_dir / "model/notes.txt").write_text("not for others")
    assert main(["export", str(run_dir), str(out), "--push-to-hub", "tuned", "--precision", "bfloat16"]) == 0
    assert f"{signed_in.url}/me/tuned, which is private" in capsys.readouterr().out
    files, local = signed_in.files("me/tuned"), {str(x.relative_to(out)) for x in out.rglob("*") if x.is_file()}
    assert signed_in.private == {"me/tuned"}
    assert files.keys() ^ local == {".gitattributes", "notes.txt"}
    assert [name for name, content in files.items() if b"/tmp/" in content or b"writing-token" in content] == []
    assert json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"].startswith("/")
    loaded = AutoModelForCausalLM.from_pretrained("me/tuned").state_dict()
    torch.testing.assert_close(loaded, AutoModelForCausalLM.from_pretrained(out).state_dict(), atol=0, rtol=0)


def test_a_push_replaces_the_earlier_model_and_keeps_the_other_files(signed_in, lora_run, tmp_path):
    stale = ["adapter_config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    kept = ["LICENSE", "projection.safetensors", "older/model.safetensors"]
    signed_in.push("me/tuned", dict.fromkeys([*stale, *kept, "config.json"], "old"))
    result = pipelines.export(lora_run[0], tmp_path / "out", lora_run[1], step=2, push_to_hub="me/tuned", public=True)
    assert result["removed"] == stale
    assert {name for name, content in signed_in.files("me/tuned").items() if content == b"old"} == set(kept)


def test_a_failed_push_keeps_the_folder(signed_in, lora_run, tmp_path, capsys):
    signed_in.refuses_commits = True
    assert main(["export", str(lora_run[0]), f"{tmp_path}/out", "--push-to-hub", "me/tuned"]) == 1
    assert f"The export is complete, in {tmp_path}/out" in capsys.readouterr().err
    assert_rounded(tmp_path / "out", lora_run[0] / "model", torch.float32)


def test_bad_input_is_refused_before_any_work(signed_in, lora_run, tmp_path, monkeypatch, capsys):
    signed_in.push("me/open", {WEIGHTS: "old"})
    signed_in.push("me/closed", {"LICENSE": "old"})
    signed_in.private.add("me/closed")
    shutil.rmtree(tmp_path / "inputs")  # Work would fail with another message.
    for token, options, message in [
        ("", "--push-to-hub me/new", "there is no token"),
        ("unknown-token", "--push-to-hub me/new", "Invalid user token"),
        ("reading-token", "--push-to-hub me/new", "may only read"),
        ("writing-token", "--push-to-hub me/a/b", "Repo id must be"),
        ("writing-token", "--push-to-hub=", "Repo id must"),
        ("writing-token", "--push-to-hub you/new", "but not to you"),
        ("writing-token", "--push-to-hub me/open", "exists and is public"),
        ("writing-token", "--push-to-hub me/closed --public", "exists and is private"),
        ("writing-token", "--push-to-hub me/open --public --adapter-only", "holds a whole model"),
        ("writing-token", "--public", "is for --push-to-hub"),
        ("writing-token", "--precision int8", "float32 or bfloat16 or float16"),
    ]:
        monkeypatch.setenv("HF_TOKEN", token)
        assert main(["export", str(lora_run[0]), f"{tmp_path}/out", "--step", "2", *options.split()]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert {method for method, _ in signed_in.requests} == {"GET"}
