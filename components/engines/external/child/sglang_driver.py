"""SGLang, through its `Engine`. Its ranks go on computing between calls, and their tokens wait here."""

import asyncio
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

from .serving import Delta, serve

_IDLE_SECONDS = 600  # Pawl's own timeout ends the wait if it is shorter.


def run_scheduler(*arguments: Any, **named: Any) -> None:
    """SGLang's other processes import this module too, so each imports only what it needs."""
    from .sglang_scheduler import run

    run(*arguments, **named)


class SglangDriver:
    def __init__(self, arguments: dict[str, Any], scheduler: Callable[..., None] = run_scheduler) -> None:
        from sglang.srt.entrypoints.engine import Engine

        from .sglang_images import replace_processor

        self._with_images: dict[str, dict[str, Any]] = {}
        replace_processor(self._with_images)
        # Its ranks would meet at a TCP store, which listens on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.gettempdir()}/ranks"
        Engine.run_scheduler_process_func = staticmethod(scheduler)
        self._engine = Engine(**arguments)
        self._manager, self._run = self._engine.tokenizer_manager, self._engine.loop.run_until_complete
        self._can_sleep, (self._loader,) = arguments["enable_memory_saver"], arguments["custom_weight_loader"]
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._wanted: set[str] = set()
        self._news: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._counts: Counter[str] = Counter()

    def step(self, joining: dict[str, dict[str, Any]]) -> tuple[list[Delta], dict[str, int]]:
        self._wanted |= joining.keys()
        for ticket, request in joining.items():
            self._streams[ticket] = self._engine.loop.create_task(self._stream(ticket, request))
        deltas = self._run(self._gather())
        counts, self._counts = dict(self._counts), Counter()
        return deltas, counts

    def abort(self, tickets: list[str]) -> None:
        self._wanted -= set(tickets)
        for ticket in self._streams.keys() & tickets:
            self._manager.abort_request(ticket)

    def begin_update(self) -> None:
        self._settle()
        _require(*self._engine.begin_weight_update("target"))  # A drafter keeps its own weights.

    def load(self, bucket: dict[str, Any]) -> None:
        import torch
        from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput

        payloads = self._engine.serialize_tensors_per_rank([(pickle.dumps(bucket).hex(), torch.empty(0))], None)
        update = UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=payloads, load_format=self._loader, flush_cache=False, selector="target"
        )
        _require(*self._run(self._manager.update_weights_from_tensor(update, None)))

    def end_update(self) -> None:
        _require(*self._engine.end_weight_update())
        self._settle()

    def sleep(self) -> None:
        if self._can_sleep:
            self._settle()
            self._engine.release_memory_occupation()

    def wake(self) -> None:
        if self._can_sleep:
            self._engine.resume_memory_occupation()

    def close(self) -> None:
        self._engine.shutdown()

    def _settle(self) -> None:
        """Wait until aborted requests have left the ranks, and drop all cached prefixes."""
        if self._streams:
            self._run(asyncio.wait(self._streams.values()))
        result = self._run(self._manager.flush_cache(timeout_s=_IDLE_SECONDS))
        _require(result.success, result.message or "its prefix cache could not be emptied")

    async def _gather(self) -> list[Delta]:
        deltas: list[Delta] = []
        while not deltas or not self._news.empty():
            if isinstance(news := await self._news.get(), Exception):
                raise news
            if news[0] in self._wanted:
                deltas.append(news)
        self._wanted -= {ticket for ticket, *_, has_ended in deltas if has_ended}
        return deltas

    async def _stream(self, ticket: str, request: dict[str, Any]) -> None:
        parameters = {name: request[name] for name in ("temperature", "top_p", "max_new_tokens", "stop_token_ids")}
        parameters |= {"top_k": request["top_k"] or -1, "sampling_seed": request["seed"]}
        is_certain = request["top_k"] == 1  # SGLang takes that for greedy, and reports logprobs from before it.
        if "images" in request:
            self._with_images[ticket] = request
        try:
            async for output in await self._engine.async_generate(
                input_ids=request["prompt_ids"],
                sampling_params=parameters,
                return_logprob=True,
                stream=True,
                rid=ticket,
            ):
                about = output["meta_info"]
                if (ending := about["finish_reason"]) and ending["type"] == "abort":
                    raise ValueError(ending.get("message"))
                if ending and (drafted := about.get("spec_num_proposed_drafts")):
                    self._counts.update(drafted_tokens=drafted, accepted_tokens=about["spec_num_correct_drafts"])
                entries = about["output_token_logprobs"]
                logprobs = [0.0 if is_certain else float(logprob) for logprob, *_ in entries]
                self._news.put_nowait((ticket, [int(token) for _, token, _ in entries], logprobs, bool(ending)))
        except Exception as error:
            if ticket in self._wanted:
                self._news.put_nowait(error)
        finally:
            del self._streams[ticket]
            self._with_images.pop(ticket, None)


def _require(success: bool, message: str) -> None:
    if not success:
        raise RuntimeError(message)


if __name__ == "__main__":
    serve(SglangDriver)
