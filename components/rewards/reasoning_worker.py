"""The only module that imports `reasoning_gym`. It runs in a separate process, and imports nothing from Pawl."""

import contextlib
import dataclasses
import io
import json
import math
import os
import random
import signal
import sys
from functools import cache
from typing import Any

import numpy
from reasoning_gym.factory import DATASETS, create_dataset


def write_rows() -> None:
    task, options, size, seed = json.load(sys.stdin)
    if task not in DATASETS:
        sys.exit(f"its subset must be one of these tasks, not {task!r}: {', '.join(sorted(DATASETS))}")
    known = [field.name for field in dataclasses.fields(DATASETS[task][1])]
    if unknown := [name for name in options if name not in known]:
        sys.exit(f"{task} has no option {unknown[0]}. Its options are: {', '.join(known)}")
    rows = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # Some tasks print.
        try:
            dataset = create_dataset(task, size=size, seed=seed, **options)
            for index in range(size):
                random.seed(seed + index)  # Some tasks draw from the global generators.
                numpy.random.seed((seed + index) % 2**32)
                print(json.dumps(dataset[index] | ({"options": options} if options else {}), default=_plain), file=rows)
        except Exception as error:
            sys.exit(" ".join(f"{task} fails with the options {options} ({type(error).__name__}: {error})".split()))


def score_answers(descriptor: int, seconds: float) -> None:
    with os.fdopen(descriptor, "r") as requests, os.fdopen(os.dup(descriptor), "w") as replies:
        print("ready", file=replies, flush=True)
        for line in requests:
            task, row, answer = json.loads(line)
            signal.alarm(math.ceil(seconds) + 1)  # Ends a hang even if nobody is left to kill this process.
            try:
                scorer = _dataset(task, json.dumps(row.get("options") or {}))
                # What scorers print would eventually exceed the limit on output.
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    reply: float | str = float(scorer.score_answer(answer, row))
            except (Exception, SystemExit) as error:
                reply = f"{type(error).__name__}: {error}"[:300]
            signal.alarm(0)
            print(json.dumps(reply), file=replies, flush=True)


@cache
def _dataset(task: str, options: str) -> Any:
    return create_dataset(task, seed=0, **json.loads(options))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, numpy.ndarray | numpy.generic) else str(value)
