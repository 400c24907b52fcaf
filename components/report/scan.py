"""One pass over a run's stored samples, which keeps a few numbers for each and none of the text."""

import json
import re
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pawl.components.records import Row
from pawl.components.report.messages import message_parts
from pawl.components.report.passing import BY_REWARD, PassRule

_TOKEN_IDS = re.compile(rb'"prompt_length": \d+, "token_ids": \[')
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_SAMPLE = np.dtype([(name, "i4") for name in ("group", "length", "is_judged", "passes", "is_cut")])
_GROUP = np.dtype([(name, "i8") for name in ("prompt", "step", "offset", "has_error", "matches")])


@dataclass(frozen=True)
class Scan:
    """All the samples of `rollouts/` or of `validation/`, as arrays in the order of their lines."""

    files: Mapping[int, Path]  # The files that were read, by step.
    samples: np.ndarray  # With the fields of `_SAMPLE`.
    rewards: np.ndarray  # For each sample. It is NaN for one that was not graded.
    groups: np.ndarray  # With the fields of `_GROUP`. `prompt` is a hash of what identifies the row.
    by_content: bool  # Whether that is the row's content, which the first release did not record, or its number.
    deciding: frozenset[str]  # The components by which samples were judged.
    has_other_rewards: bool  # Whether any sample was judged by a whole reward that was neither 0 nor 1.
    damaged_lines: int

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of a value over the samples of each group."""
        return np.bincount(self.samples["group"], values, len(self.groups))

    def rows(self, group: int) -> Iterator[Row]:
        """Yield a group's lines. There are none if a running run has since pruned or replaced the file."""
        entry, first = self.groups[group], None
        try:
            with self.files[int(entry["step"])].open("rb") as lines:
                lines.seek(entry["offset"])
                for line in lines:
                    try:
                        row = json.loads(line)
                        found = row["group_id"], _prompt_key(row, self.by_content)
                    except _DAMAGE:
                        continue
                    first = first or (found[0], entry["prompt"])
                    if found != first:
                        return
                    yield row
        except FileNotFoundError:
            return


def scan(files: Mapping[int, Path], rule: PassRule, match: str | None = None) -> Scan:
    """Read every line of these files. A group `matches` if `match` is None or occurs in its text, in any case."""
    samples, rewards, groups, wanted = array("i"), array("d"), array("q"), match and match.casefold()
    read, deciding, damaged, count = {}, set(), 0, 0
    by_content = has_other_rewards = False
    for step, path in files.items():
        current = None
        for offset, line in _lines(path):
            read[step] = path
            try:
                row, length = _without_token_ids(line)
                by_content = by_content if count else "row_hash" in row  # A run's oldest lines decide for all.
                key, reward = (row["group_id"], _prompt_key(row, by_content)), rule.reward_of(row)
                passes, component = rule.judge(row, step)
                outcome = passes is not None, bool(passes), row["finish_reason"] == "length"
                numbers = array("i", (count - (key == current), length, *outcome))
                has_error = bool(row["error"])
                matches = not wanted or any(wanted in text.casefold() for text in _texts(row))
            except _DAMAGE:
                damaged += 1
                continue
            if key != current:
                groups.extend((key[1], step, offset, 0, 0))
                current, count = key, count + 1
            groups[-2] |= has_error
            groups[-1] |= matches
            samples.extend(numbers)
            rewards.append(np.nan if reward is None else reward)
            if component:
                deciding.add(component)
            elif component == BY_REWARD and reward not in (0, 1):
                has_other_rewards = True
    arrays = np.frombuffer(samples, _SAMPLE), np.frombuffer(rewards), np.frombuffer(groups, _GROUP)
    return Scan(read, *arrays, by_content, frozenset(deciding), has_other_rewards, damaged)


def trained_spans(row: Row, tokens: int) -> list[list[int]]:
    """Return the start and end of each span of sampled tokens, in a sequence of this many `tokens`."""
    return list(row.get("trained_spans", [[row["prompt_length"], tokens]]))


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its offset. A running run may have pruned the file since it was listed."""
    try:
        with path.open("rb") as lines:
            offset = 0
            for line in lines:
                yield offset, line
                offset += len(line)
    except FileNotFoundError:
        return


def _without_token_ids(line: bytes) -> tuple[Row, int]:
    """Return a line's record and its number of sampled tokens. Counting the ids is far quicker than parsing them."""
    row, tokens = None, 0
    if found := _TOKEN_IDS.search(line):
        start, end = found.end(), line.find(b"]", found.end())
        row, tokens = json.loads((line[:start] + line[end:]).decode()), line.count(b",", start, end) + (end > start)
    if row is None or row["token_ids"]:  # The keys are in another order, or those found belong to a nested value.
        row = json.loads(line)
        tokens = len(row["token_ids"])
    return row, sum(end - start for start, end in trained_spans(row, tokens))


def _prompt_key(row: Row, by_content: bool) -> int:
    """Identify a line's prompt. A number alone would not do, since a fork may have other data under the same ones."""
    return hash((row["source"], row["row_hash"]) if by_content else (row["source"], row["row"], row["prompt"]))


def _texts(row: Row) -> Iterator[str]:
    yield from (row["prompt"], row["completion"], row["error"] or "")
    for message in row.get("messages", ()):
        yield from (text for _, text in message_parts(message))
