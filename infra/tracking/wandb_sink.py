"""Weights & Biases: the recipe, metrics, histograms and rollouts. Its own variables choose the account and mode."""

from typing import Any

import numpy as np
import wandb

from pawl.components.recipe.keys import as_mapping
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.tracking.base import Outcome, StepReport


class WandbSink:
    name = "W&B"

    def __init__(self, recipe: Recipe, directory: RunDirectory) -> None:
        self._recipe = recipe
        self._directory = directory

    def open(self) -> None:
        self._run = wandb.init(
            project=self._recipe.logging.experiment,
            name=self._directory.path.name,
            id=self._directory.lineage()["run_id"],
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

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome != "FINISHED"))
