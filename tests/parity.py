"""The one parity suite: the same updates in a single process and under a layout of either back end."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from pawl.components.algorithms.base import build_algorithm
from pawl.components.distillation.projection import Projection
from pawl.components.distillation.teacher_head import FrozenHead, TeacherHead, teacher_output_names
from pawl.components.losses.top_k import TOP_IDS, TOP_LOGPROBS
from pawl.components.models.files import ModelFiles
from pawl.components.packing.microbatches import Packing, lay_out, pack_samples
from pawl.components.recipe.load import load_recipe
from pawl.components.records import ADVANTAGES, RETURNS, SAMPLER_LOGPROBS, Annotation, Grade
from pawl.components.runs.backends import build_trainer
from tests.mixtures import family_module, with_made_up_routes
from tests.reference import uneven_samples
from tests.tiny import VOCAB_SIZE

TOLERANCE = 1e-4
# Adam divides by the gradient's own size, which would turn rounding in a gradient near 0 into a whole step.
_ADAM = "{lr: 0.01, eps: 1.0e-3, weight_decay: 0.1}"
_PPO = f"algorithm.type=ppo|algorithm.critic.optimizer={_ADAM}"
# The overrides, the role of the model, and the parts that learn in each update.
SCENARIOS = {
    "grpo": (
        "algorithm.kl_coef=0.1|algorithm.loss.entropy_coef=0.1|train.passes=2|rollout.temperature=0.8|"
        "rollout.top_k=40|rollout.top_p=0.95",
        "policy",
        ["policy", "policy"],
    ),
    "sft": ("algorithm.type=sft", "policy", ["policy", "policy"]),
    "dpo": ("algorithm.type=dpo", "policy", ["policy", "policy"]),
    "distillation": (
        "algorithm={type: distillation, teachers: unused, reward_coef: 1, divergence: {top_k: 5}}|"
        "environment.type=math|rollout.top_k=40",
        "policy",
        ["policy", "policy"],
    ),
    "xtoken": (
        "algorithm={type: xtoken, balance: true, divergence: {vocab_top_k: 9}}|algorithm.teachers="
        "[{name: a, projection: a}, {name: a, projection: a, method: projected}, "
        "{name: a, projection: a, method: gold}]",
        "policy",
        ["policy", "policy"],
    ),
    "critic": (_PPO, "critic", ["critic", "critic"]),
    "value_head": (f"{_PPO}|algorithm.critic.kind=head", "policy", ["critic", "policy critic"]),
}


SP, PP = "tensor_parallel=2 sequence_parallel=true", "pipeline_parallel=2"
OVERLAP = "overlap=true bucket_size=2000"  # Several buckets, even for a tiny model.
LORA, BF16 = "model.lora.rank=3", "model.precision=bfloat16"
REPLAY, BALANCING = "model.router_replay=true", "model.load_balancing_coef=0.1"
BIAS = "model.router_bias_update_rate=0.05"


def on(backend, *rows):
    """Return parameter sets for one back end's suite. The last item of each row is a parallel layout."""
    marker = pytest.mark.megatron if backend == "megatron" else pytest.mark.parallel
    return [pytest.param(*row[:-1], f"type={backend} {row[-1]}".strip(), marks=marker) for row in rows]


@dataclass(frozen=True)
class Case:
    scenario: str
    model: Path
    overrides: tuple[str, ...] = ()  # Those that change the maths, such as LoRA.
    layout: str = ""  # Keys of `train.backend`, as in "tensor_parallel=2 sequence_parallel=true".

    @property
    def role(self):
        return SCENARIOS[self.scenario][1]

    def recipe(self):
        base = {"model": {"name": str(self.model), "precision": "float32"}, "data": {"train": "unused.jsonl"}}
        overrides = [f"train.optimizer={_ADAM}", *SCENARIOS[self.scenario][0].split("|"), *self.overrides]
        return load_recipe(base, overrides + [f"train.backend.{word}" for word in self.layout.split()])

    @property
    def files(self):
        return ModelFiles(str(self.model), self.model, None, True)

    def trainer(self, **options):
        return build_trainer(self.recipe(), self.files, torch.device("cpu"), self.role, **options)


@dataclass
class Outcome:
    losses: list
    norms: list
    columns: dict
    weights: dict


def saved_model(folder, family="llama", **changes):
    """Save a tiny model with no weight at its initial constant, so that a mishandled norm or bias shows."""
    path = folder / "-".join([family, *(f"{key}={value}" for key, value in changes.items())])
    if not path.exists():
        module = family_module(family, **changes)
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.1 * torch.randn_like(parameter)
        module.save_pretrained(path)
    return path


