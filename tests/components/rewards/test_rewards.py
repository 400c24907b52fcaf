"""Rewards in mixtures, reward models, and what failed gradings lead to."""

import json

import numpy as np
import pytest
import torch
import transformers

from pawl.components.config.section import as_mapping
from pawl.components.errors import InputError, PawlError
from pawl.components.records import Group, Sample
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.failures import check_gradings, outcomes_of
from pawl.components.rewards.grader import Grader
from pawl.components.rewards.identity import reward_code, reward_key
from pawl.components.rewards.reward_model import ModelReward
from pawl.components.runs.inputs import open_inputs
from pawl.pipelines.commands.score import score
from tests.components.datasets import dataset_of
from tests.tiny import tiny_module, tiny_tokenizer, write_rows

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>\n{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)


@pytest.fixture
def mixture(recipe_with, tmp_path):
    """Three datasets: two with functions of the same name in files of their own, and one with the recipe's reward."""
    (tmp_path / "parts.py").write_text("def score(p, c, row):\n    return {'size': len(c), 'form': 1 / int(c)}\n")
    (tmp_path / "plain.py").write_text("def score(p, c, row):\n    return -1 / int(c)\n")
    rows = str(write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "digit": "2"}]))
    own = [
        {"name": rows, "environment": {"type": "python", "function": f"{tmp_path}/{x}.py:score"}}
        for x in ("parts", "plain")
    ]
    return lambda *overrides: recipe_with(f"data.train={json.dumps([*own, rows])}", *overrides)


def test_each_sample_is_graded_by_its_own_datasets_environment(mixture):
    recipe = mixture("data.train.0.environment.on_error=exclude", "data.train.1.environment.on_error=zero")
    inputs, ids = open_inputs(recipe), np.arange(3)
    groups = [
        Group(prompt, tuple(Sample(f"{prompt.draw}-{x}", prompt.draw, ids, ids > 1, completion=x) for x in "20"))
        for prompt in inputs.train.draw(range(4))
    ]
    with Grader(recipe) as grader:
        grader.require_code(inputs.reward_code)
        notes = grader.annotate(groups)
    components = [{"size": 1, "form": 0.5}, {"score": -0.5}, {"score": 1 / 3}, {"size": 1, "form": 0.5}]
    assert [notes[f"{draw}-2"].grade.components for draw in range(4)] == components
    assert [notes[f"{draw}-2"].grade.reward for draw in range(4)] == [1.5, -0.5, 1 / 3, 1.5]
    assert [notes[f"{draw}-0"].weight for draw in range(4)] == [0, None, None, 0]

    outcomes = outcomes_of(groups, notes)
    assert "3 of 8 gradings failed. The first in data.train.0: ZeroDivisionError" in check_gradings(recipe, outcomes)
    assert check_gradings(recipe, [x for x in outcomes if not x.first_error]) is None
    assert "3 of 8" in check_gradings(mixture("environment.on_error=stop"), outcomes)  # None of its own failed.
    with pytest.raises(PawlError, match=r"3 of 8 gradings of step 2 failed. The first in data.train.1.*plain.py"):
        check_gradings(mixture("data.train.1.environment.on_error=stop"), outcomes, "step 2")
    with pytest.raises(PawlError, match="All 2 gradings failed"):
        check_gradings(recipe, outcomes[1:2])


def test_the_rewards_identity_follows_every_file_and_not_their_places(mixture, tmp_path):
    def key(*overrides):
        return reward_key(mixture(*overrides), reward_code(mixture(*overrides)))

    first, moved = key(), f"data.train.1.environment.function={tmp_path}/moved.py:score"
    (tmp_path / "plain.py").rename(tmp_path / "moved.py")
    assert key(moved, "environment.workers=2") == first
    (tmp_path / "moved.py").write_text("def score(p, c, row):\n    return 0\n")
    assert key(moved) != first


def test_scoring_a_file_for_a_mixture_asks_which_dataset_a_row_is_from(mixture, tmp_path):
    (tmp_path / "a.csv").write_text("Completion;source\n2;train.1\n2;train.0\n")
    assert [row["reward"] for row in score(as_mapping(mixture()), tmp_path / "a.csv")] == [-0.5, 1.5]
    with pytest.raises(InputError, match=r'line 1: .*"source": train.0 or train.1'):
        score(as_mapping(mixture()), write_rows(tmp_path / "a.jsonl", [{"completion": "2"}]))


