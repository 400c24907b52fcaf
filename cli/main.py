"""The command line. Nothing heavy is imported until it has been parsed, so that `--help` answers at once."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pawl.cli.launch_parsers import add_kubernetes, add_slurm
from pawl.components.errors import InputError, PawlError, RunStoppedError
from pawl.components.handles import STAGES

_SHIPPED = sorted(path.stem for path in Path(__file__).parents[1].glob("pipelines/recipes/*.yaml"))
_RECIPE_HELP = f"a YAML file of Pawl's or NeMo RL's, or a shipped recipe: {', '.join(_SHIPPED)}"
_RUN_DIR_HELP = "where the run keeps everything (default: runs/RECIPE); {hash} stands for a hash of its inputs"
_EXIT_STATUSES = "exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and can continue"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pawl", description="Post-train language models.", epilog=_EXIT_STATUSES)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_EXIT_STATUSES
        )

    train = command("train", "start a run, or continue it")
    check = command("check", "validate a recipe and its data, taking no resources")
    score = command("score", "grade rows that hold a completion, printing a line for each")
    status = command("status", "show where a run stands")
    command("ui", "serve the web pages that show your runs, until interrupted")
    evaluate = command("eval", "score a model, a run or a checkpoint on held-out rows")
    export = command("export", "write a checkpoint in the standard model format, with a model card")
    fork = command("fork", "train a new run that branches off another")
    verify = command("verify", "check a run's files against their hashes, and repeat one of its steps")
    serve = command("serve", "serve recipes as deployments to start, retry and schedule, until interrupted")
    init = command("init", "make a project with a recipe, a reward and a pipeline for `dvc repro`")
    node = command("node", "make this machine a node of a cluster, until interrupted")
    roles = node.add_subparsers(dest="role", required=True, metavar="ROLE")
    head = roles.add_parser("head", help="start a cluster")
    join = roles.add_parser("join", help="join a cluster")
    engine = command("engine", "manage the environments of vllm and sglang")
    actions = engine.add_subparsers(dest="action", required=True, metavar="ACTION")
    install = actions.add_parser("install", help="make a Python environment that holds an engine")
    add_kubernetes(command("k8s", "launch and manage runs on Kubernetes"), _RECIPE_HELP)
    add_slurm(command("slurm", "launch a run on Slurm"), _RECIPE_HELP)
    importing = command("import", "write a NeMo RL recipe as a short one of Pawl's")
    recipes = command("recipes", "list the shipped recipes, what each needs, and whether it has been run")
    doctor = command("doctor", "report on hardware, back ends and services, and how to mend what is wrong")
    projection = command("projection", "make and inspect the matrices for distilling across tokenizers")
    ways = projection.add_subparsers(dest="action", required=True, metavar="ACTION")
    build = ways.add_parser("build", help="make the matrix from a student's tokens to a teacher's")
    show = ways.add_parser("show", help="report a matrix's coverage and some of its rows")

    for taker in (train, check, score):
        taker.add_argument("recipe", metavar="RECIPE", help=_RECIPE_HELP)
    evaluate.add_argument("source", metavar="SOURCE", help="a recipe, a run directory, a checkpoint or a model")
    export.add_argument("source", metavar="SOURCE", help="a run directory, or one of its checkpoints")
    export.add_argument("output", metavar="OUTPUT", help="a new folder")
    score.add_argument("file", metavar="FILE", help='JSONL rows, each with a "completion"')
    for taker in (status, fork, verify):
        taker.add_argument("directory", metavar="DIR", help="a run directory")
    importing.add_argument("file", metavar="FILE", help="one of NeMo RL's YAML files")
    for taker in (train, check, score, evaluate, export, fork, verify, importing):
        taker.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=20")
    train.add_argument("--run-dir", metavar="DIR", help=_RUN_DIR_HELP)
    train.add_argument("--output", metavar="DIR", help="a new folder to copy the final model to")
    depth = check.add_mutually_exclusive_group()
    depth.add_argument("--recipe-only", action="store_true", help="open no model and no data")
    depth.add_argument("--layout-only", action="store_true", help="size the stated devices from the model's config")
    evaluate.add_argument("--model", help="a folder, Hub id, run or checkpoint, in place of SOURCE's own")
    evaluate.add_argument("--against", metavar="MODEL", help="a second one to compare with; `base` is the recipe's")
    evaluate.add_argument("--data", metavar="ROWS", help="a file or Hub id, in place of the recipe's held-out rows")
    evaluate.add_argument("-k", type=int, help="samples for each row, for pass@k and the majority vote")
    evaluate.add_argument("--output", metavar="FILE", help="also write the figures here, as JSON")
    evaluate.add_argument("--samples", metavar="FILE", help="write a JSON line for each sample here")
    export.add_argument("--step", metavar="N", type=int, help="the checkpoint's step (default: the newest)")
    fork.add_argument("--at-step", metavar="N", type=int, help="the last step that the fork shares")
    fork.add_argument("--from-stage", choices=STAGES, help="do the next step again from here, even if it is valid")
    fork.add_argument("--run-dir", metavar="DIR", help="the fork's directory (default: beside its parent)")
    replay = verify.add_mutually_exclusive_group()
    replay.add_argument("--step", metavar="N", type=int, help="the step to repeat (default: the newest checkpoint's)")
    replay.add_argument("--no-replay", action="store_true", help="check the hashes only")
    serve.add_argument("overrides", metavar="RECIPE", nargs="+", help=f"{_RECIPE_HELP}; key=value applies to all")
    serve.add_argument("--cron", help="when to look for new data and retrain, in UTC, such as '0 2 * * *'")
    serve.add_argument("--infra", metavar="FILE", help="also serve deployments that launch on Kubernetes")
    importing.add_argument("--output", metavar="FILE", help="a new file (default: print it)")
    importing.add_argument("--recipe-only", action="store_true", help="do not look at the model's config")
    init.add_argument("directory", metavar="DIR", nargs="?", default=".", help="default: the current folder")
    init.add_argument("--template", choices=("grpo", "xtoken"), default="grpo", help="xtoken distils across tokenizers")
    head.add_argument("--port", type=int, default=6379, help="where other nodes join (default: 6379)")
    join.add_argument("head", metavar="HEAD", help="the head's HOST or HOST:PORT")
    for taker in (head, join):
        taker.add_argument("--address", metavar="IP", required=True, help="where other nodes reach this machine")
        taker.add_argument("--cpus", metavar="N", type=int, help="cores to offer (default: all)")
        taker.add_argument("--gpus", metavar="N", type=int, help="GPUs to offer (default: all)")
    install.add_argument("engine", choices=("vllm", "sglang"))
    install.add_argument("--cpu", action="store_true", help="for trying it without a GPU; slow")
    install.add_argument("--path", metavar="DIR", help="a new folder (default: engines/ENGINE in Pawl's home)")
    for side in ("student", "teacher"):
        build.add_argument(side, metavar=side.upper(), help="a folder or Hub id; only its tokenizer is read")
        show.add_argument(f"--{side}", metavar="MODEL", help="where its tokenizer is (default: the name in the file)")
    build.add_argument("--output", metavar="FILE", default="projection.safetensors", help="default: %(default)s")
    build.add_argument("--top-k", metavar="K", type=int, default=4, help="entries in a row (default: %(default)s)")
    show.add_argument("file", metavar="FILE", help="from `pawl projection build`, or NeMo RL's .pt")
    show.add_argument("texts", metavar="TEXT", nargs="*", default=[], help="show the rows of its tokens")
    for taker in (build, show):
        taker.add_argument("--trust-remote-code", action="store_true", help="run code that comes with a tokenizer")
    for taker in (check, status, verify, evaluate, build, show, recipes, doctor):
        taker.add_argument("--json", action="store_true", help="print JSON")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse leaves over the overrides that follow an option.
    if rest:
        if "overrides" not in arguments or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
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
