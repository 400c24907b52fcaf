"""Measures writing and opening the report of a run with a million samples: `python -m benchmarks.report`.

The run is made up, and takes about 3 GB of disk. Its tokens are spelled by the tokenizer of `--model`. The page is
written in a new process, and is opened if Chromium is installed.
"""

import argparse
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from pawl.components.core import files
from pawl.components.metrics.summary import rollout_row
from pawl.components.recipe.load import load_recipe
from pawl.components.records import ADVANTAGES, Grade, Group, Prompt, Sample
from pawl.components.runs.stored_recipes import recipe_text
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage

_GROUP, _GROUPS_PER_STEP, _DRAWS_PER_PROMPT = 8, 64, 5
_FURTHER_METRICS = 50


def _write_run(path: Path, samples: int, model: str) -> None:
    """Write a run that learns, in which an answer has 30 to 500 tokens and some prompts are too hard."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer, random = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")), np.random.default_rng(0)
    directory, steps = RunDirectory(path), -(-samples // (_GROUP * _GROUPS_PER_STEP))
    recipe = load_recipe({"model": {"name": model}, "data": {"train": "rows.jsonl"}}, [f"train.steps={steps}"])
    files.write_atomically(directory.recipe_file, recipe_text(recipe))
    directory.write_lineage(Lineage(run_id="benchmark"))
    question = "A trader has {} coins, and gains one a day. How many are there after some days?"
    opening = tokenizer.encode(question).ids
    texts = ["".join(f"One more makes {100 + day}.\n" for day in range(days)) for days in range(3, 56)]
    answers = [(text, np.array(opening + tokenizer.encode(text).ids)) for text in texts]
    difficulty, lines = random.normal(0, 3, max(steps * _GROUPS_PER_STEP // _DRAWS_PER_PROMPT, 1)), []
    for step in range(1, steps + 1):
        rows = []
        for draw in range((step - 1) * _GROUPS_PER_STEP, step * _GROUPS_PER_STEP):
            row, sizes = draw % len(difficulty), random.integers(len(answers), size=_GROUP)
            rewards = 1.0 * (random.logistic(size=_GROUP) + 3 * step / steps - sizes / 30 > difficulty[row])
            group = Group(Prompt(draw, row, question.format(row), {"coins": row}, tuple(opening)), ())
            for index, (size, reward) in enumerate(zip(sizes, rewards.tolist(), strict=True)):
                text, ids = answers[size]
                mask = np.arange(len(ids)) >= len(opening)
                columns, grade = {ADVANTAGES: mask * (reward - rewards.mean())}, Grade(reward)
                sample = Sample(f"{draw}-{index}", draw, ids, mask, columns, completion=text, grade=grade)
                rows.append(rollout_row(group, sample))
        files.write_lines(directory.rollouts_file(step), rows)
        line = {f"train/metric_{number}": random.random() for number in range(_FURTHER_METRICS)}
        line |= {"train/reward": np.mean([row["reward"] for row in rows]), "train/generated_samples": len(rows)}
        lines.append({"step": step, "timing/train/total_step_time": 30, "timing/train/generation": 20, **line})
    files.write_lines(directory.metrics.path, lines)


def _write_page(run: Path, page: Path) -> str:
    from pawl.pipelines import report

    began = time.perf_counter()
    report(run, output=page)
    seconds, status = time.perf_counter() - began, Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024  # `getrusage` would include the parent's peak.
    return f"{seconds:.1f} s, peak memory {peak:.0f} MiB, page {page.stat().st_size / 1e6:.1f} MB"


def _open_page(page: Path, chromium: str) -> str:
    from playwright.sync_api import sync_playwright

    after_painting = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        shown, began = tab.new_page(), time.perf_counter()
        shown.goto(page.as_uri())
        shown.locator(".sample").first.wait_for()
        shown.evaluate(after_painting)
        opened = time.perf_counter()
        shown.locator("#browser input").fill("makes 154")
        shown.evaluate(after_painting)
        return f"{opened - began:.2f} s, and {time.perf_counter() - opened:.2f} s for a search"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, help="Where to keep the page.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        run, page = Path(folder, "run"), (arguments.output or Path(folder, "report.html")).absolute()
        _write_run(run, arguments.samples, arguments.model)
        size = sum(file.stat().st_size for file in files.files_in(run))
        print(f"{arguments.samples} samples, {size / 1e9:.2f} GB", flush=True)
        print(f"  writing: {process.submit(_write_page, run, page).result()}", flush=True)
        if chromium := os.environ.get("CHROMIUM") or shutil.which("chromium"):
            print(f"  opening: {_open_page(page, chromium)}")


if __name__ == "__main__":
    main()
