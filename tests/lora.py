"""A trainer on a tiny model, and plain transformers and peft to compare it with."""

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM

from pawl.components.algorithms.base import build_algorithm
from pawl.components.engines.base import Request
from pawl.components.models.files import inspect_model
from pawl.components.models.offline_import import import_bitsandbytes
from pawl.components.packing.microbatches import Packing, lay_out, pack_samples
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Group, Sample, Sampling, samples_of
from pawl.components.runs.backends import build_trainer
from pawl.components.trainers.base import LogprobQuery
from tests.reference import plain_logprobs, uneven_samples
from tests.tiny import save_tiny_model

bitsandbytes = import_bitsandbytes()  # Plain peft would import it unguarded.


class Rig:
    """A trainer of the model in `folder / "base"`, which is made if it is not there."""

    def __init__(self, folder, family, device, *overrides, role="policy"):
        self.folder, self.base = folder, folder / "base"
        if not self.base.exists():
            save_tiny_model(self.base, family)
        model = {"name": str(self.base), "precision": "float32"}
        self.recipe = load_recipe({"model": model, "data": {"train": "unused"}}, overrides)
        self.info, self.algorithm = inspect_model(self.recipe.model)[0], build_algorithm(self.recipe)
        self.trainer = build_trainer(self.recipe, self.info.files, device, role)
        self.packing = Packing(70, self.trainer.slow_reason is None)

    def learn(self, samples, *roles):
        loss, by_id = self.algorithm.loss_of(roles), {sample.id: sample for sample in samples}
        layout = lay_out(samples, loss, self.packing, 1)
        parts = [[by_id[id] for id in ids] for ids in layout.microbatches[0]]
        return [
            self.trainer.update(parts, loss, layout.totals, Sampling(), dict.fromkeys(roles, 0.02)) for _ in range(2)
        ]

    def ask(self, samples, model, output="logprobs"):
        columns = self.trainer.logprobs(pack_samples(samples, self.packing), LogprobQuery(model, Sampling(), output))
        return np.concatenate([columns[sample.id][sample.loss_mask] for sample in samples])

    def pairs(self):
        samples = uneven_samples(groups=4, size=2)[2:]
        groups = (Group(None, tuple(samples[start : start + 2])) for start in range(0, len(samples), 2))
        return samples, samples_of(self.algorithm.prepare(group, self.info.pad_token_id) for group in groups)

    def send(self, engine, version):
        """Update an engine as a worker does, and return the names that travelled."""
        names = []
        for bucket in self.trainer.weight_buckets(2000):
            engine.load_weights(bucket)
            names += bucket
        engine.commit_weights(version)
        return names


@torch.no_grad()
def stock_logprobs(module, samples):
    return torch.cat([plain_logprobs(module, s.token_ids, s.loss_mask, Sampling()) for s in samples]).numpy()


def stock_model(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


def gap_to_trainer(engine, rig, prompt=(1, 7, 8, 9)):
    """Sample from the engine, and return the largest difference between its logprobs and the trainer's."""
    samples, sampled = [], []
    for index, x in enumerate(engine.generate([Request(prompt, seed, 6) for seed in range(3)])):
        token_ids = np.concatenate([prompt, x.token_ids])
        samples.append(Sample(str(index), 0, token_ids, np.arange(len(token_ids)) >= len(prompt)))
        sampled.append(x.logprobs)
    return np.abs(np.concatenate(sampled) - rig.ask(samples, "policy")).max()


def stored_adapter(folder, family, **options):
    """Save an adapter that plain peft has made, with random values, and return peft's model."""
    base = stock_model(save_tiny_model(folder / "base", family))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 3, "lora_alpha": 5} | options))
    for tensor in (x for x in model.parameters() if x.requires_grad):
        tensor.detach().add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder / "start", save_embedding_layers=False)
    return model.eval()
