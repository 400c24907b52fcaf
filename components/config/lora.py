"""The recipe's keys for low-rank adapters."""

from dataclasses import dataclass
from typing import Literal

from pawl.components.config.section import CONTENT, FIXED, FREE, Section, key

ALL_LINEAR = "all-linear"


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Section):
    rank: int = key(8, "The rank of each adapter.", ge=1)
    alpha: float = key(16.0, "An adapter's output is scaled by this over `rank`.", gt=0)
    target_modules: tuple[str, ...] | Literal["all-linear"] = key(
        (), "Endings of layer names, such as `q_proj`. Unset or `all-linear`: every linear layer but the output."
    )
    exclude_modules: tuple[str, ...] = key((), "Endings of the names of layers to leave out.")
    base: Literal["compute", "nf4"] = key(
        "compute", "How the frozen model is held: in `model.precision`, or in 4 bits (QLoRA).", if_absent="compute"
    )
    init: Literal["uniform", "xavier"] = key(
        "uniform", "How each A is drawn: as in peft, or from Xavier's normal distribution.", if_absent="uniform"
    )
    dropout: float = key(0.0, "The adapters' dropout during an update.", ge=0, lt=1, resume=FIXED, if_absent=0.0)
    dropout_on: Literal["input", "output"] = key(
        "input", "The side of each adapter that `dropout` applies to.", resume=FIXED, if_absent="input"
    )
    train_embeddings: bool = key(False, "Also train the embeddings and the output layer, in full.", if_absent=False)
    new_tokens: tuple[str, ...] = key((), "Tokens to add to the tokenizer. Their embeddings are trained.", if_absent=())
    adapter: str | None = key(
        None,
        "A peft adapter's Hub id or folder to start from. It brings its own rank and layers.",
        resume=CONTENT,
        path=True,
        if_absent=None,
        min_length=1,
    )
    export_merged: bool = key(True, "Write the merged `model/` as well as `adapter/`.", resume=FREE, if_absent=True)


def exports_model(lora: LoraSettings | None) -> bool:
    """Return whether a run ends by writing a whole model, and not only adapters."""
    return lora is None or lora.export_merged
