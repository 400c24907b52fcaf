"""Where a link that signs in is printed."""

import os
import pty
import subprocess
import sys

import pytest

SCRIPT = """
from pawl.cli.output import as_asked_for, for_output
from pawl.components.core.handles import PrivateNote
note = PrivateNote("address", "link")
print(for_output(note), as_asked_for(note))
"""


def print_to(output):
    return subprocess.run([sys.executable, "-c", SCRIPT], stdout=output, check=True, text=True).stdout


def test_a_terminal_gets_every_link():
    screen, terminal = pty.openpty()
    print_to(terminal)
    assert os.read(screen, 100).split() == [b"link", b"link"]
    os.close(screen)
    os.close(terminal)


def test_a_pipe_gets_only_a_link_that_was_asked_for():
    assert print_to(subprocess.PIPE) == "address link\n"


@pytest.mark.parametrize(("mode", "expected"), [(0o644, "address address\n"), (0o600, "address link\n")])
def test_a_log_that_others_can_read_gets_none(tmp_path, mode, expected):
    with (tmp_path / "log").open("w") as log:
        os.fchmod(log.fileno(), mode)
        print_to(log)
    assert (tmp_path / "log").read_text() == expected
