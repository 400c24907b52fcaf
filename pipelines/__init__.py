"""What users launch. Each function is the `pawl` command of the same name.

Heavy libraries are imported inside the functions, once telemetry is off and the input has been checked.
"""

from pawl.pipelines.catalogue import list_recipes
from pawl.pipelines.checking import check
from pawl.pipelines.diagnosing import doctor
from pawl.pipelines.evaluating import evaluate
from pawl.pipelines.exporting import export
from pawl.pipelines.forking import fork, rerun
from pawl.pipelines.importing import import_recipe
from pawl.pipelines.initialising import init
from pawl.pipelines.inspecting import status, ui
from pawl.pipelines.installing import install_engine
from pawl.pipelines.nodes import node
from pawl.pipelines.projecting import build_projection, show_projection
from pawl.pipelines.scoring import score
from pawl.pipelines.serving import serve
from pawl.pipelines.training import train
from pawl.pipelines.verifying import verify

__all__ = [
    "build_projection",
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
    "rerun",
    "score",
    "serve",
    "show_projection",
    "status",
    "train",
    "ui",
    "verify",
]
