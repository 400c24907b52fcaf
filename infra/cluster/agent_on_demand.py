"""Starts Ray's runtime environment agent only when it is first called, as only a custom interpreter needs it.

The raylet runs `agent_on_demand.py PORT_FILE COMMAND...`, and keeps its standard input open for as long as it lives.
This script can import only the standard library.
"""

import select
import socket
import subprocess
import sys
from pathlib import Path


def stand_in(port_file: Path, command: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, partial = listener.getsockname()[1], port_file.with_suffix(".partial")
        partial.write_text(str(port))
        partial.rename(port_file)
        if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
            return
    # The raylet repeats its request until the agent answers.
    with subprocess.Popen([*command, f"--runtime-env-agent-port={port}"], stdin=subprocess.PIPE) as agent:
        while agent.poll() is None and not select.select([sys.stdin], [], [], 1)[0]:
            pass
        agent.kill()  # Otherwise it spends a minute trying to report that the raylet died.


if __name__ == "__main__":
    stand_in(Path(sys.argv[1]), sys.argv[2:])
