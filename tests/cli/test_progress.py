import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest

from pawl.cli.progress import ProgressPrinter
from pawl.cli.step_table import StepTable
from pawl.components.core.handles import PrivateNote, StepFinished, WarningNote
from pawl.components.core.work_meter import FOLDER_NAME, Meter
from pawl.pipelines.launch.notebook_progress import NotebookProgress

TRAIN = {"reward": 0.625, "rewards/correct": 0.125, "rewards/format": 0.5, "mean_gen_tokens_per_sample": 14.25}
TRAIN |= {"truncation_rate": 0.14, "entropy": 1.82, "kl_penalty": 0.0012, "grad_norm": 2.51}
SHOWN = ["0.625", "correct", "0.125", "format", "0.500", "14.2", "14%", "1.820", "0.0012", "2.510"]


def step(number, values=TRAIN, total=200):
    metrics = {f"train/{name}": x for name, x in values.items()} | {"timing/train/total_step_time": 1.5}
    return StepFinished(number, total, metrics)


def test_a_pipe_gets_one_plain_line_for_a_step(capsys):
    printer = ProgressPrinter()
    printer.open(0, 200, has_kl=True)
    printer(step(1))
    printer(step(2, {"loss": None, "grad_norm": 3.0, "accuracy": 0.75}))
    printer.close()
    assert capsys.readouterr().out.splitlines() == [
        "step   1/200  reward 0.625  correct 0.125  format 0.500  length 14.2  truncated 14%  entropy 1.820  KL 0.0012"
        "  grad norm 2.510  1.5 s  0:04:58 left",
        "step   2/200  loss nan  accuracy 0.750  grad norm 3.000  1.5 s  0:04:57 left",
    ]


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.parametrize("more", [0, 7])
def test_the_table_fits_the_terminal_and_loses_no_figure(width, more):
    values = TRAIN | {f"rewards/rule\x1b_{n}": 7 + n / 10 for n in range(more)}
    lines = [line for line, _ in StepTable().lines(step(1, values), True, width)]
    assert max(map(len, lines)) <= width and all(line.isprintable() for line in lines)
    assert all(text in " ".join(lines).split() for text in [*SHOWN, *(f"7.{n}00" for n in range(more))])
    assert len(lines[0]) == len(lines[1])


SCRIPT = """
import pathlib, sys
from pawl.cli.progress import ProgressPrinter
from pawl.components.core.display import Activity
from pawl.components.core.work_meter import SAMPLED, Meter
printer, folder = ProgressPrinter(), pathlib.Path(sys.argv[1])
Meter.report_to(folder)
SAMPLED.set(23, 64)
printer.activity = Activity("sampling", folder, [SAMPLED])
printer.open(3, 20, True)
printer._terminal._live.refresh()
print("[/bold] from a reward", end="", flush=True)
printer.close()
"""


def test_a_terminal_gets_bars_which_a_print_clears_first(tmp_path):
    (tmp_path / FOLDER_NAME).mkdir()
    (screen, terminal), drawn = pty.openpty(), b""
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    variables |= {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, tmp_path], stdout=terminal, env=variables) as child:
        os.close(terminal)
        with contextlib.suppress(OSError):  # The terminal's other end has closed.
            while chunk := os.read(screen, 4096):
                drawn += chunk
    os.close(screen)
    assert child.returncode == 0 and b"step 3/20" in drawn and b"23/64 sampled" in drawn
    assert re.search(rb"\x1b\[2K\[/bold\] from a reward\r\n", drawn)


def test_meters_add_up_over_workers_and_write_nothing_unwatched(tmp_path, monkeypatch):
    monkeypatch.setattr(Meter, "_prefix", None)
    Meter.report_to(tmp_path)
    Meter("graded").begin(5)
    assert not list(tmp_path.iterdir())
    (tmp_path / FOLDER_NAME).mkdir()
    Meter("graded").begin(5)
    Meter.report_to(tmp_path)
    assert list(Meter("graded").counting(["ab", "c"])) == ["ab", "c"]
    assert Meter("graded").read(tmp_path) == (3, 8)


def test_a_notebook_gets_text_as_text_no_secret_and_a_bounded_table(monkeypatch):
    notebook = NotebookProgress()
    monkeypatch.setattr(notebook, "_draw", lambda: None)
    notebook(PrivateNote("address", "secret link"))
    notebook(WarningNote("<script>alert(1)</script>"))
    for number in range(1, 1001):
        notebook(step(number, TRAIN | {"rewards/<b>": 1.0}, total=1000))
    notebook.end("Finished")
    html, text = notebook.bundle().values()
    assert "<script>" not in html and "<b>" not in html and "&lt;script&gt;" in html and "secret" not in html + text
    steps = re.findall(r"<tr><td[^>]*>(\d+)<", html)
    assert len(steps) <= 12 and (steps[0], steps[-1]) == ("1", "1000")
    assert "Finished at step 1000/1000" in text and all(shown in text for shown in SHOWN)
