"""The decorator that makes a function one of a run's Prefect tasks."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_NAMES: set[str] = set()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop a stage's "Finished in state" line, which repeats what Prefect's UI shows and costs time in every step."""
    is_ours = getattr(record, "task_name", None) in _NAMES
    return not (is_ours and record.levelno == logging.INFO and record.getMessage().startswith("Finished in state"))


logging.getLogger("prefect.task_runs").addFilter(_is_worth_logging)


def stage(function: Callable[Arguments, Result]) -> Task[Arguments, Result]:
    """Make a task that Prefect neither caches nor retries. The journal, not Prefect's database, says what is done."""
    _NAMES.add(function.__name__)
    return Task(function, task_run_name=function.__name__, cache_policy=NO_CACHE, persist_result=False, retries=0)
