"""The child side of `Nursery`: load the user's code once, then fork a process for each episode."""

import contextlib
import gc
import os
import random
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from pawl.components.episodes.exchange import Ask, Assignment, Ending, Reply
from pawl.components.episodes.players import AgentPlayer, Player, TurnPlayer
from pawl.components.episodes.shipped import EPISODES, TOOLS
from pawl.components.errors import InputError
from pawl.components.recipe.data import EnvironmentSettings
from pawl.components.recipe.episodes import AgentSettings, ClassSettings, GymSettings
from pawl.components.records import Grade
from pawl.components.user_code import code_digest, described, load_function, module_name

_ROLE = "episodes"


class _Loader:
    """Runs each file once, however many of its functions are named."""

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}
        self.digests: list[str | None] = []
        self.latest = ""

    def __call__(self, reference: str) -> Callable[..., Any]:
        self.latest, (source, _, name) = reference, reference.rpartition(":")
        if source not in self._modules:
            role, before = f"{_ROLE}_{len(self._modules)}", set(sys.modules)
            load_function(reference, role)
            self._modules[source] = sys.modules[module_name(reference, role)]
            self.digests.append(code_digest(module_name(reference, role), set(sys.modules) - before))
        if not callable(found := getattr(self._modules[source], name, None)):
            raise InputError(f"there is no function {name} in it")
        return found


def _build_player(settings: EnvironmentSettings, load: _Loader) -> Player:
    if isinstance(settings, ClassSettings):
        return TurnPlayer.of_class(load(EPISODES.get(settings.episode, settings.episode)), settings.options)
    if isinstance(settings, AgentSettings):
        return AgentPlayer(load(settings.function), settings.options)
    if isinstance(settings, GymSettings):
        from pawl.components.episodes.gym import GymPlayer  # Only this one needs httpx.

        return GymPlayer(settings)
    return TurnPlayer.of_tools([load(TOOLS.get(name, name)) for name in settings.tools])


def serve(control: socket.socket) -> None:
    connection, load = Connection(os.dup(control.fileno())), _Loader()
    environments: Mapping[str, EnvironmentSettings] = connection.recv()
    try:
        players = {source: _build_player(settings, load) for source, settings in environments.items()}
    except Exception as error:
        connection.send(f"{load.latest}: {described(error, _ROLE)}")
        return
    connection.send(load.digests)
    connection.close()
    sys.stdout.flush()
    gc.freeze()  # Or each child's collector would touch, and so copy, every page.
    children: set[int] = set()
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if not (pid := os.fork()):
                control.close()
                _play(players, descriptors[0])
            os.close(descriptors[0])
            children = {child for child in children if not os.waitpid(child, os.WNOHANG)[0]} | {pid}
    finally:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)


def _play(players: Mapping[str, Player], descriptor: int) -> NoReturn:
    def policy(ask: Ask) -> Reply:
        connection.send(ask)
        if isinstance(answer := connection.recv(), Exception):
            raise answer
        return answer

    try:
        os.setpgid(0, 0)
        os.set_inheritable(descriptor, False)
        connection = Connection(descriptor)
        assignment: Assignment = connection.recv()
        connection.send(os.getpid())
        random.seed(assignment.seed)
        np.random.seed(assignment.seed % 2**32)
        try:
            ending = players[assignment.source].play(assignment, policy)
        except (Exception, SystemExit) as error:
            ending = Ending(Grade(error=described(error, _ROLE)))
        sys.stdout.flush()
        connection.send(ending)
        connection.recv()  # The replica ends the group, whose id must stay taken until then.
    finally:
        with contextlib.suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
    os.killpg(0, signal.SIGKILL)  # With whatever the user's code started as it was loaded.
