"""What a trained model's folder holds besides its weights, so that stock libraries use it as it was trained."""

from pathlib import Path

from pawl.components.images.sight import open_format
from pawl.components.models.files import ModelInfo, load_tokenizer, write_pad_token, write_stop_tokens
from pawl.components.recipe.schema import Recipe


def complete_model_folder(folder: Path, recipe: Recipe, model: ModelInfo) -> None:
    tokenizer = load_tokenizer(model.tokenizer_files, recipe.model)
    if recipe.algorithm.type == "reward_model":
        tokenizer.pad_token_id, tokenizer.padding_side = model.pad_token_id, "right"
        write_pad_token(folder, model.pad_token_id)
    else:
        write_stop_tokens(folder, (*model.stop_token_ids, *recipe.rollout.stop_token_ids))
    tokenizer.save_pretrained(folder)
    if image_format := open_format(recipe.model, source := model.files.local_folder()):
        image_format.save(source, folder)
