"""The replica's record of one try at an episode: its limits, its tokens and its result."""

import time
from dataclasses import replace
from itertools import count

import numpy as np

from pawl.components.config.episodes import EpisodeLimits, GymSettings
from pawl.components.core.seeds import derive_seed
from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.chat import Chat, carried_prefix
from pawl.components.episodes.gym_penalties import faults_of, forfeits_reward, turn_advantage, with_brevity_reward
from pawl.components.episodes.transcript import Context, Transcript
from pawl.components.episodes.turns import Ending, GymRollout, LimitError, Turn, TurnRequest, TurnResponse
from pawl.components.errors import RowError
from pawl.components.records import MASKED_BY_ENVIRONMENT, EpisodeRecord, Grade, Sample, Slot
from pawl.components.rows.messages import say
from pawl.components.secrets import masked


class Episode:
    def __init__(self, slot: Slot, chat: Chat, limits: EpisodeLimits, version: int, environment: object = None) -> None:
        self._gym = environment if isinstance(environment, GymSettings) else None
        self.slot, self._chat, self._limits, self._first_version = slot, chat, limits, version
        self._transcript, self._requests = Transcript(), count()
        self._turns = self._tokens = self._tool_calls = self._waiting = 0
        self._seconds, self._since = 0.0, time.monotonic()
        self._last_text, self._is_cut, self._limit_error = "", False, ""

    @property
    def is_overdue(self) -> bool:
        """Whether the episode has passed its timeout. Waiting for the policy does not count, as it depends on load."""
        return not self._waiting and self._seconds + time.monotonic() - self._since > self._limits.timeout

    def begin_turn(self, request: TurnRequest) -> tuple[Request, Context]:
        """Return the engine's request for a checked turn. Raises `LimitError`, or `ValueError` from the template."""
        slot, (context, sampled, covered) = self.slot, self._continuation(request)
        # A retry keeps the seeds of try 0. Otherwise a reply that breaks the episode would just be replaced.
        seed = derive_seed(slot.spec.seed, slot.prompt.draw, slot.index, 0, next(self._requests))
        try:
            spec = replace(slot.spec, max_new_tokens=self._token_budget())
            prompt_ids = self._chat.prompt_ids(request, sampled, covered)
            generation = self._chat.engine_request(request, prompt_ids, seed, spec, context.cache)
        except LimitError as error:
            self._limit_error = str(error)
            raise
        if not self._waiting:
            self._seconds += max(request.made_at - self._since, 0)
        context.is_waiting, context.cache, self._limit_error = True, None, ""
        self._turns, self._waiting = self._turns + 1, self._waiting + 1
        self._tokens += generation.max_new_tokens  # Reserved until the turn ends, as others may run meanwhile.
        return generation, context

    def end_turn(
        self, request: TurnRequest, generation: Request, context: Context, completion: Completion
    ) -> TurnResponse:
        reply = self._chat.reply(request, generation, completion)
        context.extend(request, generation.prompt_ids, completion, reply.message)
        self._tokens -= generation.max_new_tokens - len(completion.token_ids)
        self._tool_calls += len(reply.calls)
        self._waiting, self._since = self._waiting - 1, time.monotonic()
        self._last_text, self._is_cut = reply.message["content"], completion.finish_reason == "length"
        return reply

    def drop_turn(self, generation: Request, context: Context) -> None:
        """Forget a turn whose client gave up waiting. Nobody saw the reply, so it has no part in the reward."""
        context.is_waiting = False
        self._turns, self._tokens = self._turns - 1, self._tokens - generation.max_new_tokens
        self._waiting, self._since = self._waiting - 1, time.monotonic()

    def result(self, ending: Ending, is_agent: bool) -> Sample:
        grade = ending.grade
        try:
            if self._gym:
                grade = self._settle_gym(ending, self._gym)
        except (ValueError, TypeError) as error:
            self._transcript, grade = Transcript(), Grade(error=f"its tokens cannot be trained on: {error}")
        sample = self._transcript.sample(f"{self.slot.prompt.draw}-{self.slot.index}", self.slot.prompt.draw)
        assert sample.episode is not None
        if not sample.num_trained and (self._limit_error or not grade.error):
            grade = Grade(error=self._limit_error or "it ended without a call of the policy")
        elif is_agent and self._limit_error and grade.error and not grade.timed_out:
            grade = Grade()  # Few agents catch a limit. Dropping the sample would not penalise running on.
        record = replace(
            sample.episode, tool_calls=self._tool_calls, tool_errors=ending.tool_errors, retries=self.slot.retries
        )
        if ending.gym:
            record = _with_gym_items(record, ending.gym)
        return replace(
            sample,
            completion=self._last_text,
            finish_reason="length" if self._is_cut or self._limit_error else "stop",
            grade=replace(grade, error=f"the episode failed: {masked(grade.error)}") if grade.error else grade,
            episode=record,
        )

    def _continuation(self, request: TurnRequest) -> tuple[Context, list[int], int]:
        """Return the request's context, the sampled ids to go on from, and how many messages those stand for."""
        sampled, covered = carried_prefix(request.messages) if request.keeps_ids else ([], 0)
        if sampled:
            self._chat.require_ids(sampled, "the prefix")
            return self._transcript.context_ending_with(sampled), sampled, covered
        context = self._transcript.context_for(request)
        if context.messages and request.prompt is None and self._chat.rewrites_history(request, len(context.messages)):
            context = self._transcript.new_context(replaces=context)
        return context, context.token_ids, len(context.messages)

    def _settle_gym(self, ending: Ending, settings: GymSettings) -> Grade:
        """Make the transcript hold exactly the turns of Gym's answer, and return the grade after any penalties."""
        rollout, reward, logged = ending.gym, ending.grade.reward, dict[str, float]()
        self._transcript.keep_only(rollout.turns if rollout else ())
        if rollout is None:
            return ending.grade
        contexts = [self._transcript.context_with(turn) or self._add_outside_turn(turn) for turn in rollout.turns]
        if settings.low_effort:
            reward = with_brevity_reward(reward, rollout.given, rollout.turns[-1], settings.low_effort)
        if penalties := settings.penalties:
            faults = [faults_of(item, penalties) for item in rollout.last_items]
            for context, turn, found in zip(contexts, rollout.turns, faults, strict=True):
                context.penalties[len(turn.prompt_ids)] = turn_advantage(found, penalties)
            if forfeits := forfeits_reward(rollout.outputs, rollout.turns, faults, penalties, self._chat.decode):
                reward = 0.0
            calls, thoughts = map(sum, zip(*faults, strict=True))
            logged = {"invalid_tool_calls": calls, "malformed_thinking": thoughts, "forfeited": float(forfeits)}
        if settings.masks_flagged:
            logged[MASKED_BY_ENVIRONMENT] = float(rollout.is_flagged)
        return replace(ending.grade, reward=reward, logged=logged)

    def _token_budget(self) -> int:
        limits, usual = self._limits, self.slot.spec.max_new_tokens
        if self._gym:  # Its agent limits the turns.
            return usual
        if self._turns >= limits.max_turns:
            raise LimitError(f"The episode has had its {limits.max_turns} turns (rollout.episodes.max_turns).")
        if limits.max_tokens and self._tokens >= limits.max_tokens:
            raise LimitError(f"The episode has had its {limits.max_tokens} tokens (rollout.episodes.max_tokens).")
        return min(usual, limits.max_tokens - self._tokens) if limits.max_tokens else usual

    def _add_outside_turn(self, turn: Turn) -> Context:
        """Add a turn that was sampled elsewhere. Its weight version is not reported, so it gets the oldest possible."""
        if self.slot.spec.records_routes:
            raise RowError("the agent did not pass on the request's metadata, so its turns lack their experts")
        self._chat.require_ids(turn.prompt_ids, "a prompt")
        self._chat.require_ids(turn.token_ids, "a generation")
        self._chat.require_images(turn.prompt_ids, ())
        ids, logprobs = np.array(turn.token_ids, dtype=np.int32), np.array(turn.logprobs, dtype=np.float32)
        if logprobs.shape != ids.shape or not np.isfinite(logprobs).all():
            raise RowError("a generation lacks a finite logprob for each token")
        if len(turn.prompt_ids) + len(ids) > self.slot.spec.max_length:
            raise RowError("a turn goes beyond model.max_length")
        spec, request = self.slot.spec, TurnRequest(prompt=turn.prompt_ids)
        self._last_text = self._chat.decode(turn.token_ids, skip_special_tokens=True)
        has_stopped = turn.token_ids[-1] in spec.stop_token_ids or any(x in self._last_text for x in spec.stop_strings)
        self._is_cut = not has_stopped
        completion = Completion(ids, logprobs, np.full_like(ids, self._first_version), "stop")
        context = self._transcript.context_for(request)
        context.extend(request, turn.prompt_ids, completion, None)
        return context


def _with_gym_items(record: EpisodeRecord, rollout: GymRollout) -> EpisodeRecord:
    """Count the calls in Gym's answer, and show its items if the episode did not see the conversation itself."""
    given = rollout.given if isinstance(rollout.given, list) else [say("user", rollout.given)]
    calls = sum(item.get("type") == "function_call" for item in rollout.outputs)
    return replace(record, messages=record.messages or [*given, *rollout.outputs], tool_calls=calls)
