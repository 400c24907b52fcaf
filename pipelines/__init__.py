"""Pawl's Python API. Each function does what the `pawl` command of the same name does.

A function's module is imported on first use, so that `pawl --help` is quick. The functions in turn import heavy
libraries only once telemetry is off and the input has been checked.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# A function is in the module of `commands` that has its name, except for these.
_MODULE_OF = {"rerun": "fork", "build_projection": "projection", "show_projection": "projection"}

__all__ = [
    "build_projection",
    "chat",
    "check",
    "doctor",
    "evaluate",
    "export",
    "fork",
    "import_recipe",
    "init",
    "install_engine",
    "list_recipes",
    "node",
    "pipeline",
    "report",
    "rerun",
    "rollouts",
    "score",
    "serve",
    "show_projection",
    "status",
    "sweep",
    "train",
    "ui",
    "verify",
]

if TYPE_CHECKING:
    from pawl.pipelines import kubernetes, slurm  # noqa: F401
    from pawl.pipelines.commands.chat import chat
    from pawl.pipelines.commands.check import check
    from pawl.pipelines.commands.doctor import doctor
    from pawl.pipelines.commands.evaluate import evaluate
    from pawl.pipelines.commands.export import export
    from pawl.pipelines.commands.fork import fork, rerun
    from pawl.pipelines.commands.import_recipe import import_recipe
    from pawl.pipelines.commands.init import init
    from pawl.pipelines.commands.install_engine import install_engine
    from pawl.pipelines.commands.list_recipes import list_recipes
    from pawl.pipelines.commands.node import node
    from pawl.pipelines.commands.pipeline import pipeline
    from pawl.pipelines.commands.projection import build_projection, show_projection
    from pawl.pipelines.commands.report import report
    from pawl.pipelines.commands.rollouts import rollouts
    from pawl.pipelines.commands.score import score
    from pawl.pipelines.commands.serve import serve
    from pawl.pipelines.commands.status import status
    from pawl.pipelines.commands.sweep import sweep
    from pawl.pipelines.commands.train import train
    from pawl.pipelines.commands.ui import ui
    from pawl.pipelines.commands.verify import verify
else:

    def __getattr__(name: str) -> object:
        if name in ("kubernetes", "slurm"):
            return import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.commands.{_MODULE_OF.get(name, name)}"), name)
