"""Runs the check of decoding on each kind of model with recurrent layers."""

from dataclasses import replace

from benchmarks.gpu_checks import decoding
from benchmarks.gpu_checks.setting import Metrics, Setting
from benchmarks.random_model import HYBRIDS


def check(setting: Setting, metrics: Metrics) -> None:
    for model_type in HYBRIDS:
        decoding.check(replace(setting, hybrid=model_type), metrics.setdefault(model_type, {}))
