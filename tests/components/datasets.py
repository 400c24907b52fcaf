"""Datasets on any tokenizer, without the cost of opening a model or a grader."""

from pawl.components.chat.rendering import Renderer, apply_template_setting
from pawl.components.chat.stop_tokens import with_turn_ends
from pawl.components.data.building import build_datasets, open_tables
from pawl.components.recipe.load import load_recipe
from tests.tiny import tiny_tokenizer, write_rows


class Model:
    """All that the data layer asks of `ModelInfo`."""

    def __init__(self, tokenizer, max_length, stops):
        self.max_length, self.stop_token_ids = max_length, stops
        self.tokenizer_digest = tokenizer.chat_template


def datasets_of(toy, *overrides, tokenizer=None, max_length=400, stops=()):
    is_offline = any(f"algorithm.type={name}" in overrides for name in ("sft", "dpo", "reward_model"))
    base = {name: value for name, value in toy.items() if not is_offline or name not in ("environment", "rollout")}
    recipe, tokenizer = load_recipe(base, ["data.validation=null", *overrides]), tokenizer or tiny_tokenizer()
    apply_template_setting(tokenizer, recipe.model)
    tables = open_tables(recipe.data, "train", None) | open_tables(recipe.data, "validation", None)
    renderer = Renderer(tokenizer, recipe.model.chat_template_kwargs)
    stops = with_turn_ends(tokenizer, recipe.model.chat_template_kwargs, (tokenizer.eos_token_id, *stops))
    return build_datasets(recipe, tables, Model(tokenizer, max_length, stops), renderer)


def dataset_of(toy, folder, rows, *overrides, **options):
    return datasets_of(toy, f"data.train={write_rows(folder / 'rows.jsonl', rows)}", *overrides, **options)[0]
