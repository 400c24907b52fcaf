"""The script that splits data/raw.jsonl into training and validation rows."""

import json
import zlib
from pathlib import Path

HELD_OUT_PERCENT = 10


def main() -> None:
    splits: dict[str, list[str]] = {"train": [], "validation": []}
    with Path("data/raw.jsonl").open(encoding="utf-8-sig") as lines:
        for row in map(json.loads, filter(str.strip, lines)):
            # The question's hash decides, so that a row stays in the same split as the data grows.
            held_out = zlib.crc32(row["question"].encode()) % 100 < HELD_OUT_PERCENT
            line = json.dumps({"prompt": row["question"], "answer": str(row["answer"])})
            splits["validation" if held_out else "train"].append(line + "\n")
    for name, rows in splits.items():
        Path(f"data/{name}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
