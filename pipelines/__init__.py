"""What users launch. Each function is the `pawl` command of the same name.

Heavy libraries are imported inside the functions, once telemetry is off and the input has been checked.
"""

from pawl.pipelines.checking import check
from pawl.pipelines.inspecting import status, ui
from pawl.pipelines.scoring import score
from pawl.pipelines.training import train

__all__ = ["check", "score", "status", "train", "ui"]
