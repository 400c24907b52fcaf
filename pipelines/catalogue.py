"""The shipped recipes: what each is for, what it needs, and how far it has been tried."""

from itertools import takewhile
from typing import Any

from pawl.components.recipe.load import load_recipe
from pawl.pipelines.recipe_source import shipped_recipes

_AS_SHIPPED, _ON_TINY, _NEVER = "as shipped, on a CPU", "only with a tiny model", "never"
_RUN = {
    _AS_SHIPPED: "agent calculator code distillation dpo gsm8k guess-number opd pictures pictures-sft ppo quickstart "
    "reward-model sft-lora",
    "on a CPU, with other rows": "off-policy-distillation sft xtoken",
    _ON_TINY: "cispo dapo dr-grpo gdpo gspo reinforce-plus-plus rloo",
    _NEVER: "grpo-1.5b-1gpu grpo-30b-moe-32gpu grpo-8b-8gpu sft-235b-moe-256gpu",
}


def list_recipes() -> list[dict[str, Any]]:
    found, tried = [], {name: how for how, names in _RUN.items() for name in names.split()}
    for name, path in shipped_recipes().items():
        recipe, comment = load_recipe(path), takewhile(lambda x: x.startswith("#"), path.read_text().splitlines())
        nodes, gpus = recipe.resources.nodes, recipe.resources.gpus_per_node
        hardware = "a CPU or any GPU" if gpus in ("auto", 0) else f"{nodes * gpus} x 80 GB GPU"
        about = {
            "algorithm": recipe.algorithm.type,
            "model": recipe.model.name,
            "hardware": hardware,
            "run": tried[name],
        }
        found.append({"name": name} | about | {"about": " ".join(line.lstrip("# ") for line in comment)})
    return found
