"""Conflicts among the keys of the code grader and of the judge."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from pawl.components.environments.judge_prompt import PLACEHOLDER
from pawl.components.recipe.grading import CODE_SPARE_SECONDS, CodeSettings, JudgeSettings
from pawl.components.recipe.keys import is_json


def grading_conflicts(name: str, settings: object) -> Iterator[str]:
    if isinstance(settings, CodeSettings) and settings.timeout < settings.time_limit + CODE_SPARE_SECONDS:
        yield f"{name}.timeout must be at least {CODE_SPARE_SECONDS} seconds more than {name}.time_limit"
    if isinstance(settings, JudgeSettings):
        yield from (f"{name}.{fault}" for fault in _judge_faults(settings))


def _judge_faults(settings: JudgeSettings) -> Iterator[str]:
    try:
        url = urlsplit(settings.url)
        is_url = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        yield "url must look like http://localhost:8000/v1"
    elif "@" in url.netloc or url.query or url.fragment:
        yield "url may hold no credential or query, as it is stored with the run. A key goes in key_variable."
    if settings.key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", settings.key_variable):
        yield "key_variable must be the name of an environment variable, in capitals, and not the key itself"
    if settings.min_score >= settings.max_score:
        yield "min_score must be below max_score"
    if settings.prompt is not None:
        if "{completion}" not in settings.prompt:
            yield "prompt must contain {completion}"
        for word in re.findall(r"\{([a-z_]+)\}", PLACEHOLDER.sub("", settings.prompt))[:1]:
            if not re.search(rf"\\\w+\{{{word}\}}", settings.prompt):  # Braces after a backslash are LaTeX.
                yield f"prompt has {{{word}}}, which nothing fills in. For a column, write {{row.{word}}}"
    try:
        if settings.score_pattern is not None and re.compile(settings.score_pattern).groups != 1:
            yield "score_pattern must have exactly one group, around the number"
    except re.error as error:
        yield f"score_pattern is not a regular expression: {error}"
    if not is_json(settings.request) or settings.request.keys() & {"model", "messages", "stream"}:
        yield "request may hold only JSON values, and not model, messages or stream"
