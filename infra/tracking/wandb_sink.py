"""The Weights & Biases sink: recipe, metrics, histograms and rollouts. Recipe keys override W&B's variables."""

import os
from typing import Any

import numpy as np
import wandb

from pawl.components.config.logging import LONGEST_WANDB_PROJECT, NOT_IN_A_WANDB_PROJECT
from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.tracking.base import RunStatus, StepReport


class WandbSink:
    name = "W&B"

    def __init__(self, recipe: Recipe, directory: RunDirectory) -> None:
        self._recipe = recipe
        self._directory = directory

    def open(self) -> None:
        logging = self._recipe.logging
        default_project = NOT_IN_A_WANDB_PROJECT.sub("-", logging.experiment)[:LONGEST_WANDB_PROJECT]
        self._run = wandb.init(
            project=logging.wandb_project or os.environ.get("WANDB_PROJECT") or default_project,
            name=logging.wandb_name or os.environ.get("WANDB_NAME") or self._directory.path.name,
            entity=logging.wandb_entity,
            group=logging.wandb_group,
            job_type=logging.wandb_job_type,
            tags=logging.wandb_tags or None,
            notes=logging.wandb_notes,
            mode=logging.wandb_mode,
            id=self._directory.read_lineage().run_id,
            dir=self._directory.path,
            config=as_mapping(self._recipe),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )

    def log(self, report: StepReport) -> None:
        values: dict[str, Any] = dict(report.metrics)
        for name, histogram in report.histograms.items():
            bins = np.array(histogram.counts), np.array(histogram.edges)
            values[f"histograms/{name}"] = wandb.Histogram(np_histogram=bins)
        if report.examples:
            table = report.table()
            values["rollouts"] = wandb.Table(list(table), [list(row) for row in zip(*table.values(), strict=True)])
        self._run.log(values, step=report.step, commit=True)

    def close(self, outcome: RunStatus) -> None:
        self._run.finish(exit_code=int(outcome != "FINISHED"))
