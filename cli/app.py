"""The Typer application, and the helpers that register commands with it."""

from collections.abc import Callable
from importlib import metadata
from itertools import pairwise
from typing import Annotated, Any

from typer import Context, Exit, Typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from pawl.cli.parameters import flag

# The panels of `pawl --help`.
TRAINING, RESULTS, SETUP, CLUSTERS = "Train", "Look at results", "Set up", "Run on a cluster"

_EXIT_STATUSES = "Exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and can continue."


class _PlainHelpFlag:
    """A mixin that gives `--help` a default. Without one, Typer imports pydantic to convert the absent value."""

    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.default, option.metavar = False, ""
        return option


class _Group(_PlainHelpFlag, TyperGroup):
    pass


class _Command(_PlainHelpFlag, TyperCommand):
    """A command that refuses an option in place of a value. Typer would submit a job for `--name --dry-run`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {name for x in self.params if isinstance(x, TyperOption) and not x.is_flag for name in x.opts}
        for name, value in pairwise(args[: args.index("--")] if "--" in args else args):
            if name in valued and (value in (*valued, "-h") or (value.startswith("--") and " " not in value)):
                ctx.fail(f"Option {name!r} requires an argument. If that is {value}, write {name}={value}.")
        # Typer would read the value in `-k=8` as "=8".
        return super().parse_args(ctx, [x[:2] + x[3:] if x[:2] in valued and x[2:3] == "=" else x for x in args])


app = Typer(
    cls=_Group,
    help="Post-train language models.",
    epilog=f"Example: pawl train quickstart\n\n{_EXIT_STATUSES}",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def command(example: str, panel: str | None = None, parent: Typer = app, name: str | None = None) -> Callable[..., Any]:
    """Return a decorator that registers a function as a command. The function's docstring becomes the help text."""
    epilog = f"Example: {example}\n\n{_EXIT_STATUSES}"
    return parent.command(name, cls=_Command, epilog=epilog, rich_help_panel=panel)


def group(name: str, help: str, panel: str | None = None, parent: Typer = app) -> Typer:
    """Register a command that has subcommands, such as `pawl k8s`."""
    parent.add_typer(child := Typer(cls=_Group), name=name, help=help, rich_help_panel=panel, no_args_is_help=True)
    return child


@app.callback(invoke_without_command=True)
def _root(context: Context, version: Annotated[bool, flag("--version", "Print Pawl's version.")] = False) -> None:
    """Handle the options that come before a command."""
    if version:
        print(f"pawl {metadata.version('pawl-rl')}")
        raise Exit
    if context.invoked_subcommand is None:
        context.fail("Missing command.")
