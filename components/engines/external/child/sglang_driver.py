"""The driver of SGLang's `Engine`. SGLang's ranks keep computing between calls, and their tokens queue here."""

import asyncio
import base64
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from .serving import Delta, serve

_IDLE_SECONDS = 600  # Pawl's own timeout ends the wait if it is shorter.


def run_scheduler(*arguments: Any, **named: Any) -> None:
    """Run one rank. The import is lazy because all of SGLang's processes import this module, and only ranks need it."""
    from .sglang_scheduler import run

    run(*arguments, **named)


class SglangDriver:
    def __init__(self, arguments: dict[str, Any], scheduler: Callable[..., None] = run_scheduler) -> None:
        from sglang.srt.entrypoints.engine import Engine

        from .sglang_images import replace_processor

        self._with_images: dict[str, dict[str, Any]] = {}
        replace_processor(self._with_images)
        # By default its ranks rendezvous at a TCP store, which listens on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.gettempdir()}/ranks"
        Engine.run_scheduler_process_func = staticmethod(scheduler)
        self._engine = Engine(**arguments)
        self._manager, self._run = self._engine.tokenizer_manager, self._engine.loop.run_until_complete
        self._can_sleep, (self._loader,) = arguments["enable_memory_saver"], arguments["custom_weight_loader"]
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._adapter: str | None = None
        self._wanted: set[str] = set()
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._routes: dict[str, str] = {}  # In base64, as SGLang reports them when a request ends or is aborted.
        self._counts: Counter[str] = Counter()

    def step(self, joining: dict[str, dict[str, Any]]) -> tuple[list[Delta], dict[str, int]]:
        self._wanted |= joining.keys()
        for request_id, request in joining.items():
            self._streams[request_id] = self._engine.loop.create_task(self._stream(request_id, request))
        deltas = self._run(self._gather())
        counts, self._counts = dict(self._counts), Counter()
        return deltas, counts

    def abort(self, request_ids: list[str]) -> None:
        self._wanted -= set(request_ids)
        for request_id in self._streams.keys() & request_ids:
            self._manager.abort_request(request_id)

    def routes(self, request_ids: list[str]) -> list[bytes]:
        if ending := [self._streams[key] for key in request_ids if key in self._streams]:
            self._run(asyncio.wait(ending))
        reported = (base64.b64decode(self._routes.pop(key, "")) for key in request_ids)
        return [np.frombuffer(x, np.int32).astype(np.int16).tobytes() for x in reported]

    def begin_update(self) -> None:
        self._drain()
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
        self._drain()

    def load_adapter(self, folder: str) -> None:
        self._drain()
        if self._adapter:
            unloaded = self._engine.unload_lora_adapter(self._adapter)
            _require(unloaded.success, unloaded.error_message)
        self._adapter = "policy"
        loaded = self._engine.load_lora_adapter(self._adapter, folder)
        _require(loaded.success, loaded.error_message)

    def sleep(self) -> None:
        if self._can_sleep:
            self._drain()
            self._engine.release_memory_occupation()  # It saves the model's buffers itself.

    def wake_weights(self) -> None:
        if self._can_sleep:
            self._engine.resume_memory_occupation(["weights"])

    def wake_cache(self) -> None:
        if self._can_sleep:
            self._engine.resume_memory_occupation(["kv_cache", "cuda_graph"])

    def take_gpu_peak(self) -> int:
        return max(state["pawl_gpu_peak"] for state in self._run(self._manager.get_internal_state()))

    def close(self) -> None:
        self._engine.shutdown()

    def _drain(self) -> None:
        """Wait until aborted requests have left the ranks, and drop all cached prefixes."""
        if self._streams:
            self._run(asyncio.wait(self._streams.values()))
        result = self._run(self._manager.flush_cache(timeout_s=_IDLE_SECONDS))
        _require(result.success, result.message or "its prefix cache could not be emptied")

    async def _gather(self) -> list[Delta]:
        deltas: list[Delta] = []
        while not deltas or not self._deltas.empty():
            if isinstance(delta := await self._deltas.get(), Exception):
                raise delta
            if delta[0] in self._wanted:
                deltas.append(delta)
        self._wanted -= {request_id for request_id, *_, has_ended in deltas if has_ended}
        return deltas

    async def _stream(self, request_id: str, request: dict[str, Any]) -> None:
        parameters = {name: request[name] for name in ("temperature", "top_p", "max_new_tokens", "stop_token_ids")}
        parameters |= {"top_k": request["top_k"] or -1, "sampling_seed": request["seed"]}
        parameters["logit_bias"] = {str(id): bias for id, bias in request["logit_bias"].items()} or None
        is_certain = request["top_k"] == 1  # SGLang takes that for greedy, and reports logprobs from before it.
        if "images" in request:
            self._with_images[request_id] = request
        try:
            async for output in await self._engine.async_generate(
                input_ids=request["prompt_ids"],
                sampling_params=parameters,
                return_logprob=True,
                return_routed_experts=request["records_routes"],
                lora_path=self._adapter,
                stream=True,
                rid=request_id,
            ):
                meta = output["meta_info"]
                if routes := meta.get("routed_experts"):
                    self._routes[request_id] = routes
                if (ending := meta["finish_reason"]) and ending["type"] == "abort":
                    raise ValueError(ending.get("message"))
                if ending and (drafted := meta.get("spec_num_proposed_drafts")):
                    self._counts.update(drafted_tokens=drafted, accepted_tokens=meta["spec_num_correct_drafts"])
                entries = meta["output_token_logprobs"]
                logprobs = [0.0 if is_certain else float(logprob) for logprob, *_ in entries]
                self._deltas.put_nowait((request_id, [int(token) for _, token, _ in entries], logprobs, bool(ending)))
        except Exception as error:
            if request_id in self._wanted:
                self._deltas.put_nowait(error)
        finally:
            del self._streams[request_id]
            self._with_images.pop(request_id, None)


def _require(success: bool, message: str) -> None:
    if not success:
        raise RuntimeError(message)


if __name__ == "__main__":
    serve(SglangDriver)
