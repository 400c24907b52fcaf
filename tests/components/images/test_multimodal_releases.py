"""The multimodal releases, trained with images and without, against plain transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from pawl.components.config.model import ModelSettings
from pawl.components.core.pins import pinned
from pawl.components.engines.native import shared_decoder
from pawl.components.errors import InputError
from pawl.components.losses.base import sum_counts
from pawl.components.models import loading
from pawl.components.models.files import find_model, inspect_model, open_image_inputs, policy_class
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.vision_model import VisionLanguageModel
from pawl.components.packing import microbatches as packing_module
from pawl.components.packing.microbatches import Packing, pack_samples
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Sampling
from pawl.components.runs.backends import build_trainer
from pawl.components.runs.export import complete_model_folder
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.lineage import describe_lineage, differences
from pawl.components.runs.resume import start_or_resume
from pawl.components.runs.stored_recipes import stored_pins
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.trainers.base import LogprobQuery
from pawl.components.trainers.checkpoint_export import export_checkpoint
from pawl.components.trainers.torch_building import ModelSpec
from tests.engine_contract import Subject
from tests.image_contract import ImageContract, assert_exact, image_requests
from tests.tiny import write_rows
from tests.tiny_releases import RELEASES
from tests.tiny_vlm import Viewer, data_url, noise, picture_recipe
from tests.vision_training import (
    CPU,
    LORA,
    LOSS,
    assert_gradients,
    engine_for,
    expected_logprobs,
    on,
    recipe_for,
    samples_for,
    trained_weights,
    trainer_for,
    update,
    weights_of,
)

TEXT_ONLY = "model.vision=null"
LANGUAGE = ("model.language_model.", "language_model.", "lm_head.")


@pytest.fixture(scope="module")
def viewers(tmp_path_factory):
    made = {}

    def viewer_of(release):
        if release not in made:
            made[release] = Viewer.of(tmp_path_factory.mktemp(release), release)
        return made[release]

    return viewer_of


@pytest.fixture(params=RELEASES)
def viewer(request, viewers):
    return viewers(request.param)


def text_trainer(viewer, *overrides):
    recipe = recipe_for(viewer.folder, TEXT_ONLY, *overrides)
    return build_trainer(recipe, find_model(recipe.model, with_weights=True), CPU)


def text_samples(viewer):
    return [sample for sample in samples_for(viewer) if not sample.media]


def logprobs_of(trainer, sample):
    return trainer.logprobs([[sample]], LogprobQuery("policy", Sampling()))[sample.id][sample.loss_mask]


def exports_of(trainer, recipe, folder):
    """Export from the trainer, and again from its checkpoint. Return both folders."""
    (checkpoint := folder / "checkpoint").mkdir()
    trainer.snapshot()(checkpoint)
    trainer.export(folder / "model")
    model, _ = inspect_model(recipe.model)
    model_spec = ModelSpec(policy_class(model.files), model.files, recipe.model, recipe.train.backend, CPU)
    export_checkpoint(model_spec, checkpoint, folder / "later")
    for name in ("model", "later"):
        complete_model_folder(folder / name, recipe, model)
    return folder / "model", folder / "later"


def changed_tensors(viewer, export):
    """Return the names of the export's tensors that differ from the release's, whose layout it must have."""
    before, after = (load_file(folder / "model.safetensors") for folder in (viewer.folder, export))
    assert after.keys() == before.keys()
    stated, written = (json.loads((folder / "config.json").read_text()) for folder in (viewer.folder, export))
    assert all(written[key] == stated[key] for key in ("model_type", "architectures"))
    assert all((export / file.name).exists() for file in viewer.folder.glob("*processor_config.json"))
    return {name for name, tensor in before.items() if not tensor.equal(after[name])}


def assert_is_trained_model(viewer, trainer, sample, module):
    trained = logprobs_of(trainer, sample)
    assert abs(trained - expected_logprobs(viewer.module(), viewer, sample).detach().numpy()).max() > 1e-2
    np.testing.assert_allclose(expected_logprobs(module, viewer, sample).detach(), trained, atol=1e-4)


@pytest.mark.parametrize(
    "viewer",
    [x if x == "gemma4-large" else pytest.param(x, marks=pytest.mark.families) for x in RELEASES],
    indirect=True,
)
def test_loss_and_gradients_match_plain_transformers(viewer):
    microbatches = pack_samples(samples_for(viewer), Packing(60, keys=viewer.image_inputs.keys))
    assert_gradients(viewer, trainer_for(viewer), microbatches)


@pytest.mark.families
@on("qwen3_5", "gemma4", "gemma3", "nemotron_h_omni")
def test_an_image_in_the_prefix_of_all_microbatches_gets_their_gradients(viewer, monkeypatch):
    monkeypatch.setattr(packing_module, "_LEAST_PREFIX_SAVING", 1)
    microbatches = [[sample] for sample in samples_for(viewer)[:2]]
    assert (packing_module.shared_prefix(microbatches, viewer.image_inputs.keys) < 0).any()
    assert_gradients(viewer, trainer_for(viewer, "train.activation_checkpointing=true"), microbatches)


@pytest.mark.images
def test_bfloat16_is_as_close_to_float32_as_in_plain_transformers(viewer):
    samples, trainer = samples_for(viewer)[:12], trainer_for(viewer, "model.precision=bfloat16")
    trainer.accumulate([samples], LOSS, sum_counts(LOSS, samples), Sampling(), ["policy"])
    names = [name for name, _ in trainer.model.module.named_parameters()]

    def gradient(module):
        return torch.cat([module.get_parameter(name).grad.float().flatten() for name in names])

    def results(module):
        logprobs = torch.cat([expected_logprobs(module, viewer, sample) for sample in samples])
        (-logprobs.mean()).backward()
        return logprobs.detach(), gradient(module)

    ours = torch.from_numpy(np.concatenate([logprobs_of(trainer, x) for x in samples])), gradient(trainer.model.module)
    for got, plain, exact in zip(ours, results(viewer.module(torch.bfloat16)), results(viewer.module()), strict=True):
        # Medians, because rounding may send a token to another expert.
        assert 0 < (got - exact)[exact != 0].abs().median() < 3 * (plain - exact)[exact != 0].abs().median()

    engine, asked = engine_for(viewer, dtype=torch.bfloat16)[0], image_requests(viewer)[:3]
    assert_exact(Subject(engine, viewer.module(), tolerance=0.3), viewer, asked, engine.generate(asked))


@pytest.mark.parametrize(
    "overrides", [pytest.param((), marks=pytest.mark.families), pytest.param((LORA,), marks=pytest.mark.images)]
)
def test_a_run_with_images_exports_the_whole_release(viewer, overrides, tmp_path):
    trainer, samples = trainer_for(viewer, *overrides), samples_for(viewer)[:4]
    update(trainer, samples, viewer.image_inputs.keys)
    for export in exports_of(trainer, recipe_for(viewer.folder, *overrides), tmp_path):
        changed = changed_tensors(viewer, export)
        assert any(not name.startswith(LANGUAGE) for name in changed)
        assert not [name for name in changed if any(x in name for x in ("audio", "sound", "video", "mtp"))]
        assert_is_trained_model(viewer, trainer, samples[1], replace(viewer, folder=export).module())
    if overrides:
        assert_is_trained_model(
            viewer, trainer, samples[1], PeftModel.from_pretrained(viewer.module(), export / "adapter")
        )


@pytest.mark.parametrize(
    "viewer",
    [
        "gemma4",
        *(pytest.param(x, marks=pytest.mark.families) for x in ("qwen3_5", "qwen3_5_moe", "gemma4_unified", "gemma3")),
    ],
    indirect=True,
)
def test_a_run_without_images_holds_no_tower_and_exports_the_whole_release(viewer, tmp_path):
    trainer, samples = text_trainer(viewer, "train.optimizer.weight_decay=0.1"), text_samples(viewer)
    assert type(trainer.model) is LanguageModel and trainer.slow_reason is None
    assert not [name for name in trainer.model.slots if any(x in name for x in ("vis", "audio", "multi_modal"))]
    update(trainer, samples, None)
    for export in exports_of(trainer, recipe_for(viewer.folder, TEXT_ONLY), tmp_path):
        assert all(name.startswith(LANGUAGE) for name in changed_tensors(viewer, export))
        assert_is_trained_model(viewer, trainer, samples[1], replace(viewer, folder=export).module())


@pytest.mark.families
@on("qwen3_5", "gemma3")
def test_a_reward_model_is_made_from_the_language_half(viewer, tmp_path):
    trainer, sample = text_trainer(viewer, "algorithm.type=reward_model"), text_samples(viewer)[0]
    assert trainer.slow_reason is None and not [name for name in trainer.model.slots if "vis" in name]
    torch.nn.init.normal_(trainer.model.module.score.weight)
    trainer.export(tmp_path)
    module, report = AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    features, (path,) = trainer.model.features([ids := sample.token_ids.astype(np.int64)])
    wanted = module(input_ids=torch.from_numpy(ids)[None]).logits[0, 0]
    torch.testing.assert_close(trainer.model.values(features)[path[-1]], wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.families
@on("gemma4-large")
@pytest.mark.parametrize("overrides", [(), (LORA,)])
def test_a_checkpoint_that_holds_idle_towers_continues(viewer, overrides, tmp_path, monkeypatch):
    samples = text_samples(viewer)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "drop_unused_towers", lambda *_: None)
        with_towers = text_trainer(viewer, *overrides)
    update(with_towers, samples, None)
    with_towers.snapshot()(tmp_path)
    (trainer := text_trainer(viewer, *overrides)).load(tmp_path)
    for each in (with_towers, trainer):
        update(each, samples, None)
    wanted, got = weights_of(with_towers), weights_of(trainer)
    assert got.keys() < wanted.keys()
    torch.testing.assert_close(got, {name: wanted[name] for name in got})


@pytest.mark.families
@on("gemma4")
@pytest.mark.parametrize("frozen", ["", "tower"])
def test_adapters_are_named_by_the_usual_layers_though_the_tower_wraps_its_own(viewer, frozen):
    trainer = trainer_for(viewer, "model.lora.target_modules=[q_proj]", f"model.vision.freeze=[{frozen}]")
    before = weights_of(trainer)
    update(trainer, samples_for(viewer)[:2], viewer.image_inputs.keys)
    moved = {name for name, x in weights_of(trainer).items() if not x.equal(before[name])}
    assert all("q_proj" in name for name in moved)
    assert {trainer.model.part_of(name) for name in moved} == {"language", "tower"} - {frozen}


@on("gemma4")
@pytest.mark.parametrize(
    ("last_row", "overrides", "reads"),
    [
        ({"image": None}, (), False),
        ({"image": None}, ("model.vision={}",), True),
        ({"Image URL": data_url(noise(0))}, (), True),
        ({"image": "python:3.11"}, ("data.images.detect_column=false",), False),
        ({"image": "python:3.11"}, ("data.images.detect_column=false", "model.vision={}"), True),
        ({"prompt": [{"role": "user", "content": [{"type": "image", "url": data_url(noise(0))}]}]}, (), True),
    ],
)
def test_the_tower_is_loaded_if_any_row_has_an_image(viewer, last_row, overrides, reads, tmp_path):
    row = {"prompt": "a", "completion": "b"}
    base = {"model": {"name": str(viewer.folder)}, "algorithm": {"type": "sft"}}
    base["data"] = {"train": str(write_rows(tmp_path / "rows.jsonl", [row, row, row | last_row]))}
    inputs = open_inputs(load_recipe(base, overrides))
    assert (inputs.image_inputs is not None, inputs.recipe.model.vision is not None) == (reads, reads)
    assert inputs.train.examples(range(3))
    assert policy_class(inputs.model.files) is (VisionLanguageModel if reads else LanguageModel)
    if reads and not overrides:
        with pytest.raises(InputError, match="reads images, and the Megatron back end"):
            open_inputs(load_recipe(base, ["train.backend.type=megatron"]))


@on("gemma4")
def test_a_run_that_ignored_its_column_of_images_goes_on_as_it_began(viewer, tmp_path, monkeypatch):
    def recipe_on(name):
        rows = [{"prompt": name, "completion": "b", "image": data_url(noise(0))}]
        base = {"model": {"name": str(viewer.folder)}, "algorithm": {"type": "sft"}}
        return load_recipe(base | {"data": {"train": str(write_rows(tmp_path / f"{name}.jsonl", rows))}})

    with monkeypatch.context() as patch, (directory := RunDirectory(tmp_path / "run")).owned():
        patch.setattr("pawl.components.runs.inputs.needs_unstated_tower", lambda *_: False)  # As Pawl 0.1.0 did.
        start_or_resume(directory, open_inputs(recipe_on("a")), print)
    monkeypatch.setattr(directory, "last_trained_step", lambda: 1)
    with pinned(stored_pins(directory)):
        same, other = open_inputs(recipe_on("a")), open_inputs(recipe_on("c"))
    assert same.image_inputs is None and not differences(directory.read_lineage(), describe_lineage(same))
    assert any("ignores its rows' images" in note for note in same.notes())
    assert other.image_inputs is not None and not other.ignores_images


@pytest.mark.families
@on("nemotron_h_omni")
def test_a_release_that_names_its_own_code_is_built_from_the_classes_of_transformers(viewer, tmp_path):
    (folder := tmp_path / "release").mkdir()
    for file in viewer.folder.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    name, code = "NemotronH_Nano_Omni_Reasoning_V3", {"auto_map": {"AutoConfig": "configuration.Config"}}
    config = RELEASES["nemotron_h_omni"] | code | {"model_type": name, "architectures": [name]}
    for part, model_type in (("llm_config", "nemotron_h"), ("vision_config", ""), ("sound_config", "parakeet")):
        config[part] = config[part] | code | {"model_type": model_type}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "configuration.py").write_text("raise AssertionError('it was run')")
    recipe, samples = recipe_for(folder), samples_for(viewer)[:2]
    files = inspect_model(ModelSettings(name=str(folder)))[0].files
    image_inputs = open_image_inputs(recipe, files.local_folder(), viewer.image_inputs.store)
    trainer = build_trainer(recipe, files, CPU, image_inputs=image_inputs)
    update(trainer, samples, image_inputs.keys)
    for export in exports_of(trainer, recipe, tmp_path):
        assert json.loads((export / "config.json").read_text()) == config and (export / "configuration.py").exists()
        native = find_model(ModelSettings(name=str(export)), with_weights=True).local_folder()
        assert_is_trained_model(viewer, trainer, samples[1], replace(viewer, folder=native).module())


def test_an_engine_that_may_read_an_image_one_way_is_refused(tmp_path):
    recipe = picture_recipe(tmp_path, "gemma4-large")
    with pytest.raises(InputError, match="see each other both ways"):
        open_inputs(load_recipe(recipe, ["rollout.engine.type=sglang"]))


class TestBuiltinEngine(ImageContract):
    pytestmark = pytest.mark.images

    @pytest.fixture
    def subject(self, viewer, monkeypatch):
        monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 20)  # So that images are read in several pieces.
        return Subject(engine_for(viewer)[0], viewer.held_module())


@pytest.mark.images
@on("qwen3_5", "gemma4", "gemma4-large", "nemotron_h_omni")
@pytest.mark.parametrize("layout", ["workers: 2", "context_parallel: 2", "tensor_parallel: 2"])
def test_two_ranks_train_as_one_does(viewer, ranks, layout):
    given = viewer.folder, viewer.image_inputs.store.folder, samples_for(viewer)
    norms, weights = trained_weights(*given, ())
    got_norms, got = ranks(2).run(trained_weights, *given, (f"train.backend={{{layout}}}",))[0]
    assert got_norms == pytest.approx(norms, rel=2e-3)  # Gemma 4 does not scale its scores, which magnifies rounding.
    torch.testing.assert_close(got, weights, atol=3e-4, rtol=0)
