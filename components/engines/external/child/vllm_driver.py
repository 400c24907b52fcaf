"""The driver of vLLM's `LLMEngine`, which computes only during a call."""

from collections import Counter
from typing import Any

import numpy as np
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.metrics.loggers import StatLoggerBase

from .serving import Delta, serve
from .vllm_images import prompt_with_images

_counts: Counter[str] = Counter()


class DraftCounter(StatLoggerBase):
    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None: ...

    def log_engine_initialized(self) -> None: ...

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if drafts := scheduler_stats and scheduler_stats.spec_decoding_stats:
            _counts.update(drafted_tokens=int(drafts.num_draft_tokens), accepted_tokens=int(drafts.num_accepted_tokens))


class VllmDriver:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments), stat_loggers=[DraftCounter])
        self._can_sleep = arguments["enable_sleep_mode"]
        self._sleep_level = 1 if arguments.get("enable_lora") else 2  # Level 1 keeps the parameters on the host.
        self._adapter: LoRARequest | None = None
        self._peak_before_sleep = 0
        self._routes: dict[str, list[np.ndarray]] = {}

    def step(self, joining: dict[str, dict[str, Any]]) -> tuple[list[Delta], dict[str, int]]:
        for request_id, request in joining.items():
            prompt = {"type": "token", "prompt_token_ids": request["prompt_ids"]}
            if "images" in request:
                prompt = prompt_with_images(request, self._engine.model_config)
            self._engine.add_request(request_id, prompt, self._parameters(request), lora_request=self._adapter)
            if request["records_routes"]:  # vLLM adds to this list in each step, but returns it only at a natural end.
                outputs = self._engine.output_processor
                (own_id,) = outputs.external_req_ids[request_id]
                self._routes[request_id] = outputs.request_states[own_id].routed_experts_chunks
        deltas: list[Delta] = []
        while not deltas:
            for output in self._engine.step():
                (sample,) = output.outputs
                if sample.finish_reason == "error":
                    raise RuntimeError("a request ended with an error")
                token_ids = list(map(int, sample.token_ids))
                logprobs = [float(x[token].logprob) for token, x in zip(token_ids, sample.logprobs or (), strict=True)]
                deltas.append((output.request_id, token_ids, logprobs, output.finished))
        counts = dict(_counts)
        _counts.clear()
        return deltas, counts

    def abort(self, request_ids: list[str]) -> None:
        self._engine.abort_request(request_ids)

    def routes(self, request_ids: list[str]) -> list[bytes]:
        return [b"".join(x.astype(np.int16).tobytes() for x in self._routes.pop(key)) for key in request_ids]

    def begin_update(self) -> None:
        self._drain()
        self._engine.collective_rpc("pawl_begin_update")

    def load(self, bucket: dict[str, Any]) -> None:
        self._engine.collective_rpc("pawl_load", args=(bucket,))

    def end_update(self) -> None:
        self._engine.collective_rpc("pawl_end_update")
        self._engine.reset_encoder_cache()
        self._forget_prefixes()

    def load_adapter(self, folder: str) -> None:
        self._drain()
        number = self._adapter.lora_int_id + 1 if self._adapter else 1
        self._adapter = LoRARequest(f"version-{number}", number, folder)
        self._engine.add_lora(self._adapter)  # There is room for one, so this drops the last.
        self._forget_prefixes()

    def sleep(self) -> None:
        if self._can_sleep:
            self._drain()
            self._peak_before_sleep = self.take_gpu_peak()  # After the sleep, the peak would omit the cache.
            self._engine.sleep(self._sleep_level)  # At either level it saves buffers such as rotary tables.

    def wake_weights(self) -> None:
        if self._can_sleep:
            self._engine.wake_up(["weights"])

    def wake_cache(self) -> None:
        if self._can_sleep and not self._engine.wake_up(["kv_cache"]):
            raise RuntimeError("it is still asleep after its weights and its cache were woken")

    def take_gpu_peak(self) -> int:
        earlier, self._peak_before_sleep = self._peak_before_sleep, 0
        return max(earlier, *self._engine.collective_rpc("pawl_take_gpu_peak"))

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _forget_prefixes(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("its prefix cache could not be emptied after new weights")

    def _drain(self) -> None:
        """Finish all batches. On a GPU vLLM schedules ahead, so requests that have ended may still be in one."""
        core = self._engine.engine_core.engine_core
        while core.batch_queue or core.scheduler.has_requests():
            self._engine.step()

    def _parameters(self, request: dict[str, Any]) -> Any:
        return SamplingParams(
            temperature=request["temperature"],
            top_k=request["top_k"] or 0,
            top_p=request["top_p"],
            logit_bias=request["logit_bias"] or None,
            seed=request["seed"],
            max_tokens=request["max_new_tokens"],
            stop_token_ids=request["stop_token_ids"],
            ignore_eos=True,  # Only the request's own stop tokens count.
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )


def main() -> None:
    serve(VllmDriver, (VLLMClientError,))


if __name__ == "__main__":
    main()
