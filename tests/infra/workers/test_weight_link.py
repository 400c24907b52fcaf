"""The weight link and the staging buffer between two processes."""

import pytest

from benchmarks.gpu_checks import weight_link
from benchmarks.gpu_checks.setting import Setting
from pawl.infra.workers.weight_link import WeightLink


def test_the_check_finds_a_wrong_value(monkeypatch, tmp_path):
    offer = WeightLink.offer
    monkeypatch.setattr(WeightLink, "offer", lambda link, x: offer(link, x and x | {"bias": x["bias"] + 1}))
    with pytest.raises(AssertionError, match="bias of bucket 0 arrived with other values"):
        weight_link.check(Setting("cpu", "tiny", tmp_path), {})
