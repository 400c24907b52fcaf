"""Trainer and built-in engine on tiny vision-language models, against plain transformers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel

from pawl.components.backends import build_trainer
from pawl.components.engines import shared_decoder
from pawl.components.engines.builtin import BuiltinEngine
from pawl.components.export import complete_model_folder
from pawl.components.images.sight import open_sight
from pawl.components.images.store import ImageStore
from pawl.components.losses.base import sum_counts
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.models.files import ModelFiles, inspect_model
from pawl.components.models.vision_model import VisionLanguageModel
from pawl.components.packing import microbatches as packing_module
from pawl.components.packing.microbatches import Packing
from pawl.components.packing.plan import lay_out, pack_samples
from pawl.components.recipe.engine import SpeculationSettings
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Sample, Sampling
from pawl.components.trainers.base import LogprobQuery
from pawl.components.trainers.checkpoint_export import export_checkpoint
from pawl.components.trainers.torch_building import Blueprint
from tests.engine_contract import Subject
from tests.image_contract import ImageContract, assert_exact, image_requests
from tests.tiny_vlm import FAMILIES, IMAGE_ID, Viewer, noise, plain_logprobs, user

CPU, LOSS = torch.device("cpu"), LikelihoodLoss()
LORA = "model.lora.rank=2"
PARTS = {
    "tower": ("vision_model.", "visual.blocks.", "visual.patch", "visual.pos"),
    "connector": ("connector.", "merger"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def viewer(request, tmp_path_factory):
    return Viewer.of(tmp_path_factory.mktemp(request.param), request.param)


def on(*families):
    return pytest.mark.parametrize("viewer", families, indirect=True)


def recipe_for(folder, *overrides):
    base = {"model": {"name": str(folder), "precision": "float32"}, "data": {"train": "unread.jsonl"}}
    return load_recipe(base, ["algorithm.type=sft", "train.optimizer={lr: 0.01, eps: 1.0e-3}", *overrides])


def trainer_for(viewer, *overrides):
    return build_trainer(recipe_for(viewer.folder, *overrides), viewer.files, CPU, sight=viewer.sight)


def engine_for(viewer, speculation=None, dtype=torch.float32):
    model = VisionLanguageModel.load(viewer.folder, dtype, CPU)
    model.sight = viewer.sight
    return BuiltinEngine(model, str, 5, speculation), model


def samples_for(viewer):
    """Two for each prompt. Then an episode with a sampled placeholder and a later image, and one with a restart."""
    random, samples = np.random.default_rng(0), []

    def sample(group, media, *pieces):
        mask = np.concatenate([np.full(len(piece), index % 2 == 1) for index, piece in enumerate(pieces)])
        return Sample(f"{group}-{len(samples)}", group, np.concatenate(pieces).astype(np.int32), mask, media=media)

    for group, (ids, media) in enumerate(prompts := viewer.prompts()):
        for length in (2, 5):
            samples.append(sample(group, media, ids, random.integers(6, 40, length)))
    (ids, media), (more, later) = prompts[0], viewer.prompt(user(noise(8, 16, 32)))
    samples.append(sample(0, media + later, ids, [9, IMAGE_ID], more[1:], [11, IMAGE_ID]))
    samples.append(replace(sample(0, media + later, ids, [9], more, [12]), restarts=((len(ids) + 1, 1),)))
    return samples


def expected_logprobs(module, viewer, sample):
    def trained(x):
        return plain_logprobs(module, viewer.sight.store, x.token_ids, x.media)[x.loss_mask[1:]]

    return torch.cat([trained(context) for context in sample.contexts()])


def update(trainer, samples, keys):
    layout, by_id = lay_out(samples, LOSS, Packing(70, keys=keys), trainer.share.count), {x.id: x for x in samples}
    microbatches = [[by_id[id] for id in ids] for ids in layout.microbatches[trainer.share.index]]
    return trainer.update(microbatches, LOSS, layout.totals, Sampling(), {"policy": 0.01})


def weights_of(trainer):
    return {name: x.detach().clone() for bucket in trainer.weight_buckets(1 << 20) for name, x in bucket.items()}


def count_encodings(model):
    calls, tower = [], model.module.get_encoder("image")
    tower.register_forward_hook(lambda *_: calls.append(1))
    return calls


def assert_gradients(viewer, trainer, microbatches):
    samples, module = [sample for microbatch in microbatches for sample in microbatch], viewer.module()
    calls = count_encodings(trainer._model)
    tally = trainer.accumulate(microbatches, LOSS, sum_counts(LOSS, samples), Sampling(), ["policy"])
    assert len(calls) == len({sha256 for sample in samples for sha256 in sample.media})
    loss = -torch.cat([expected_logprobs(module, viewer, sample) for sample in samples]).mean()
    loss.backward()
    assert tally.loss == pytest.approx(loss.item(), abs=1e-5)
    got = {name: x.grad for name, x in trainer._model.module.named_parameters()}
    torch.testing.assert_close(got, {name: x.grad for name, x in module.named_parameters()}, atol=2e-5, rtol=1e-3)


def test_loss_and_gradients_match_plain_transformers_and_each_image_is_encoded_once(viewer):
    microbatches = pack_samples(samples_for(viewer), Packing(60, keys=viewer.sight.keys))
    assert 2 < len(microbatches) < 12
    assert_gradients(viewer, trainer_for(viewer), microbatches)


@on("idefics3", "qwen3_vl")
@pytest.mark.parametrize("chosen", [slice(0, 2), slice(0, 6)], ids=["one image", "the same ids"])
def test_a_shared_opening_ends_where_the_images_differ(viewer, chosen, monkeypatch):
    monkeypatch.setattr(packing_module, "_OPENING_SAVING", 1)
    microbatches = [[sample] for sample in samples_for(viewer)[chosen]]
    opening = packing_module.shared_opening(microbatches, viewer.sight.keys)
    assert len(opening) > 8 and (opening < 0).any() == (len(microbatches) == 2)
    assert_gradients(viewer, trainer_for(viewer, "train.activation_checkpointing=true"), microbatches)


@on("qwen2_vl")
def test_samples_with_the_same_ids_take_room_for_each_image(viewer):
    samples = samples_for(viewer)[:6]
    tokens = [lay_out(samples, LOSS, Packing(500, keys=keys), 1).computed_tokens for keys in (viewer.sight.keys, None)]
    assert tokens[0] >= tokens[1] + 2 * viewer.sight.footprint(samples[0].media[0]).tokens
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
        assert update(trainer, samples, viewer.sight.keys).applied
    moved = {name for name, x in weights_of(trainer).items() if not x.equal(before[name])}
    parts = {
        next((part for part, signs in PARTS.items() if any(x in name for x in signs)), "language") for name in moved
    }
    assert parts == {"tower", "connector", "language"} - set(frozen.split(", "))


@on("idefics3", "qwen2_vl")
@pytest.mark.parametrize("overrides", [(LORA,), ("model.vision.freeze=[tower]",)])
def test_exports_and_the_sampler_are_the_trained_model(viewer, overrides, tmp_path):
    trainer, samples = trainer_for(viewer, *overrides), samples_for(viewer)[:4]
    update(trainer, samples, viewer.sight.keys)
    (checkpoint := tmp_path / "checkpoint").mkdir()
    trainer.snapshot()(checkpoint)
    trainer.export(tmp_path / "model")
    recipe = recipe_for(viewer.folder, *overrides)
    blueprint = Blueprint(VisionLanguageModel, viewer.files, recipe.model, recipe.train.backend, CPU)
    export_checkpoint(blueprint, checkpoint, tmp_path / "later")
    modules = [transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / x) for x in ("model", "later")]
    if LORA in overrides:
        modules.append(PeftModel.from_pretrained(viewer.module(), tmp_path / "later/adapter").merge_and_unload())
    sample = samples[1]
    trained = trainer.logprobs([[sample]], LogprobQuery("policy", Sampling()))[sample.id][sample.loss_mask]
    assert abs(trained - expected_logprobs(viewer.module(), viewer, sample).detach().numpy()).max() > 1e-2
    for module in modules:
        np.testing.assert_allclose(expected_logprobs(module, viewer, sample).detach(), trained, atol=1e-4)

    engine, asked = engine_for(viewer)[0], image_requests(viewer)[:2]
    engine.load_weights(weights_of(trainer))
    engine.commit_weights(1)
    assert_exact(Subject(engine, modules[0]), viewer, asked, engine.generate(asked))


@on("idefics3")
@pytest.mark.parametrize("changes", ["{}", "{do_image_splitting: false, max_image_size: {longest_edge: 24}}"])
def test_an_exported_processor_gives_the_ids_and_pixels_of_training(viewer, changes, tmp_path):
    recipe = recipe_for(viewer.folder, f"model.vision.processor={changes}")
    sight = open_sight(recipe, viewer.folder)
    viewer = replace(viewer, renderer=type(viewer.renderer)(viewer.renderer.tokenizer, {}, sight))
    viewer.module().save_pretrained(tmp_path)
    complete_model_folder(tmp_path, recipe, inspect_model(recipe.model)[0])
    message = user("a", noise(1, 50, 20), "b")
    ids, media = viewer.prompt(copy.deepcopy(message))
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    theirs = transformers.AutoProcessor.from_pretrained(tmp_path, backend="pil").apply_chat_template(
        [message], **options
    )
    assert theirs["input_ids"][0].tolist() == list(ids)
    assert theirs["pixel_values"].equal(sight.pixels(media[0])["pixel_values"])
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
        update(trainer_for(viewer, *x), samples, viewer.sight.keys).grad_norm
        for x in ([], ["model.precision=bfloat16"])
    ]
    assert norms[1] == pytest.approx(norms[0], rel=0.1) and norms[1] != norms[0]


def trained_weights(folder, store, samples, overrides):
    """After an update in which one share has only text, and one on all the samples."""
    recipe = recipe_for(folder, *overrides)
    sight = open_sight(recipe, folder, ImageStore(store))
    trainer = build_trainer(recipe, ModelFiles(str(folder), folder, None, True), CPU, sight=sight)
    norms = [update(trainer, some, sight.keys).grad_norm for some in (samples[10:14], samples)]
    return norms, {name: x.numpy() for name, x in weights_of(trainer).items()}


@pytest.mark.images
@on("idefics3", "qwen2_vl", "qwen3_vl")
@pytest.mark.parametrize("overrides", [(), (LORA,), ("model.vision.freeze=[tower, connector]",)])
@pytest.mark.parametrize("layout", ["workers: 2", "context_parallel: 2", "tensor_parallel: 2"])
def test_two_ranks_train_as_one_does(viewer, ranks, layout, overrides):
    given = viewer.folder, viewer.sight.store.folder, samples_for(viewer)
    norms, weights = trained_weights(*given, overrides)
    got_norms, got = ranks(2).run(trained_weights, *given, (*overrides, f"train.backend={{{layout}}}"))[0]
    assert got_norms == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(got, weights, atol=1e-4, rtol=0)
