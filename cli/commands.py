"""The commands that train, look at results and set things up on this machine."""

import json
import signal
from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from pawl import pipelines
from pawl.cli.app import RESULTS, SETUP, TRAINING, command, group
from pawl.cli.output import ProgressPrinter, as_asked_for, print_note, print_report, table_lines, until_interrupted
from pawl.cli.parameters import RECIPE_HELP, Json, Overrides, RecipeName, argument, flag, option
from pawl.cli.reports import check_lines, evaluation_report, print_result, projection_lines, status_lines, verify_lines
from pawl.components.core.handles import STAGES, Stage
from pawl.components.errors import PawlError

RunDir = Annotated[str, argument("DIR", "A run directory.")]
TrustRemoteCode = Annotated[bool, flag("--trust-remote-code", "Run code that comes with a tokenizer.")]
_STAGE_HELP = f"Redo the next step from this stage, even if its results are still valid: {', '.join(STAGES)}."
_TOKENIZER_HELP = "A folder or Hub id. Only its tokenizer is read."
_TokenizerLocation = Annotated[str | None, option("MODEL", "Where this tokenizer is.", "the name in the file")]

engine = group("engine", "Manage the environments of inference engines such as vLLM and SGLang.", SETUP)
projection = group("projection", "Build and inspect matrices for distilling across tokenizers.", SETUP)


@command("pawl train quickstart train.steps=40 --run-dir runs/first", TRAINING)
def train(
    recipe: RecipeName,
    overrides: Overrides,
    run_dir: Annotated[
        str | None, option("DIR", "The run directory. {hash} stands for a hash of the run's inputs.", "runs/RECIPE")
    ] = None,
    output: Annotated[str | None, option("DIR", "A new folder to copy the final model to.")] = None,
) -> None:
    """Start a run, or continue it."""
    print_result(pipelines.train(recipe, *overrides, run_dir=run_dir, output=output, listener=ProgressPrinter()))


@command("pawl check recipe.yaml model.max_length=2048", TRAINING)
def check(
    context: Context,
    recipe: RecipeName,
    overrides: Overrides,
    recipe_only: Annotated[bool, flag("--recipe-only", "Open no model and no data.")] = False,
    layout_only: Annotated[bool, flag("--layout-only", "Estimate memory from the model's config alone.")] = False,
    as_json: Json = False,
) -> None:
    """Validate a recipe and its data without starting a run."""
    if recipe_only and layout_only:
        context.fail("--recipe-only and --layout-only cannot be used together.")
    result = pipelines.check(recipe, *overrides, recipe_only=recipe_only, layout_only=layout_only)
    is_doubtful = any(trial["error"] for trial in result.get("rewards", ()))
    verdict = "has sound settings and rows, but its reward gave no grade: see above" if is_doubtful else "is valid"
    print_report(result, as_json, lambda: [*check_lines(result), f"{recipe} {verdict}."])


@command("pawl score recipe.yaml completions.jsonl", TRAINING)
def score(
    recipe: RecipeName,
    file: Annotated[str, argument("FILE", 'JSONL rows, each with a "completion".')],
    overrides: Overrides,
) -> None:
    """Grade existing completions with a recipe's reward."""
    from pawl.pipelines.commands.score import scored_rows

    for row in scored_rows(recipe, file, overrides):
        print(json.dumps(row), flush=True)


@command("pawl fork runs/first --at-step 20 train.optimizer.lr=3e-6", TRAINING)
def fork(
    directory: RunDir,
    overrides: Overrides,
    at_step: Annotated[int | None, option("N", "The last shared step. Omit it to list the choices.")] = None,
    from_stage: Annotated[Stage | None, option("STAGE", _STAGE_HELP)] = None,
    run_dir: Annotated[str | None, option("DIR", "The fork's run directory.", "beside its parent")] = None,
) -> None:
    """Train a new run that branches off another."""
    run = pipelines.fork(
        directory, *overrides, at_step=at_step, from_stage=from_stage, run_dir=run_dir, listener=ProgressPrinter()
    )
    print_result(run)


@command("pawl serve recipe.yaml --cron '0 2 * * *'", TRAINING)
def serve(
    words: Annotated[list[str], argument("RECIPE", f"{RECIPE_HELP} A key=value override applies to every recipe.")],
    cron: Annotated[str | None, option("CRON", "When to look for new data and retrain, in UTC.")] = None,
    infra: Annotated[str | None, option("FILE", "Also serve deployments that launch on Kubernetes.")] = None,
) -> None:
    """Serve recipes as Prefect deployments to start, retry and schedule."""
    overrides = [word for word in words if "=" in word and not Path(word).is_file()]
    recipes = [word for word in words if word not in overrides]
    with until_interrupted():
        pipelines.serve(*recipes, overrides=overrides, cron=cron, infra=infra, listener=ProgressPrinter())


@command("pawl status runs/first", RESULTS)
def status(directory: RunDir, as_json: Json = False) -> None:
    """Show a run's state, progress and checkpoints."""
    run = pipelines.status(directory)
    print_report(run, as_json, lambda: status_lines(run))


