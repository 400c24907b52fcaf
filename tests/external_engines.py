"""Helpers that start vLLM and SGLang for tests, from the environments in PAWL_TEST_ENGINES or by installing them."""

import contextlib
import functools
import os
import time
from pathlib import Path

import psutil
import torch

from pawl.components.engines import engine_spec, external_engines
from pawl.components.engines.external.environment import CPU_MARKER
from pawl.components.engines.spec import EngineContext
from pawl.components.models.files import ModelFiles
from pawl.components.recipe.load import load_recipe
from pawl.pipelines import install_engine
from tests.tiny import tiny_tokenizer

ENVIRONMENTS = Path(os.environ.get("PAWL_TEST_ENGINES") or Path.home() / ".cache/pawl-test-engines")
MAX_LENGTH = 96


@functools.cache
def engine_python(engine):
    folder = ENVIRONMENTS / engine
    return folder / "bin/python" if (folder / CPU_MARKER).exists() else install_engine(engine, cpu=True, path=folder)


def engine_recipe(folder, engine, router_replay=False, **settings):
    return load_recipe(
        {
            "model": {"name": str(folder), "precision": "float32", "router_replay": router_replay},
            "data": {"train": "unread.jsonl"},
            "environment": {"type": "python", "function": "unread.py:score"},
            "rollout": {"engine": {"type": engine, "max_sequences": 12} | settings},
        },
        (),
    )


def started(folder, engine, blank=True, image_inputs=None, adapter_ranks=(), **settings):
    recipe = engine_recipe(folder, engine, python=str(engine_python(engine)), **settings)
    files, decode = ModelFiles(str(folder), folder, None, True), tiny_tokenizer().decode
    max_length = MAX_LENGTH * (2 if image_inputs else 1)
    context = EngineContext(
        files,
        max_length,
        torch.device("cpu"),
        decode,
        blank,
        image_inputs=image_inputs,
        adapter_ranks=dict(adapter_ranks),
    )
    return contextlib.closing(engine_spec(recipe).build(recipe, context))


def engine_arguments(settings, launch):
    return external_engines()[settings.type].all_arguments(settings, launch)


def family_of(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def assert_gone(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(filter(is_alive, processes))
