"""Rewards from a model behind an OpenAI-compatible URL."""

import asyncio
import os
import random
from collections.abc import Sequence

import httpx

from pawl.components.environments.base import Attempt
from pawl.components.environments.judge_prompt import question, reward_of
from pawl.components.environments.user_function import timed_out
from pawl.components.errors import InputError, brief
from pawl.components.recipe.grading import JudgeSettings
from pawl.components.records import Grade

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class _JudgeError(Exception):
    def __init__(self, reason: str, pause: float | None = 0.0) -> None:
        """`pause` is the least time before another try, or None if none could help."""
        super().__init__(reason)
        self.pause = pause


class JudgeEnvironment:
    batched = True

    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self._key = os.environ.get(settings.key_variable or "", "").strip()
        if settings.key_variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise InputError("the variable that environment.key_variable names is not set to a key")
        self._url = f"{settings.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._runner = asyncio.Runner()  # One loop throughout, since the client's connections are tied to it.
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._client = httpx.AsyncClient(headers=headers, timeout=None)

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        async def all_grades() -> list[Grade]:
            slots = asyncio.Semaphore(self._settings.concurrency)
            return await asyncio.gather(*(self._grade(attempt, slots) for attempt in attempts))

        return self._runner.run(all_grades())

    async def _grade(self, attempt: Attempt, slots: asyncio.Semaphore) -> Grade:
        text = question(self._settings, attempt.prompt, attempt.completion, attempt.row)
        try:
            # A slot is kept through the pauses, so that a server which asks for less gets less.
            async with asyncio.timeout(self._settings.timeout), slots:
                return Grade(await self._ask_patiently(text))
        except TimeoutError:
            return timed_out(self._settings.timeout)
        except _JudgeError as error:
            return Grade(error=f"the judge at {self._url}: {error}")

    async def _ask_patiently(self, text: str) -> float:
        for retry in range(self._settings.retries):
            try:
                return await self._ask(text)
            except _JudgeError as error:
                if error.pause is None:
                    raise
                await asyncio.sleep(min(max(error.pause, _FIRST_PAUSE * 2**retry * random.random()), _LONGEST_PAUSE))
        return await self._ask(text)

    async def _ask(self, text: str) -> float:
        settings = self._settings
        messages = [{"role": "user", "content": text.encode(errors="replace").decode()}]
        body = settings.request | {"model": settings.model_name, "messages": messages}
        try:
            async with asyncio.timeout(settings.request_timeout):
                response = await self._client.post(self._url, json=body)
        except TimeoutError:
            raise _JudgeError(f"no reply in {settings.request_timeout:g} s (environment.request_timeout)") from None
        except httpx.HTTPError as error:
            raise _JudgeError(self._without_key(brief(error))) from None
        excerpt = " ".join(self._without_key(response.text).split())[:200]
        if not response.is_success:
            may_pass, asked = response.status_code in (408, 409, 429), response.headers.get("retry-after", "")
            pause = float(asked) if asked.isdecimal() else 0.0
            reason = f"status {response.status_code}: {excerpt}"
            raise _JudgeError(reason, pause if may_pass or response.is_server_error else None)
        try:
            choice = response.json()["choices"][0]
            reply = self._without_key(choice["message"]["content"] or "")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _JudgeError(f"this is not a chat completion: {excerpt}") from None
        if choice.get("finish_reason") == "length":  # A score in it may be one that it was only considering.
            raise _JudgeError("its reply was cut off; raise max_tokens in environment.request")
        try:
            return reward_of(settings, reply)
        except ValueError as error:
            raise _JudgeError(str(error)) from None

    def _without_key(self, text: str) -> str:
        """Errors are stored with the run, and some servers quote the key in theirs."""
        return text.replace(self._key or "\0", "[key]")
