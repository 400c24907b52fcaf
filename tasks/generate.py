"""Sample completions for the next prompts."""

from collections.abc import Sequence

from pawl.components.handles import Batch, Progress, RunHandle
from pawl.components.records import Prompt
from pawl.components.rollout import RolloutSpec
from pawl.infra.session import Session
from pawl.infra.workers.engine import EngineWorker
from pawl.tasks.stage import stage


@stage
def generate(run: RunHandle, progress: Progress) -> Batch:
    session = Session.of(run)
    with session.meter.stage("generate", session.pools.engine_pool):
        draws, spec = session.inputs.next_draws(progress), session.inputs.rollout_spec()
        return sample_prompts(session, progress.step + 1, "generate", progress.step, draws, spec)


def sample_prompts(
    session: Session, step: int, name: str, version: int, prompts: Sequence[Prompt] | range, spec: RolloutSpec
) -> Batch:
    """A range stands for those draws of the training rows. The engines must hold the policy of `version` steps."""
    if isinstance(prompts, range):
        key: object = session.inputs.draws_key(prompts)
        ids: Sequence[int] = prompts
    else:
        key, ids = prompts, [prompt.draw for prompt in prompts]
    entry = session.journal.entry(step, name, (session.origin, session.recipe.model.precision, version), key, spec)
    batch = Batch(step, ids, (entry,))
    if session.journal.result(entry) is None:
        with session.stop.interrupting():
            session.pools.engines().call(EngineWorker.generate, entry, prompts, spec)
        session.journal.finish(entry, batch)
    else:
        session.tell(f"Step {step}: the journal has the result of {name} already.")
    return batch
