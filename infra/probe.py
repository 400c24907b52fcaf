"""A check that new weights have really arrived: each replica samples a little, and the trainer scores that."""

import math
from dataclasses import replace
from uuid import uuid4

from pawl.components.errors import PawlError
from pawl.components.handles import Batch
from pawl.components.records import Sampling
from pawl.components.rollout import RolloutSpec
from pawl.components.storage import files
from pawl.components.storage.journal import AHEAD
from pawl.infra.session import Session
from pawl.infra.workers.engine import Order
from pawl.infra.workers.trainer import TrainerWorker

_TOKENS = 16
# On the geometric mean of the ratios of probabilities. Rounding stays far below these, and wrong weights far above.
_LIMITS = {"float32": 1.02, "bfloat16": 1.2, "fp8": 2.0}


def probe_engines(session: Session) -> None:
    pools, recipe, (prompt,) = session.pools, session.recipe, session.inputs.train.draw(range(1))
    replicas, entry = range(len(pools.engine_pool)), session.journal.entry(AHEAD, "probe-0", uuid4().hex)
    spec = RolloutSpec(0, 1, _TOKENS, session.inputs.model.max_length, Sampling())
    with session.stop.interrupting():
        pools.sampler.sample(Order(entry, [replace(prompt, draw=replica, opening=None) for replica in replicas], spec))
    by_rank = pools.trainers().call(TrainerWorker.mismatch, Batch(AHEAD, replicas, (entry,)))
    files.remove_folder(session.journal.folder / entry)

    is_fp8 = recipe.rollout.engine.fp8 or recipe.train.backend.fp8
    limit = _LIMITS["fp8" if is_fp8 else pools.trainer_pool.call_first(TrainerWorker.describe).precision]
    for replica, gap in (item for gaps in by_rank for item in gaps.items()):
        if not gap <= math.log(limit):
            raise PawlError(
                f"Replica {replica} of the {recipe.rollout.engine.type} engine does not agree with the trainer after a "
                f"weight update: their probabilities differ by a factor of {math.exp(min(gap, 99)):.3g}, and the limit "
                f"is {limit}. Check rollout.engine.options, and that the engine supports this model."
            )
