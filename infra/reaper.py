"""Ends a local Ray's agents with their driver. Left alone, they spend a minute trying to report that it died.

The driver holds this process's standard input open, and writes a byte to it once Ray is up.
"""

import contextlib
import select
import sys

import psutil


def _below_raylet(driver: psutil.Process) -> set[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        raylets = [child for child in driver.children() if child.name() == "raylet"]
        return {process for raylet in raylets for process in raylet.children()}
    return set()


def reap(driver: psutil.Process) -> None:
    agents: set[psutil.Process] = set()
    is_settled = False
    while not is_settled:
        is_settled = bool(select.select([sys.stdin], [], [], 0.1)[0])
        agents |= _below_raylet(driver)
    sys.stdin.read()
    for agent in agents:
        with contextlib.suppress(psutil.Error):  # psutil does not signal another process that has taken the id.
            agent.kill()


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        reap(psutil.Process(int(sys.argv[1])))
