"""A toy pipeline: a tiny model learns to answer with the digit that the prompt ends on."""

import yaml

from tests.tiny import TOY_REWARD, write_rows


def toy_pipeline(toy, folder):
    """Write the rows and the reward, and return a pipeline that names them by paths relative to `folder`."""
    prompts = [(f"{letter} {digit}", digit) for letter in "abcdefghijklmnopqrst" for digit in "17"]
    shapes = {
        "sft": lambda prompt, digit: {"prompt": prompt, "completion": digit * 2},
        "pairs": lambda prompt, digit: {"prompt": prompt, "chosen": digit * 2, "rejected": "xy"},
        "prompts": lambda prompt, digit: {"prompt": prompt, "digit": digit},
    }
    data = {}
    for name, shape in shapes.items():
        for role, some in (("train", prompts[:24]), ("validation", prompts[24:])):
            write_rows(folder / f"{name}-{role}.jsonl", [shape(*prompt) for prompt in some])
        data[name] = {role: f"{name}-{role}.jsonl" for role in ("train", "validation")}
    (folder / "reward.py").write_text(TOY_REWARD)
    shared = {name: toy[name] for name in ("model", "resources", "rollout")}
    shared["train"] = {"steps": 2, "optimizer": {"lr": 3e-3}}
    stages = {
        "sft": {"algorithm": {"type": "sft"}, "data": data["sft"], "train": {"batch_size": 8}},
        "dpo": {"algorithm": {"type": "dpo"}, "data": data["pairs"], "train": {"batch_size": 8}},
        "rm": {"algorithm": {"type": "reward_model"}, "data": data["pairs"], "train": {"batch_size": 8}},
        "grpo": {"data": data["prompts"], "environment": {"type": "python", "function": "reward.py:score"}},
        "compare": {"evaluate": {"against": "stage:sft"}},
    }
    return {"shared": shared, "stages": stages}


def write_pipeline(folder, pipeline, *names):
    """Write the pipeline, with only these stages if any are named, and return its file."""
    stages = {name: pipeline["stages"][name] for name in names or pipeline["stages"]}
    (folder / "steps.yaml").write_text(yaml.safe_dump(pipeline | {"stages": stages}, sort_keys=False))
    return str(folder / "steps.yaml")
