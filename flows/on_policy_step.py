"""One step of every on-policy algorithm. Algorithms differ in their estimator and loss, not in this flow."""

from pawl.components.core.handles import Batch, Progress, RunHandle
from pawl.flows.run_flow import run_flow
from pawl.infra.driver.session import Session
from pawl.tasks.lifecycle import checkpoint, report
from pawl.tasks.sampling import generate, score, select, sync_weights, update_curriculum
from pawl.tasks.training import advantage, logprob, pack, train
from pawl.tasks.validation import validate


@run_flow("on-policy-step", "step-{step}")
def on_policy_step(run: RunHandle, step: int, progress: Progress) -> Progress:
    context = Session.of(run).context

    if record := context.journal.trained(step):  # A step that was trained before a restart keeps its batch.
        batch = record.trained.batch
    else:
        batch = _sample_and_score(run, sync_weights(run, progress))
        batch = logprob(run, batch)
        batch = advantage(run, batch)
    trained = train(run, pack(run, batch))
    progress = checkpoint(run, trained)

    validation = validate(run, sync_weights(run, progress)) if context.validates(step) else {}
    report(run, progress, trained, validation)
    return progress


def _sample_and_score(run: RunHandle, progress: Progress) -> Batch:
    """Sample and grade one round of prompts. With dynamic sampling, add rounds until `select` has enough groups."""
    recipe, rounds = Session.of(run).context.recipe, [score(run, generate(run, progress))]
    selects = recipe.on_policy and recipe.on_policy.dynamic_sampling
    while (batch := select(run, rounds) if selects else rounds[0]) is None:
        rounds.append(score(run, generate(run, Progress(progress.step, max(rounds[-1].group_ids) + 1))))
    if recipe.rollout.curriculum:
        update_curriculum(run, progress, rounds)
    return batch
