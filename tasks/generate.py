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
    shuffle_seed = session.recipe.seed if session.recipe.data.shuffle else None
    prompts = session.inputs.train.draw(session.inputs.next_draws(progress), shuffle_seed)
    with session.meter.stage("generate", session.pools.engine_pool):
        return sample_prompts(session, progress.step + 1, "generate", prompts, session.inputs.rollout_spec())


def sample_prompts(session: Session, step: int, name: str, prompts: list[Prompt], spec: RolloutSpec) -> Batch:
    policy = (session.origin, session.recipe.model.precision, session.pools.engine_version)
    entry = session.journal.entry(step, name, policy, prompts, spec)
    if session.journal.result(entry) is None:
        session.pools.engines().call(EngineWorker.generate, entry, prompts, spec)
        session.journal.finish(entry)
    return Batch(step, tuple(prompt.draw for prompt in prompts), (entry,))
