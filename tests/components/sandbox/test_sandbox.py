"""Limits hold with and without bubblewrap. What it hides is shown to be within reach without it."""

import socket

import psutil
import pytest

from pawl.components.errors import InputError
from pawl.components.sandbox.program import (
    Limits,
    Program,
    SandboxError,
    isolation_error,
    require_isolation,
    run_program,
)
from tests.runs import eventually, is_alive


@pytest.fixture(params=[True, False], ids=["isolated", "unisolated"])
def isolated(request):
    if request.param:
        request.getfixturevalue("bubblewrap")
    return request.param


@pytest.fixture
def run(isolated):
    return lambda source, stdin="", **limits: run_program(source, Limits(isolated=isolated, **limits), stdin)


def test_a_program_has_its_streams_a_scratch_folder_and_installed_packages(run):
    source = "import numpy\nopen('note', 'w').write(input())\nprint(open('note').read(), numpy.arange(4).sum())"
    outcome = run(source, stdin="héllo\n", seconds=60)
    assert (outcome.succeeded, outcome.stdout) == (True, "héllo 6\n")
    assert run("import os\nprint('note' in os.listdir())").stdout == "False\n"


def test_an_error_is_shown_with_the_line_of_the_program(run):
    outcome = run("x = 1\nx / 0")
    assert (outcome.status, outcome.exceeded) == (1, None)
    assert outcome.stderr.splitlines()[1:3] == ['  File "program", line 2, in <module>', "    x / 0"]


@pytest.mark.parametrize("source", ["while True: pass", "import time\ntime.sleep(600)"])
def test_time_is_limited(run, source):
    outcome = run(source, seconds=0.2)
    assert (outcome.succeeded, outcome.exceeded) == (False, "time")


def test_memory_is_limited(run):
    assert run("bytes(200 * 2**20)", memory_mb=400).succeeded
    assert "MemoryError" in run("bytes(200 * 2**20)", memory_mb=100).stderr


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_limited_even_if_errors_are_caught(run, stream):
    outcome = run(f"import sys\nwhile True:\n try: sys.{stream}.write('x' * 9999)\n except OSError: pass", output_mb=1)
    assert (outcome.exceeded, len(getattr(outcome, stream))) == ("output", 2**20)


def test_a_file_is_limited(run):
    assert not run("open('big', 'w').write('x' * 2**21)", output_mb=1).succeeded


def test_threads_work_and_are_limited(run):
    source = "import threading as t, time\nt.stack_size(2**16)\n"
    source += "for _ in range({}): t.Thread(target=time.sleep, args=[{}]).start()"
    assert run(source.format(4, 0)).succeeded
    assert run(source.format(100, 600), seconds=60).exceeded == "threads"


def test_variables_are_not_inherited(run, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "secret")
    assert run("import os\nprint(os.environ.get('SOME_KEY'))").stdout == "None\n"


def test_only_isolation_hides_the_network(run, isolated):
    with socket.create_server(("127.0.0.1", 0)) as server:
        outcome = run(f"import socket\nsocket.create_connection({server.getsockname()})")
        server.setblocking(False)
        assert outcome.succeeded != isolated
        if isolated:
            with pytest.raises(BlockingIOError):
                server.accept()


def test_only_isolation_hides_files(run, isolated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "answers").write_text("42")
    assert run(f"print(open({str(tmp_path / 'answers')!r}).read())").stdout == ("" if isolated else "42\n")
    assert run(f"import os\nprint(os.path.exists({__file__!r}))").stdout == f"{not isolated}\n"
    run(f"open({str(tmp_path / 'new')!r}, 'w')")
    assert (tmp_path / "new").exists() != isolated


def test_what_it_sees_of_the_machine_is_read_only(bubblewrap, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "own.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(packages)
    outcome = run_program("import own\nprint(own.VALUE)\nopen(own.__file__, 'w')", Limits())
    assert outcome.stdout == "7\n"
    assert "Read-only file system" in outcome.stderr


def test_the_scratch_folder_is_limited(bubblewrap):
    outcome = run_program("for n in range(100): open(str(n), 'wb').write(bytes(2**20))", Limits())
    assert "No space left" in outcome.stderr


def test_it_cannot_start_a_process_to_get_more_memory(bubblewrap):
    assert "PermissionError" in run_program("import os\nos.fork()", Limits()).stderr


def test_nothing_is_left_running_or_open(isolated):
    me = psutil.Process()
    children, descriptors = set(me.children(recursive=True)), me.num_fds()
    with Program("import time\ntime.sleep(600)", Limits(isolated=isolated)):
        started = set(me.children(recursive=True)) - children
    assert started
    eventually(lambda: not any(map(is_alive, started)), seconds=20)
    assert me.num_fds() <= descriptors


def test_without_bubblewrap_nothing_runs_unasked(no_bubblewrap):
    with pytest.raises(InputError, match=r"bwrap is not on PATH.*instead, opt in"):
        require_isolation("opt in")
    with pytest.raises(SandboxError):
        run_program("", Limits())


def test_a_bubblewrap_that_the_kernel_refuses_is_named(no_bubblewrap, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert "No permissions to create new namespace" in isolation_error()
