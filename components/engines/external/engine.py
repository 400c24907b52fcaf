"""The `Engine` that drives another project's engine in a child process.

Pawl's process holds every sequence and decides when it ends, so the child's copy can be aborted and resubmitted at any
time. An engine keys its random numbers by seed and position, so the sequence then continues as it would have.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pawl.components.engines.base import Completion, Decode, Engine, Request, RequestState, require_whole_version
from pawl.components.engines.external.adapters import EngineAdapter, Factors
from pawl.components.engines.external.process import EngineProcess
from pawl.components.engines.external.routes import RouteLayout
from pawl.components.engines.external.tower import VisionTower
from pawl.components.engines.external.weights import CheckpointFormat, Staging
from pawl.components.errors import PawlError
from pawl.components.models.named_weights import in_buckets
from pawl.components.records import extended_routes

_ADAPTER_FOLDER = "adapter"


@dataclass(eq=False)
class _Sequence(RequestState):
    sent_at: int = 0  # How many tokens the sequence had when it was last sent to the child.
    routes: np.ndarray | None = None

    def as_message(self, tower: VisionTower | None) -> dict[str, Any]:
        request, sampling = self.request, self.request.sampling
        self.sent_at, prompt_ids = len(self.token_ids), [*map(int, request.prompt_ids), *self.token_ids]
        return {
            "prompt_ids": prompt_ids,
            **(tower.describe(prompt_ids, request.media) if tower and request.media else {}),
            "max_new_tokens": int(request.max_new_tokens) - len(self.token_ids),
            "stop_token_ids": sorted(map(int, request.stop_token_ids)),
            "seed": int(request.seed) % 2**63,
            "temperature": float(sampling.temperature),
            "top_k": sampling.top_k,
            "top_p": float(sampling.top_p),
            "records_routes": request.records_routes,
            "logit_bias": dict.fromkeys(sampling.banned_ids, -100.0),  # The lowest that both engines accept.
        }


class ExternalEngine(Engine):
    def __init__(
        self,
        process: EngineProcess,
        weights: CheckpointFormat,
        staging: Staging,
        decode: Decode,
        bucket_bytes: int,
        has_weights: bool,
        tower: VisionTower | None = None,
        routes: RouteLayout | None = None,
        adapter: EngineAdapter | None = None,
    ) -> None:
        self.process, self._tower, self._routes = process, tower, routes
        self._weights, self._staging, self._decode, self._bucket_bytes = weights, staging, decode, bucket_bytes
        self.has_weights, self._version = has_weights, 0
        self._has_cache = True
        self._adapter, self._has_new_adapter = adapter, False
        self.unmerged = adapter.unmerged if adapter else frozenset()  # The weights whose adapters `load_adapter` takes.
        self._loaded: set[str] | None = None  # The names loaded so far in an update. None outside one.
        self._unsent: list[_Sequence] = []
        self._running: dict[str, _Sequence] = {}
        self._request_ids = (f"{number}." for number in itertools.count())  # SGLang aborts by prefix, hence the dot.
        self._counts: Counter[str] = Counter()

    @property
    def is_busy(self) -> bool:
        return bool(self._unsent or self._running)

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        if not self._routes and any(request.records_routes for request in requests.values()):
            raise PawlError("The engine was asked for routes, but was started without model.router_replay.")
        self._unsent += [_Sequence(name, self._tower.checked(x) if self._tower else x) for name, x in requests.items()]

    def step(self) -> dict[Hashable, Completion]:
        if not self.is_busy:
            return {}
        if not self.has_weights:
            raise PawlError("The engine was asked to sample before it had a whole set of weights.")
        if not self._has_cache:
            self.process.call("wake_cache")
            self._has_cache = True
        joining = {next(self._request_ids): sequence for sequence in self._unsent}
        self._running |= joining
        self._unsent = []
        deltas, counts = self.process.call("step", {key: x.as_message(self._tower) for key, x in joining.items()})
        self._counts.update(counts)
        leaving, to_abort = {}, []
        for request_id, token_ids, logprobs, has_ended in deltas:
            if (sequence := self._running.get(request_id)) is None:
                continue
            sequence.extend(token_ids, logprobs, self._version, self._decode)
            if has_ended and len(sequence.token_ids) == sequence.sent_at:
                raise PawlError("The engine ended a request without a token. Its cache may be too small.")
            if sequence.finish_reason or has_ended:
                leaving[request_id] = self._running.pop(request_id)
                if not has_ended:
                    to_abort.append(request_id)
        if to_abort:
            self.process.call("abort", to_abort)
        self._fetch_routes(leaving)
        # SGLang ends on the model's EOS token even if the request does not, so such a sequence is sent again.
        self._unsent += [x for x in leaving.values() if not x.finish_reason]
        return {x.name: x.completion(routes=x.routes) for x in leaving.values() if x.finish_reason}

    def take_counts(self) -> Counter[str]:
        counts, self._counts = self._counts, Counter()
        return counts

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        self._weights.require_known(bucket)
        if self._loaded and not self._loaded.isdisjoint(bucket):
            self._end_update()  # The last update was abandoned, and this is a new one.
        if self._loaded is None:
            self._recall_running()
            self.process.call("begin_update")
            self._loaded, self.has_weights = set(), False
        if self._tower:
            self._tower.load(bucket)
        for_child = {name: x for name, x in bucket.items() if not (self._tower and name in self._tower.names)}
        for part in in_buckets(self._weights.convert(for_child), self._bucket_bytes):
            self.process.call("load", self._staging.write(part))
        self._loaded |= bucket.keys()

    def load_adapter(self, factors: Factors) -> None:
        """Give the next version its adapters of `unmerged`. While `has_weights`, it needs nothing else."""
        if not self._adapter or factors.keys() != self.unmerged:
            raise PawlError(f"The engine takes {len(self.unmerged)} adapters, and was given other ones.")
        self._adapter.write(factors, self.process.scratch / _ADAPTER_FOLDER)
        self._has_new_adapter = True

    def commit_weights(self, version: int) -> None:
        has_new_adapter, self._has_new_adapter = self._has_new_adapter, False
        keeps_weights = has_new_adapter and self.has_weights
        missing = set() if keeps_weights else self._weights.shapes.keys() - (self._loaded or ())
        if self._loaded is not None:
            self._end_update()
        require_whole_version(version, missing if has_new_adapter else missing | self.unmerged)
        if has_new_adapter:
            self._recall_running()
            self.process.call("load_adapter", str(self.process.scratch / _ADAPTER_FOLDER))
        self.has_weights, self._version = True, version

    def sleep(self) -> None:
        if self._loaded is not None:  # An update was abandoned. Until it ends, vLLM's layers are unusable.
            self._end_update()
        self.process.call("sleep")
        self._has_cache = False
        self.has_weights &= self._adapter is not None  # A base that never changes waits on the host.
        if self._tower:
            self._tower.sleep()
        self._staging.leave_device()

    def wake(self) -> None:
        """Wake only the weights. The cache wakes at the first step, which leaves room for the update until then."""
        self.process.call("wake_weights")
        if self._tower:
            self._tower.wake()

    def close(self) -> None:
        self.process.close()
        self._staging.release()

    def _recall_running(self) -> None:
        """Take every sequence out of the child, to be sent again under the next version."""
        self.process.call("abort", list(self._running))
        self._fetch_routes(self._running)
        self._unsent, self._running = [*self._running.values(), *self._unsent], {}

    def _fetch_routes(self, left: Mapping[str, _Sequence]) -> None:
        """Add to the routes of sequences that have left the child. A token keeps the experts that it first had."""
        recording = {request_id: x for request_id, x in left.items() if x.request.records_routes}
        if not (self._routes and recording):
            return
        for sequence, reported in zip(recording.values(), self.process.call("routes", list(recording)), strict=True):
            length = len(sequence.request.prompt_ids) + len(sequence.token_ids) - 1
            sequence.routes = extended_routes(sequence.routes, self._routes.read(reported, length), length)

    def _end_update(self) -> None:
        self.process.call("end_update")
        self._staging.leave_device()  # While a GPU buffer lives, torch keeps a record of every time it was shared.
        self._loaded = None