@command("pawl ui", RESULTS)
def ui() -> None:
    """Serve the Prefect and MLflow web pages that show your runs."""
    print("Starting the servers...", flush=True)
    with until_interrupted(), pipelines.ui() as addresses:
        print(*map(as_asked_for, addresses.notes), "Press Ctrl-C to stop.", sep="\n", flush=True)
        while True:
            signal.pause()


@command("pawl eval runs/first --against base -k 8", RESULTS, name="eval")
def evaluate(
    source: Annotated[str, argument("SOURCE", "A recipe, run directory, checkpoint or model.")],
    overrides: Overrides,
    model: Annotated[str | None, option("MODEL", "A folder, Hub id, run or checkpoint.", "SOURCE's model")] = None,
    against: Annotated[str | None, option("MODEL", "A model to compare with. `base` is the recipe's.")] = None,
    data: Annotated[str | None, option("ROWS", "A file or Hub id.", "the recipe's held-out rows")] = None,
    k: Annotated[int | None, Option("-k", metavar="N", help="Samples per row, for pass@k and majority vote.")] = None,
    output: Annotated[str | None, option("FILE", "Also write the metrics here, as JSON.")] = None,
    samples: Annotated[str | None, option("FILE", "Write a JSON line for each sample here.")] = None,
    as_json: Json = False,
) -> None:
    """Score a model, a run or a checkpoint on held-out rows."""
    metrics = pipelines.evaluate(
        source, *overrides, model=model, against=against, data=data, k=k, output=output, samples=samples
    )
    print_report(metrics, as_json, lambda: [evaluation_report(metrics, [model or source, *filter(None, [against])])])


@command("pawl export runs/first my-model --step 10", RESULTS)
def export(
    source: Annotated[str, argument("SOURCE", "A run directory, or one of its checkpoints.")],
    output: Annotated[str, argument("OUTPUT", "A new folder.")],
    overrides: Overrides,
    step: Annotated[int | None, option("N", "The checkpoint's step.", "the newest")] = None,
    adapter_only: Annotated[bool, flag("--adapter-only", "Write only the LoRA adapters, in peft's format.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model, with a model card."""
    result = pipelines.export(source, output, *overrides, step=step, adapter_only=adapter_only)
    print(f"Wrote step {result['step']} to {result['model']}")


@command("pawl verify runs/first --step 10", RESULTS)
def verify(
    context: Context,
    directory: RunDir,
    overrides: Overrides,
    step: Annotated[int | None, option("N", "The step to replay.", "that of the newest checkpoint")] = None,
    no_replay: Annotated[bool, flag("--no-replay", "Check the hashes only.")] = False,
    as_json: Json = False,
) -> None:
    """Check a run's files against their hashes, and replay one step."""
    if step is not None and no_replay:
        context.fail("--step and --no-replay cannot be used together.")
    result = pipelines.verify(directory, *overrides, step=step, replay=not no_replay, listener=print_note)
    print_report(result, as_json, lambda: verify_lines(result))
    if result["faults"]:
        raise PawlError("\n  ".join([f"{directory} does not verify:", *result["faults"]]))


@command("pawl init my-project", SETUP)
def init(
    directory: Annotated[str, argument("DIR", "The project's folder.")] = ".",
    template: Annotated[Literal["grpo", "xtoken"], Option(help="xtoken distils across tokenizers.")] = "grpo",
) -> None:
    """Create a project with a recipe, a reward and a DVC pipeline."""
    print(f"Made {', '.join(pipelines.init(directory, template))} in {Path(directory).absolute()}.")
    print("Run `dvc repro` there for a trained and evaluated model. Then put your own rows in data/raw.jsonl.")


@command("pawl recipes", SETUP)
def recipes(as_json: Json = False) -> None:
    """List the shipped recipes, their hardware, and how each has been run."""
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


@command("pawl projection build distilbert/distilgpt2 Qwen/Qwen3-8B", parent=projection)
def build(
    student: Annotated[str, argument("STUDENT", _TOKENIZER_HELP)],
    teacher: Annotated[str, argument("TEACHER", _TOKENIZER_HELP)],
    output: Annotated[str, option("FILE", "The file to write.")] = "projection.safetensors",
    top_k: Annotated[int, option("K", "The most teacher tokens for one student token.")] = 4,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Build the matrix that maps a student's tokens to a teacher's."""
    result = pipelines.build_projection(student, teacher, output, top_k, trust_remote_code)
    print_report(result, as_json, lambda: projection_lines(result))


@command("pawl projection show projection.safetensors ' 2019'", parent=projection)
def show(
    file: Annotated[str, argument("FILE", "A file from `pawl projection build`, or NeMo RL's .pt file.")],
    texts: Annotated[list[str] | None, argument("TEXT", "Show the rows of this text's tokens.")] = None,
    student: _TokenizerLocation = None,
    teacher: _TokenizerLocation = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Show a matrix's coverage and some of its rows."""
    result = pipelines.show_projection(
        file, *texts or (), student=student, teacher=teacher, trust_remote_code=trust_remote_code
    )
    print_report(result, as_json, lambda: projection_lines(result))