def test_scoring_reads_the_finish_reasons_of_api_logs_and_refuses_others(recipe_with, tmp_path):
    (tmp_path / "cut.py").write_text("def score(completion, finish_reason):\n    return finish_reason == 'length'\n")
    recipe = as_mapping(recipe_with(f"environment.function={tmp_path}/cut.py:score"))
    rows = [{"completion": "2", "finish_reason": x} for x in (None, "length", "tool_calls", "max_tokens", "lenght")]
    assert [row["reward"] for row in score(recipe, write_rows(tmp_path / "a.jsonl", rows[:-1]))] == [0, 1, 0, 1]
    with pytest.raises(InputError, match=r'line 5: "finish_reason" must be "stop" or "length"'):
        score(recipe, write_rows(tmp_path / "b.jsonl", rows))


def save_scorer(folder, seed=0, template=TEMPLATE, **changes):
    config = tiny_module(max_position_embeddings=40, **{"num_labels": 1} | changes).config
    torch.manual_seed(seed)
    module = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    module.save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return module


def scorer_recipe(recipe_with, folder, *overrides):
    return recipe_with(f"environment={{type: reward_model, model: {folder}}}", *overrides)


@pytest.mark.parametrize(("template", "pad"), [(TEMPLATE, 0), (TEMPLATE, None), (None, 2)], ids=range(3))
def test_a_reward_model_scores_the_tokens_that_its_training_would_have_had(recipe_with, toy, tmp_path, template, pad):
    module = save_scorer(tmp_path / "scorer", template=template, pad_token_id=pad)
    framing = "data.system_prompt=s", "data.prompt_template=q {prompt}"
    rows = [{"prompt": "a" * size, "chosen": "b" * size, "rejected": "c d"} for size in (1, 9, 4)]
    pairs = dataset_of(toy, tmp_path, rows, "algorithm.type=reward_model", *framing, tokenizer=tiny_tokenizer(template))
    examples = [(group.prompt, sample) for group in pairs.examples(range(3)) for sample in group.samples]
    expected = [module(torch.tensor(sample.token_ids).long()[None]).logits.item() for _, sample in examples]

    recipe = scorer_recipe(recipe_with, tmp_path / "scorer", *framing, "environment.microbatch_tokens=60")
    attempts = [Attempt(prompt.text, sample.completion, prompt.row) for prompt, sample in examples]
    environment = ModelReward(recipe.environment, recipe.data.sources(), may_use_gpu=False)
    too_long, *grades = environment.grade([Attempt("a", "b" * 40, rows[0]), *attempts])
    assert [grade.reward for grade in grades] == pytest.approx(expected, abs=1e-5)
    assert len({round(value, 3) for value in expected}) == 6
    assert "context is 40" in too_long.error


def test_a_reward_model_grades_from_its_process_and_is_known_by_its_weights(recipe_with, tmp_path):
    modules = [save_scorer(tmp_path / name, seed) for name, seed in (("a", 0), ("copy", 0), ("other", 1))]
    recipes = [scorer_recipe(recipe_with, tmp_path / name) for name in ("a", "copy", "other")]
    keys = [reward_key(recipe, reward_code(recipe)) for recipe in recipes]
    assert keys[0] == keys[1] != keys[2]
    with Grader(recipes[0]) as grader:
        grader.require_code(reward_code(recipes[0]))
        (grade,) = grader.grade([Attempt("a", "b", {"prompt": "a"})])
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    expected = modules[0](**tiny_tokenizer(TEMPLATE).apply_chat_template(turns, return_tensors="pt")).logits.item()
    assert grade.reward == pytest.approx(expected, abs=1e-5)


def test_only_a_classifier_with_one_label_is_a_reward_model(recipe_with, toy, tmp_path):
    save_scorer(tmp_path, num_labels=2)
    for folder in (tmp_path, toy["model"]["name"]):
        with pytest.raises(InputError, match="not a sequence classifier with one label"):
            reward_code(scorer_recipe(recipe_with, folder))
