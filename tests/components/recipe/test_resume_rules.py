from dataclasses import fields

import pytest

from pawl.components.config.schema import Recipe
from pawl.components.config.section import CONTENT, FIXED, FREE, NEVER, NEXT_STEP, STATE
from pawl.components.recipe.keys import sections
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.resume_rules import fixed_settings, resume_rule


def keys_without_a_rule(section, prefix=""):
    for field in (field for field in fields(section) if not field.metadata["resume"]):
        if not sections(field):
            yield prefix + field.name
        for inner in sections(field):
            yield from keys_without_a_rule(inner, f"{prefix}{field.name}.")


def test_every_key_has_a_rule_of_its_own_or_from_its_section():
    assert list(keys_without_a_rule(Recipe)) == [], "Declare these with key(..., resume=RULE)."


@pytest.mark.parametrize(
    ("key", "environment", "rule"),
    [
        ("train.steps", "math", FREE),
        ("rollout.engine.options.a", "math", FREE),
        ("data.train.1.environment.on_error", "math", CONTENT),
        ("algorithm.loss.function", "math", CONTENT),
        ("algorithm.teachers.0.name", "none", CONTENT),
        ("algorithm.teachers.0.weight", "none", FIXED),
        ("algorithm.kl_coef", "math", FIXED),
        ("algorithm.removed_since", "math", FIXED),
        ("environment.options.a", "python", NEXT_STEP),
        ("environment.options.a", "episode", FIXED),
        ("algorithm.critic.optimizer.name", "math", STATE),
        ("model.lora.rank", "math", STATE),
        ("model.precision", "math", NEVER),
    ],
)
def test_a_key_has_its_rule(key, environment, rule):
    assert resume_rule(key, {"environment.type": environment}) is rule


def test_a_lone_teacher_has_the_fixed_settings_of_a_list_of_one():
    raw = {"model": {"name": "a/b"}, "data": {"train": "rows.jsonl"}, "algorithm": {"type": "opd"}}
    lone, listed = (fixed_settings(load_recipe(raw, [f"algorithm.teachers={x}"])) for x in ("c/d", "[e/f]"))
    assert lone == listed
    assert lone["algorithm.teachers.0.weight"] == 1
