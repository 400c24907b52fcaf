"""Trainers, engines and samples for tiny vision-language models, and their comparison with plain transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.images.store import ImageStore
from pawl.components.losses.base import sum_counts
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.models.files import ModelFiles, open_image_inputs
from pawl.components.models.vision_model import VisionLanguageModel
from pawl.components.packing.microbatches import Packing, lay_out
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Sample, Sampling
from pawl.components.runs.backends import build_trainer
from tests.tiny_vlm import IMAGE_ID, noise, plain_logprobs, user

CPU, LOSS = torch.device("cpu"), LikelihoodLoss()
LORA = "model.lora.rank=2"


def on(*families):
    return pytest.mark.parametrize("viewer", families, indirect=True)


def recipe_for(folder, *overrides):
    base = {"model": {"name": str(folder), "precision": "float32", "vision": {}}, "data": {"train": "unread.jsonl"}}
    return load_recipe(base, ["algorithm.type=sft", "train.optimizer={lr: 0.01, eps: 1.0e-3}", *overrides])


def trainer_for(viewer, *overrides):
    return build_trainer(recipe_for(viewer.folder, *overrides), viewer.files, CPU, image_inputs=viewer.image_inputs)


def engine_for(viewer, speculation=None, dtype=torch.float32):
    model = VisionLanguageModel.load(viewer.folder, dtype, CPU)
    model.image_inputs = viewer.image_inputs
    return BuiltinEngine(model, str, 5, speculation), model


def samples_for(viewer):
    """Return two samples per prompt, an episode with a sampled placeholder and a later image, and one that restarts."""
    random, samples = np.random.default_rng(0), []

    def sample(group, media, *pieces):
        mask = np.concatenate([np.full(len(piece), index % 2 == 1) for index, piece in enumerate(pieces)])
        return Sample(f"{group}-{len(samples)}", group, np.concatenate(pieces).astype(np.int32), mask, media=media)

    for group, (ids, media) in enumerate(prompts := viewer.prompts()):
        for length in (2, 5):
            samples.append(sample(group, media, ids, random.integers(6, 40, length)))
    (ids, media), (more, later) = prompts[0], viewer.prompt(user(noise(8, 16, 32)))
    samples.append(sample(0, media + later, ids, [9, IMAGE_ID], more[1:], [11, IMAGE_ID]))
    samples.append(replace(sample(0, media + later, ids, [9], more, [12]), context_starts=((len(ids) + 1, 1),)))
    return samples


def expected_logprobs(module, viewer, sample):
    def trained(x):
        return plain_logprobs(module, viewer.image_inputs.store, x.token_ids, x.media)[x.loss_mask[1:]]

    return torch.cat([trained(context) for context in sample.contexts()])


def update(trainer, samples, keys):
    layout, by_id = lay_out(samples, LOSS, Packing(70, keys=keys), trainer.dp_shard.count), {x.id: x for x in samples}
    microbatches = [[by_id[id] for id in ids] for ids in layout.microbatches[trainer.dp_shard.index]]
    return trainer.update(microbatches, LOSS, layout.totals, Sampling(), {"policy": 0.01})


def weights_of(trainer):
    return {name: x.detach().clone() for bucket in trainer.weight_buckets(1 << 20) for name, x in bucket.items()}


def count_encodings(model):
    calls, tower = [], model.module.get_submodule(model.image_inputs.format.tower)
    tower.register_forward_hook(lambda *_: calls.append(1))
    return calls


def assert_gradients(viewer, trainer, microbatches):
    samples, module = [sample for microbatch in microbatches for sample in microbatch], viewer.module()
    calls = count_encodings(trainer.model)
    tally = trainer.accumulate(microbatches, LOSS, sum_counts(LOSS, samples), Sampling(), ["policy"])
    assert len(calls) == len({sha256 for sample in samples for sha256 in sample.media})
    loss = -torch.cat([expected_logprobs(module, viewer, sample) for sample in samples]).mean()
    loss.backward()
    assert tally.loss == pytest.approx(loss.item(), abs=1e-5)
    got = {name: x.grad for name, x in trainer.model.module.named_parameters()}
    # The trainer holds exactly the weights that tokens pass through. RADIO's scales are not weights of its release.
    wanted = {name: x.grad for name, x in module.named_parameters() if x.grad is not None and "lambda1" not in name}
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=1e-3)


def trained_weights(folder, store, samples, overrides):
    """Train with only text on one data-parallel shard, then on all the samples, and return the results."""
    recipe = recipe_for(folder, *overrides)
    image_inputs = open_image_inputs(recipe, folder, ImageStore(store))
    trainer = build_trainer(
        recipe, ModelFiles(str(folder), folder, None, True, with_images=True), CPU, image_inputs=image_inputs
    )
    norms = [update(trainer, some, image_inputs.keys).grad_norm for some in (samples[10:14], samples)]
    return norms, {name: x.numpy() for name, x in weights_of(trainer).items()}
