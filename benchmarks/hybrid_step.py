"""Times a GRPO step of a random hybrid model beside an earlier Pawl: `python -m benchmarks.hybrid_step --help`.

Both run `pawl train` in a fresh process, with the same recipe. The earlier one warms up on short prompts, since each
of its full steps takes minutes. Run this in a git checkout.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import run_pawl
from benchmarks.measuring import measure, print_table
from benchmarks.workload import MODEL, Workload
from pawl.infra.process.environment import prepare_environment

_LAST_ON_THE_PLAIN_PATH = "aeb1906"  # Release 0.1.0, in which a hybrid shares no prefixes.


def _save_model(model_type: str, shape: str, folder: Path) -> str:
    import torch
    from transformers import AutoTokenizer

    from benchmarks.random_model import save_random_hybrid
    from pawl.components.models.weight_files import weight_files

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    save_random_hybrid(model_type, shape, folder, torch.device("cpu"), vocab_size=len(tokenizer), **ids)
    size = sum(file.stat().st_size for file in weight_files(folder)) / torch.bfloat16.itemsize
    print(f"{model_type} with {size / 1e6:.0f} million parameters", flush=True)
    return str(folder)


@contextmanager
def _pawl_of(revision: str, folder: Path) -> Iterator[None]:
    """Make new processes import `pawl` from a git revision."""
    archive = subprocess.run(
        ["git", "archive", revision], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True
    )
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    paths = [str(folder / ".types"), *sys.path]
    with mock.patch.object(sys, "path", paths), mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model-type", choices=["qwen3_5_text", "nemotron_h"], default="qwen3_5_text")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, in place of 100 million parameters")
    parser.add_argument("--shots", type=int, default=2, help="worked examples before each question")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--earlier", default=_LAST_ON_THE_PLAIN_PATH, help="the git revision to compare with")
    parser.add_argument("--earlier-steps", type=int, default=1, help="its timed steps. 0 leaves it out")
    parser.add_argument("--precision", choices=["auto", "bfloat16", "float32"], default="auto")
    arguments = parser.parse_args()
    prepare_environment()
    with tempfile.TemporaryDirectory() as scratch:
        model = _save_model(arguments.model_type, "tiny" if arguments.tiny else "135m", Path(scratch, "model"))
        workload = Workload(model, arguments.data, arguments.shots, arguments.steps, arguments.precision)
        now, earlier = measure("Pawl", partial(run_pawl.run_briefly, workload)), []
        if arguments.earlier_steps:
            with _pawl_of(arguments.earlier, Path(scratch, "earlier")):
                run = partial(
                    run_pawl.run_briefly, replace(workload, steps=arguments.earlier_steps, opens_zero_shot=True)
                )
                earlier.append(measure(f"Pawl at {arguments.earlier}", run))
    print_table(now, earlier, "it was")
    for result in (now, *earlier):
        print(f"{result.name}:", ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in result.stages.items()))


if __name__ == "__main__":
    main()
