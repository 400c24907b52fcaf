"""Compares each kind of distillation with SFT on word problems: `python -m benchmarks.distillation FOLDER [RUN ...]`.

The runs on fixed text all learn from the same answers, which the teacher samples first. It continues where it stopped.
"""

import json
import sys
from pathlib import Path

from pawl import pipelines
from pawl.cli.progress import ProgressPrinter

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
ROWS = {"train": 320, "validation": 64}


def teacher_text(folder, split):
    """Write the teacher's answers at temperature 1, leaving out truncated ones."""
    path = folder / f"{split}.jsonl"
    if not path.exists():
        drawn = folder / f"{split}-samples.jsonl"
        rows = f"data.validation={{name: word-problems, split: {split}}}", f"validation.max_rows={ROWS[split]}"
        pipelines.evaluate("distillation", *rows, "validation.temperature=1", model=TEACHER, samples=drawn)
        whole = (x for x in map(json.loads, drawn.read_text().splitlines()) if x["finish_reason"] == "stop")
        path.write_text("".join(json.dumps({key: x[key] for key in ("prompt", "completion")}) + "\n" for x in whole))
    return path


def main(folder, chosen):
    folder.mkdir(parents=True, exist_ok=True)
    text = [f"data.{split}={teacher_text(folder, split)}" for split in ROWS]
    pipelines.build_projection(GPT2, TEACHER, matrix := folder / "projection.safetensors")
    xtoken = ["xtoken", *text, f"algorithm.teachers.projection={matrix}"]
    like_nemo = ["algorithm.divergence.method=projected", "algorithm.alignment=nemo", "algorithm.balance=true"]
    runs = {
        "on-policy": ["distillation"],
        "xtoken": xtoken,
        "opd": ["opd"],
        "off-policy": ["off-policy-distillation", *text],
        "sft": ["sft", *text, "validation.every=30"],
        "gpt2-sft": ["sft", *text, "validation.every=30", f"model.name={GPT2}", "train.optimizer.lr=1e-4"],
        "xtoken-nemo": [*xtoken, *like_nemo],
        "xtoken-then-opd": ["opd", f"model.name={folder / 'xtoken/model'}"],
    }
    ungraded = "environment.type=none", "validation.temperature=1", "validation.max_rows=64"
    measures = {
        "accuracy": ["distillation"],
        "loss": ["sft", *text],
        "teacher_gap": ["opd", *ungraded],
    }
    for name in chosen or [*runs, TEACHER, SMOL, GPT2]:
        file = folder / f"{name.rpartition('/')[2]}.json"
        metrics, model = json.loads(file.read_text()) if file.exists() else {}, folder / name if name in runs else name
        if name in runs and not metrics:
            pipelines.train(*runs[name], "logging.register=false", run_dir=model, listener=ProgressPrinter())
        for measure in measures.keys() - metrics.keys():
            metrics[measure] = pipelines.evaluate(*measures[measure], model=model)[f"validation/{measure}"]
            file.write_text(json.dumps(metrics))
        print(name, metrics, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
