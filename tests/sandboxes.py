"""For tests that need a working bubblewrap, or a machine without it."""

import pytest

from pawl.components.environments.sandbox import isolation_fault


@pytest.fixture
def bubblewrap():
    if fault := isolation_fault():
        pytest.skip(f"bubblewrap does not work here: {fault}")


@pytest.fixture
def no_bubblewrap(monkeypatch, tmp_path):
    """Also for the processes that the test starts."""
    monkeypatch.setenv("PATH", str(tmp_path))
    isolation_fault.cache_clear()
    yield
    isolation_fault.cache_clear()
