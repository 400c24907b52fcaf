"""A toy task for each algorithm, with settings under which a tiny random model learns it in `STEPS` steps."""

import re
from pathlib import Path

from tests.tiny import save_tiny_model, write_rows

STEPS = 12
MANUAL = (Path(__file__).parents[1] / "docs/algorithms.md").read_text()
OWN_CODE = re.search(r"```python\n(# my_maths.py\n.*?)```", MANUAL, re.DOTALL)[1]
NAMED_REWARDS = """
def score(prompt, completion, row):
    return {"digits": completion.count(row["digit"]) / 3, "loud": 100.0 * any(c.isdigit() for c in completion)}
"""
_TWO_UPDATES = "train.batch_size=16"
ON_POLICY = {
    "gspo": f"algorithm.type=gspo {_TWO_UPDATES} train.schedule.warmup=2",
    "dapo": f"algorithm.type=dapo {_TWO_UPDATES} algorithm.shaping.scale_to=[-1,1] algorithm.shaping.overlong_buffer=1 "
    "algorithm.shaping.overlong_penalty=0.01 algorithm.dynamic_sampling.max_rounds=30",
    "cispo": f"algorithm.type=cispo {_TWO_UPDATES} algorithm.loss.correction.type=tis algorithm.loss.correction.high=2",
    "gdpo": "algorithm.type=gdpo environment.function={folder}/named.py:score train.optimizer.name=muon",
    "reinforce_plus_plus": "algorithm.type=reinforce_plus_plus "
    "algorithm.kl_coef=1e-3 algorithm.kl.applied_to=advantage",
    "rloo": "algorithm.type=rloo algorithm.kl_coef=0.001",
    "dr_grpo": "algorithm.type=dr_grpo train.activation_checkpointing=true",
    "ppo": f"algorithm.type=ppo {_TWO_UPDATES} algorithm.critic.warmup_steps=1 algorithm.critic.optimizer.lr=3e-3",
    "ppo-head": f"algorithm.type=ppo {_TWO_UPDATES} algorithm.critic.kind=head algorithm.critic.optimizer.lr=3e-3",
    "ppo-ranks": "algorithm.type=ppo algorithm.critic.workers=2 resources.colocate=false algorithm.kl_coef=0.001",
    "own": "algorithm.advantage.function={folder}/own.py:advantage algorithm.loss.function={folder}/own.py:loss",
}
OFFLINE = {
    "sft": "algorithm.type=sft train.schedule.warmup=1 train.schedule.decay=cosine train.schedule.final_factor=0.5",
    "dpo": "algorithm.type=dpo algorithm.beta=1 model.lora.rank=4 train.backend.workers=2",
    "reward_model": "algorithm.type=reward_model",
    "kto": "algorithm.type=kto algorithm.beta=1 train.backend.workers=2",
    "orpo": "algorithm.type=orpo algorithm.sft_on_prompt=false",
    "simpo": "algorithm.type=simpo algorithm.beta=2",
}


def family_recipe(name, toy, folder, *more):
    """The recipe as a mapping, and its overrides."""
    if not (folder / "sharp").exists():
        (folder / "named.py").write_text(NAMED_REWARDS)
        (folder / "own.py").write_text(OWN_CODE)
        save_tiny_model(folder / "sharp")
    overrides = [f"train.steps={STEPS}", "train.optimizer.lr=1e-2", "checkpoint.every=4", "validation.every=4"]
    overrides += ["logging.register=false", *(ON_POLICY | OFFLINE)[name].format(folder=folder).split(), *more]
    if any(override.startswith("model.lora") for override in overrides):
        overrides.append(f"model.name={folder}/sharp")  # The toy's head is so small that, frozen, it bounds the logits.
    if name in ON_POLICY:
        return toy, overrides
    rows = [_row(name, f"{letter} {digit}", digit) for letter in "abcdefghijklm" for digit in "17"]
    files = {"train": rows[:20], "validation": rows[20:]}
    data = {role: str(write_rows(folder / f"{name}-{role}.jsonl", some)) for role, some in files.items()}
    train = {"batch_size": 8}
    return {"model": toy["model"], "resources": toy["resources"], "data": data, "train": train}, overrides


def _row(name, prompt, digit):
    if name == "sft":
        turns = [("user", prompt), ("assistant", digit * 3), ("user", "again"), ("assistant", "no")]
        return {"messages": [{"role": role, "content": text} for role, text in turns]}
    return {"prompt": prompt, "chosen": digit * 3, "rejected": "xyz"[: int(digit) % 3 + 1] + prompt[0]}
