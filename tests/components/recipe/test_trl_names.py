"""Each of TRL's and peft's settings is answered with Pawl's own, wherever in a recipe it is put."""

import re

import pytest

from pawl.components.errors import InputError
from pawl.components.recipe import trl_names
from pawl.components.recipe.keys import walk
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.trl_answers import TRL_NAMES, counterpart, keys_with
from tests.trl_cases import trl_values

FIELDS = {config: names.split() for config, names in trl_values()["fields"].items()}
TYPE_OF = {"GRPO": "grpo", "RLOO": "rloo", "SFT": "sft", "DPO": "dpo", "KTO": "kto", "ORPO": "orpo", "CPO": "simpo"}
DOTTED = re.compile(r"\b(?:model|data|train|rollout|algorithm|environment|validation|checkpoint|logging)(?:\.\w+)+")
TRL_FILE = """
model_name_or_path: Qwen/Qwen2.5-0.5B
dataset_name: trl-lib/tldr
learning_rate: 1.0e-6
num_generations: 8
beta: 0.04
logging_steps: 1
min_p: 0.1
output_dir: out
hub_token: do-not-show
my_own_flag: 1
seed: 42
"""


def refusal(algorithm, *overrides):
    with pytest.raises(InputError) as caught:
        load_recipe({"model": {"name": "m"}, "data": {"train": "d"}, "algorithm": {"type": algorithm}}, overrides)
    return str(caught.value)


def test_every_real_field_has_an_answer():
    assert {name for names in FIELDS.values() for name in names} - TRL_NAMES == set()


def test_every_key_that_an_answer_names_exists_for_its_algorithm():
    rows, used = {*trl_names.SAMPLING, *trl_names.OFFLINE, *trl_names.ANY}, set()
    for algorithm in (*TYPE_OF.values(), "reward_model", "cispo"):
        keys = set(keys_with(algorithm))
        for found in filter(None, (counterpart(name, algorithm) for name in TRL_NAMES)):
            assert {found.key, *DOTTED.findall(found.note)} - keys == set(), algorithm
            used.add(found)
    assert rows - used == set()  # A row whose key does not exist would never be used.


@pytest.mark.parametrize("section", ["", "train.", "algorithm.", "model.lora.", "data.", "rollout.", "logging."])
@pytest.mark.parametrize("config", TYPE_OF)
def test_no_real_field_is_answered_by_its_spelling(config, section):
    algorithm, keys = TYPE_OF[config], dict(walk())
    names = [name for each in (f"{config}Config", "shared", "ModelConfig", "LoraConfig") for name in FIELDS[each]]
    names = {name for name in names if section + name not in keys} - {"alpha", "revision"}
    lines = refusal(algorithm, *(f"{section}{name}=1" for name in names)).splitlines()
    answers = dict(line.removeprefix(f"recipe: unknown key {section}").split(": ", 1) for line in lines)
    assert answers.keys() == names
    for name, answer in answers.items():
        found = counterpart(name, algorithm)
        assert found.key in answer if found else not re.search("did you mean|expected one of", answer), name


@pytest.mark.parametrize(
    ("algorithm", "override", "answer"),
    [
        ("grpo", "beta=0.1", "the KL penalty is algorithm.kl_coef"),
        ("dpo", "beta=0.1", "did you mean algorithm.beta?"),
        ("kto", "train.beta=0.1", "did you mean algorithm.beta?"),
        ("sft", "algorithm.beta=0.1", "algorithm.type sft has no such setting"),
        ("dpo", "num_generations=4", "algorithm.type dpo has no such setting"),
        ("grpo", "algorithm.desirable_weight=2", "another algorithm.type (kto)"),
        ("simpo", "algorithm.simpo_gamma=1", "did you mean algorithm.gamma?"),
        ("kto", "algorithm.loss_type=kto", "algorithm.reference_point"),
        ("grpo", "algorithm.loss_type=dapo", "algorithm.loss.average"),
        ("orpo", "max_completion_length=9", "model.max_length"),
        ("grpo", "validation.num_generations=4", "did you mean validation.samples_per_prompt?"),
        ("ppo", "algorithm.critic.learning_rate=1", "did you mean algorithm.critic.optimizer.lr?"),
        ("grpo", "train.optimizer.epsilon=1", "did you mean train.optimizer.eps?"),
        ("grpo", "model.alpha=1", "did you mean model.lora.alpha?"),
        ("grpo", "data.revision=main", "data.train.revision"),
        ("sft", "warmup_ratio=0.1", "train.schedule.warmup? It counts updates, so multiply"),
        ("sft", "train.schedule.warmup=0.1", "is not a ratio"),
        ("sft", "train.gradient_accumulation_steps=4", "update's rows on all devices"),
        ("grpo", "per_device_train_batch_size=4", "update's completions on all devices"),
        ("sft", "learning_rat=1", "did you mean train.optimizer.lr?"),
        ("sft", "packing=true", "Pawl has no need of it"),
        ("sft", "train.packing=true", "Pawl always packs"),
        ("sft", "model.lora.use_dora=true", "Pawl has no such setting"),
        ("sft", "peft_config.r=4", "peft_config.r: did you mean model.lora.rank?"),
        ("sft", "training.learning_rate=1", "training.learning_rate: did you mean train.optimizer.lr?"),
    ],
)
def test_the_answer_suits_the_algorithm_and_the_section(algorithm, override, answer):
    assert answer in refusal(algorithm, override)


def test_a_whole_config_gets_one_message_that_shows_no_value(tmp_path):
    (tmp_path / "trl.yaml").write_text(TRL_FILE)
    with pytest.raises(InputError) as caught:
        load_recipe(tmp_path / "trl.yaml")
    (message,) = caught.value.problems
    assert message.startswith("this is a TRL config")
    for part in ("seems to be grpo\n", "learning_rate: train.optimizer.lr\n", "algorithm.kl_coef", "--run-dir"):
        assert part in message
    for part in ("no need of: logging_steps\n", "no such setting: min_p\n", "Not recognised: my_own_flag\n"):
        assert part in message
    assert "do-not-show" not in message


def test_a_config_that_several_trainers_could_take_gets_the_answer_for_each():
    config = {"model_name_or_path": "m", "learning_rate": 1, "beta": 0.1}
    with pytest.raises(InputError, match=r"beta, with grpo: .*kl_coef\n.*beta, with dpo or kto .*: algorithm\.beta"):
        load_recipe(config)
    with pytest.raises(InputError, match=r"\n  beta: algorithm\.beta\n"):
        load_recipe(config, ["algorithm.type=orpo"])
    with pytest.raises(InputError, match="seems to be dpo\n"):
        load_recipe(config | {"loss_type": ["sigmoid"]})
