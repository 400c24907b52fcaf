"""Reserves a run's devices in Ray, and detects the loss of a node."""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from pawl.components.errors import WorkerLostError
from pawl.infra.process.stop import Stop

_QUIET_WAIT_SECONDS = 10
_CHECK_SECONDS = 2

Bundle = dict[str, float]
Result = TypeVar("Result")


class Reservation:
    """A Ray placement group in which each list of `by_node` is on one node."""

    def __init__(self, by_node: list[list[Bundle]], stop: Stop, notify: Callable[[str], None]) -> None:
        self.group: PlacementGroup | None = None
        self.num_nodes = len(by_node)
        self.remote_nodes: dict[str, str] = {}  # The address of each reserved node by its id, except the driver's.
        self._by_node, self._stop, self._notify = by_node, stop, notify
        self._checked_at = 0.0

    def take(self) -> None:
        """Reserve the devices, waiting until they are free or the run is asked to stop."""
        bundles = [bundle for own in self._by_node for bundle in own]
        if self.num_nodes == 1:
            self._reserve(bundles, "STRICT_PACK")
        while self.group is None:
            nodes = zip(self._free_nodes(), self._by_node, strict=True)
            labels = [{"ray.io/node-id": id} for id, node_bundles in nodes for _ in node_bundles]
            self.group = placement_group(bundles, "PACK", bundle_label_selector=labels)
            if not self.group.wait(_QUIET_WAIT_SECONDS):  # Another job was quicker.
                self.release()
        used = set(self._node_of_each_bundle()) - {ray.get_runtime_context().get_node_id()}
        self.remote_nodes = {id: address for id, address in _addresses().items() if id in used}

    def release(self) -> None:
        if self.group is not None:
            remove_placement_group(self.group)
        self.group, self.remote_nodes = None, {}

    def check(self) -> None:
        """Raise `WorkerLostError` if a node has died. Call it while waiting, since a worker may wait for it forever."""
        if self.remote_nodes and time.monotonic() > self._checked_at + _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            if dead := self._dead():
                raise WorkerLostError(f"Lost node {' and '.join(dead)}.")

    def lost_nodes(self) -> list[str]:
        """Return the addresses of dead nodes. Ray is slow to declare one, so wait until it does or all nodes answer."""
        while not (dead := self._dead()):
            try:
                self.ask_remote_nodes(time.time)
                break
            except WorkerLostError:
                time.sleep(_CHECK_SECONDS)
        return dead

    def ask_remote_nodes(self, function: Callable[..., Result], *args: Any) -> dict[str, Result]:
        """Call a function on each remote node, and return the results by address."""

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
        """Return the id that `CUDA_VISIBLE_DEVICES` uses for each bundle's GPU on its node."""
        assert self.group is not None
        ask = ray.remote(num_cpus=0, num_gpus=0.001)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        strategies = (PlacementGroupSchedulingStrategy(self.group, bundle) for bundle in bundles)
        return tuple(ray.get([ask.options(scheduling_strategy=strategy).remote() for strategy in strategies]))

    def _free_nodes(self) -> list[str]:
        """Let Ray choose nodes by briefly reserving one large bundle on each. It cannot keep small bundles in order."""
        whole = [{name: float(math.ceil(x * len(own))) for name, x in own[0].items()} for own in self._by_node]
        self._reserve(whole, "STRICT_SPREAD")
        ids, addresses = self._node_of_each_bundle(), _addresses()
        self.release()
        # Nodes with equally many bundles are sorted by address, so that ranks stay where they were after a restart.
        order = sorted(range(len(ids)), key=lambda index: (-len(self._by_node[index]), addresses[ids[index]]))
        return [ids[index] for index in order]

    def _reserve(self, bundles: list[Bundle], strategy: str) -> None:
        self.group = placement_group(bundles, strategy)
        present, began = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes()), time.monotonic()
        if has_notified := present < self.num_nodes:
            self._notify(f"Waiting for a node to join: the run needs {self.num_nodes}, and Ray has {present}.")
        while not self.group.wait(1):
            self._stop.check()
            if not has_notified and (has_notified := time.monotonic() > began + _QUIET_WAIT_SECONDS):
                self._notify(f"Waiting for Ray to free {len(bundles)} x {bundles[0]}.")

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
