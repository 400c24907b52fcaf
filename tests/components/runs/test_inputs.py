import json

import pytest

from pawl.components.algorithms.base import build_algorithm
from pawl.components.core.files import hash_file
from pawl.components.core.handles import Progress
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.records import OLD_LOGPROBS, REFERENCE_LOGPROBS, Sampling, samples_of
from pawl.components.rollout.generation import roll_out
from pawl.components.runs.backends import build_engine, build_trainer
from pawl.components.runs.inputs import open_inputs, training_rows_digest
from tests.tiny import EOS, save_tiny_model, tiny_module, tiny_tokenizer, write_rows

CUSTOM_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_epochs_end_on_a_short_step_and_go_on_from_there(recipe_with):
    inputs = open_inputs(recipe_with("train.epochs=2", "rollout.prompts_per_step=6"))  # 20 rows.
    assert inputs.total_steps(Progress()) == 7
    assert inputs.next_draws(Progress(6, 36)) == range(36, 40)
    assert inputs.total_steps(Progress(4, 20)) == 8


def test_validation_has_its_own_sampling_and_row_cap(recipe_with):
    own = "validation={max_rows: 2, temperature: 0.5, top_k: 3, max_new_tokens: 9, samples_per_prompt: 2}"
    inputs = open_inputs(recipe_with(own, "rollout.stop_token_ids=[9]"))
    spec, training = inputs.rollout_spec(held_out=True), inputs.rollout_spec()
    assert (len(inputs.validation), spec.sampling, spec.max_new_tokens) == (2, Sampling(0.5, 3), 9)
    assert (training.sampling, training.max_new_tokens, training.stop_token_ids) == (Sampling(), 3, (EOS, 9))


def test_a_completion_never_runs_past_max_length(recipe_with, device):
    inputs = open_inputs(recipe_with("model.max_length=9"))
    engine = build_engine(inputs.recipe, inputs.model, device, str)
    samples = samples_of(roll_out(engine, inputs.train.draw(range(3)), inputs.rollout_spec(), str))
    assert max(len(sample.token_ids) for sample in samples) == 9
    assert "less room" in inputs.notes()[0]


@pytest.mark.parametrize(
    ("overrides", "passes"),
    [
        ([], set()),
        (["train.batch_size=32"], set()),
        (["train.batch_size=16"], {OLD_LOGPROBS}),
        (["train.passes=2", "algorithm.kl_coef=0.1"], {OLD_LOGPROBS, REFERENCE_LOGPROBS}),
    ],
)
def test_only_needed_passes_run_and_only_needed_models_load(recipe_with, overrides, passes, device):
    inputs = open_inputs(recipe_with(*overrides))
    assert set(build_algorithm(inputs.recipe).queries) == passes
    has_copy = build_trainer(inputs.recipe, inputs.model.files, device)._reference is not None
    assert has_copy == (REFERENCE_LOGPROBS in passes)


def test_the_tokenizer_may_come_from_elsewhere(recipe_with, tmp_path):
    tiny_module().save_pretrained(tmp_path / "bare")
    tiny_tokenizer("x{{ messages[0].content }}").save_pretrained(tmp_path / "tokenizer")
    with pytest.raises(InputError, match=r"model\.tokenizer"):
        open_inputs(recipe_with(f"model.name={tmp_path / 'bare'}"))
    inputs = open_inputs(recipe_with(f"model.name={tmp_path / 'bare'}", f"model.tokenizer={tmp_path / 'tokenizer'}"))
    assert tiny_tokenizer().decode(inputs.train.draw([0])[0].token_ids) == "xa 1"


def test_truncated_weights_are_found_before_any_worker_loads_them(recipe_with, tmp_path):
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors"):
        open_inputs(recipe_with(f"model.name={tmp_path}"))


def test_missing_weights_are_not_made_up(recipe_with, tmp_path, device):
    tiny_module().model.save_pretrained(save_tiny_model(tmp_path))
    inputs = open_inputs(recipe_with(f"model.name={tmp_path}"))
    with pytest.raises(InputError, match="lm_head"):
        build_trainer(inputs.recipe, inputs.model.files, device)


def test_a_template_token_that_the_model_lacks_is_refused(recipe_with, tmp_path):
    tokenizer = tiny_tokenizer("<new>{{ messages[0].content }}")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="the model has only"):
        open_inputs(recipe_with(f"model.tokenizer={tmp_path}"))


def test_settings_that_others_leave_idle_earn_a_note(recipe_with):
    idle = ("algorithm.loss.clip_high=0.28", "train.logprob_tokens=9", "validation.every=3")
    assert len(open_inputs(recipe_with(*idle, "data.validation=null")).notes()) == 3
    assert open_inputs(recipe_with(*idle, "train.passes=2")).notes() == []


def test_a_model_quantised_to_integers_is_refused(recipe_with, tmp_path):
    save_tiny_model(tmp_path, quantization_config={"quant_method": "gptq"})
    with pytest.raises(InputError, match="is quantised with gptq"):
        open_inputs(recipe_with(f"model.name={tmp_path}"))


def test_a_models_own_code_runs_only_when_trusted(recipe_with, tmp_path, device):
    config = json.loads((save_tiny_model(tmp_path) / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(CUSTOM_CODE)
    if device.type == "cpu":  # Once trusted, transformers remembers the class for the rest of the process.
        with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
            open_inputs(recipe_with(f"model.name={tmp_path}"))
    inputs = open_inputs(recipe_with(f"model.name={tmp_path}", "model.trust_remote_code=true"))
    assert type(build_trainer(inputs.recipe, inputs.model.files, device).model.module).__name__ == "OwnModel"


def test_an_algorithm_that_does_not_sample_gets_examples_and_no_reward(toy, tmp_path):
    rows = write_rows(tmp_path / "pairs.jsonl", [{"prompt": x, "chosen": "a", "rejected": "b"} for x in "cdef"])
    data = {"train": str(rows), "validation_split": 1}
    recipe = load_recipe({"model": toy["model"], "data": data, "algorithm": {"type": "dpo"}})
    inputs = open_inputs(recipe)
    assert (inputs.reward_code, inputs.reward_key, inputs.notes()) == (None, None, [])
    assert (len(inputs.train), len(inputs.validation), recipe.data.has_validation) == (3, 1, True)
    assert [sample.id for sample in samples_of(inputs.train.examples([7, 8], 0))] == ["7-0", "7-1", "8-0", "8-1"]
    assert inputs.train.digest() == training_rows_digest(recipe) != inputs.validation.digest()
    assert inputs.train.origins() == [{"source": "train", "path": str(rows), "sha256": hash_file(rows)}]
