"""An engine that samples from the Megatron trainer's own weights, in the trainer's processes."""

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from pawl.components.engines.base import Completion, Engine, Request
from pawl.components.engines.decoding import DecodingEngine
from pawl.components.engines.shared_decoder import SharedDecoder
from pawl.components.engines.stopping import Decode
from pawl.components.errors import PawlError
from pawl.components.models.division import largest, rank_in, size_of
from pawl.components.recipe.engine import EngineSettings
from pawl.components.trainers.base import Trainer
from pawl.components.trainers.megatron.passes import ranks_in_step
from pawl.components.trainers.megatron.replica import Replica
from pawl.components.trainers.megatron.trainer import MegatronTrainer


class MegatronEngine(DecodingEngine):
    """Every rank calls `submit` once with its share's requests, perhaps none, and then `step` while `is_busy`.

    Context-parallel ranks each have all the weights, so they divide the requests and not the tokens of each. All ranks
    of a share get all of its completions and counts.
    """

    def __init__(self, trainer: MegatronTrainer, decode: Decode, settings: EngineSettings) -> None:
        stage = trainer.current_stage()
        self._trainer, self._replica, self._context = trainer, Replica(stage), stage.division.context
        self._ending_together = ranks_in_step() or self._context
        self._anyone_is_busy = False
        self._share_counts: Counter[str] = Counter()
        new_decoder = partial(SharedDecoder, self._replica)
        super().__init__(new_decoder, self._replica, decode, settings.max_sequences, settings.speculation)

    @property
    def is_busy(self) -> bool:
        return self._anyone_is_busy

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._trainer.current_stage()  # Here all shares take part, which they may not in a forward pass.
        ordered = sorted(requests.items(), key=lambda item: item[1].prompt_ids)
        start, end = (len(ordered) * (rank_in(self._context) + n) // size_of(self._context) for n in (0, 1))
        super().submit(dict(ordered[start:end]))
        self._compare_notes()

    def step(self) -> dict[Hashable, Completion]:
        if not self._anyone_is_busy:
            return {}
        self._anyone_is_busy = False  # As it stays if the step fails.
        own = super().step(), super().take_counts()
        self._replica.serve_others()
        self._compare_notes()
        parts: list[Any] = [own] * size_of(self._context)
        if self._context is not None:
            dist.all_gather_object(parts, own, self._context)
        finished: dict[Hashable, Completion] = {}
        for completions, counts in parts:
            finished |= completions
            self._share_counts.update(counts)
        return finished

    def take_counts(self) -> Counter[str]:
        counts, self._share_counts = self._share_counts, Counter()
        return counts

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        raise PawlError("The Megatron engine samples from the trainer's weights, and takes no others.")

    def sleep(self) -> None:
        """While it is not busy, all that is on the device is the trainer's."""

    wake = sleep

    def _compare_notes(self) -> None:
        self._anyone_is_busy = bool(largest(self._replica.indices([self._has_requests]), self._ending_together))


def build_megatron_engine(trainer: Trainer, decode: Decode, settings: EngineSettings) -> Engine:
    """All ranks call this together, with a trainer that is awake."""
    assert isinstance(trainer, MegatronTrainer)
    return MegatronEngine(trainer, decode, settings)
