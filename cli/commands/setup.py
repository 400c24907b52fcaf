"""The commands that set up a project or this machine."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from pawl import pipelines
from pawl.cli.app import SETUP, command, group
from pawl.cli.output import print_report, table_lines
from pawl.cli.parameters import Json, Overrides, argument, flag, option
from pawl.cli.progress import ProgressPrinter
from pawl.components.errors import PawlError

_TEMPLATE_HELP = "pipeline runs SFT, DPO and GRPO in turn, and xtoken distils across tokenizers."
engine = group("engine", "Manage the environments of inference engines such as vLLM and SGLang.", SETUP)


@command("pawl init my-project", SETUP)
def init(
    directory: Annotated[str, argument("DIR", "The project's folder.")] = ".",
    template: Annotated[Literal["grpo", "pipeline", "xtoken"], Option(help=_TEMPLATE_HELP)] = "grpo",
) -> None:
    """Create a project with a recipe, a reward and a DVC pipeline."""
    print(f"Made {', '.join(pipelines.init(directory, template))} in {Path(directory).absolute()}.")
    print("Run `dvc repro` there for a trained and evaluated model. Then put your own rows in data/raw.jsonl.")


@command("pawl recipes", SETUP)
def recipes(as_json: Json = False) -> None:
    """List the shipped recipes and pipelines, their hardware, and how each has been run."""
    found = pipelines.list_recipes()
    print_report(found, as_json, lambda: table_lines(found, ("name", "algorithm", "model", "hardware", "run")))


@command("pawl import grpo_math_1B.yaml --output recipe.yaml", SETUP, name="import")
def import_recipe(
    file: Annotated[str, argument("FILE", "A NeMo RL recipe.")],
    overrides: Overrides,
    output: Annotated[str | None, option("FILE", "A new file to write.", "standard output")] = None,
    recipe_only: Annotated[bool, flag("--recipe-only", "Do not read the model's config.")] = False,
) -> None:
    """Convert a NeMo RL recipe to a short Pawl recipe."""
    text = pipelines.import_recipe(file, *overrides, output=output, recipe_only=recipe_only)
    print(f"Wrote {output}.\n" if output else text, end="")


@command("pawl doctor", SETUP)
def doctor(as_json: Json = False) -> None:
    """Check hardware, back ends and services, and say how to fix problems."""
    findings = pipelines.doctor()
    rows = [finding | {"fix": finding["mend"]} for finding in findings]
    print_report(findings, as_json, lambda: table_lines(rows, ("name", "state", "detail", "fix")))
    if problems := [finding["name"] for finding in findings if finding["state"] == "problem"]:
        raise PawlError(f"There is a problem with {', '.join(problems)}.")


@command("pawl engine install vllm", parent=engine)
def install(
    name: Annotated[str, argument("ENGINE", "The engine, such as vllm or sglang.")],
    cpu: Annotated[bool, flag("--cpu", "Install a slow build, to try the engine without a GPU.")] = False,
    path: Annotated[str | None, option("DIR", "A new folder.", "engines/ENGINE in Pawl's home")] = None,
) -> None:
    """Create a Python environment that holds an engine."""
    python = pipelines.install_engine(name, cpu=cpu, path=path, listener=ProgressPrinter())
    where = f" rollout.engine.python={python}" if path else ""
    print(f"Installed. Select it with rollout.engine.type={name}{where}")
