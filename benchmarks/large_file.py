"""Measures the time and memory until a million-row file's first batch: `python -m benchmarks.large_file`.

Each figure is from a new process, which loads the tokenizer before the clock starts.
"""

import argparse
import csv
import gzip
import json
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from pawl.infra.process.environment import prepare_environment


def _rows(count: int) -> Iterator[dict[str, str]]:
    """Yield sums with a line of working for each coin. About one in ten is longer than 256 tokens."""
    for number in range(count):
        coins = 25 if number % 11 == 0 else 1 + number % 7
        working = "".join(f"One more makes {number + coin + 1}.\n" for coin in range(coins))
        yield {"prompt": f"A trader has {number} coins and gains {coins}. How many are there?", "completion": working}


def _write(path: Path, count: int) -> None:
    rows = _rows(count)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        schema = pyarrow.schema({"prompt": pyarrow.string(), "completion": pyarrow.string()})
        with pyarrow.parquet.ParquetWriter(path, schema) as parquet:
            while some := list(islice(rows, 50_000)):
                parquet.write_table(pyarrow.Table.from_pylist(some))
    elif path.suffix == ".gz":
        with gzip.open(path, "wt", compresslevel=1, newline="") as stream:
            writer = csv.DictWriter(stream, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(rows)
    else:
        with path.open("w") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in rows)


def _start(path: Path, model: str) -> str:
    from pawl.components.models.files import inspect_model
    from pawl.components.recipe.load import load_recipe
    from pawl.components.runs.inputs import open_inputs

    settings = {"model": {"name": model, "max_length": 256}, "data": {"train": str(path)}, "algorithm": {"type": "sft"}}
    recipe = load_recipe(settings)
    inspect_model(recipe.model)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    train = open_inputs(recipe).train
    train.digest()  # A run records it before its first step.
    train.examples(range(32), recipe.seed)
    seconds, after = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{seconds:5.1f} CPU-seconds, peak memory {after / 1024:.0f} MiB (+{(after - before) / 1024:.0f})"


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=("jsonl", "csv.gz", "parquet"), default=["jsonl"])
    arguments = parser.parse_args()
    prepare_environment()
    for suffix in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PAWL_HOME"], path = folder, Path(folder, f"rows.{suffix}")
            _in_new_process(_write, path, arguments.rows)
            print(f"{suffix}: {arguments.rows} rows, {path.stat().st_size / 2**20:.0f} MiB")
            for opening in ("first", "again"):
                print(f"  {opening}: {_in_new_process(_start, path, arguments.model)}", flush=True)


if __name__ == "__main__":
    main()
