"""Conversion of what a user's reward function returned, or raised, into a grade."""

import math
import socket
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pawl.components.core.user_code import described
from pawl.components.records import Grade
from pawl.components.secrets import masked

_LONGEST_REMARK = 1000
# Errors of services, matched by name, as the function may use urllib, requests, httpx, aiohttp, OpenAI, boto or Google.
_SERVICE_ERRORS = {
    *("ConnectionError", "TransportError", "ClientConnectionError", "APIConnectionError", "URLError"),
    *("Timeout", "APITimeoutError", "ReadTimeoutError", "ChunkedEncodingError", "IncompleteRead", "SSLError"),
    *("RateLimitError", "TooManyRequests", "ResourceExhausted", "ServiceUnavailableError", "OverloadedError"),
    "SandboxError",  # Pawl's sandbox did not start.
}
_BAD_REQUEST_STATUSES = (400, 413, 422)  # The service refused what the sample holds.


def as_grade(result: Any) -> Grade:
    """Read a number, or named numbers whose sum is the reward. A name whose value is None does not apply."""
    if not isinstance(result, Mapping):
        reward = _number(result)
        return _unusable(result) if reward is None else Grade(reward)
    if "score" in result and any(_number(x) is None and not isinstance(x, float) for x in result.values()):
        return scored_grade(result)
    applying = {str(name): _number(x) for name, x in result.items() if x is not None}
    numbers = {name: x for name, x in applying.items() if x is not None}
    if result and not applying:
        return Grade(applies=False)
    if not numbers or len(numbers) < len(applying) or not math.isfinite(sum(numbers.values())):
        return _unusable(result)
    return Grade(sum(numbers.values()), numbers)


def scored_grade(result: Any) -> Grade:
    """Read verl's result: a number, or a dict whose `score` is the reward and whose other keys are only logged."""
    if not isinstance(result, Mapping):
        return as_grade(result)
    if (reward := _number(result.get("score"))) is None:
        return _unusable(result, 'which has no finite number as its "score"')
    return with_logged(Grade(reward), {name: x for name, x in result.items() if name != "score"})


def optional_grade(result: Any) -> Grade:
    """Read TRL's result, in which None and NaN say that the reward does not apply to the sample."""
    if result is None or (isinstance(result, float) and math.isnan(result)):
        return Grade(applies=False)
    return scored_grade(result) if isinstance(result, Mapping) and "score" in result else as_grade(result)


def with_logged(grade: Grade, values: Mapping[Any, Any]) -> Grade:
    """Add values that are no part of the reward. Numbers are kept as metrics, and the rest as text."""
    logged, remarks = dict(grade.logged), dict(grade.remarks)
    for name, value in values.items():
        if (number := _number(value)) is not None:
            logged[str(name)] = number
        elif value is not None:
            remarks[str(name)] = masked(str(value))[:_LONGEST_REMARK]
    return replace(grade, logged=logged, remarks=remarks)


def raised(error: BaseException, role: str) -> Grade:
    """Return the grade of a call that raised. Types and statuses decide the blame: a message may quote the sample."""
    return Grade(error=described(error, role), transient=any(map(_is_service_error, _chain(error, set()))))


def timed_out(seconds: float) -> Grade:
    return Grade(error=f"timed out after {seconds:g} s (environment.timeout)", timed_out=True)


def is_transient_status(status: int) -> bool:
    """Return whether an HTTP status blames the service or the access to it, and not what was sent."""
    return 400 <= status < 600 and status not in _BAD_REQUEST_STATUSES


def _is_service_error(error: BaseException) -> bool:
    for holder in (error, getattr(error, "response", None)):
        for status in (getattr(holder, name, None) for name in ("status_code", "status")):
            if isinstance(status, int) and 400 <= status < 600:
                return is_transient_status(status)
    if isinstance(error, TimeoutError):  # Only a socket's timeout counts, and not a limit that the function set.
        modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return bool({"socket", "ssl", "http.client", "aiohttp.client"}.intersection(modules))
    if isinstance(error, BrokenPipeError):  # Most often the model's program has exited.
        return False
    return isinstance(error, socket.gaierror) or any(kind.__name__ in _SERVICE_ERRORS for kind in type(error).__mro__)


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *members):
            yield from _chain(other, seen)


def _number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def _unusable(result: Any, why: str = "not a finite number or a dict of them") -> Grade:
    return Grade(error=f"the function returned {masked(repr(result)):.100}, {why}")
