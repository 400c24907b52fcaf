"""The command line. Nothing heavy is imported until it has been parsed, so that `--help` answers at once."""

import argparse
import os
import sys
from collections.abc import Sequence

from pawl.components.errors import InputError, PawlError, RunStoppedError

_RECIPE_HELP = "a YAML file, or a shipped recipe: quickstart, gsm8k"
_EXIT_STATUSES = "exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and can continue"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pawl", description="Post-train language models.", epilog=_EXIT_STATUSES)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", epilog=_EXIT_STATUSES)

    train = command("train", "start a run, or continue it")
    check = command("check", "validate a recipe and its data, taking no resources")
    score = command("score", "grade rows that hold a completion, printing a line for each")
    status = command("status", "show where a run stands")
    command("ui", "serve the web pages that show your runs, until interrupted")

    for taker in (train, check, score):
        taker.add_argument("recipe", metavar="RECIPE", help=_RECIPE_HELP)
        if taker is score:
            taker.add_argument("file", metavar="FILE", help='JSONL rows, each with a "completion"')
        taker.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=20")
    train.add_argument("--run-dir", metavar="DIR", help="where the run keeps everything (default: runs/RECIPE)")
    check.add_argument("--recipe-only", action="store_true", help="open no model and no data")
    status.add_argument("run_dir", metavar="DIR", help="a run directory")
    for taker in (check, status):
        taker.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse leaves over the overrides that follow an option.
    if rest:
        if "overrides" not in arguments or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    try:
        from pawl.cli.commands import COMMANDS

        COMMANDS[arguments.command](arguments)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (PawlError, OSError) as error:
        print(f"pawl: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 75 if isinstance(error, RunStoppedError) else 1
    except KeyboardInterrupt:
        return 75
    return 0
