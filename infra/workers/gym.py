"""Starts, watches and stops NeMo Gym's servers, and checks a recipe's rows against the agents in Gym's config."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from pawl.components.config.derived import episodic_environments, teachers_of
from pawl.components.config.episodes import GymSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.child_process import ChildProcess
from pawl.components.episodes.gym_servers import PolicyAddress, started_gyms
from pawl.components.errors import InputError, PawlError, RowError, WorkerLostError
from pawl.components.records import Row
from pawl.components.rows.episodes import gym_agent_name, gym_route
from pawl.components.runs.inputs import Inputs
from pawl.components.secrets import MASK, masked
from pawl.infra.workers.gym_environment import gym_folder, gym_python, gym_variables, needs_install

_LAUNCHER = "pawl.infra.workers.gym_launcher"
_START_SECONDS = 7200  # A server's requirements may have to be installed first.
_ANSWER_SECONDS = 120
_KEPT_LOG_BYTES = 200_000
_ERROR_LINE = re.compile(r"^(?:[\w.]+(?:Error|Exception)|error): .*", re.MULTILINE)
_NO_POLICY = PolicyAddress("http://policy.invalid/v1", "none", "policy")  # For reading the config. Nothing calls it.


class GymProcess:
    """Gym's servers for one replica, in a process group that ends with this process, however that ends.

    Without a `policy`, the config is only read. The end of the servers' output is kept if one of them fails.
    """

    def __init__(self, settings: GymSettings, policy: PolicyAddress | None) -> None:
        if policy and needs_install(settings):  # The driver installs it only on its own node, for a new run.
            print(_installing(), file=sys.stderr, flush=True)
        python, self._key = gym_python(settings), policy.key if policy else ""
        self._scratch = Path(tempfile.mkdtemp(prefix="pawl-"))
        (self._scratch / "pawl").mkdir()  # Gym's Python gets Pawl's code, but not the packages that lie beside it.
        for part in ("components", "infra"):
            (self._scratch / "pawl" / part).symlink_to(Path(__file__).parents[2] / part)
        variables = gym_variables(python) | {"PYTHONPATH": str(self._scratch), "RAY_TMPDIR": str(self._scratch)}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (It has no name, so a kill leaves nothing behind.)
        self._process = ChildProcess(_LAUNCHER, python, variables, self._output)
        self._loss: PawlError | None = None
        request = {
            "config": _whole_config(settings, policy or _NO_POLICY),
            "separates_reasoning": settings.separate_reasoning,
            "starts": policy is not None,
        }
        try:
            outcome, result = self._process.call(request, _START_SECONDS)
        except (TimeoutError, ChildProcessError) as error:
            outcome, result = "failed", f"its launcher {error}"
        if outcome == "refused":
            self.close()
            raise InputError(f"NeMo Gym's config cannot be used: {masked(result)}", key="environment")
        if outcome == "failed":
            raise self._failure(PawlError, f"did not start: {result}")
        self.agents: dict[str, str] = {name: agent for name, (agent, _) in result.items()}
        self.urls: dict[str, str] = {name: url for name, (_, url) in result.items()}

    def require_alive(self) -> None:
        """Raise `WorkerLostError` if a server has ended. The run then replaces the replica, with new servers."""
        if self._loss:
            raise self._loss
        try:
            ended = self._process.call("check", _ANSWER_SECONDS)
        except (TimeoutError, ChildProcessError):
            ended = "their launcher"
        if ended:
            self._loss = self._failure(WorkerLostError, f"lost {ended}")
            print(self._loss, file=sys.stderr, flush=True)  # A run that recovers names only the replica.
            raise self._loss

    def close(self) -> None:
        self._process.close()
        self._output.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _failure(self, kind: type[PawlError], what: str) -> PawlError:
        """Stop the servers, and return an error that names a log of their last output, without secrets."""
        self._process.close()
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _KEPT_LOG_BYTES, 0))
        text = masked(self._output.read().decode(errors="replace"))
        text = text.replace(self._key, MASK) if self._key else text
        self.close()
        with tempfile.NamedTemporaryFile(prefix="pawl-gym-", suffix=".log", delete=False) as log:
            log.write(text.encode())
        cause = f" ({errors[-1][:500]})" if (errors := _ERROR_LINE.findall(text[-20_000:])) else ""
        return kind(f"NeMo Gym's servers {what}{cause}. Their log is {log.name}")


def _installing() -> str:
    return f"Installing NeMo Gym from PyPI into {gym_folder()}. This takes some minutes, once."


def _whole_config(settings: GymSettings, policy: PolicyAddress) -> dict[str, Any]:
    folder = gym_folder()
    places = {"cache_dir": folder / "cache", "results_dir": folder / "results", "uv_venv_dir": folder / "servers"}
    paths = [*settings.config_paths, *settings.config.get("config_paths", ())]
    fixed = {"policy_base_url": policy.url, "policy_api_key": policy.key, "policy_model_name": policy.model}
    given = {name: str(place) for name, place in places.items()} | settings.config | {"config_paths": paths}
    return given | fixed | {"skip_venv_if_present": False, "dry_run": False}


def check_gym(inputs: Inputs, notify: Callable[[str], None], may_install: bool) -> None:
    """Read the config of each Gym that the run would start, and check that every row names one of its agents."""
    for source, settings in started_gyms(episodic_environments(inputs.recipe)).items():
        if needs_install(settings) and not may_install:
            notify(f"The run will install NeMo Gym into {gym_folder()}, so Gym's config has not been checked.")
            return
        if needs_install(settings):
            notify(_installing())
        with closing(GymProcess(settings, None)) as gym:
            agents = gym.agents
        if unknown := [x for teacher in inputs.recipe.teachers for x in teacher.agents if x not in agents.values()]:
            known = ", ".join(sorted(set(agents.values())))
            raise InputError(f"Gym's config has no agent {unknown[0]}, only {known}", key="algorithm.teachers")
        for dataset in filter(None, (inputs.train, inputs.validation)):
            for part, index in (found for found in dataset.each_row() if found[0].source == source):
                try:
                    _require_route(inputs.recipe, source, part.table[index], settings, agents)
                except RowError as error:
                    raise InputError(f"{part.table.where(index)}: {error}") from None


def _require_route(recipe: Recipe, source: str, row: Row, settings: GymSettings, agents: dict[str, str]) -> None:
    agent = gym_route(row, agents)
    if not recipe.teachers:
        return
    if not (teachers := teachers_of(recipe, source, agent)):
        raise RowError(f"its agent {agent} has no teacher")
    if teachers != teachers_of(recipe, source, gym_agent_name(row, settings)):
        raise RowError(f"its teacher is chosen by its agent, so it needs {agent} as its agent_ref.name")
