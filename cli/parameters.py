"""Shorthands for declaring arguments and options, and the parameters that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_SHIPPED = sorted(path.stem for path in Path(__file__).parents[1].glob("pipelines/recipes/*.yaml"))
RECIPE_HELP = f"A YAML file in Pawl's or NeMo RL's format, or a shipped recipe: {', '.join(_SHIPPED)}."


def argument(metavar: str, help: str, **settings: Any) -> Any:
    return Argument(metavar=metavar, help=help, **settings)


def option(metavar: str, help: str, default: str | None = None) -> Any:
    """Declare an option that takes a value. `default` describes what happens without the option."""
    return Option(metavar=metavar, help=f"{help} Default: {default}." if default else help)


def flag(name: str, help: str) -> Any:
    """Declare a boolean option. Naming it stops Typer from adding a `--no-` form."""
    return Option(name, metavar="", help=help)


def overrides_argument(help: str) -> Any:
    return argument("key=value", help, default_factory=list, show_default=False)


RecipeName = Annotated[str, argument("RECIPE", RECIPE_HELP)]
Overrides = Annotated[list[str], overrides_argument("Overrides of recipe keys, such as train.steps=20.")]
Json = Annotated[bool, flag("--json", "Print JSON.")]
RunDir = Annotated[str, argument("DIR", "A run directory.")]
