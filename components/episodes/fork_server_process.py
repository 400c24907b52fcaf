"""The child side of `EpisodeForkServer`: it loads the user's code once, then forks a process for each episode."""

import contextlib
import gc
import os
import random
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy.random  # numpy would otherwise import it lazily, once in every episode.

from pawl.components.config.data import EnvironmentSettings
from pawl.components.config.episodes import AgentSettings, ClassSettings, GymSettings
from pawl.components.core.lifeline import tie
from pawl.components.core.user_code import code_digest, described, load_function, module_name
from pawl.components.episodes.client_proxy import ClientProxy, guard_variables, point_clients_at
from pawl.components.episodes.runners import AgentRunner, EpisodeRunner, TurnRunner
from pawl.components.episodes.shipped import EPISODES, TOOLS
from pawl.components.episodes.turns import Assignment, Ending, LoadedCode, TurnRequest, TurnResponse
from pawl.components.errors import InputError
from pawl.components.rewards.functions.results import raised
from pawl.components.secrets import masked

_ROLE = "episodes"


class _Loader:
    """Loads functions and classes by reference. It runs each file once, however many names are taken from it."""

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}
        self.digests: dict[str, str | None] = {}
        self.latest = ""

    def __call__(self, reference: str) -> Callable[..., Any]:
        self.latest, (source, _, name) = reference, reference.rpartition(":")
        if source not in self._modules:
            role, before = f"{_ROLE}_{len(self._modules)}", set(sys.modules)
            load_function(reference, role)
            self._modules[source] = sys.modules[module_name(reference, role)]
            self.digests[source] = code_digest(module_name(reference, role), set(sys.modules) - before)
        if not callable(found := getattr(self._modules[source], name, None)):
            raise InputError(f"there is no function {name} in it")
        return found


def _build_runner(settings: EnvironmentSettings, load: _Loader) -> EpisodeRunner:
    if isinstance(settings, ClassSettings):
        return TurnRunner.of_class(load(EPISODES.get(settings.episode, settings.episode)), settings.options)
    if isinstance(settings, AgentSettings):
        return AgentRunner(load(settings.function), settings.options)
    if isinstance(settings, GymSettings):
        from pawl.components.episodes.gym import GymRunner  # Only this runner needs httpx.

        return GymRunner(settings)
    return TurnRunner.of_tools([load(TOOLS.get(name, name)) for name in settings.tools])


def serve(control: socket.socket) -> None:
    """Load the environments that the parent names, then fork an episode for each set of descriptors that it sends."""
    connection, load = Connection(os.dup(control.fileno())), _Loader()
    environments, model, is_redirected = connection.recv()
    proxy = ClientProxy(model) if is_redirected else None
    if any(isinstance(settings, AgentSettings) for settings in environments.values()):
        guard_variables()
    if proxy:
        point_clients_at(proxy.url)
    runners, loaded = dict[str, EpisodeRunner](), dict[str, LoadedCode]()
    try:
        for source, settings in environments.items():
            runners[source] = runner = _build_runner(settings, load)
            loaded[source] = LoadedCode(load.digests, isinstance(runner, AgentRunner) and not runner.takes_url)
            load.digests = {}
    except Exception as error:
        connection.send(masked(f"{load.latest}: {described(error, _ROLE)}"))
        return
    sys.stdout.flush()
    connection.send(loaded)
    connection.close()
    gc.freeze()  # Otherwise each child's garbage collector would touch, and so copy, every page.
    children: set[int] = set()
    while descriptors := socket.recv_fds(control, 1, 3)[1]:
        if proxy:
            proxy.ensure_running()
        if not (pid := os.fork()):
            control.close()
            _play(runners, proxy, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        children = {child for child in children if not os.waitpid(child, os.WNOHANG)[0]} | {pid}


def _play(runners: Mapping[str, EpisodeRunner], proxy: ClientProxy | None, descriptor: int, *lifeline: int) -> NoReturn:
    def policy(request: TurnRequest) -> TurnResponse:
        connection.send(request)
        if isinstance(answer := connection.recv(), Exception):
            raise answer
        return answer

    try:
        os.setpgid(0, 0)
        tie(lifeline, os.getpid())
        for end in lifeline:  # If the replica has closed its copies already, this kills the episode.
            os.close(end)
        os.set_inheritable(descriptor, False)
        connection = Connection(descriptor)
        assignment: Assignment = connection.recv()
        connection.send(os.getpid())
        random.seed(assignment.seed)
        numpy.random.seed(assignment.seed % 2**32)
        try:
            if proxy and assignment.base_url:
                proxy.register(assignment.base_url)
            ending = runners[assignment.source].play(assignment, policy)
        except (Exception, SystemExit) as error:
            ending = Ending(raised(error, _ROLE))
        if ending.grade.error:  # Masked here, since the user's code may have read secrets that the replica lacks.
            ending = replace(ending, grade=replace(ending.grade, error=masked(ending.grade.error)))
        sys.stdout.flush()
        connection.send(ending)
        connection.recv()  # The replica kills the process group, whose id must stay taken until then.
    finally:
        with contextlib.suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
