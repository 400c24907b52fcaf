"""Gives each episode a process, so that an episode that is slow, hangs or crashes affects no other."""

import contextlib
import os
import signal
import socket
from multiprocessing.connection import Connection

from pawl.components.config.derived import episodic_environments
from pawl.components.config.episodes import AgentSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.child_process import CHILD_MODULES, ChildProcess, load_in_child
from pawl.components.core.files import digest_of
from pawl.components.core.lifeline import lifeline
from pawl.components.episodes.client_proxy import declares_base_url
from pawl.components.episodes.turns import Assignment, LoadedCode
from pawl.components.errors import InputError, PawlError

# A thread pool does not survive a fork.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class EpisodeProcess:
    """The replica's handle on one episode's process, which dies with the replica even if the fork server is gone."""

    def __init__(self, parent: ChildProcess) -> None:
        self.pid: int | None = None  # The episode sends it as its first message.
        self._lifeline = lifeline()  # The episode ties it to itself before it runs any of the user's code.
        ours, theirs = socket.socketpair()
        self.connection = Connection(ours.detach())
        with theirs:
            socket.send_fds(parent.socket, [b"."], [theirs.fileno(), *(end.fileno() for end in self._lifeline)])

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # If the process has died, reading the connection shows that.
            self.connection.send(message)

    def end(self) -> None:
        """Kill the process and everything that it has started."""
        if self.pid is not None and not self.connection.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.connection.close()
        for end in self._lifeline:
            end.close()


class EpisodeForkServer:
    """Forks episodes from a light process that has loaded the user's code.

    Agents without a parameter `base_url` are loaded in a second such process, in which every OpenAI client leads to the
    policy. Tools, classes and other agents keep the user's own provider, even if they import the same modules.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._environments, self._model = episodic_environments(recipe), recipe.model.name
        self._redirected = {
            source
            for source, settings in self._environments.items()
            if isinstance(settings, AgentSettings) and not declares_base_url(settings.function)
        }
        self._parents: dict[bool, ChildProcess] = {}  # By whether the process's clients are redirected.
        self.code_digest = self._start()

    def require_code(self, digest: str | None) -> None:
        """Raise an error unless the loaded code has this hash."""
        if digest != self.code_digest:
            self.close()
            raise PawlError("The environment's files were edited while in use. Run the same command to use the edits.")

    def begin(self, assignment: Assignment) -> EpisodeProcess:
        """Fork a process that plays one episode. A fork server that has died is replaced."""
        try:
            process = EpisodeProcess(self._parents[assignment.source in self._redirected])
        except OSError:
            earlier, self.code_digest = self.code_digest, self._start()
            self.require_code(earlier)
            process = EpisodeProcess(self._parents[assignment.source in self._redirected])
        process.send(assignment)
        return process

    def close(self) -> None:
        while self._parents:
            self._parents.popitem()[1].close()

    def _start(self) -> str:
        """Load every environment's code, and return its hash."""
        loaded = self._load()
        # An agent that is imported or decorated shows its parameters only once it is loaded.
        if (redirected := {source for source, x in loaded.items() if x.needs_redirection}) != self._redirected:
            self._redirected = redirected
            loaded = self._load()
        digests: dict[str, str | None] = {}
        for source in self._environments:
            digests |= {file: digest for file, digest in loaded[source].digests.items() if file not in digests}
        return digest_of(list(digests.values()))

    def _load(self) -> dict[str, LoadedCode]:
        self.close()
        loaded: dict[str, LoadedCode] = {}
        for is_redirected in sorted({source in self._redirected for source in self._environments}):
            environments = {x: y for x, y in self._environments.items() if (x in self._redirected) == is_redirected}
            request = environments, self._model, is_redirected
            try:
                parent, reply = load_in_child(CHILD_MODULES["episodes"], request, os.environ | _ONE_THREAD)
            except InputError as error:
                self.close()
                raise InputError(error.message, key="environment") from None
            self._parents[is_redirected] = parent
            loaded |= reply
        return loaded
