"""The share of a GPU that vLLM and SGLang are given, and the replicas that `pawl check` refuses."""

import pytest
from transformers import AutoConfig

from pawl import pipelines
from pawl.cli.commands.check import check_lines
from pawl.components.config.engine import EngineSettings
from pawl.components.engines.external.gpu_memory import ReplicaNeeds, gpu_fraction
from pawl.components.errors import InputError
from tests.pipelines.test_layout_check import _SIZES, LARGE

DENSE, EXPERTS = "grpo-8b-8gpu", "grpo-30b-moe-32gpu"
GB = 10**9


@pytest.fixture
def check(tmp_path):
    def check(name, *overrides):
        _, _, family, sizes, more = LARGE[name]
        AutoConfig.for_model(family, **dict(zip(_SIZES, sizes, strict=True)), **more).save_pretrained(tmp_path)
        return pipelines.check(name, f"model.name={tmp_path}", *overrides, layout_only=True)

    return check


def fraction(engine="vllm", options=None, gpu=100, weights=20, shares_gpu=False):
    needs = ReplicaNeeds(weights=weights * GB, sequence=GB / 2, update=5 * GB, shares_gpu=shares_gpu)
    return gpu_fraction(EngineSettings(type=engine, options=options or {}, max_sequences=20), needs, gpu * GB)


def test_an_engine_on_its_own_gpus_leaves_room_for_an_update():
    assert (fraction(), fraction("sglang")) == (0.85, 0.75)


def test_beside_a_trainer_the_share_follows_the_model():
    assert [fraction(weights=size, shares_gpu=True) for size in (1, 40, 70)] == [0.5, 0.6, 0.85]


def test_a_stated_share_is_refused_only_if_the_engine_could_not_start():
    with pytest.raises(InputError, match=r"80\.0 GB of each GPU for weights .* 75\.0 GB are left"):
        fraction(weights=80)
    assert fraction(weights=80, options={"gpu_memory_utilization": 0.9}) == 0.9
    assert fraction(weights=80, options={"cpu_offload_gb": 20}) == 0.85
    with pytest.raises(InputError, match=r"options\.mem_fraction_static gives it 80\.0 GB"):
        fraction("sglang", weights=80, options={"mem_fraction_static": 0.8})


@pytest.mark.parametrize(("name", "ranks"), [(DENSE, 1), (EXPERTS, 4)])
def test_a_large_recipe_gives_vllm_room_for_all_its_sequences_and_for_an_update(check, name, ranks):
    result = check(name)
    settings, engine = result["recipe"]["rollout"]["engine"], result["layout"]["engine"]
    assert (settings["type"], settings["tensor_parallel"]) == ("vllm", ranks)
    parts, gpu = engine["parts"], engine["share"]["gpu_bytes"]
    share = engine["share"]["fraction"] * gpu
    assert parts["weights"] + parts["cache"] + gpu / 10 < share <= 0.9 * gpu - parts["weight update"]
    assert parts["weight update"] > 3 * max(settings["weight_bucket_mb"] << 20, 151936 * LARGE[name][3][1] * 2)
    assert f"gpu_memory_utilization {engine['share']['fraction']} on a GPU of 85 GB" in "".join(check_lines(result))


@pytest.mark.parametrize(
    "override",
    ["rollout.engine.type=vllm", "rollout.engine.type=sglang", "rollout.engine.options.gpu_memory_utilization=0.6"],
)
def test_the_30b_model_is_refused_on_one_gpu(check, override):
    with pytest.raises(InputError, match=r"61\.1 GB of each GPU for weights.* Raise rollout\.engine\.tensor_parallel"):
        check(EXPERTS, "rollout.engine.tensor_parallel=1", override)


def test_fp8_weights_count_a_byte_each(check):
    parts = check(DENSE, "rollout.engine.fp8={}", "algorithm.loss.correction={type: tis, high: 2}")["layout"]["engine"]
    assert parts["parts"]["weights"] == pytest.approx(8.19e9 + 2 * 151936 * 4096, rel=0.001)


def test_ranks_beyond_the_key_value_heads_save_no_cache(check):
    two, four, eight = (check(EXPERTS, f"rollout.engine.tensor_parallel={x}")["layout"]["engine"] for x in (2, 4, 8))
    assert two["parts"]["cache"] / 2 == four["parts"]["cache"] == eight["parts"]["cache"]
