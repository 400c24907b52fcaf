"""A run that an earlier maths reward graded keeps its identity, and is told of the upgrade if it trains on."""

from pawl.components.runs import lineage
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.lineage import describe_reward, extend_history, grading_changes, reward_changes
from pawl.components.storage.run_records import RewardVersion


def test_an_upgrade_begins_a_new_stretch_of_the_same_reward(recipe_with, monkeypatch):
    inputs = open_inputs(recipe_with("environment={type: math}", "data.answer_key=digit"), None)
    current, name = describe_reward(inputs), lineage.fingerprint(inputs)
    released = RewardVersion(1, "math", None)
    assert not reward_changes(released, current) and grading_changes(released, current)
    assert [reward.from_step for reward in extend_history([released], current, 4)] == [1, 4]
    assert extend_history([current], current, 4) == (current,)
    monkeypatch.setattr(lineage, "MATHS_VERSION", 1)
    assert lineage.fingerprint(inputs) == name
