"""Runs the code of one call of a Python tool, and describes the result for the model."""

import ast
import warnings

from pawl.components.sandbox.program import MAX_THREADS, Limits, run_program

_SECONDS = 10
_SHOWN_CHARACTERS = 2000
_EXCEEDED = {
    "time": f"it ran for more than {_SECONDS} seconds",
    "output": "it wrote too much",
    "threads": f"it started more than {MAX_THREADS} threads",
}


def run_for_model(code: str, isolated: bool) -> str:
    result = run_program(_showing_last_value(code), Limits(seconds=_SECONDS, output_mb=1, isolated=isolated))
    parts = [_shortened(text.rstrip()) for text in (result.stdout, result.stderr) if text.strip()]
    if result.exceeded:
        parts.append(f"The program was stopped: {_EXCEEDED[result.exceeded]}.")
    elif result.status and not result.stderr:
        parts.append(f"The program ended with status {result.status}.")
    return "\n".join(parts) or "The program printed nothing."


def _showing_last_value(code: str) -> str:
    """Make the code print its last expression, as models expect of a notebook. Line numbers do not change."""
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
