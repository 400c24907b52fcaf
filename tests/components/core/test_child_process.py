"""A child that hangs, crashes or loses its parent leaves no process behind."""

import importlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pawl.components.core.child_process import CHILD_MODULES, TRIES, ChildProcess, load_in_child
from pawl.components.errors import InputError

# It evaluates each message. `helper()` starts a process that ignores hang-ups, and returns its id.
CHILD = """
import os, subprocess, sys, time
from multiprocessing.connection import Connection
def helper():
    return subprocess.Popen(["sh", "-c", "trap '' HUP; exec sleep 600"]).pid
connection = Connection(int(sys.argv[1]))
while True:
    connection.send(eval(connection.recv()))
"""


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    (tmp_path / "evaluator.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.fixture
def child():
    child = ChildProcess("evaluator")
    yield child
    child.close()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(*pids):
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_closing_leaves_no_process_and_no_descriptor(capfd):
    descriptors, child = psutil.Process().num_fds(), ChildProcess("evaluator")
    helper = child.call("print('chatter', flush=True) or helper()", 60)
    child.close()
    assert_gone(child.pid, helper)
    assert psutil.Process().num_fds() <= descriptors
    assert capfd.readouterr() == ("", "chatter\n")
    with pytest.raises(ChildProcessError):
        child.call("1", 60)


@pytest.mark.parametrize(
    ("message", "seconds", "error", "text"),
    [("10**10**10", 0.2, TimeoutError, r"0\.2 s"), ("os._exit(3)", 60, ChildProcessError, "status 3")],
)
def test_a_hang_or_a_crash_is_an_error_that_ends_the_whole_group(child, message, seconds, error, text):
    helper = child.call("helper()", 60)
    with pytest.raises(error, match=text):
        child.call(message, seconds)
    assert_gone(child.pid, helper)


def test_sending_to_a_stopped_child_times_out(child):
    child.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        child.call(bytes(2**24), 0.1)


def test_an_interrupted_call_kills_the_child(child, monkeypatch):
    monkeypatch.setattr(child.connection, "poll", lambda seconds: sys.exit())
    with pytest.raises(SystemExit):
        child.call("1", 60)
    assert child.returncode == -signal.SIGKILL


def test_what_a_reaped_child_started_is_still_killed(child):
    helper = child.call("helper()", 60)
    child.kill()
    child.wait()
    child.close()
    assert_gone(helper)


def test_a_stopped_group_dies_with_its_parent():
    code = (
        "from pawl.components.core.child_process import ChildProcess; child = ChildProcess('evaluator');"
        "print(child.pid, child.call('helper()', 60), flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child, helper = map(int, parent.stdout.readline().split())
        os.killpg(child, signal.SIGSTOP)
        parent.kill()
    assert_gone(child, helper)


def test_loading_is_tried_again_after_a_death_but_not_after_a_refusal(tmp_path):
    before, tries = set(psutil.Process().children()), tmp_path / "tries"
    count = f"print(end='.', file=open('{tries}', 'a'), flush=True)"
    for result, message, expected in (("os._exit(1)", "died while loading", TRIES), ("'no good'", "no good", 1)):
        tries.write_text("")
        with pytest.raises(InputError, match=message):
            load_in_child("evaluator", f"{count} or {result}")
        assert len(tries.read_text()) == expected
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("name", CHILD_MODULES.values())
def test_each_named_module_exists(name):
    assert importlib.import_module(name).serve
