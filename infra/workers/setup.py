"""The settings that every worker is started with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pawl.components.config.schema import Recipe
from pawl.components.core.callables import WithCallables, sources_in
from pawl.components.data.dataset import Dataset
from pawl.components.errors import PawlError
from pawl.components.models.files import ModelInfo, load_tokenizer
from pawl.components.runs.algorithm_inputs import AlgorithmInputs
from pawl.components.storage.run_directory import RunDirectory

# The work for which a worker keeps tensors on its device. Unless it both trains and samples, only "none" is special.
Turn = Literal["train", "sample", "both", "none"]


@dataclass(frozen=True)
class WorkerSetup:
    recipe: Recipe
    model: ModelInfo
    algorithm: AlgorithmInputs
    reward_code: str | None
    episode_code: str | None
    directory: Path
    on_gpu: bool
    threads: int
    single_node: bool
    launch_id: str = ""  # New for each start of a pool, so that its ranks never join those of an earlier start.
    engine_gpus: tuple[str, ...] = ()  # The GPU ids of all replicas in order, if each has several GPUs.

    def __getstate__(self) -> WithCallables:
        """Send along the callables that the recipe names, and those that trained the steps which a fork inherited."""
        inherited = RunDirectory(self.directory).read_lineage().inherited_recipes
        return WithCallables(vars(self), sources_in(self.recipe, inherited))

    def run_directory(self) -> RunDirectory:
        if not self.directory.is_dir():
            raise PawlError(f"A worker cannot see {self.directory}. On a cluster it must be on shared storage.")
        return RunDirectory(self.directory)

    def attach_tokenizer(self, rows: Dataset) -> Any:
        """Load the tokenizer into a dataset, which is sent to workers without one, and return the tokenizer."""
        rows.renderer.tokenizer = load_tokenizer(self.model.tokenizer_files, self.recipe.model)
        return rows.renderer.tokenizer
