"""What every registered algorithm must do. The toy algorithms show that one file and one line are enough."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

from pawl.components.algorithms import ALGORITHMS, can_fork_between
from pawl.components.config.algorithms import OnPolicySettings, WithTeachers
from pawl.components.config.section import as_mapping
from pawl.components.errors import InputError
from pawl.components.models.files import inspect_model
from pawl.components.recipe import reference
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.presets import short_mapping
from pawl.components.runs.backends import build_trainer
from tests.components.algorithms.toy import RankSettings, SimpoSettings
from tests.plain_loop import plain_steps
from tests.tiny import save_tiny_model, write_rows

TOYS = {"toy_simpo": SimpoSettings, "toy_rank": RankSettings}
ANSWERS = {"prompt": {}, "demonstration": {"completion": "11"}, "pair": {"chosen": "11", "rejected": "xyz"}}
ANSWERS["labelled"] = {"completion": "11", "label": True}
every_algorithm = pytest.mark.parametrize("name", [*ALGORITHMS, *TOYS])


@pytest.fixture(autouse=True)
def _register_toys(monkeypatch, pytestconfig):
    # A reward's process unpickles the recipe, so it must be able to import the toys.
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    for name, settings in TOYS.items():
        monkeypatch.setitem(ALGORITHMS, name, settings)


@pytest.fixture
def recipe_for(toy, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def score(prompt, completion, row):\n"
        "    return {'a': sum(map(ord, completion)) % 7 / 7, 'b': len(completion) / 9}\n"
    )

    def recipe(name, *overrides):
        spec = ALGORITHMS[name].spec
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"a {n}"} | ANSWERS[spec.row_kind] for n in range(4)])
        raw = {"model": toy["model"], "data": {"train": str(rows)}, "algorithm": {"type": name}}
        raw["train"] = {"steps": 1, "batch_size": 4, "optimizer": {"lr": 0.01}}
        if spec.on_policy:
            raw["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 4}
            raw["environment"] = {"type": "python", "function": f"{tmp_path}/reward.py:score"}
        if spec.needs_teachers:
            raw["algorithm"]["teachers"] = str(save_tiny_model(tmp_path / "teacher", seed=1))
        return load_recipe(raw, overrides)

    return recipe


@every_algorithm
def test_the_spec_agrees_with_the_settings(name, recipe_for):
    algorithm = recipe_for(name).algorithm
    assert algorithm.type == name
    assert ALGORITHMS[type(algorithm).type] is type(algorithm), "The default of `type` must be a registered name."
    assert algorithm.spec.presets.keys() <= {tag for tag, each in ALGORITHMS.items() if each is type(algorithm)}
    assert algorithm.spec.on_policy == isinstance(algorithm, OnPolicySettings)
    assert algorithm.spec.needs_teachers == isinstance(algorithm, WithTeachers)
    assert algorithm.spec.needs_critic == hasattr(algorithm, "critic")


@every_algorithm
def test_the_recipe_survives_being_stored_in_full_or_in_short(name, recipe_for):
    recipe = recipe_for(name)
    assert load_recipe(json.loads(json.dumps(as_mapping(recipe)))) == load_recipe(short_mapping(recipe)) == recipe


@every_algorithm
def test_a_step_has_a_finite_loss_and_moves_the_weights(name, recipe_for):
    recipe = recipe_for(name)
    ((_, loss, trainer),) = plain_steps(recipe)
    untrained = build_trainer(recipe, inspect_model(recipe.model)[0].files, torch.device("cpu"))
    before, after = (
        torch.cat([x.flatten() for bucket in each.weight_buckets(1 << 20) for x in bucket.values()])
        for each in (untrained, trainer)
    )
    assert math.isfinite(loss)
    assert after.isfinite().all()
    assert not after.equal(before)  # The trainer skips an update whose gradient is not finite.


def test_a_new_algorithm_gets_checks_suggestions_forks_and_a_reference(recipe_for):
    for override, message in [
        ("algorithm.beta=0", "algorithm.beta: should be greater than 0"),
        ("algorithm.margin=99", "algorithm.margin is out of reach"),
        ("algorithm.margn=2", "did you mean algorithm.margin"),
        ("rollout.top_k=2", "no effect with algorithm.type toy_simpo"),
    ]:
        with pytest.raises(InputError, match=message):
            recipe_for("toy_simpo", override)
    assert can_fork_between("grpo", "toy_rank")
    assert not can_fork_between("dpo", "toy_simpo")
    assert "`algorithm.margin` | number ≥0 | `1.0` | fixed" in reference.render()


def test_listing_the_algorithms_imports_neither_torch_nor_pydantic():
    script = "import sys, pawl.components.algorithms; print(*sys.modules)"
    assert {"torch", "pydantic"}.isdisjoint(subprocess.check_output([sys.executable, "-c", script], text=True).split())
