"""One replica of the engine."""

from collections.abc import Sequence
from functools import partial

from pawl.components.backends import build_engine
from pawl.components.data.dataset import Dataset
from pawl.components.models.files import load_tokenizer
from pawl.components.records import Prompt
from pawl.components.rollout import RolloutSpec, roll_out
from pawl.infra.memory import if_out_of_memory
from pawl.infra.workers.compute import LOADING_ADVICE, WireBucket, from_wire, prepare_process
from pawl.infra.workers.setup import WorkerSetup


@if_out_of_memory("loading the engine", LOADING_ADVICE)
class EngineWorker:
    def __init__(self, rank: int, size: int, setup: WorkerSetup, rows: Dataset) -> None:
        self._share = slice(rank, None, size)
        self._journal = setup.run_directory().journal
        tokenizer = rows.renderer.tokenizer = load_tokenizer(setup.model.tokenizer_files, setup.recipe.model)
        self._draw = partial(rows.draw, shuffle_seed=setup.recipe.shuffle_seed)
        self._decode = partial(tokenizer.decode, skip_special_tokens=True)
        self._engine = build_engine(setup.recipe, setup.model.files, prepare_process(setup), tokenizer.decode)

    @if_out_of_memory("sampling", "Lower rollout.engine.max_sequences, or in a new run rollout.max_new_tokens.")
    def generate(self, entry: str, prompts: Sequence[Prompt] | range, spec: RolloutSpec) -> None:
        """A range stands for those draws of the training rows."""
        own = self._draw(prompts[self._share]) if isinstance(prompts, range) else prompts[self._share]
        for group in roll_out(self._engine, own, spec, self._decode):
            self._journal.write_group(entry, group)

    @if_out_of_memory("sending weights to the engine", "Lower rollout.engine.weight_bucket_mb.")
    def load_weight_bucket(self, bucket: WireBucket | None) -> bool:
        """Returns False after the last bucket."""
        if bucket is not None:
            self._engine.load_weights(from_wire(bucket))
        return bucket is not None

    def commit_weights(self, version: int) -> None:
        self._engine.commit_weights(version)

    def sleep(self) -> None:
        self._engine.sleep()

    def wake(self) -> None:
        self._engine.wake()
