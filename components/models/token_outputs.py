"""What a model says about the trained tokens of some samples, without holding all their logits at once."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pawl.components.losses.base import ModelOutput
from pawl.components.models.distribution import log_distribution, tempered
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.tree_attention import KeysAndValues
from pawl.components.packing.microbatches import model_input
from pawl.components.records import Sample, Sampling

LOGITS_PER_CHUNK = {"cpu": 1 << 25, "cuda": 1 << 28}


def token_outputs(
    model: LanguageModel,
    samples: Sequence[Sample],
    sampling: Sampling,
    wanted: Collection[ModelOutput],
    opening: Sequence[KeysAndValues] = (),
) -> dict[ModelOutput, Tensor]:
    """Each wanted output at the samples' trained tokens, end to end."""
    if any(sample.loss_mask[0] for sample in samples):
        raise ValueError("a sample's first token cannot be trained: nothing predicts it")
    features, paths = model.features([model_input(sample) for sample in samples], opening)
    predictors = np.concatenate(
        [path[np.flatnonzero(sample.loss_mask) - 1] for path, sample in zip(paths, samples, strict=True)]
    )
    outputs: dict[ModelOutput, Tensor] = {}
    if "values" in wanted:
        outputs["values"] = model.values(features.index_select(0, model.indices(predictors)))
        if not (wanted := [name for name in wanted if name != "values"]):
            return outputs
    targets = np.concatenate([sample.token_ids[sample.loss_mask] for sample in samples])
    # Where samples branch, one row of logits serves several targets.
    nodes, rows = np.unique(predictors, return_inverse=True)
    chunk_rows = max(1, LOGITS_PER_CHUNK[model.device.type] // model.vocab_size)
    chunks = features.index_select(0, model.indices(nodes)).split(chunk_rows)

    parts, order = [], []
    for number, chunk in enumerate(chunks):
        served = np.flatnonzero(rows // chunk_rows == number)
        cells = model.indices(rows[served] % chunk_rows * model.vocab_size + targets[served])
        arguments = (model, chunk, cells, sampling, wanted)
        # The last chunk's logits are the first that the backward pass needs, so recomputing them saves nothing.
        recompute = torch.is_grad_enabled() and number < len(chunks) - 1
        parts.append(checkpoint(_read, *arguments, use_reentrant=False) if recompute else _read(*arguments))
        order.append(served)
    restore = model.indices(np.argsort(np.concatenate(order)))
    return outputs | {name: torch.cat([part[name] for part in parts]).index_select(0, restore) for name in wanted}


def _read(
    model: LanguageModel, features: Tensor, cells: Tensor, sampling: Sampling, wanted: Collection[ModelOutput]
) -> dict[ModelOutput, Tensor]:
    """`cells` index the flattened [rows, vocab] logits."""
    logits = model.logits(features)
    logprobs = log_distribution(logits, sampling)
    outputs: dict[ModelOutput, Tensor] = {"logprobs": logprobs.flatten().index_select(0, cells)}
    outputs["unfiltered_logprobs"] = outputs["logprobs"]
    if sampling.filters and not {"unfiltered_logprobs", "entropy"}.isdisjoint(wanted):
        logprobs = tempered(logits, sampling).log_softmax(-1)
        outputs["unfiltered_logprobs"] = logprobs.flatten().index_select(0, cells)
    if "entropy" in wanted:
        outputs["entropy"] = -(logprobs.exp() * logprobs).sum(-1).index_select(0, cells // model.vocab_size)
    return outputs
