"""A run's `curriculum/` folder, with the pass rates of each step's groups. Its keys are a stored format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl.components.core import files
from pawl.components.core.handles import Metrics
from pawl.components.errors import DamagedError, InputError

RowPosition = tuple[int, int]  # The index of a dataset in the mixture, and of a row among its usable ones.


@dataclass(frozen=True)
class StepPassRates:
    rows: str  # The identity of the training rows, within which the positions count.
    pass_rates: Sequence[tuple[RowPosition, float]]
    metrics: Metrics


class PassRateLog:
    """One file for each step. It outlasts the journal and the rollouts, and a step that is done again replaces it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"{files.step_name(step)}.json"

    def files_through(self, step: int) -> list[Path]:
        return [path for number in range(1, step + 1) if (path := self.path(number)).exists()]

    def find_errors(self) -> Iterator[str]:
        for path in sorted(self.folder.glob("step-*.json")):
            try:
                files.read_record(path)
            except DamagedError as error:
                yield str(error)

    def write(self, step: int, record: StepPassRates) -> None:
        rates = [[*position, rate] for position, rate in record.pass_rates]
        files.write_record(self.path(step), {"rows": record.rows, "pass_rates": rates, "metrics": record.metrics})

    def read(self, step: int) -> StepPassRates:
        try:
            stored = files.read_record(self.path(step))
        except DamagedError:
            stored = None
        if stored is None:
            problem = f"{self.path(step)} is missing or damaged, and the curriculum needs it"
            raise InputError(problem, hint="Restore it, or fork the run with rollout.curriculum=null.")
        rates = [((part, position), rate) for part, position, rate in stored["pass_rates"]]
        return StepPassRates(stored["rows"], rates, stored["metrics"])
