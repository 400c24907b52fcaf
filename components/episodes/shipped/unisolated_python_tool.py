"""A tool that runs the model's Python with the user's access to files and the network. Naming it is the opt-in."""

from pawl.components.episodes.shipped.python_call import run_for_model


def python(code: str) -> str:
    """Run a Python program and return what it prints. Nothing is kept between calls.

    Args:
        code: The program.
    """
    return run_for_model(code, isolated=False)
