import pytest
import torch
from torch.optim import lr_scheduler

from pawl.components.packing.updates import plan_updates

IDS = [str(number) for number in range(32)]


def rates(recipe, role="policy"):
    steps = range(1, recipe.train.steps + 1)
    return [u.rates[role] for step in steps for u in plan_updates(IDS, recipe, step, steps[-1]) if role in u.rates]


def torch_rates(count, milestones, *makers):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=3e-3)
    scheduler = lr_scheduler.SequentialLR(optimizer, [make(optimizer) for make in makers], milestones)
    for _ in range(count):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()


def test_updates_cover_the_rollout_once_per_pass(recipe_with):
    updates = plan_updates(IDS, recipe_with("train.batch_size=16", "train.passes=2"), 1, 4)
    assert [update.sample_ids for update in updates] == [IDS[:16], IDS[16:]] * 2


def test_warm_up_and_cosine_decay_count_updates_as_torch_does(recipe_with):
    recipe = recipe_with("train.batch_size=8", "train.schedule={warmup: 3, decay: cosine, final_factor: 0.1}")
    warm_up, decay = lr_scheduler.LinearLR, lr_scheduler.CosineAnnealingLR
    expected = torch_rates(16, [3], lambda x: warm_up(x, 0.25, 1, 3), lambda x: decay(x, 13, 3e-4))
    assert rates(recipe) == pytest.approx(list(expected))


def test_a_chain_with_milestones_equals_torch_s(recipe_with):
    phases = "[{until: 2, start: 0.1, end: 1}, {until: 5, shape: constant}, {until: 9, start: 0.5, end: 0.2}]"
    linear = lr_scheduler.LinearLR
    makers = lambda x: linear(x, 0.1, 1, 2), lambda x: linear(x, 1, 1, 3), lambda x: linear(x, 0.5, 0.2, 4)
    recipe = recipe_with("train.steps=12", f"train.schedule.phases={phases}")
    assert rates(recipe) == pytest.approx(list(torch_rates(12, [2, 5], *makers)))


@pytest.mark.parametrize("kind", ["model", "head"])
def test_the_policy_and_its_schedule_wait_for_the_critic_s_warm_up(recipe_with, kind):
    critic = f"algorithm.critic={{kind: {kind}, warmup_steps: 2, optimizer: {{lr: 0.5}}}}"
    recipe = recipe_with("algorithm.type=ppo", critic, "train.schedule.warmup=1")
    assert (rates(recipe), rates(recipe, "critic")) == ([1.5e-3, 3e-3], [0.5] * 4)
    assert [list(update.rates) for update in plan_updates(IDS, recipe, 2, 4)] == [["critic"]]
