"""The script that turns data/raw.jsonl into training and validation rows for each stage."""

import json
import re
import zlib
from pathlib import Path

HELD_OUT_PERCENT = 10


def rows_by_stage(raw: dict[str, str]) -> dict[str, dict[str, str]]:
    """Return each stage's row for a raw row, which has a prompt, a good answer and a bad one."""
    prompt, chosen = raw["prompt"], raw["chosen"]
    return {
        "sft": {"prompt": prompt, "completion": chosen},
        "dpo": {"prompt": prompt, "chosen": chosen, "rejected": raw["rejected"]},
        "grpo": {"prompt": prompt, "answer": re.findall(r"-?\d+", chosen)[-1]},
    }


def main() -> None:
    lines: dict[Path, list[str]] = {}
    with Path("data/raw.jsonl").open(encoding="utf-8-sig") as file:
        for raw in map(json.loads, filter(str.strip, file)):
            # The prompt's hash decides, so that no stage trains on a prompt that another holds out.
            split = "validation" if zlib.crc32(raw["prompt"].encode()) % 100 < HELD_OUT_PERCENT else "train"
            for stage, row in rows_by_stage(raw).items():
                lines.setdefault(Path("data", stage, f"{split}.jsonl"), []).append(json.dumps(row) + "\n")
    for path, some in lines.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(some))


if __name__ == "__main__":
    main()
