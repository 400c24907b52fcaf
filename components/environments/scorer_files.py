"""Finding a reward model, and checking it without loading its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import AutoConfig

from pawl.components.errors import InputError, brief
from pawl.components.models.files import find_files, load_tokenizer, model_digest, weight_files
from pawl.components.recipe.grading import ScorerSettings
from pawl.components.recipe.schema import ModelSettings
from pawl.components.storage.files import digest_of


@dataclass(frozen=True)
class ScorerFiles:
    folder: Path
    tokenizer: Any
    context: int | None
    digest: str  # Of the weights, the vocabulary and the chat template.


def inspect_scorer(settings: ScorerSettings) -> ScorerFiles:
    files = find_files(settings.model, settings.revision, "environment.model", with_weights=True)
    if settings.revision and not files.commit:
        raise InputError(f"environment.revision is for Hub models, and {settings.model} is a folder")
    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=settings.trust_remote_code)
        for file in weight_files(files.folder):
            safe_open(file, "np")
    except Exception as error:  # transformers and safetensors raise many types for one fault: it cannot be read.
        raise InputError(f"environment.model: cannot read {settings.model} ({brief(error)})") from None
    is_custom = "AutoModelForSequenceClassification" in (getattr(config, "auto_map", None) or {})
    is_classifier = is_custom or any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    if not is_classifier or config.num_labels != 1:
        raise InputError(f"environment.model: {settings.model} is not a sequence classifier with one label")
    own = ModelSettings(
        name=settings.model,
        chat_template_kwargs=settings.chat_template_kwargs,
        trust_remote_code=settings.trust_remote_code,
    )
    try:
        tokenizer = load_tokenizer(files, own)
    except InputError as error:
        reason = str(error).replace("; name one with model.tokenizer", "").removeprefix("model.")
        raise InputError(f"environment.model: {reason}") from None
    digest = digest_of(model_digest(files.folder), tokenizer.get_vocab(), tokenizer.chat_template)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return ScorerFiles(files.folder, tokenizer, context, digest)
