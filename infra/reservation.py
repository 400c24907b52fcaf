"""A run's devices: a placement group whose consecutive bundles are on one node, and the loss of such a node."""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from pawl.components.errors import WorkerLostError
from pawl.components.recipe.schema import ResourceSettings
from pawl.infra.placement import Hardware, Placement
from pawl.infra.stop import Stop

_QUIET_WAIT_SECONDS = 10
_CHECK_SECONDS = 2

Bundle = dict[str, float]
Result = TypeVar("Result")


def bundles_by_node(
    placement: Placement, resources: ResourceSettings, cluster: Sequence[Hardware]
) -> list[list[Bundle]]:
    """GPUs fill one node after another, so that no group of consecutive ranks is split without need."""
    bundles = placement.bundles
    if not placement.on_gpu:
        size = math.ceil(len(bundles) / resources.nodes)
    elif resources.gpus_per_node == "auto":
        size = sorted(node.gpus for node in cluster)[-resources.nodes]
    else:
        size = resources.gpus_per_node
    return [bundles[first : first + size] for first in range(0, len(bundles), size)]


class Reservation:
    def __init__(self, by_node: list[list[Bundle]], stop: Stop, note: Callable[[str], None]) -> None:
        self.group: PlacementGroup | None = None
        self.num_nodes = len(by_node)
        self.remote_nodes: dict[str, str] = {}  # Addresses by id, of all but the driver's own.
        self._by_node, self._stop, self._note = by_node, stop, note
        self._checked_at = 0.0

    def take(self) -> None:
        """Waits for as long as it takes, or until the run is asked to stop."""
        bundles = [bundle for own in self._by_node for bundle in own]
        if self.num_nodes == 1:
            self._reserve(bundles, "STRICT_PACK")
        while self.group is None:
            places = [
                {"ray.io/node-id": id} for id, own in zip(self._free_nodes(), self._by_node, strict=True) for _ in own
            ]
            self.group = placement_group(bundles, "PACK", bundle_label_selector=places)
            if not self.group.wait(_QUIET_WAIT_SECONDS):  # Another job was quicker.
                self.release()
        used = set(self._node_of_each_bundle()) - {ray.get_runtime_context().get_node_id()}
        self.remote_nodes = {id: address for id, address in _addresses().items() if id in used}

    def release(self) -> None:
        if self.group is not None:
            remove_placement_group(self.group)
        self.group, self.remote_nodes = None, {}

    def check(self) -> None:
        """Call while waiting for a worker, which may itself be waiting for a node that will never answer."""
        if self.remote_nodes and time.monotonic() > self._checked_at + _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            if dead := self._dead():
                raise WorkerLostError(f"Lost node {' and '.join(dead)}.")

    def lost_nodes(self) -> list[str]:
        """Their addresses. Ray takes a while to call a node dead, so each must first answer or be given up."""
        while not (dead := self._dead()):
            try:
                self.ask_remote_nodes(time.time)
                break
            except WorkerLostError:
                time.sleep(_CHECK_SECONDS)
        return dead

    def ask_remote_nodes(self, function: Callable[..., Result], *args: Any) -> dict[str, Result]:
        """What the function returns on each, by address."""

        def on(id: str) -> Any:
            # The process ends with the call, and so takes no memory during the run.
            options = {"scheduling_strategy": NodeAffinitySchedulingStrategy(id, soft=False), "max_calls": 1}
            return ray.remote(num_cpus=0, **options)(lambda: function(*args)).remote()  # type: ignore[call-overload]

        calls = list(map(on, self.remote_nodes))
        while calls and ray.wait(calls, num_returns=len(calls), timeout=0.2)[1]:
            self._stop.check()
            self.check()
        try:
            return dict(zip(self.remote_nodes.values(), ray.get(calls), strict=True))
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError) as error:
            raise WorkerLostError("A node does not answer.") from error

    def gpu_ids(self, bundles: Sequence[int]) -> tuple[str, ...]:
        """As `CUDA_VISIBLE_DEVICES` names the GPU of each on its node."""
        assert self.group is not None
        ask = ray.remote(num_cpus=0, num_gpus=0.001)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        places = (PlacementGroupSchedulingStrategy(self.group, bundle) for bundle in bundles)
        return tuple(ray.get([ask.options(scheduling_strategy=place).remote() for place in places]))

    def _free_nodes(self) -> list[str]:
        """Ray chooses them, by reserving each node's devices as one bundle. It cannot keep small bundles in order."""
        whole = [{name: float(math.ceil(x * len(own))) for name, x in own[0].items()} for own in self._by_node]
        self._reserve(whole, "STRICT_SPREAD")
        ids, addresses = self._node_of_each_bundle(), _addresses()
        self.release()
        # By address where the shares are equal, so that ranks stay where they were.
        order = sorted(range(len(ids)), key=lambda index: (-len(self._by_node[index]), addresses[ids[index]]))
        return [ids[index] for index in order]

    def _reserve(self, bundles: list[Bundle], strategy: str) -> None:
        self.group = placement_group(bundles, strategy)
        present, began = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes()), time.monotonic()
        if has_told := present < self.num_nodes:
            self._note(f"Waiting for a node to join: the run needs {self.num_nodes}, and Ray has {present}.")
        while not self.group.wait(1):
            self._stop.check()
            if not has_told and (has_told := time.monotonic() > began + _QUIET_WAIT_SECONDS):
                self._note(f"Waiting for Ray to free {len(bundles)} x {bundles[0]}.")

    def _node_of_each_bundle(self) -> list[str]:
        assert self.group is not None
        nodes = [id for _, id in sorted(placement_group_table(self.group)["bundles_to_node_id"].items())]
        if not all(nodes):
            self.release()
            raise WorkerLostError("A node died as the run took its devices.")
        return nodes

    def _dead(self) -> list[str]:
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]} if self.remote_nodes else set()
        return [address for id, address in self.remote_nodes.items() if id not in alive]


def _addresses() -> dict[str, str]:
    return {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