def batch(case, number):
    """Return the samples of an update. The second has one prompt, which leaves some data-parallel shards idle."""
    random, size = np.random.default_rng(number), 2 if case.scenario == "dpo" else 4
    samples = [
        replace(
            sample,
            columns={name: sample.spread(random.normal()) for name in (ADVANTAGES, RETURNS)}
            | {SAMPLER_LOGPROBS: sample.spread(-3)},
            grade=Grade(index % 2),
        ).annotated(_made_up_teaching(sample, case, np.random.default_rng(index)))
        for index, sample in enumerate(uneven_samples(number + 1, 12 // size + 1, size))
        if number != 1 or sample.group_id == 1
    ]
    return with_made_up_routes(samples, case.model) if REPLAY in case.overrides else samples


def _made_up_teaching(sample, case, random):
    count, columns, teacher_outputs = sample.num_trained, {}, {}
    if case.scenario == "distillation":
        teacher_outputs[TOP_IDS] = random.random((count, VOCAB_SIZE)).argsort()[:, :5]
        teacher_outputs[TOP_LOGPROBS] = np.log(random.dirichlet(np.ones(6), count))
    for names in map(teacher_output_names, range(3 * (case.scenario == "xtoken"))):
        own = np.cumsum(np.append(0, random.random(count - 1) < 0.7))
        theirs = np.repeat(np.arange(own[-1] + 1), random.integers(1, 3, own[-1] + 1))
        columns[names.student_chunks] = sample.spread(own)
        features = random.normal(size=(len(theirs), 8)).astype(np.float32)
        teacher_outputs |= {names.chunks: theirs, names.targets: theirs % 30, names.features: features}
    return Annotation(columns, teacher_outputs=teacher_outputs)


def _made_up_teachers(recipe):
    random = np.random.default_rng(0)
    indices = np.where(np.arange(VOCAB_SIZE)[:, None] % 2 < [2, 1], random.integers(0, 30, (VOCAB_SIZE, 2)), -1)
    matrix = Projection(indices, np.float32(np.where(indices[:, 1:] < 0, [1, 0], [0.7, 0.3])), (), None)
    head = FrozenHead(torch.from_numpy(random.normal(0, 0.5, (30, 8))).float())
    return [TeacherHead(index, teacher, head, matrix) for index, teacher in enumerate(recipe.teachers)]


def update(case, trainer, number):
    """Take one update as a worker would. Return the loss, the gradient's norm and the columns that were queried."""
    algorithm = build_algorithm(case.recipe(), _made_up_teachers(case.recipe()))
    dp_shard, samples = trainer.dp_shard, batch(case, number)
    packing, columns = Packing(64, trainer.slow_reason is None), {}
    for name, query in algorithm.queries.items():
        if case.role == "policy" or query.model == "critic":
            own = [sample for sample in samples if sample.group_id % dp_shard.count == dp_shard.index]
            found = trainer.logprobs(pack_samples(own, packing), query)
            found = {id: x for part in _from_all(found if dp_shard.reports else {}) for id, x in part.items()}
            samples = [sample.annotated(Annotation({name: found[sample.id]})) for sample in samples]
            columns[f"{name} {number}"] = np.concatenate([found[sample.id] for sample in samples])
    rates = dict.fromkeys(SCENARIOS[case.scenario][2][min(number, 1)].split(), 0.01)
    loss, by_id = algorithm.loss_of(rates), {sample.id: sample for sample in samples}
    layout = lay_out(samples, loss, packing, dp_shard.count)
    microbatches = [[by_id[id] for id in ids] for ids in layout.microbatches[dp_shard.index]]
    result = trainer.update(microbatches, loss, layout.totals, algorithm.sampling, rates)
    by_shard = _from_all(result.tally.sums if dp_shard.reports else {})
    for name in ("router_mismatch", "load_balancing_loss"):
        if parts := [sums[name] for sums in by_shard if name in sums]:
            total, weight = np.sum(parts, 0)
            columns[f"{name} {number}"] = np.array([total / weight])
    return sum(_from_all(result.tally.loss if dp_shard.reports else 0)), result.grad_norm, columns


def train(case, updates=(0, 1), load=None, save=None, export=None):
    """Train, and return the outcome, which is whole on the first rank. `load`, `save` and `export` are folders."""
    trainer = case.trainer()
    if load:
        trainer.load(load)
    results = [update(case, trainer, number) for number in updates]
    if save:
        save.mkdir(exist_ok=True)
        trainer.snapshot()(save)
    if export:
        export.mkdir(exist_ok=True)
        trainer.export(export)
        if case.recipe().model.lora:
            trainer.export_adapter(export.with_name(f"{export.name}-adapter"))
    trainer.sleep()
    buckets = trainer.weight_buckets(5000)
    weights = {name: x.float().numpy().copy() for bucket in buckets for name, x in bucket.items()}
    columns = {name: x for *_, some in results for name, x in some.items()}
    return Outcome([x[0] for x in results], [x[1] for x in results], columns, weights)


@cache
def alone(case):
    """Return one process's outcome of three updates, since Megatron overlaps nothing in the first."""
    return train(case, (0, 1, 2))


def assert_same(got, expected, tolerance=TOLERANCE):
    """Assert that two outcomes agree within `tolerance`, and return the largest difference."""
    assert all(norm > 0 for norm in expected.norms)
    assert (got.weights.keys(), got.columns.keys()) == (expected.weights.keys(), expected.columns.keys())
    worst = 0.0
    theirs = {"loss": expected.losses, "norm": expected.norms} | expected.columns | expected.weights
    for name, values in ({"loss": got.losses, "norm": got.norms} | got.columns | got.weights).items():
        scale = max(1.0, *theirs[name]) if name == "norm" else 1.0
        values, wanted = np.asarray(values) / scale, np.asarray(theirs[name]) / scale
        np.testing.assert_allclose(values, wanted, atol=tolerance, rtol=0, err_msg=name)
        worst = max(worst, np.abs(values[np.isfinite(wanted)] - wanted[np.isfinite(wanted)]).max(initial=0))
    return worst


def exported_weights(case, folder):
    kind = AutoModelForSequenceClassification if case.role == "critic" else AutoModelForCausalLM
    return {name: x.detach().numpy() for name, x in kind.from_pretrained(folder).named_parameters()}


def _from_all(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
