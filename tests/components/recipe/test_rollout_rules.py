"""What the settings of sampling imply, and which of them are refused."""

import pytest

from pawl.components.engines import engine_spec
from pawl.components.engines.spec import EngineLaunch
from pawl.components.errors import InputError


@pytest.mark.parametrize("words", ["rollout.max_age=1", "rollout.engine.type=vllm rollout.engine.fp8={}"])
def test_a_sampler_that_is_not_the_policy_turns_the_correction_on(recipe_with, words):
    recipe = recipe_with(*words.split())
    assert (recipe.algorithm.loss.correction.type, recipe.algorithm.loss.correction.high) == ("tis", 2)
    assert recipe.resources.colocate == (not recipe.rollout.max_age)
    own = recipe_with(*words.split(), "algorithm.loss.correction.type=untruncated").algorithm.loss.correction
    assert (own.type, own.high) == ("untruncated", None)
    with pytest.raises(InputError, match="needs a correction"):
        recipe_with(*words.split(), "algorithm.loss.correction.type=none")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rollout.max_age=1 resources.colocate=true", "set resources.colocate=false"),
        ("rollout.in_flight_updates=true", "no effect while rollout.max_age is 0"),
        (".type=megatron", "set train.backend.type=megatron"),
        (".type=megatron train.backend.type=megatron rollout.max_age=1", "type megatron cannot"),
        (".type=megatron train.backend.type=megatron .replicas=2", "replicas has no effect"),
        (".tensor_parallel=2", "use vllm or sglang"),
        (".type=vllm .options.seed=1", "options.seed cannot be set"),
        (".fp8={}", "use vllm or sglang"),
        (".type=sglang .fp8.scaling=mx", "scaling mx needs rollout.engine.type vllm"),
        (".type=sglang .fp8.kv_cache=true", "kv_cache needs rollout.engine.type vllm"),
        (".type=vllm .fp8.kv_cache=true .options.kv_cache_dtype=fp8", "with rollout.engine.fp8.kv_cache"),
        (".type=vllm model.router_replay=true .options.aux_output_config={}", "with model.router_replay"),
        (".type=sglang model.router_replay=true .options.enable_return_routed_experts=false", "with model.router"),
        (".type=vllm model.router_replay=true .options.enable_prefix_caching=false", "needs vLLM's enable_prefix"),
        (".options.enforce_eager=true", "use vllm or sglang"),
        (".speculation.method=eagle .speculation.model=x", "needs rollout.engine.type vllm or sglang"),
        (".type=vllm .speculation.method=eagle", "needs rollout.engine.speculation.model"),
        (".speculation.model=x", "no effect with method ngram"),
        (".speculation.ngram_min=9", "ngram_min is above ngram_max"),
    ],
)
def test_what_cannot_work_is_refused(recipe_with, words, message):
    with pytest.raises(InputError, match=message):
        recipe_with(*(f"rollout.engine{word}" if word.startswith(".") else word for word in words.split()))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_options_that_stored_runs_may_have_reach_the_engine(recipe_with, engine):
    options = {"kv_cache_dtype": "fp8_e4m3", "enable_return_routed_experts": True}
    recipe = recipe_with(f"rollout.engine.type={engine}", f"rollout.engine.options={options}")
    launch = EngineLaunch(folder="model", dtype="bfloat16", max_length=64, gpu_fraction=0.5)
    assert options.items() <= engine_spec(recipe).external.all_arguments(recipe.rollout.engine, launch).items()
