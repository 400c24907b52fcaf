"""A few of the kills that `python -m tests.chaos` makes by the hundred."""

import pytest

from tests.chaos import chaos


@pytest.mark.chaos
def test_a_run_with_two_trainer_ranks_comes_through_kills_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("PAWL_HOME", str(tmp_path / "home"))
    victims = ["Prefect server", "trainer, mid-save", "driver", "engine", "all"]
    tally = chaos(tmp_path, victims, seed=0, steps=24, overrides=["train.backend.workers=2"])
    assert sum(map(len, tally.values())) == len(victims)
