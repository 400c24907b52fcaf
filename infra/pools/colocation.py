"""Sleeping and waking the models that share GPUs. If they all fit in memory at once, none ever sleeps."""

from collections.abc import Iterable
from typing import Any

from pawl.components.config.derived import is_interactive
from pawl.components.runs.algorithm_inputs import learners
from pawl.components.runs.inputs import Inputs
from pawl.infra.cluster.placement import Placement
from pawl.infra.pools.pool import Pool
from pawl.infra.pools.sizing import describe_layout, fits_together
from pawl.infra.workers.setup import Turn

_PROMPTS_MEASURED = 64


class Colocation:
    """Tracks what each pool has on its GPUs. Pools that share GPUs take turns, until an estimate says that they fit."""

    def __init__(self, placement: Placement) -> None:
        self.takes_turns = placement.shares_gpus
        self.ran_out_of_memory = False  # Whether the estimate proved too low, so that it must not be trusted again.
        self._placement = placement
        self._turns: dict[Pool[Any], Turn] = {}

    def stay_resident_if_possible(self, trainer: Pool[Any], inputs: Inputs) -> None:
        """Stop taking turns if the memory estimate says that all the models fit on a GPU together."""
        if self.takes_turns:
            teachers = {index: inputs.algorithm.teachers[index].model.files for index in self._placement.teachers}
            models = learners(inputs.model.files, inputs.algorithm.critic), teachers
            self.takes_turns = not trainer.offload(_fits, inputs.recipe, *models, self._placement, _longest(inputs))

    def fall_back_to_turns(self) -> bool:
        """Take turns after running out of memory, and return whether that is a change. If so, restart all pools."""
        if self.takes_turns or not self._placement.shares_gpus:
            return False
        self.takes_turns = self.ran_out_of_memory = True
        self._turns.clear()
        return True

    def mark_started(self, pools: Iterable[Pool[Any]]) -> None:
        """Record that these pools have new workers, which start with all their tensors on their devices."""
        self._turns.update(dict.fromkeys(pools, "both"))

    def wake(self, pool: Pool[Any], work: Turn) -> None:
        """Make a pool ready for training or sampling. If pools take turns, the others go to sleep first."""
        if self.takes_turns:
            self.put_to_sleep(other for other in list(self._turns) if other is not pool)
        self._change(pool, work if self.takes_turns else "both")

    def put_to_sleep(self, pools: Iterable[Pool[Any]]) -> None:
        for pool in pools:
            self._change(pool, "none")

    def can_sample(self, pool: Pool[Any]) -> bool:
        """Return whether the pool's engine is awake. A sleeping engine has dropped its weights."""
        return self._turns.get(pool) in ("sample", "both")

    def _change(self, pool: Pool[Any], turn: Turn) -> None:
        if pool.is_up and self._turns.get(pool, turn) != turn:
            pool.call(_take_turn, turn)
            self._turns[pool] = turn


def _take_turn(worker: Any, turn: Turn) -> None:
    worker.take_turn(turn)


def _longest(inputs: Inputs) -> int:
    """Estimate the tokens in the longest sample, from the first few prompts."""
    recipe, limit = inputs.recipe, inputs.model.max_length
    if not recipe.on_policy or is_interactive(recipe):
        return limit
    prompts = inputs.train.draw(range(_PROMPTS_MEASURED), recipe.shuffle_seed)
    return min(max(len(prompt.token_ids) for prompt in prompts) + recipe.rollout.max_new_tokens, limit)


def _fits(*layout: Any) -> bool:
    """Take the arguments of `describe_layout` and return whether it fits. Only a worker can see the GPU's size."""
    import torch

    size = torch.cuda.get_device_properties(0).total_memory
    return fits_together(describe_layout(*layout, gpu_bytes=size), size)  # type: ignore[misc]
