"""The groups that the page's browser holds: all of them if they fit, and otherwise a sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from pawl.components.records import MASKED_BY_ENVIRONMENT, Row
from pawl.components.report.messages import as_text, clipped, turn_of
from pawl.components.report.page import script_json
from pawl.components.report.passing import PassRule
from pawl.components.report.prompts import Prompts
from pawl.components.report.scan import trained_spans
from pawl.components.report.tokens import Speller

MOST_SAMPLES = 256  # Of one group.
_PICKED = 10  # Groups of each notable kind.
_LONGEST_VALUE = 2000


@dataclass(frozen=True)
class GroupReader:
    """A reader of stored groups, which describes them for the page."""

    prompts: Prompts
    rule: PassRule
    speller: Speller | None
    masks_truncated: bool  # Whether the recipe leaves a sample that was cut off out of the loss.

    def choose(self, budget: int) -> dict[str, Any]:
        """Return groups of about `budget` bytes in all. A third may go to notable ones, and the rest is random."""
        candidates = np.flatnonzero(self.prompts.scan.groups["matches"])
        chosen: dict[int, dict[str, Any]] = {}
        size = 0
        at_random = ((int(group), "random") for group in np.random.default_rng(0).permutation(candidates))
        for picks, limit in ((self._notable(), budget // 3), (at_random, budget)):
            for group, reason in picks:
                if size >= limit:
                    break
                if group not in chosen and (described := self._describe(group)):
                    chosen[group] = described | {"reason": reason}
                    size += len(script_json(described).encode())
        return {"candidates": len(candidates), "groups": [chosen[group] for group in sorted(chosen)]}

    def _notable(self) -> Iterator[tuple[int, str]]:
        """Yield groups that a random sample would miss, taking the kinds in turn."""
        scan, prompts = self.prompts.scan, self.prompts
        graded = np.flatnonzero(prompts.graded)
        kinds = {
            "grading error": np.flatnonzero(scan.groups["has_error"])[::-1],
            "never solved": prompts.last_groups()[prompts.unsolved()],
            "highest reward": graded[np.argsort(prompts.reward_sum[graded] / prompts.graded[graded], stable=True)][
                ::-1
            ],
            "longest": np.argsort(scan.by_group(scan.samples["length"]), stable=True)[::-1],
        }
        best = {reason: groups[scan.groups["matches"][groups] > 0][:_PICKED] for reason, groups in kinds.items()}
        for rank in range(_PICKED):
            yield from ((int(groups[rank]), reason) for reason, groups in best.items() if rank < len(groups))

    def _describe(self, group: int) -> dict[str, Any] | None:
        scan = self.prompts.scan
        step, lines = int(scan.groups["step"][group]), scan.rows(group)
        rows = list(islice(lines, MOST_SAMPLES))
        try:
            samples = [self._sample(row, step) for row in rows]
            first = rows[0]
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):  # Pruned meanwhile, or damaged.
            return None
        openings = [sample["spans"][:1] for sample in samples if sample.get("spans")]
        shares_opening = len(openings) == len(samples) and all(x == openings[0] and "given" in x[0] for x in openings)
        for sample in samples if shares_opening else ():
            del sample["spans"][0]
        return {
            "step": step,
            "id": str(first["group_id"]),
            "prompt": int(self.prompts.of_group[group]),
            "source": str(first["source"]),
            "row": str(first["row"]),
            "text": clipped(str(first["prompt"])),
            "images": len(first.get("media", ())),
            "opening": openings[0] if shares_opening else [],
            "samples": samples,
            "omitted": sum(1 for _ in lines),
        }

    def _sample(self, row: Row, step: int) -> dict[str, Any]:
        reward, values = self.rule.reward_of(row), {**row.get("logged", {}), **row["components"]}
        messages = row.get("messages", ())
        sample = {
            "id": str(row["id"]),
            "text": clipped(row["completion"]),
            "reward": reward,
            "passes": self.rule.judge(row, step)[0],
            "advantage": row["advantage"],
            "length": sum(end - start for start, end in trained_spans(row, len(row["token_ids"]))),
            "is_cut": row["finish_reason"] == "length" or None,
            "values": [[name, _value(value)] for name, value in values.items()],
            "error": row["error"] and clipped(row["error"], _LONGEST_VALUE),
            "untrained": self._why_untrained(row),
            "turns": [turn_of(message) for message in messages],
            "given_replies": max(sum(x.get("role") == "assistant" for x in messages) - row.get("turns", 0), 0) or None,
            "tool_errors": row.get("tool_errors"),
            "spans": self.speller and self.speller.spans(row),
        }
        return {name: value for name, value in sample.items() if value not in (None, [])}

    def _why_untrained(self, row: Row) -> str | None:
        """Return why the sample's tokens were not in the loss, or None if they were."""
        if row["advantage"] is None:
            return "only sampled"
        # A line without `row_hash` is from a release that did not record which samples were masked.
        is_masked = row.get("masked") if "row_hash" in row else row["error"] and not row["advantage"]
        if row["reward"] is None or (row["error"] and is_masked):
            return "not graded"
        if self.masks_truncated and row["finish_reason"] == "length":
            return "masked, as it was cut off"
        return "masked" if is_masked or row.get("logged", {}).get(MASKED_BY_ENVIRONMENT) == 1 else None


def _value(value: Any) -> Any:
    return value if isinstance(value, int | float) else clipped(as_text(value), _LONGEST_VALUE)
