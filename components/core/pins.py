"""Pins: the Hub commits and the date that a run started with, and uses again whenever it continues.

The pins in force are in the environment, so that graders, episodes and other child processes have them too.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import date

_VARIABLE = "PAWL_PINS"


@dataclass(frozen=True)
class Pins:
    """A set of pins. Anything that is not pinned has its current value, so a new run starts with no pins."""

    commits: Mapping[str, str] = field(default_factory=dict)  # The commits of models and datasets, by `pin_name`.
    date: str | None = None  # What chat templates write for today, in ISO form.
    # The digest of the rows that the run has trained on without a vision tower. It is read from the run's hashes.
    text_only_rows: str | None = field(default=None, compare=False)

    def conflicts_with(self, other: "Pins") -> bool:
        """Return whether inputs that were opened under `other` may differ from those that these pins give."""
        has_other_commit = any(other.commits.get(name, commit) != commit for name, commit in self.commits.items())
        has_other_rows = self.text_only_rows not in (None, other.text_only_rows)
        return has_other_commit or has_other_rows or self.date not in (None, other.date)

    def as_variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}


NO_PINS = Pins()


def pin_name(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"


def current_pins() -> Pins:
    return Pins(**json.loads(os.environ.get(_VARIABLE, "{}")))


@contextmanager
def pinned(pins: Pins) -> Iterator[None]:
    """Apply the pins within the block. Anything they leave out is pinned to the first value that the block sees."""
    before, outer = os.environ.get(_VARIABLE), current_pins()
    commits, day = {**outer.commits, **pins.commits}, pins.date or pinned_date().isoformat()
    os.environ.update(Pins(commits, day, pins.text_only_rows or outer.text_only_rows).as_variables())
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
        if before is not None:
            os.environ[_VARIABLE] = before


def pinned_date() -> date:
    day = current_pins().date
    return date.fromisoformat(day) if day else date.today()


def pinned_revision(name: str, revision: str | None) -> str | None:
    """Return the commit that is pinned for this name and revision, or else the revision."""
    return current_pins().commits.get(pin_name(name, revision), revision)


def pin_commit(name: str, revision: str | None, commit: str) -> None:
    """Record the commit that a name and revision stood for. Outside a `pinned` block this does nothing."""
    if _VARIABLE in os.environ:
        pins = current_pins()
        os.environ.update(replace(pins, commits={**pins.commits, pin_name(name, revision): commit}).as_variables())
