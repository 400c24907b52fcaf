import os
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

from pawl.components.core import files, locks
from pawl.components.errors import InputError, PawlError
from pawl.infra.services.local_server import LocalServer
from pawl.infra.services.supervisor import USERS_LOCK
from tests.runs import descendants, eventually, is_alive

FILE_SERVER = """
import http.server as h, sys
h.HTTPServer.allow_reuse_port = True
h.HTTPServer((sys.argv[1], int(sys.argv[2])), h.SimpleHTTPRequestHandler).serve_forever()
"""


def file_server(folder, port=0):
    def launch(port):
        return ([sys.executable, "-c", FILE_SERVER, "127.0.0.1", str(port)], dict(os.environ))

    return LocalServer("file", Path(folder), port, "/", launch)


def answers(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True


def test_users_share_one_server_and_the_last_to_leave_stops_it(tmp_path):
    first = file_server(tmp_path).__enter__()
    with file_server(tmp_path) as second:
        second.wait_until_ready()
        first.__exit__()
        assert first.url == second.url
        assert answers(second.url)
    assert not answers(second.url)


def test_a_server_does_not_outlive_a_killed_user(tmp_path):
    script = "import sys; from tests.infra.services.test_local_server import file_server\n"
    script += "with file_server(sys.argv[1]) as s: s.wait_until_ready(); print(s.url, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[3], **pipes) as user:
        url = user.stdout.readline().strip()
        assert answers(url)
        user.kill()
    eventually(lambda: not answers(url))


@pytest.mark.parametrize("victim", ["supervisor", "server"])
def test_a_killed_server_comes_back_at_the_same_address(tmp_path, victim):
    with file_server(tmp_path) as server:
        server.wait_until_ready()
        before = descendants(psutil.Process(), f"127.0.0.1 {server.url.rpartition(':')[2]}")
        before[victim == "server"].kill()
        eventually(lambda: not any(map(is_alive, before)))
        server.wait_until_ready()
    assert not answers(server.url)


def test_a_server_that_fails_to_start_points_to_its_log(tmp_path):
    broken = LocalServer(
        "broken", tmp_path, 0, "/", lambda port: ([sys.executable, "-c", "exit('why')"], dict(os.environ))
    )
    with broken, pytest.raises(PawlError, match=r"server\.log"):
        broken.wait_until_ready()
    assert "why" in (tmp_path / "server.log").read_text()


def test_users_share_the_secrets_and_only_the_credential_outlasts_the_server(tmp_path):
    with file_server(tmp_path) as first, file_server(tmp_path) as second:
        assert (first.credential, first.sign_in_link) == (second.credential, second.sign_in_link)
        first.wait_until_ready()
        token = first.sign_in_link.partition("#")[2]
        assert not descendants(psutil.Process(), token) + descendants(psutil.Process(), first.credential)
    with file_server(tmp_path) as later:
        assert later.credential == first.credential
        assert token not in later.sign_in_link


def test_a_port_that_is_taken_is_left_alone_even_by_another_home(tmp_path):
    (tmp_path / "other").mkdir()
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as foreign:
        port = foreign.getsockname()[1]
        with file_server(tmp_path, port) as server:
            assert not server.url.endswith(f":{port}")
    with file_server(tmp_path, port) as first, file_server(tmp_path / "other", port) as second:
        assert first.url == f"http://127.0.0.1:{port}" != second.url


def test_the_port_stays_held_while_the_server_is_down(tmp_path):
    def absent():
        return LocalServer("absent", tmp_path, 0, "/", lambda port: (["true"], {}))

    starter = absent().__enter__()
    with absent() as joiner:
        starter.__exit__()
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", int(joiner.url.rpartition(":")[2])))


@pytest.mark.parametrize(
    ("secrets", "reason"), [({}, "earlier release"), ({"credential": "a", "token": "b"}, "another program")]
)
def test_an_open_or_foreign_server_is_not_joined(tmp_path, secrets, reason):
    with socket.create_server(("127.0.0.1", 0)) as other, locks.lock(tmp_path / USERS_LOCK, shared=True):
        files.write_record(tmp_path / "server.json", {"port": other.getsockname()[1], "supervisor": None} | secrets)
        with pytest.raises(InputError, match=reason):
            file_server(tmp_path).__enter__()
