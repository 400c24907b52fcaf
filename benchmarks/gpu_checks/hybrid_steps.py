"""Runs the check of whole steps on each kind of model with recurrent layers."""

import gc
from dataclasses import replace

from benchmarks.gpu_checks import steps
from benchmarks.gpu_checks.setting import Metrics, Setting
from benchmarks.random_model import HYBRIDS


def check(setting: Setting, metrics: Metrics) -> None:
    for model_type in HYBRIDS:
        steps.check(replace(setting, hybrid=model_type), metrics.setdefault(model_type, {}), is_brief=True)
        gc.collect()  # The next model's peak must not include this one.
