"""The recipe's `logging` section, which configures MLflow, TensorBoard and Weights & Biases."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pawl.components.config.section import Section, key

NOT_IN_A_WANDB_PROJECT = re.compile(r"[/\\#?%:]")
LONGEST_WANDB_PROJECT = 128


@dataclass(frozen=True, kw_only=True)
class LoggingSettings(Section):
    experiment: str = key("pawl", "The MLflow experiment.", min_length=1)
    sample_rollouts: int = key(8, "Rollouts per step in the trackers' table. 0 switches it off.", ge=0)
    keep_rollouts: int | None = key(None, "How many of the newest files in `rollouts/` to keep. Unset: all.", ge=1)
    register: bool = key(True, "Enter the final model in MLflow's model registry.")
    model_name: str | None = key(None, "The registered name. Unset: the run directory's.", min_length=1)
    mlflow_tracking_uri: str | None = key(
        None, "MLflow's server or database. Unset: `MLFLOW_TRACKING_URI`, or local.", if_absent=None
    )
    mlflow_run_name: str | None = key(None, "The run's name in MLflow. Unset: the directory's.", if_absent=None)
    mlflow_artifact_location: str | None = key(None, "Where a new experiment stores its artifacts.", if_absent=None)
    tensorboard: bool = key(False, "Also write TensorBoard events into the run directory.")
    wandb: bool = key(False, "Also log to Weights & Biases.")
    wandb_project: str | None = key(None, "The project. Unset: `WANDB_PROJECT` or `experiment`.", if_absent=None)
    wandb_entity: str | None = key(None, "The user or team. Unset: `WANDB_ENTITY`.", if_absent=None)
    wandb_name: str | None = key(None, "The run's name. Unset: `WANDB_NAME`, or the directory's.", if_absent=None)
    wandb_group: str | None = key(None, "The group of runs. Unset: `WANDB_RUN_GROUP`.", if_absent=None)
    wandb_job_type: str | None = key(None, "The kind of run. Unset: `WANDB_JOB_TYPE`.", if_absent=None)
    wandb_tags: tuple[str, ...] = key((), "The run's tags. Unset: `WANDB_TAGS`.", if_absent=())
    wandb_notes: str | None = key(None, "The run's description. Unset: `WANDB_NOTES`.", if_absent=None)
    wandb_mode: Literal["online", "offline", "disabled"] | None = key(
        None, "Whether W&B uploads. Unset: `WANDB_MODE`.", if_absent=None
    )


def logging_problems(settings: LoggingSettings) -> Iterator[str]:
    """Yield a message for each setting that a tracker would refuse, or that must not be stored with the run."""
    if settings.model_name and re.search("[/:]", settings.model_name):
        yield "logging.model_name may not hold / or :"
    project = settings.wandb_project or ""
    if settings.wandb and (NOT_IN_A_WANDB_PROJECT.search(project) or len(project) > LONGEST_WANDB_PROJECT):
        yield f"logging.wandb_project may not hold / \\ # ? % or :, nor more than {LONGEST_WANDB_PROJECT} characters"
    if not all(1 <= len(tag) <= 64 for tag in settings.wandb_tags):
        yield "logging.wandb_tags must each have 1 to 64 characters"
    for name in ("mlflow_tracking_uri", "mlflow_artifact_location"):
        if re.search(r"://[^/]*:[^/]*@|[?&]password=", getattr(settings, name) or ""):
            yield (
                f"logging.{name} holds a password, which would be stored with the run. "
                "Give it in the environment, as MLFLOW_TRACKING_PASSWORD or within MLFLOW_TRACKING_URI"
            )
