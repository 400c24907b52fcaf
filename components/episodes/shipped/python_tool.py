"""A tool that runs the model's Python in the sandbox."""

from pawl.components.episodes.shipped.python_call import run_for_model
from pawl.components.sandbox.program import require_isolation

# Checked on import, so that a run is refused before training whether its recipe or the user's class names the tool.
require_isolation("use the tool python_unisolated")


def python(code: str) -> str:
    """Run a Python program and return what it prints. Nothing is kept between calls.

    Args:
        code: The program.
    """
    return run_for_model(code, isolated=True)
