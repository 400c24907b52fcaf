"""Engines that hold stock weights, updated with only a trainer's adapters."""

from contextlib import closing

import pytest
import torch

from pawl.components.engines import ENGINES
from pawl.components.errors import PawlError
from pawl.components.runs.backends import build_engine
from tests.external_engines import engine_python
from tests.lora import Rig, gap_to_trainer
from tests.parity import Case, batch
from tests.tiny import VOCAB_SIZE, save_tiny_model, tiny_tokenizer
from tests.toy_engine import TOY

CPU, NF4, TOKENS = torch.device("cpu"), "model.lora.base=nf4", "model.lora.new_tokens=[<a>]"
_FOR_ENGINES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "initializer_range": 0.05}


def rig_with(folder, engine, *overrides):
    save_tiny_model(folder / "base", **_FOR_ENGINES)
    python = "" if engine == TOY.name else f", python: {engine_python(engine)}"
    settings = f"rollout.engine={{type: {engine}{python}}}", "model.max_length=96", "rollout.max_new_tokens=8"
    return Rig(folder, "llama", CPU, "environment.type=math", *settings, *overrides)


@pytest.mark.parametrize(
    ("engine", "overrides"),
    [
        (TOY.name, (NF4,)),
        *(
            pytest.param(engine, overrides, marks=getattr(pytest.mark, engine))
            for engine in ("vllm", "sglang")
            for overrides in ((NF4,), (NF4, TOKENS))
        ),
    ],
)
def test_each_version_is_the_trainers_policy(engine, overrides, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, TOY.name, TOY)
    rig, samples = rig_with(tmp_path, engine, *overrides), batch(Case("grpo", tmp_path), 0)
    prompt = (1, 7, VOCAB_SIZE if TOKENS in overrides else 8, 9)
    with closing(build_engine(rig.recipe, rig.info, CPU, tiny_tokenizer().decode)) as replica:
        assert gap_to_trainer(replica, rig, prompt) < 1e-3
        for version in (1, 2, 3):
            rig.learn(samples, "policy")
            assert gap_to_trainer(replica, rig, prompt) > 0.01
            if version == 2:
                replica.sleep()
                replica.wake()
            assert all("lora_" in name or "token_adapter" in name for name in rig.send(replica, version))
            assert gap_to_trainer(replica, rig, prompt) < 1e-3
        with pytest.raises(PawlError, match="lacks"):
            replica.commit_weights(4)
        with pytest.raises(PawlError, match=r"no weight lm_head\.weight"):
            replica.load_weights({"lm_head.weight": torch.zeros(1)})
