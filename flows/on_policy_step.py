"""The one on-policy step. Algorithms differ in the parts that the tasks are given, not in this flow."""

from pawl.components.handles import Batch, Progress, RunHandle
from pawl.flows.run_flow import run_flow
from pawl.infra.session import Session
from pawl.tasks.advantage import advantage
from pawl.tasks.checkpoint import checkpoint
from pawl.tasks.generate import generate
from pawl.tasks.logprob import logprob
from pawl.tasks.pack import pack
from pawl.tasks.report import report
from pawl.tasks.score import score
from pawl.tasks.select import select
from pawl.tasks.sync_weights import sync_weights
from pawl.tasks.train import train
from pawl.tasks.validate import validate


@run_flow("on-policy-step", "step-{step}")
def on_policy_step(run: RunHandle, step: int, progress: Progress) -> Progress:
    session = Session.of(run)

    if replayed := session.journal.trained(step):  # A trained step is immutable: no sampling, no grading.
        batch = replayed.trained.batch
    else:
        batch = _graded_samples(run, sync_weights(run, progress))
        batch = logprob(run, batch)
        batch = advantage(run, batch)
    trained = train(run, pack(run, batch))
    progress = checkpoint(run, trained)

    validation = validate(run, sync_weights(run, progress)) if session.validates(step) else {}
    report(run, progress, trained, validation)
    return progress


def _graded_samples(run: RunHandle, progress: Progress) -> Batch:
    algorithm, rounds = Session.of(run).recipe.on_policy, [score(run, generate(run, progress))]
    if algorithm is None or algorithm.dynamic_sampling is None:
        return rounds[0]
    while (batch := select(run, rounds)) is None:
        rounds.append(score(run, generate(run, Progress(progress.step, max(rounds[-1].group_ids) + 1))))
    return batch
