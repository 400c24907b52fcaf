"""vLLM, through its `LLMEngine`. It computes only within a call."""

from collections import Counter
from typing import Any

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.exceptions import VLLMClientError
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

    def step(self, joining: dict[str, dict[str, Any]]) -> tuple[list[Delta], dict[str, int]]:
        for ticket, request in joining.items():
            prompt = {"type": "token", "prompt_token_ids": request["prompt_ids"]}
            if "images" in request:
                prompt = prompt_with_images(request, self._engine.model_config)
            self._engine.add_request(ticket, prompt, self._parameters(request))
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

    def abort(self, tickets: list[str]) -> None:
        self._engine.abort_request(tickets)

    def begin_update(self) -> None:
        self._settle()
        self._engine.collective_rpc("pawl_begin_update")

    def load(self, bucket: dict[str, Any]) -> None:
        self._engine.collective_rpc("pawl_load", args=(bucket,))

    def end_update(self) -> None:
        self._engine.collective_rpc("pawl_end_update")
        self._engine.reset_encoder_cache()
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("its prefix cache could not be emptied after new weights")

    def sleep(self) -> None:
        if self._can_sleep:
            self._settle()
            self._engine.sleep(level=1)  # The weights move to the host, and the cache is dropped.

    def wake(self) -> None:
        if self._can_sleep:
            self._engine.wake_up()

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _settle(self) -> None:
        """On a GPU it schedules ahead, so batches of requests that have ended may still be under way."""
        core = self._engine.engine_core.engine_core
        while core.batch_queue or core.scheduler.has_requests():
            self._engine.step()

    def _parameters(self, request: dict[str, Any]) -> Any:
        return SamplingParams(
            temperature=request["temperature"],
            top_k=request["top_k"] or 0,
            top_p=request["top_p"],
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
