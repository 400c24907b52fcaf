"""Tokenise the next rows of a fixed dataset."""

from collections.abc import Iterable

from pawl.components.handles import Batch, Progress, RunHandle
from pawl.components.records import Group, samples_of
from pawl.components.summary import prefixed
from pawl.infra.session import Session
from pawl.tasks.stage import stage


@stage
def load(run: RunHandle, progress: Progress) -> Batch:
    session, step = Session.of(run), progress.step + 1
    recipe, journal = session.recipe, session.journal
    with session.meter.stage("load", session.pools.trainer_pool):
        draws = session.inputs.next_draws(progress)
        groups = prepared(session, session.inputs.train.examples(draws, recipe.shuffle_seed))
        samples = samples_of(groups)
        content = [(sample.id, sample.token_ids.tolist(), sample.loss_mask.tolist()) for sample in samples]
        # With the base model, because the reference's logprobs are stored under this entry's name.
        entry = journal.entry(step, "load", (session.origin, recipe.model.precision), content)
        batch = Batch(step, tuple(group.id for group in groups), (entry,))
        if journal.result(entry) is None:
            for group in groups:
                journal.write_group(entry, group)
            figures = {
                "rows": len(groups),
                "total_tokens": sum(len(sample.token_ids) for sample in samples),
                "global_valid_toks": sum(sample.num_trained for sample in samples),
            }
            journal.finish(entry, batch, prefixed("train", figures))
    return batch


def prepared(session: Session, groups: Iterable[Group]) -> list[Group]:
    return [session.algorithm.prepare(group, session.inputs.model.pad_token_id) for group in groups]
