"""Trainer and built-in engine on tiny vision-language models, against plain transformers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel

from pawl.components.config.engine import SpeculationSettings
from pawl.components.engines.native import shared_decoder
from pawl.components.engines.spec import EngineContext
from pawl.components.engines.specs.builtin import BUILTIN
from pawl.components.models.files import inspect_model, open_image_inputs
from pawl.components.models.vision_model import VisionLanguageModel
from pawl.components.packing import microbatches as packing_module
from pawl.components.packing.microbatches import Packing, lay_out, pack_samples
from pawl.components.records import Sampling
from pawl.components.runs.export import complete_model_folder
from pawl.components.trainers.base import LogprobQuery
from pawl.components.trainers.checkpoint_export import export_checkpoint
from pawl.components.trainers.torch_building import ModelSpec
from tests.engine_contract import Subject
from tests.image_contract import ImageContract, assert_exact, image_requests
from tests.tiny_vlm import FAMILIES, IMAGE_ID, Viewer, noise, user
from tests.vision_training import (
    CPU,
    LORA,
    LOSS,
    assert_gradients,
    count_encodings,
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

PARTS = {
    "tower": ("vision_model.", "visual.blocks.", "visual.patch", "visual.pos"),
    "connector": ("connector.", "merger"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def viewer(request, tmp_path_factory):
    return Viewer.of(tmp_path_factory.mktemp(request.param), request.param)


def test_loss_and_gradients_match_plain_transformers_and_each_image_is_encoded_once(viewer):
    microbatches = pack_samples(samples_for(viewer), Packing(60, keys=viewer.image_inputs.keys))
    assert 2 < len(microbatches) < 12
    assert_gradients(viewer, trainer_for(viewer), microbatches)


@on("idefics3", "qwen3_vl")
@pytest.mark.parametrize("chosen", [slice(0, 2), slice(0, 6)], ids=["one image", "the same ids"])
def test_a_shared_prefix_ends_where_the_images_differ(viewer, chosen, monkeypatch):
    monkeypatch.setattr(packing_module, "_LEAST_PREFIX_SAVING", 1)
    microbatches = [[sample] for sample in samples_for(viewer)[chosen]]
    prefix = packing_module.shared_prefix(microbatches, viewer.image_inputs.keys)
    assert len(prefix) > 8 and (prefix < 0).any() == (len(microbatches) == 2)
    assert_gradients(viewer, trainer_for(viewer, "train.activation_checkpointing=true"), microbatches)


@on("qwen2_vl")
def test_samples_with_the_same_ids_take_room_for_each_image(viewer):
    samples = samples_for(viewer)[:6]
    tokens = [
        lay_out(samples, LOSS, Packing(500, keys=keys), 1).computed_tokens for keys in (viewer.image_inputs.keys, None)
    ]
    assert tokens[0] >= tokens[1] + 2 * viewer.image_inputs.footprint(samples[0].media[0]).tokens
    (microbatch,) = pack_samples(samples, Packing(500))
    columns, module = trainer_for(viewer).logprobs([microbatch], LogprobQuery("policy", Sampling())), viewer.module()
    for x in samples:
        np.testing.assert_allclose(columns[x.id][x.loss_mask], expected_logprobs(module, viewer, x).detach(), atol=1e-5)


@on("idefics3", "qwen3_vl")
@pytest.mark.parametrize(
    ("frozen", "lora"), [("tower", False), ("tower, connector", True), ("language", False), ("connector", True)]
)
def test_frozen_parts_stay_and_the_others_learn(viewer, frozen, lora):
    trainer = trainer_for(viewer, f"model.vision.freeze=[{frozen}]", *[LORA] * lora)
    before = weights_of(trainer)
    for samples in (samples_for(viewer)[12:14], samples_for(viewer)[:4]):  # The first have no image.
        assert update(trainer, samples, viewer.image_inputs.keys).applied
    moved = {name for name, x in weights_of(trainer).items() if not x.equal(before[name])}
    parts = {
        next((part for part, signs in PARTS.items() if any(x in name for x in signs)), "language") for name in moved
    }
    assert parts == {"tower", "connector", "language"} - set(frozen.split(", "))


@on("idefics3", "qwen2_vl")
@pytest.mark.parametrize("overrides", [(LORA,), ("model.vision.freeze=[tower]",)])
def test_exports_and_the_sampler_are_the_trained_model(viewer, overrides, tmp_path):
    trainer, samples = trainer_for(viewer, *overrides), samples_for(viewer)[:4]
    update(trainer, samples, viewer.image_inputs.keys)
    (checkpoint := tmp_path / "checkpoint").mkdir()
    trainer.snapshot()(checkpoint)
    trainer.export(tmp_path / "model")
    recipe = recipe_for(viewer.folder, *overrides)
    model_spec = ModelSpec(VisionLanguageModel, viewer.files, recipe.model, recipe.train.backend, CPU)
    export_checkpoint(model_spec, checkpoint, tmp_path / "later")
    modules = [transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / x) for x in ("model", "later")]
    if LORA in overrides:
        modules.append(PeftModel.from_pretrained(viewer.module(), tmp_path / "later/adapter").merge_and_unload())
    sample = samples[1]
    trained = trainer.logprobs([[sample]], LogprobQuery("policy", Sampling()))[sample.id][sample.loss_mask]
    assert abs(trained - expected_logprobs(viewer.module(), viewer, sample).detach().numpy()).max() > 1e-2
    for module in modules:
        np.testing.assert_allclose(expected_logprobs(module, viewer, sample).detach(), trained, atol=1e-4)

    context = EngineContext(viewer.files, 512, CPU, str, image_inputs=viewer.image_inputs)
    engine, asked = BUILTIN.build(recipe, context), image_requests(viewer)[:2]
    engine.load_weights(weights_of(trainer))
    engine.commit_weights(1)
    assert_exact(Subject(engine, modules[0]), viewer, asked, engine.generate(asked))


@on("idefics3")
@pytest.mark.parametrize("changes", ["{}", "{do_image_splitting: false, max_image_size: {longest_edge: 24}}"])
def test_an_exported_processor_gives_the_ids_and_pixels_of_training(viewer, changes, tmp_path):
    recipe = recipe_for(viewer.folder, f"model.vision.processor={changes}")
    image_inputs = open_image_inputs(recipe, viewer.folder)
    viewer = replace(viewer, renderer=type(viewer.renderer)(viewer.renderer.tokenizer, {}, image_inputs))
    viewer.module().save_pretrained(tmp_path)
    complete_model_folder(tmp_path, recipe, inspect_model(recipe.model)[0])
    message = user("a", noise(1, 50, 20), "b")
    ids, media = viewer.prompt(copy.deepcopy(message))
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    theirs = transformers.AutoProcessor.from_pretrained(tmp_path, backend="pil").apply_chat_template(
        [message], **options
    )
    assert theirs["input_ids"][0].tolist() == list(ids)
    assert theirs["pixel_values"].equal(image_inputs.pixels(media[0])["pixel_values"])
    assert ids.count(IMAGE_ID) == (12 if changes == "{}" else 9)


@on("idefics3", "qwen2_vl", "qwen3_vl")
class TestBuiltinEngine(ImageContract):
    @pytest.fixture
    def subject(self, viewer, monkeypatch):
        monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 20)  # So that images are read in several pieces.
        return Subject(engine_for(viewer)[0], viewer.module())


def test_the_engine_encodes_each_image_once_and_speculates_past_it(viewer):
    engine, model = engine_for(viewer, SpeculationSettings(method="ngram", ngram_min=1))
    asked, calls = [replace(x, max_new_tokens=8) for x in image_requests(viewer)], count_encodings(model)
    assert_exact(Subject(engine, viewer.module()), viewer, asked, engine.generate(asked))
    assert len(calls) == len({sha256 for request in asked for sha256 in request.media})


@on("qwen3_vl")
def test_sampler_and_trainer_stay_close_in_bfloat16(viewer):
    engine, asked = engine_for(viewer, dtype=torch.bfloat16)[0], image_requests(viewer)[:4]
    assert_exact(Subject(engine, viewer.module(), tolerance=0.2), viewer, asked, engine.generate(asked))
    samples = samples_for(viewer)
    norms = [
        update(trainer_for(viewer, *x), samples, viewer.image_inputs.keys).grad_norm
        for x in ([], ["model.precision=bfloat16"])
    ]
    assert norms[1] == pytest.approx(norms[0], rel=0.1) and norms[1] != norms[0]


@pytest.mark.images
@on("idefics3", "qwen2_vl", "qwen3_vl")
@pytest.mark.parametrize("overrides", [(), (LORA,), ("model.vision.freeze=[tower, connector]",)])
@pytest.mark.parametrize("layout", ["workers: 2", "context_parallel: 2", "tensor_parallel: 2"])
def test_two_ranks_train_as_one_does(viewer, ranks, layout, overrides):
    given = viewer.folder, viewer.image_inputs.store.folder, samples_for(viewer)
    norms, weights = trained_weights(*given, overrides)
    got_norms, got = ranks(2).run(trained_weights, *given, (*overrides, f"train.backend={{{layout}}}"))[0]
    assert got_norms == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(got, weights, atol=1e-4, rtol=0)
