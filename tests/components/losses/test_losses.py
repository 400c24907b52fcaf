"""The contract of a loss, for every variant, and the behaviour that no golden case covers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pawl.components.config.algorithms import CorrectionSettings, KlSettings, LossSettings
from pawl.components.losses.base import LossBatch, SummedLoss, sum_counts
from pawl.components.losses.clipped import ClippedLoss
from pawl.components.losses.kl import kl_estimate
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.losses.preference import DpoLoss, RewardModelLoss
from pawl.components.losses.tally import Tally
from pawl.components.losses.value import ValueLoss
from pawl.components.records import ADVANTAGES, OLD_LOGPROBS, RETURNS, SAMPLER_LOGPROBS, Annotation
from tests.reference import graded_samples


def clipped(kl_coef=0.0, **settings):
    return ClippedLoss(LossSettings(**settings), kl_coef, KlSettings())


LOSSES = {
    "default": clipped(),
    "kl": clipped(0.1),
    "per sequence": clipped(0.1, average="sequence"),
    "sequence ratio": clipped(ratio="sequence", average="sequence", correction=CorrectionSettings(type="untruncated")),
    "cispo": clipped(objective="cispo"),
    "reinforce": clipped(objective="reinforce"),
    "dual clip": clipped(dual_clip=1.3),
    "entropy": clipped(entropy_coef=0.1),
    "positive nll": clipped(positive_nll_coef=0.3),
    "sample mask": clipped(correction=CorrectionSettings(type="seq-mask-tis", low=0.9, high=1.1)),
}
every_clipped_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
LOSSES = LOSSES | {
    "fixed length": clipped(average="fixed"),
    "value": ValueLoss(1.0, None),
    "clipped value": ValueLoss(0.5, 0.2),
    "value head": SummedLoss((clipped(0.1), ValueLoss(0.5, 0.2))),
    "sft": LikelihoodLoss(),
    "dpo": DpoLoss(),
    "dpo with sft": DpoLoss(length_normalised=True, sft_coef=0.3),
    "reward model": RewardModelLoss(),
}
every_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


@pytest.fixture
def samples():
    """Pairs, of which the first has no advantage."""
    random, result = np.random.default_rng(0), []
    for sample in graded_samples(groups=6, size=2):
        advantages = sample.spread(random.normal() * bool(sample.group_id))
        result.append(sample.annotated(Annotation({ADVANTAGES: advantages, RETURNS: sample.spread(random.normal())})))
    return result


def evaluate(loss, parts, whole):
    tally, gradients = Tally(), []
    for part in parts:
        batch = LossBatch.of(part, torch.device("cpu"))
        now = batch.columns["now"].clone().requires_grad_()
        output = loss(dict.fromkeys(loss.outputs, now), batch, sum_counts(loss, whole))
        output.loss.backward()
        tally.add(Tally.of(output))
        gradients.append(now.grad)
    return tally, torch.cat(gradients)


@every_loss
def test_parts_add_up_to_the_whole(loss, samples):
    whole, gradient = evaluate(loss, [samples], samples)
    parts, part_gradient = evaluate(loss, [samples[:2], samples[2:8], samples[8:]], samples)
    assert parts.loss == pytest.approx(whole.loss)
    assert parts.metrics() == pytest.approx(whole.metrics())
    torch.testing.assert_close(part_gradient, gradient)


@every_loss
def test_excluded_samples_and_masked_tokens_change_nothing(loss, samples):
    spoiled = [
        replace(sample, columns={name: np.where(sample.loss_mask, x, np.nan) for name, x in sample.columns.items()})
        for sample in samples
    ]
    spoiled += [replace(sample, group_id=99, weight=0.0) for sample in samples[-2:]]
    expected, got = evaluate(loss, [samples], samples)[0], evaluate(loss, [spoiled], spoiled)[0]
    assert got.loss == pytest.approx(expected.loss)
    assert got.metrics() == pytest.approx(expected.metrics())


@every_loss
def test_skipping_samples_that_cannot_contribute_changes_nothing(loss, samples):
    whole, gradient = evaluate(loss, [samples], samples)
    kept, kept_gradient = evaluate(loss, [[sample for sample in samples if loss.contributes(sample)]], samples)
    assert kept.loss == pytest.approx(whole.loss)
    assert kept_gradient.abs().sum() == pytest.approx(gradient.abs().sum())


@every_loss
def test_nothing_to_average_gives_zero(loss, samples):
    excluded = [replace(sample, weight=0.0) for sample in samples]
    tally, gradient = evaluate(loss, [excluded], excluded)
    assert tally.loss == 0
    assert not gradient.any()


@every_clipped_loss
def test_a_token_that_the_filter_removed_gets_no_gradient(loss, samples):
    batch = LossBatch.of(samples, torch.device("cpu"))
    filtered = batch.columns["now"].clone()
    filtered[-1] = -torch.inf
    outputs = dict.fromkeys(loss.outputs, batch.columns["now"]) | {"logprobs": filtered.requires_grad_()}
    output = loss(outputs, batch, sum_counts(loss, samples))
    output.loss.backward()
    assert filtered.grad[-1] == 0
    assert filtered.grad.isfinite().all()
    assert Tally.of(output).metrics()["filtered_share"] == pytest.approx(1 / len(filtered))


def test_every_variant_has_its_own_gradient(samples):
    assert len({evaluate(loss, [samples], samples)[1].numpy().tobytes() for loss in LOSSES.values()}) == len(LOSSES)


@pytest.mark.parametrize(("drift", "pull"), [(0.5, 0.5), (15, 15), (-15, -15), (40, 20), (-40, -20)])
def test_by_default_the_furthest_tokens_are_still_pulled_back(drift, pull):
    def gradient(settings):
        logprobs = torch.tensor([-50.0 + drift], dtype=torch.float64, requires_grad=True)
        kl_estimate(logprobs, torch.tensor([-50.0]), settings, (logprobs - logprobs.detach()).exp()).sum().backward()
        return logprobs.grad.item()

    assert gradient(KlSettings()) == pytest.approx(pull, abs=1e-5)
    assert gradient(KlSettings(clamped_gradient="zero")) == pytest.approx(pull if abs(drift) < 10 else 0)


def test_by_default_the_sequence_weight_does_not_grow_with_length(samples):
    longest = max(samples, key=lambda sample: sample.num_trained)
    shifted = [longest.annotated(Annotation({SAMPLER_LOGPROBS: longest.columns[OLD_LOGPROBS] - 0.1}))]
    metrics = evaluate(LOSSES["sequence ratio"], [shifted], shifted)[0].metrics()
    assert metrics["sampling_importance_ratio"] == pytest.approx(np.exp(0.1))
