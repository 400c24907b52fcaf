"""What all tasks have in common."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def stage(function: Callable[Arguments, Result]) -> Task[Arguments, Result]:
    """A task that Prefect neither caches nor retries: the journal, not Prefect's database, says what is done."""
    return Task(function, task_run_name=function.__name__, cache_policy=NO_CACHE, persist_result=False, retries=0)
