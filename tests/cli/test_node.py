"""What `pawl node` refuses before it starts anything."""

import socket

import pytest

from pawl.cli.main import main


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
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
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["node", *arguments.format(taken=taken.getsockname()[1]).split()]) == 2
    assert message in capsys.readouterr().err


def test_a_node_needs_a_token(capsys):
    assert main(["node", "head", "--address", "127.0.0.1", "--port", "70000"]) == 2
    assert "Set RAY_AUTH_TOKEN" in capsys.readouterr().err
