"""For tests that need a working bubblewrap, or a machine without it."""

import pytest

from pawl.components.sandbox.program import isolation_error


@pytest.fixture
def bubblewrap():
    if reason := isolation_error():
        pytest.skip(f"bubblewrap does not work here: {reason}")


@pytest.fixture
def no_bubblewrap(monkeypatch, tmp_path):
    """Also for the processes that the test starts."""
    monkeypatch.setenv("PATH", str(tmp_path))
    isolation_error.cache_clear()
    yield
    isolation_error.cache_clear()
