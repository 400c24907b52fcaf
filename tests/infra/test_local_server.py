import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

from pawl.components.errors import PawlError
from pawl.infra.local_server import Launch, LocalServer
from tests.runs import descendants, eventually, is_alive


def file_server(folder):
    def launch(port):
        return Launch([sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(port)], {})

    return LocalServer("file", Path(folder), 0, "/", launch)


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
    script = "import sys; from tests.infra.test_local_server import file_server\n"
    script += "with file_server(sys.argv[1]) as s: s.wait_until_ready(); print(s.url, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], **pipes) as user:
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
    broken = LocalServer("broken", tmp_path, 0, "/", lambda port: Launch([sys.executable, "-c", "exit('why')"], {}))
    with broken, pytest.raises(PawlError, match=r"server\.log"):
        broken.wait_until_ready()
    assert "why" in (tmp_path / "server.log").read_text()
