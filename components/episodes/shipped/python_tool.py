"""Python for the model, in the sandbox."""

from pawl.components.environments.sandbox import require_isolation
from pawl.components.episodes.shipped.python_call import run_for_model

# On import, so that it is refused before training, whether a recipe names it or the user's own class uses it.
require_isolation("use the tool python_unisolated")


def python(code: str) -> str:
    """Run a Python program and return what it prints. Nothing is kept between calls.

    Args:
        code: The program.
    """
    return run_for_model(code, isolated=True)
