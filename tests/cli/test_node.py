"""What `pawl node` refuses before it starts anything."""

import socket

import pytest

from pawl.cli.main import main


@pytest.fixture(autouse=True)
def no_token(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("head --address 0.0.0.0", "not an IPv4 address of this machine"),
        ("head --address localhost", "not an IPv4 address of this machine"),
        ("head --address 127.0.0.1 --cpus -1", "cannot be negative"),
        ("head --address 127.0.0.1 --port 70000", "--port: cannot listen"),
        ("head --address 127.0.0.1 --port {taken}", "--port: cannot listen"),
        ("join 127.0.0.1:head --address 127.0.0.1", "write HOST or HOST:PORT"),
    ],
)
def test_bad_input_is_named(arguments, message, capsys, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "shared")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["node", *arguments.format(taken=taken.getsockname()[1]).split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("variables", [{}, {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "shared"}])
def test_a_node_needs_a_token(capsys, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["node", "head", "--address", "127.0.0.1", "--port", "70000"]) == 2
    assert "Set RAY_AUTH_TOKEN" in capsys.readouterr().err


def test_the_token_may_be_in_rays_own_file(capsys, tmp_path):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("shared")
    assert main(["node", "head", "--address", "127.0.0.1", "--port", "70000"]) == 2
    assert "--port: cannot listen" in capsys.readouterr().err
