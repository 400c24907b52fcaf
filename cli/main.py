"""The entry point of the `pawl` command, which turns errors into messages and exit statuses."""

import os
import sys
from collections.abc import Sequence

import typer

from pawl.cli import commands  # noqa: F401 (importing the package registers the commands)
from pawl.cli.app import app
from pawl.components.errors import InputError, PawlError, RunStoppedError
from pawl.components.secrets import masked


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    # Calling `app()` would exit with 130 on Ctrl-C, and install a traceback printer that can show local variables.
    command = typer.main.get_command(app)
    try:
        with command.make_context("pawl", list(sys.argv[1:] if argv is None else argv)) as context:
            command.invoke(context)
    except typer.Exit as finished:  # After --help or --version.
        return finished.exit_code
    except typer.TyperException as error:
        if message := error.format_message():  # A bare `pawl` has printed its help, and has no message.
            path = failed.command_path if (failed := getattr(error, "ctx", None)) else "pawl"
            print(f"pawl: {masked(message)}\nSee `{path} --help`.", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe. The flush at exit must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (PawlError, OSError) as error:
        print(f"pawl: {masked(str(error))}", file=sys.stderr)
        if isinstance(error, InputError):
            return 2
        return 75 if isinstance(error, RunStoppedError) else 1
    except KeyboardInterrupt:
        return 75
    return 0
