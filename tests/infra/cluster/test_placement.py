import pytest

from pawl.components.errors import InputError
from pawl.infra.cluster.placement import Hardware, plan_placement

GPU_NODE, LAPTOP = Hardware(cpus=96, gpus=4), Hardware(cpus=4, gpus=0)


@pytest.fixture
def plan(recipe_with):
    return lambda nodes, text="": plan_placement(recipe_with("resources.gpus_per_node=auto", *text.split()), nodes)


@pytest.mark.parametrize(
    ("nodes", "overrides", "trainers", "engines", "bundle"),
    [
        ([LAPTOP], "", [0], [0], {"CPU": 4}),
        ([LAPTOP], "resources.colocate=false", [0], [1], {"CPU": 2}),
        ([LAPTOP], "train.backend.workers=8", list(range(8)), [0], {"CPU": 0.5}),
        ([LAPTOP, GPU_NODE], "", [0, 1, 2, 3], [0, 1, 2, 3], {"CPU": 8, "GPU": 1}),
        ([GPU_NODE], "resources.gpus_per_node=0", [0], [0], {"CPU": 96}),
        ([GPU_NODE], "resources.colocate=false", [0, 1], [2, 3], {"CPU": 8, "GPU": 1}),
        ([GPU_NODE], "resources.colocate=false rollout.engine.replicas=1", [0, 1, 2], [3], {"CPU": 8, "GPU": 1}),
        ([LAPTOP], "train.backend.tensor_parallel=2", [0, 1], [0], {"CPU": 2}),
        ([Hardware(96, 3)], "", [0, 1, 2], [0, 1, 2], {"CPU": 8, "GPU": 1}),
        (
            [Hardware(96, 5)],
            "resources.colocate=false train.backend.replicas=2",
            [0, 1],
            [2, 3, 4],
            {"CPU": 8, "GPU": 1},
        ),
        ([GPU_NODE] * 2, "resources.nodes=2 resources.gpus_per_node=1", [0, 1], [0, 1], {"CPU": 8, "GPU": 1}),
    ],
)
def test_workers_take_gpus_if_there_are_some(plan, nodes, overrides, trainers, engines, bundle):
    placement = plan(nodes, overrides)
    assert (placement.trainers, placement.engines) == (trainers, engines)
    assert placement.bundles == [bundle] * (max(trainers + engines) + 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("resources.nodes=2", "RAY_ADDRESS"),
        ("resources.gpus_per_node=8", "only 4"),
        ("train.backend.workers=8", "need 8 GPUs"),
        ("resources.gpus_per_node=1 resources.colocate=false", "need 2 GPUs"),
    ],
)
def test_a_layout_that_cannot_be_placed_is_refused(plan, overrides, message):
    with pytest.raises(InputError, match=message):
        plan([GPU_NODE], overrides)


@pytest.mark.parametrize(
    ("overrides", "trainers", "critics", "engines"),
    [
        ("", [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3]),
        ("resources.colocate=false", [0, 1], [2], [3]),
        ("resources.colocate=false algorithm.critic.workers=2", [0], [1, 2], [3]),
        ("resources.colocate=false algorithm.critic.kind=head", [0, 1], [], [2, 3]),
    ],
)
def test_a_critic_of_its_own_has_a_pool(plan, overrides, trainers, critics, engines):
    placement = plan([GPU_NODE], f"algorithm.type=ppo {overrides}")
    assert (placement.trainers, placement.critics, placement.engines) == (trainers, critics, engines)
