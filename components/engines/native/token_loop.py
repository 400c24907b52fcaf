"""The inner loop of decoding, which samples several tokens in a row without copying any to the host."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.core.hardware import to_device
from pawl.components.engines.native.graphs import Graphs
from pawl.components.engines.native.kv_cache import ADVANCING, LOCATION_COLUMNS
from pawl.components.engines.native.protocols import Decoder, NewSequence, SamplingHead
from pawl.components.engines.native.routes import RouteRecorder, with_routes
from pawl.components.kernels.admission import Kernels
from pawl.components.records import Sampling

# The columns of a lane's state that follow its location. Its stop tokens fill the rest. A lane of zeros is idle.
_TOKEN, _BUDGET, _STOPS = range(LOCATION_COLUMNS, LOCATION_COLUMNS + 3)

_Groups = list[tuple[Sampling, Tensor | None]]  # The lanes that use each `Sampling`. None means all lanes.

GRAPHS_KERNEL = "replaying decoding from CUDA graphs"
_CHECKED_LANES = 8
_CHECKED_SAMPLING = Sampling(0.8, top_p=0.9)


class Lane(NamedTuple):
    """One entry of a decoding batch: a token that the model has yet to process, and how to sample what follows it."""

    token_id: int
    budget: int  # The most tokens that may follow.
    stop_token_ids: frozenset[int]
    sampling: Sampling
    uniforms: Sequence[float]  # One random number in [0, 1) for each pass.


class Drawn(NamedTuple):
    """Sampled tokens and logprobs, by lane and pass. Entries after a lane's stop token or budget are meaningless."""

    token_ids: list[list[int]]
    logprobs: list[list[float]]
    routes: np.ndarray | None  # If recorded, those of the token that each pass read: [lanes, passes, routers, top_k].


def padded_size(lanes: int) -> int:
    """Round a number of lanes up to the batch size of a CUDA graph: 8, 16, 32, 64, 96, 128, 192, 256 and so on."""
    size = max(8, 1 << (lanes - 1).bit_length())
    return size * 3 // 4 if 64 < lanes <= size * 3 // 4 else size


