"""One call of a Python tool: the code is run, and what came of it is put into words for the model."""

import ast
import warnings

from pawl.components.environments.sandbox import MAX_THREADS, Limits, run_program

_SECONDS = 10
_SHOWN_CHARACTERS = 2000
_EXCEEDED = {
    "time": f"it ran for more than {_SECONDS} seconds",
    "output": "it wrote too much",
    "threads": f"it started more than {MAX_THREADS} threads",
}


def run_for_model(code: str, isolated: bool) -> str:
    outcome = run_program(_showing_last_value(code), Limits(seconds=_SECONDS, output_mb=1, isolated=isolated))
    parts = [_shortened(text.rstrip()) for text in (outcome.stdout, outcome.stderr) if text.strip()]
    if outcome.exceeded:
        parts.append(f"The program was stopped: {_EXCEEDED[outcome.exceeded]}.")
    elif outcome.status and not outcome.stderr:
        parts.append(f"The program ended with status {outcome.status}.")
    return "\n".join(parts) or "The program printed nothing."


def _showing_last_value(code: str) -> str:
    """Models expect a last expression to be shown, as in a notebook. Line numbers stay as they are."""
    try:
        with warnings.catch_warnings(action="ignore"):
            last = ast.parse(code).body[-1]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return code
    is_print = isinstance(last, ast.Expr) and getattr(getattr(last.value, "func", None), "id", "") == "print"
    if not isinstance(last, ast.Expr) or is_print or last.end_lineno is None:
        return code
    lines = code.encode().splitlines(keepends=True)  # Offsets are in bytes.
    start = len(b"".join(lines[: last.lineno - 1])) + last.col_offset
    end = len(b"".join(lines[: last.end_lineno - 1])) + (last.end_col_offset or 0)
    text = b"".join(lines)
    return (text[:start] + b"__import__('sys').displayhook((" + text[start:end] + b"))" + text[end:]).decode()


def _shortened(text: str) -> str:
    half, extra = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return text if extra <= 0 else f"{text[:half]}\n[{extra} characters left out]\n{text[-half:]}"
