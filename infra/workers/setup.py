"""What every worker is told at its start."""

from dataclasses import dataclass
from pathlib import Path

from pawl.components.algorithm_inputs import AlgorithmInputs
from pawl.components.errors import PawlError
from pawl.components.models.files import ModelInfo
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.run_directory import RunDirectory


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
    launch_id: str = ""  # New for each start, so that ranks do not meet those of an earlier one.
    engine_gpus: tuple[str, ...] = ()  # Of all replicas in turn, if each has several.

    def run_directory(self) -> RunDirectory:
        if not self.directory.is_dir():
            raise PawlError(f"A worker cannot see {self.directory}. On a cluster it must be on shared storage.")
        return RunDirectory(self.directory)
