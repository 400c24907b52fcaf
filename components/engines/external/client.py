"""The engine protocol, on top of a child that streams tokens.

This side holds every sequence and decides when it ends, so the child's copy can be dropped and made again at any time.
Both engines key their random numbers by seed and position, so a sequence then goes on as it would have.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pawl.components.engines.base import Completion, Engine, Request, require_whole_version
from pawl.components.engines.external.process import EngineProcess
from pawl.components.engines.external.staging import Staging
from pawl.components.engines.external.tower import Tower
from pawl.components.engines.external.weights import CheckpointFormat
from pawl.components.engines.stopping import Decode
from pawl.components.engines.unfinished import Unfinished
from pawl.components.errors import PawlError
from pawl.components.trainers.snapshot import in_buckets


@dataclass(eq=False)
class _Sequence(Unfinished):
    sent_at: int = 0  # How many tokens it had when the child last got it.

    def remainder(self, tower: Tower | None) -> dict[str, Any]:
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
        tower: Tower | None = None,
    ) -> None:
        self.process, self._tower = process, tower
        self._weights, self._staging, self._decode, self._bucket_bytes = weights, staging, decode, bucket_bytes
        self._has_weights, self._version = has_weights, 0
        self._loaded: set[str] | None = None  # During an update.
        self._unsent: list[_Sequence] = []
        self._running: dict[str, _Sequence] = {}
        self._tickets = (f"{number}." for number in itertools.count())  # SGLang aborts by the beginning of a name.
        self._counts: Counter[str] = Counter()

    @property
    def is_busy(self) -> bool:
        return bool(self._unsent or self._running)

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._unsent += [_Sequence(name, self._tower.checked(x) if self._tower else x) for name, x in requests.items()]

    def step(self) -> dict[Hashable, Completion]:
        if not self.is_busy:
            return {}
        if not self._has_weights:
            raise PawlError("The engine was asked to sample before it had a whole set of weights.")
        joining = {next(self._tickets): sequence for sequence in self._unsent}
        self._running |= joining
        self._unsent = []
        deltas, counts = self.process.call("step", {ticket: x.remainder(self._tower) for ticket, x in joining.items()})
        self._counts.update(counts)
        finished, cut_short = {}, []
        for ticket, token_ids, logprobs, has_ended in deltas:
            if (sequence := self._running.get(ticket)) is None:
                continue
            self._extend(sequence, token_ids, logprobs)
            if sequence.finish_reason:
                finished[sequence.name] = self._running.pop(ticket).completion()
                cut_short += [ticket] * (not has_ended)
            elif has_ended:  # As SGLang does on the model's own end token, even if the request goes on.
                if len(sequence.token_ids) == sequence.sent_at:
                    raise PawlError("The engine ended a request without a token. Its cache may be too small.")
                self._unsent.append(self._running.pop(ticket))
        if cut_short:
            self.process.call("abort", cut_short)
        return finished

    def take_counts(self) -> Counter[str]:
        counts, self._counts = self._counts, Counter()
        return counts

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        self._weights.require_known(bucket)
        if self._loaded and not self._loaded.isdisjoint(bucket):  # An update was given up, and this is the next.
            self._end_update()
        if self._loaded is None:
            self.process.call("abort", list(self._running))
            self._unsent, self._running = [*self._running.values(), *self._unsent], {}
            self.process.call("begin_update")
            self._loaded, self._has_weights = set(), False
        if self._tower:
            self._tower.load(bucket)
        theirs = {name: x for name, x in bucket.items() if not (self._tower and name in self._tower.names)}
        for part in in_buckets(self._weights.convert(theirs), self._bucket_bytes):
            self.process.call("load", self._staging.write(part))
        self._loaded |= bucket.keys()

    def commit_weights(self, version: int) -> None:
        missing = self._weights.shapes.keys() - (self._loaded or ())
        if self._loaded is not None:
            self._end_update()
        require_whole_version(version, missing)
        self._has_weights, self._version = True, version

    def sleep(self) -> None:
        self.process.call("sleep")
        if self._tower:
            self._tower.sleep()

    def wake(self) -> None:
        self.process.call("wake")
        if self._tower:
            self._tower.wake()

    def close(self) -> None:
        self.process.close()
        self._staging.release()

    def _end_update(self) -> None:
        self.process.call("end_update")
        self._staging.release()
        self._loaded = None

    def _extend(self, sequence: _Sequence, token_ids: list[int], logprobs: list[float]) -> None:
        for token, logprob in zip(token_ids, logprobs, strict=True):
            if not sequence.finish_reason:
                sequence.extend(token, logprob, self._version, self._decode)
