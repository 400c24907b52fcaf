"""Workers draw and tokenise their own share of a step's rows, so the driver's work does not grow with the batch."""

from collections import Counter
from collections.abc import Sequence

from pawl.components.algorithm import build_algorithm
from pawl.components.data.dataset import Dataset
from pawl.components.models.files import load_tokenizer
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.trainer import TrainerWorker


class OfflineTrainerWorker(TrainerWorker):
    """Of an algorithm that has no engines to do this."""

    def __init__(self, rank: int, size: int, setup: WorkerSetup, rows: Dataset) -> None:
        super().__init__(rank, size, setup)
        rows.renderer.tokenizer = load_tokenizer(setup.model.tokenizer_files, setup.recipe.model)
        self._rows, self._own_rows = rows, slice(rank, None, size)

    def load_rows(self, entry: str, draws: Sequence[int]) -> Counter[str]:
        """Returns counts, to be summed over the ranks."""
        prepare, counts = build_algorithm(self._recipe).prepare, Counter[str]()
        for example in self._rows.examples(draws[self._own_rows], self._recipe.shuffle_seed):
            group = prepare(example, self._setup.model.pad_token_id)
            self._journal.write_group(entry, group)
            counts["total_tokens"] += sum(len(sample.token_ids) for sample in group.samples)
            counts["global_valid_toks"] += sum(sample.num_trained for sample in group.samples)
        return counts
