"""Sample completions for the next prompts."""

from pawl.components.handles import Batch, Progress, RunHandle
from pawl.components.records import Prompt
from pawl.components.rollout import RolloutSpec
from pawl.infra.session import Session
from pawl.infra.workers.engine import EngineWorker
from pawl.tasks.stage import stage


@stage
def generate(run: RunHandle, progress: Progress) -> Batch:
    session = Session.of(run)
    prompts = session.inputs.train.draw(session.inputs.next_draws(progress), session.recipe.shuffle_seed)
    with session.meter.stage("generate", session.pools.engine_pool):
        spec = session.inputs.rollout_spec()
        return sample_prompts(session, progress.step + 1, "generate", progress.step, prompts, spec)


def sample_prompts(
    session: Session, step: int, name: str, version: int, prompts: list[Prompt], spec: RolloutSpec
) -> Batch:
    """The engines must hold the policy of `version` steps."""
    entry = session.journal.entry(step, name, (session.origin, session.recipe.model.precision, version), prompts, spec)
    batch = Batch(step, tuple(prompt.draw for prompt in prompts), (entry,))
    if session.journal.result(entry) is None:
        with session.stop.interrupting():
            session.pools.engines().call(EngineWorker.generate, entry, prompts, spec)
        session.journal.finish(entry, batch)
    else:
        session.tell(f"Step {step}: the journal has the result of {name} already.")
    return batch
