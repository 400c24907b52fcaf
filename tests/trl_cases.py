"""The model, rows and settings on which KTO, ORPO and SimPO are compared with TRL's trainers."""

import json
from pathlib import Path

import numpy as np
import torch

from tests.tiny import tiny_module, tiny_tokenizer, write_rows

VALUES_FILE = Path(__file__).parent / "fixtures/trl_values.json"
STEPS, LR = 3, 0.02
_ANSWERS = [("111", "xy"), ("17 1", "z"), ("1", "zzy 4"), ("7711", "x"), ("11 7", "yyyy"), ("171", "1 x")]
_PROMPTS = ["a 1", "bb 7", "c", "what is 4", "e 1 e", "ff"]


def _turn(role, text):
    return [{"role": role, "content": text}]


PAIRS = [
    {"prompt": _turn("user", prompt), "chosen": _turn("assistant", good), "rejected": _turn("assistant", bad)}
    for prompt, (good, bad) in zip(_PROMPTS, _ANSWERS, strict=True)
]
LABELLED = [
    {"prompt": row["prompt"], "completion": row["chosen" if n % 3 else "rejected"], "label": bool(n % 3)}
    for n, row in enumerate(PAIRS)
]
_SIMPO = {"loss_type": "simpo", "cpo_alpha": 0.0}
# For each case: its rows, TRL's trainer with its settings, and Pawl's `algorithm` section.
CASES = {
    "kto": (LABELLED, "KTO", {}, {"type": "kto"}),
    "kto-weighted": (
        LABELLED,
        "KTO",
        {"beta": 0.5, "desirable_weight": 1.5, "undesirable_weight": 0.7},
        {"type": "kto", "beta": 0.5, "desirable_weight": 1.5, "undesirable_weight": 0.7},
    ),
    "kto-pairs": (PAIRS, "KTO", {"loss_type": "apo_zero_unpaired"}, {"type": "kto", "reference_point": "zero"}),
    "orpo": (PAIRS, "ORPO", {}, {"type": "orpo"}),
    "orpo-strong": (PAIRS, "ORPO", {"beta": 1.0}, {"type": "orpo", "beta": 1.0}),
    "simpo": (PAIRS, "CPO", _SIMPO, {"type": "simpo"}),
    "simpo-options": (
        PAIRS,
        "CPO",
        _SIMPO | {"beta": 2.0, "simpo_gamma": 1.0, "label_smoothing": 0.1, "alpha": 0.2, "cpo_alpha": 0.3},
        {"type": "simpo", "beta": 2.0, "gamma": 1.0, "label_smoothing": 0.1, "alpha": 0.2, "sft_coef": 0.3},
    ),
}


def _noise(name, shape):
    return torch.from_numpy(np.random.RandomState(list(name.encode())).standard_normal(shape))


def save_model(folder):
    """Save a tiny model whose weights do not depend on the version of torch or transformers."""
    module = tiny_module()
    for name, parameter in module.named_parameters():
        parameter.data = (0.15 * _noise(name, parameter.shape) + (parameter.dim() == 1)).float()
    module.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def movement(before, after):
    """Return each tensor's change along a random direction. Under plain SGD it is a sum of projected gradients."""
    return {
        name: ((after[name] - x).double() * _noise(f"to {name}", x.shape)).sum().item() for name, x in before.items()
    }


def trl_values():
    return json.loads(VALUES_FILE.read_text())


def recipe_of(case, model, folder):
    """Return the case as a recipe. Its rows are in TRL's order, which decides the mismatched answers."""
    rows, _, _, algorithm = CASES[case]
    rows = [rows[index] for index in trl_values()["cases"][case]["order"]]
    file = str(write_rows(folder / f"{case}.jsonl", rows))
    optimizer = {"name": "torch.optim.SGD", "lr": LR}
    return {
        "model": {"name": str(model), "precision": "float32"},
        "data": {"train": file, "validation": file, "shuffle": False},
        "algorithm": algorithm,
        "train": {"steps": STEPS, "batch_size": len(rows), "optimizer": optimizer, "max_grad_norm": None},
        "resources": {"gpus_per_node": 0},
        "logging": {"register": False},
    }


def expected_metrics(case):
    """Return what TRL logged at each step, under Pawl's names."""
    good, bad = ("desirable", "undesirable") if case.startswith("kto") else ("chosen", "rejected")
    names = {"loss": "loss", "grad_norm": "grad_norm", "kl": "kl", "rewards/margins": "rewards_margin"}
    names |= {"rewards/chosen": f"rewards_{good}_mean", "rewards/rejected": f"rewards_{bad}_mean"}
    names |= {"logps/chosen": f"logprobs_{good}_mean", "logps/rejected": f"logprobs_{bad}_mean"}
    names |= {"rewards/accuracies": "accuracy", "log_odds_chosen": "log_odds_ratio"}
    if case != "simpo":  # TRL logs 0 for a term without weight.
        names["nll_loss"] = "sft_loss"
    steps = trl_values()["cases"][case]["steps"]
    return [{ours: step[theirs] for theirs, ours in names.items() if theirs in step} for step in steps]
