"""The settings of `model.lora` that a recipe refuses."""

import pytest

from pawl.components.errors import InputError
from pawl.components.recipe.rules import idle_settings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (".adapter=a/b .rank=4", "brings its own rank"),
        (".adapter=a/b algorithm.type=ppo algorithm.critic.model=c/d", "the critic cannot start"),
        (".dropout_on=output", "while model.lora.dropout is 0"),
        (".new_tokens=[a,a]", "a token twice"),
        (".new_tokens=[a] model.vision.freeze=[language]", "covers the embeddings"),
        (".dropout=0.1 train.backend.type=megatron", "dropout needs train.backend.type torch"),
        (".base=nf4 train.backend.tensor_parallel=2", "cut its blocks apart"),
        (".base=nf4 train.backend.fp8=rowwise", "are alternatives"),
        (".base=nf4 rollout.engine.type=vllm rollout.engine.fp8={}", "quantise the NF4 base again"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(recipe_with, words, message):
    with pytest.raises(InputError, match=message):
        recipe_with(*(f"model.lora{x}" if x.startswith(".") else x for x in words.split()))


def test_dropout_in_rl_gets_a_note(recipe_with):
    notes = (list(idle_settings(recipe_with(f"model.lora.dropout={rate}"))) for rate in (0, 0.1))
    assert [any("enters the ratio" in note for note in some) for some in notes] == [False, True]