class TokenLoop:
    """The loop over decoding passes. It replays CUDA graphs once `admit_graphs` has passed, or else runs eagerly."""

    def __init__(self, decoder: Decoder, head: SamplingHead) -> None:
        self.decoder, self.head = decoder, head
        self.graphs: Graphs | None = None

    def run(self, lanes: Sequence[Lane], locations: np.ndarray, recorder: RouteRecorder | None = None) -> Drawn:
        """Run as many passes as each lane has uniforms, and copy the results to the host at the end."""
        state, groups = self.state_of(lanes, locations), self._groups([lane.sampling for lane in lanes])
        uniforms = to_device(np.array([lane.uniforms for lane in lanes]).T.copy(), self.head.device)
        one_pass = partial(self._pass, groups, recorder)
        if self.graphs and len(groups) == 1:
            spare = padded_size(len(lanes)) - len(lanes)
            state, uniforms = pad(state, (0, 0, 0, spare)), pad(uniforms, (0, spare))
            one_pass = partial(self.graphs.run, (lanes[0].sampling, recorder), one_pass)
        results = []
        for pass_uniforms in uniforms:
            state, *own = one_pass(state, pass_uniforms)
            results.append(own)
        drawn, *routes = zip(*results, strict=True)
        return _read(torch.stack(drawn, -1)[:, : len(lanes)], *(torch.stack(x, 1)[: len(lanes)] for x in routes))

    def draw_after(self, features: Tensor, samplings: Sequence[Sampling], uniforms: Sequence[float]) -> Drawn:
        """Sample one token for each row of features."""
        on_device = to_device(uniforms, self.head.device, torch.float64)
        return _read(self._draw(self._groups(samplings), self.head.logits(features), on_device)[..., None])

    def state_of(self, lanes: Sequence[Lane], locations: np.ndarray) -> Tensor:
        width = max(len(lane.stop_token_ids) for lane in lanes)
        extra = [(x.token_id, x.budget, *x.stop_token_ids, *[-1] * (width - len(x.stop_token_ids))) for x in lanes]
        return to_device(np.column_stack([locations, extra]), self.head.device, torch.int64)

    def logits(self, state: Tensor) -> Tensor:
        return self.head.logits(self.decoder.forward(state[:, _TOKEN], state[:, :LOCATION_COLUMNS]))

    def advance(self, groups: _Groups, state: Tensor, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next state, in which finished lanes are idle, and the tokens and logprobs as [2, lanes]."""
        drawn, state = self._draw(groups, logits, uniforms), state.clone()
        state[:, _TOKEN] = drawn[0]
        state[:, ADVANCING].add_(1)
        state[:, _BUDGET].sub_(1)
        continues = (state[:, _BUDGET] > 0) & (state[:, _STOPS:] != state[:, _TOKEN, None]).all(1)
        return state.mul_(continues[:, None]), drawn

    def _pass(
        self, groups: _Groups, recorder: RouteRecorder | None, state: Tensor, uniforms: Tensor
    ) -> tuple[Tensor, ...]:
        logits, routes = with_routes(recorder, partial(self.logits, state))
        return *self.advance(groups, state, logits, uniforms), *([] if routes is None else [routes])

    def _draw(self, groups: _Groups, logits: Tensor, uniforms: Tensor) -> Tensor:
        """Return tokens and logprobs in one float64 tensor, which holds both exactly."""
        drawn = uniforms.new_empty(2, len(uniforms))
        for sampling, rows in groups:
            chosen = slice(None) if rows is None else rows
            tokens, logprobs = self.head.draw(logits[chosen], sampling, uniforms[chosen])
            drawn[0, chosen], drawn[1, chosen] = tokens.double(), logprobs.double()
        return drawn

    def _groups(self, samplings: Sequence[Sampling]) -> _Groups:
        rows: dict[Sampling, list[int]] = {}
        for row, sampling in enumerate(samplings):
            rows.setdefault(sampling, []).append(row)
        if len(rows) == 1:
            return [(samplings[0], None)]
        return [(sampling, to_device(indices, self.head.device)) for sampling, indices in rows.items()]


def _read(drawn: Tensor, routes: Tensor | None = None) -> Drawn:
    token_ids, logprobs = drawn.cpu()
    return Drawn(token_ids.long().tolist(), logprobs.tolist(), None if routes is None else routes.cpu().numpy())


@torch.inference_mode()
def admit_graphs(kernels: Kernels, graphs: Graphs, loop: TokenLoop) -> None:
    """Give the loop these graphs if replaying a pass gives the same results as running it eagerly."""
    try:
        if kernels.admit(GRAPHS_KERNEL, partial(_compare_with_eager, graphs, loop)):
            loop.graphs = graphs
    finally:
        loop.decoder.clear()
        graphs.drop()


def _compare_with_eager(graphs: Graphs, loop: TokenLoop) -> tuple[list[Tensor], list[Tensor]]:
    """Capture a pass with some prompts, and replay it with longer prompts in a new cache."""
    decoder, advance = loop.decoder, partial(loop.advance, [(_CHECKED_SAMPLING, None)])

    def one_pass(state: Tensor, uniforms: Tensor) -> tuple[Tensor, ...]:
        with _no_reads_in_a_capture(state):
            logits = loop.logits(state)
            return logits, *advance(state, logits, uniforms)

    def begin(length: int) -> tuple[Tensor, Tensor]:
        prompts = [tuple(1 + (lane + 3 * n) % 9 for n in range(length + lane)) for lane in range(_CHECKED_LANES)]
        sequences = [NewSequence(prompt, (), 2) for prompt in prompts]
        decoder.clear()
        decoder.reserve(sequences, _CHECKED_LANES)
        decoder.join(sequences)
        lanes = [Lane(prompt[-1], 2, frozenset({0}), _CHECKED_SAMPLING, ()) for prompt in prompts]
        uniforms = torch.linspace(1 / (1 + length), 0.9, _CHECKED_LANES, dtype=torch.float64, device=loop.head.device)
        return loop.state_of(lanes, decoder.locate([1] * _CHECKED_LANES, 1)), uniforms

    graphs.run(GRAPHS_KERNEL, one_pass, *begin(2))
    state, uniforms = begin(12)
    logits, *drawn = graphs.run(GRAPHS_KERNEL, one_pass, state, uniforms)
    # Both draw from the same logits, because rounding alone may tip a draw.
    return [logits, *drawn], [loop.logits(state), *advance(state, logits, uniforms)]


@contextmanager
def _no_reads_in_a_capture(like: Tensor) -> Iterator[None]:
    """Make a model's device-to-host read raise before it reaches the driver, where it would break the capture."""
    if not (like.is_cuda and torch.cuda.is_current_stream_capturing()):
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
