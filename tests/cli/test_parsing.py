"""The commands, flags, defaults and exit statuses that scripts rely on, and the help."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from unittest.mock import Mock

import pytest

from pawl import pipelines
from pawl.cli.main import main
from pawl.cli.output import field_lines, table_lines
from pawl.components.errors import InputError, PawlError, RunStoppedError
from tests.cli.parsing import leaf_commands, parse

# Nothing released may be taken away. A word is NAME:TYPE=DEFAULT, and "!" marks a required option. An argument may
# be optional (?), or repeat (* and +). The names of the engines are checked by `install_engine`.
PINNED = {
    "train": "RECIPE key=value* --run-dir:str --output:str",
    "check": "RECIPE key=value* --recipe-only --layout-only --json",
    "pipeline": "FILE key=value* --run-dir:str --stage:str --results:str",
    "sweep": "RECIPE key=value* --run-dir:str --halve-at:int --metric:str --goal:max|min",
    "score": "RECIPE FILE? key=value* --steps:str --held-out --summary --json",
    "status": "DIR...+ --json",
    "rollouts": "RUN key=value* --steps:str --held-out --tokens",
    "report": "RUN+ --output:str=report.html --solved:str --match:str",
    "chat": "SOURCE key=value* --against:str --system:str --temperature:float --max-new-tokens:int --serve --port:int",
    "ui": "",
    "eval": "SOURCE key=value* --model:str --against:str --data:str -k:int --output:str --samples:str --show:int "
    "--json",
    "export": "SOURCE OUTPUT key=value* --step:int --adapter-only --precision:str=float32 --push-to-hub:str --public",
    "fork": "DIR key=value* --at-step:int --from-stage:load|generate|score|select|logprob|advantage|pack|train "
    "--run-dir:str",
    "verify": "DIR key=value* --step:int --no-replay --json",
    "serve": "RECIPE+ --cron:str --infra:str",
    "init": "DIR?=. --template:grpo|pipeline|xtoken=grpo",
    "node head": "--address:str! --port:int=6379 --cpus:int --gpus:int",
    "node join": "HEAD --address:str! --cpus:int --gpus:int",
    "engine install": "ENGINE --cpu --path:str",
    "k8s check": "RECIPE key=value* --infra:str=infra.yaml --name:str",
    "k8s run": "RECIPE key=value* --infra:str=infra.yaml --name:str --dry-run --replace --wait",
    "k8s status": "NAME? key=value* --infra:str=infra.yaml --json",
    "k8s logs": "NAME key=value* --infra:str=infra.yaml --role:str=driver --follow",
    "k8s stop": "NAME key=value* --infra:str=infra.yaml",
    "k8s cluster up": "RECIPE key=value* --infra:str=infra.yaml --dry-run",
    "k8s cluster down": "key=value* --infra:str=infra.yaml",
    "slurm run": "RECIPE key=value* --run-dir:str --time:str --save-seconds:int --max-requeues:int --partition:str "
    "--account:str --container:str --runtime:pyxis|apptainer --mount:list --python:str --interface:str --sbatch:list "
    "--dry-run",
    "import": "FILE key=value* --output:str --recipe-only",
    "recipes": "--json",
    "doctor": "--json",
    "projection build": "STUDENT TEACHER --output:str=projection.safetensors --top-k:int=4 --trust-remote-code --json",
    "projection show": "FILE TEXT* --student:str --teacher:str --trust-remote-code --json",
}
TOKEN = "hf_" + "t0ken" * 6


def described(parameter):
    default = f"={parameter.default}" if parameter.default and not callable(parameter.default) else ""
    if parameter.param_type_name == "argument":
        one, many = ("", "+") if parameter.required else ("?", "*")
        return parameter.metavar + (one if parameter.nargs == 1 else many) + default
    name = "/".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return name + default
    kind = "list" if parameter.multiple else "|".join(parameter.type_descriptor.choices or [parameter.bare_type()])
    return f"{name}:{kind}{default}{'!' if parameter.required else ''}"


def test_the_commands_and_flags_are_the_pinned_ones():
    assert {name: " ".join(map(described, x.params)) for name, x in leaf_commands().items()} == PINNED


@pytest.mark.parametrize("name", PINNED)
def test_a_command_s_help_has_an_example_that_parses(name, capsys):
    assert main([*name.split(), "-h"]) == 0
    (example,) = (x.partition("Example: pawl ")[2] for x in capsys.readouterr().out.splitlines() if "Example:" in x)
    assert example.startswith(name) and parse(shlex.split(example))


def test_help_and_version_import_nothing_heavy():
    script = "import sys; from pawl.cli.main import main; main(['--help']); main(['train', '-h']); main(['--version'])"
    printed = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"], text=True).splitlines()
    assert printed[-2] == f"pawl {version('pawl-rl')}"
    assert {"numpy", "torch", "pydantic", "prefect", "ray", "mlflow", "transformers"}.isdisjoint(printed[-1].split())


def test_a_run_is_launched_while_the_driver_can_still_fork():
    script = (
        "import pawl.pipelines.commands.train as module; from pawl.cli.main import main\n"
        "from pawl.infra.driver.fork_server import can_be_copied\n"
        "module.launch = lambda *_, **__: exit(0 if can_be_copied() else 9)\n"
        "main(['train', 'quickstart']); exit(8)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    "line", ["r a=1 b=2 --run-dir d --output o", "--output=o r a=1 --run-dir d b=2", "r --run-dir d --output o a=1 b=2"]
)
def test_overrides_may_come_before_between_or_after_options(line):
    assert parse(["train", *line.split()]).params == {
        "recipe": "r",
        "overrides": ["a=1", "b=2"],
        "run_dir": "d",
        "output": "o",
    }


def test_the_forms_of_values_that_the_release_took_still_parse():
    assert parse(["eval", "r", "-k=8"]).params["k"] == 8
    assert parse(["slurm", "run", "r", "--sbatch", "--comment=a b"]).params["sbatch"] == ["--comment=a b"]


def test_text_reaches_a_command_unchanged():
    words = [os.fsdecode(b"caf\xe9.yaml"), " a=[/b] ", "~x.y", "+z=*"]
    parameters = parse(["train", *words]).params
    assert [parameters["recipe"], *parameters["overrides"]] == words


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "'train'"),
        ("train", "RECIPE"),
        ("train r --run-dri d", "--run-dir"),
        ("ui [/b]", "[/b]"),
        ("export a b --step many", "--step"),
        (f"ui {TOKEN}XXXX", "***"),
        ("check quickstart --recipe-only --layout-only", "together"),
        ("verify a --step 0 --no-replay", "together"),
        ("k8s run quickstart --name --dry-run", "requires an argument"),
        ("eval r --model -k 3", "requires an argument"),
        ("node head", "--address"),
        ("engine install other", "vllm"),
    ],
)
def test_a_usage_error_exits_2(line, message, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert not out and message in err


@pytest.mark.parametrize("line", ["", "k8s", "k8s cluster"])
def test_a_missing_command_exits_2_and_lists_the_commands(line, capsys):
    assert main(line.split()) == 2
    assert "Usage: pawl" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "status"),
    [(InputError("x"), 2), (PawlError("x"), 1), (OSError("x"), 1), (RunStoppedError("x"), 75), (KeyboardInterrupt, 75)],
)
def test_an_error_decides_the_exit_status(error, status, monkeypatch):
    monkeypatch.setattr("pawl.pipelines.commands.list_recipes.shipped_recipes", Mock(side_effect=error))
    assert main(["recipes"]) == status


def test_an_unexpected_error_keeps_python_s_traceback_which_has_no_local_variables(monkeypatch):
    monkeypatch.setattr("pawl.pipelines.commands.list_recipes.shipped_recipes", Mock(side_effect=EOFError))
    hook = sys.excepthook
    with pytest.raises(EOFError):
        main(["recipes"])
    assert sys.excepthook is hook


def test_slurm_s_options_reach_the_job(capsys):
    line = "slurm run grpo-8b-8gpu --container=c --mount /a --mount /b --sbatch=--qos=high --max-requeues 0 --dry-run"
    assert main(line.split()) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("/a:/a,/b:/b", " --qos=high ", "--time=4:00:00", "-lt 0 ]"))


def test_k8s_status_takes_overrides_without_a_name(monkeypatch, capsys):
    monkeypatch.setattr(pipelines.kubernetes, "status", status := Mock(return_value=[]))
    assert main(["k8s", "status", "infra.a=1", "infra.b=2"]) == 0 and "No jobs" in capsys.readouterr().out
    status.assert_called_once_with(None, "infra.a=1", "infra.b=2", infra="infra.yaml")


def test_a_table_in_a_pipe_is_plain_and_unwrapped_and_has_no_markup(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    text = "[bold]a[/b] :smile: " + "word " * 100 + "end"
    assert table_lines([{"name": "first", "text": text}, {"name": "b", "text": None}]) == [
        "NAME    TEXT",
        f"first   {text}",
        "b",
    ]
    assert field_lines([("Run", "a"), ("Error", "b\nc"), ("", "d")]) == ["Run:   a", "Error: b", "       c", "       d"]
