"""One try at an episode, as its replica sees it: limits, tokens and the result."""

import time
from dataclasses import replace
from itertools import count

import numpy as np

from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.chat import Chat
from pawl.components.episodes.exchange import Ask, Ending, LimitError, Reply, Turn
from pawl.components.episodes.transcript import Context, Transcript
from pawl.components.recipe.episodes import EpisodeLimits
from pawl.components.records import Grade, Sample
from pawl.components.rollout import Slot
from pawl.components.seeds import derive_seed


class Episode:
    def __init__(self, slot: Slot, chat: Chat, limits: EpisodeLimits, version: int) -> None:
        self.slot, self._chat, self._limits, self._first_version = slot, chat, limits, version
        self._transcript, self._asks = Transcript(), count()
        self._turns = self._tokens = self._tool_calls = self._waiting = 0
        self._seconds, self._since = 0.0, time.monotonic()
        self._last_text, self._is_cut, self._refusal = "", False, ""

    @property
    def is_overdue(self) -> bool:
        """Time that it waits for the policy is the engine's, and depends on the load."""
        return not self._waiting and self._seconds + time.monotonic() - self._since > self._limits.timeout

    def begin_turn(self, ask: Ask) -> tuple[Request, Context]:
        """`ask` has been checked. Raises `LimitError`, or `ValueError` if the template refuses it."""
        slot, context = self.slot, self._transcript.context_for(ask)
        seed = derive_seed(slot.spec.seed, slot.prompt.draw, slot.index, slot.retries, next(self._asks))
        try:
            spec = replace(slot.spec, max_new_tokens=self._allowance())
            prompt_ids = self._chat.prompt_ids(ask, context.token_ids, len(context.messages))
            request = self._chat.request(ask, prompt_ids, seed, spec, context.cache)
        except LimitError as error:
            self._refusal = str(error)
            raise
        if not self._waiting:
            self._seconds += max(ask.made_at - self._since, 0)
        context.is_waiting, context.cache, self._refusal = True, None, ""
        self._turns, self._waiting = self._turns + 1, self._waiting + 1
        self._tokens += request.max_new_tokens  # Until it is known, as other turns may run at the same time.
        return request, context

    def end_turn(self, ask: Ask, request: Request, context: Context, completion: Completion) -> Reply:
        reply = self._chat.reply(ask, request, completion)
        context.extend(ask, request.prompt_ids, completion, reply.message)
        self._tokens -= request.max_new_tokens - len(completion.token_ids)
        self._tool_calls += len(reply.calls)
        self._waiting, self._since = self._waiting - 1, time.monotonic()
        self._last_text, self._is_cut = reply.message["content"], completion.finish_reason == "length"
        return reply

    def drop_turn(self, request: Request, context: Context) -> None:
        """Nobody saw it, so it has no part in the reward."""
        context.is_waiting = False
        self._turns, self._tokens = self._turns - 1, self._tokens - request.max_new_tokens
        self._waiting, self._since = self._waiting - 1, time.monotonic()

    def result(self, ending: Ending, is_agent: bool) -> Sample:
        grade = ending.grade
        try:
            for turn in ending.turns:
                self._adopt(turn)
        except (ValueError, TypeError) as error:
            self._transcript, grade = Transcript(), Grade(error=f"its tokens cannot be trained on: {error}")
        sample = self._transcript.sample(f"{self.slot.prompt.draw}-{self.slot.index}", self.slot.prompt.draw)
        assert sample.episode is not None
        if not sample.num_trained and (self._refusal or not grade.error):
            grade = Grade(error=self._refusal or "it ended without a call of the policy")
        elif is_agent and self._refusal and grade.error and not grade.timed_out:
            grade = Grade()  # Few agents expect a refusal. To drop the sample would spare it the cost of running on.
        record = replace(
            sample.episode,
            messages=ending.messages or sample.episode.messages,
            tool_calls=self._tool_calls + sum(item.get("type") == "function_call" for item in ending.messages),
            tool_errors=ending.tool_errors,
            retries=self.slot.retries,
        )
        return replace(
            sample,
            completion=self._last_text,
            finish_reason="length" if self._is_cut or self._refusal else "stop",
            grade=replace(grade, error=f"the episode failed: {grade.error}") if grade.error else grade,
            episode=record,
        )

    def _allowance(self) -> int:
        limits, usual = self._limits, self.slot.spec.max_new_tokens
        if self._turns >= limits.max_turns:
            raise LimitError(f"The episode has had its {limits.max_turns} turns (rollout.episodes.max_turns).")
        if limits.max_tokens and self._tokens >= limits.max_tokens:
            raise LimitError(f"The episode has had its {limits.max_tokens} tokens (rollout.episodes.max_tokens).")
        return min(usual, limits.max_tokens - self._tokens) if limits.max_tokens else usual

    def _adopt(self, turn: Turn) -> None:
        """Its weight versions are not reported, so it gets the oldest that they can be."""
        self._chat.require_ids(turn.prompt_ids, "a prompt")
        self._chat.require_ids(turn.token_ids, "a generation")
        self._chat.require_images(turn.prompt_ids, ())
        ids, logprobs = np.array(turn.token_ids, dtype=np.int32), np.array(turn.logprobs, dtype=np.float32)
        if logprobs.shape != ids.shape or not np.isfinite(logprobs).all():
            raise ValueError("a generation lacks a finite logprob for each token")
        if len(turn.prompt_ids) + len(ids) > self.slot.spec.max_length:
            raise ValueError("a turn goes beyond model.max_length")
        spec, ask = self.slot.spec, Ask(prompt=turn.prompt_ids)
        self._last_text = self._chat.decode(turn.token_ids, skip_special_tokens=True)
        has_stopped = turn.token_ids[-1] in spec.stop_token_ids or any(x in self._last_text for x in spec.stop_strings)
        self._is_cut = not has_stopped
        completion = Completion(ids, logprobs, np.full_like(ids, self._first_version), "stop")
        self._transcript.context_for(ask).extend(ask, turn.prompt_ids, completion, None)
