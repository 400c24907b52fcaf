"""Every layout of the torch back end computes what one process does."""

import pytest

from tests.parity import SCENARIOS, Case, assert_parity, saved_model

_SP = "tensor_parallel=2 sequence_parallel=true"
DENSE = {
    2: ["", "replicas=2", "cpu_offload=true", "tensor_parallel=2", _SP, "context_parallel=2"],
    4: [
        "replicas=2",
        "tensor_parallel=2",
        f"{_SP} context_parallel=2",
        "context_parallel=2 cpu_offload=true",
        f"{_SP} replicas=2",
    ],
}
SPARSE = {
    2: ["", "expert_parallel=2", "tensor_parallel=2", f"{_SP} expert_parallel=2"],
    4: [
        "expert_parallel=2",
        "expert_parallel=4 tensor_parallel=2",
        f"{_SP} expert_parallel=2 context_parallel=2",
        "expert_parallel=2 replicas=2",
    ],
}
LAYOUTS = [
    (f, n, x) for f, sizes in (("qwen2", DENSE), ("qwen3_moe", SPARSE)) for n, some in sizes.items() for x in some
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.mark.parallel
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(("family", "size", "layout"), LAYOUTS)
def test_a_layout_matches_one_process(ranks, models, family, size, layout, scenario, tied):
    assert_parity(ranks(size), Case(scenario, saved_model(models, family, tie_word_embeddings=tied), layout=layout))
