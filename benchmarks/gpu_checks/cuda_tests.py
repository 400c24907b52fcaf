"""Runs the tests that need a GPU, and counts those that it skips for a missing package."""

import importlib.util
import re
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu_checks.setting import Metrics, Setting

_MISSING = re.compile(r"ModuleNotFoundError: No module named '(?!pawl|tests|benchmarks)(\w+)")
_TESTS = Path(__file__).parents[2] / "tests/components"


def check(setting: Setting, metrics: Metrics) -> None:
    if setting.device.type != "cuda":
        metrics["skipped"] = "These tests need a GPU."
        return
    outcomes = _Outcomes()
    code = pytest.main([str(_TESTS), "-q", "-k", "cuda", "-p", "no:cacheprovider"], plugins=[outcomes])
    metrics |= {"tests": outcomes.counts, "failed": outcomes.failed, "missing_packages": sorted(outcomes.missing)}
    assert code == 0 and outcomes.counts["passed"], f"pytest ended with status {code}. See cuda_tests.log."


class _Outcomes:
    def __init__(self) -> None:
        self.counts, self.failed, self.missing = Counter[str](), list[str](), set[str]()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        return self._noted((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        return self._noted((yield))

    def _noted(self, report: Any) -> Any:
        found = _MISSING.search(report.longreprtext) if report.failed else None
        if found and importlib.util.find_spec(found[1]) is None:
            self.missing.add(found[1])
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"{found[1]} is not installed")
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
            self.failed += [report.nodeid] * report.failed
        return report
