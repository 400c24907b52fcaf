"""A request while an engine works on it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from pawl.components.engines.base import Completion, Request
from pawl.components.engines.stopping import Decode, finish_reason
from pawl.components.errors import PawlError
from pawl.components.records import FinishReason


@dataclass(eq=False)
class Unfinished:
    name: Hashable
    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, token: int, logprob: float, version: int, decode: Decode) -> None:
        if not math.isfinite(logprob):
            raise PawlError("The model's logits are not finite: its weights are damaged or training diverged.")
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.finish_reason = finish_reason(self.request, self.token_ids, decode)

    def completion(self, cache: object = None) -> Completion:
        assert self.finish_reason is not None
        token_ids, versions = (np.array(x, dtype=np.int32) for x in (self.token_ids, self.versions))
        return Completion(token_ids, np.array(self.logprobs, dtype=np.float32), versions, self.finish_reason, cache)
