"""The recipe's keys for rows and their rewards."""

from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal

from pawl.components.recipe.episodes import PlayedSettings
from pawl.components.recipe.grading import GraderSettings
from pawl.components.recipe.images import ImageSettings
from pawl.components.recipe.section import Section, key

Role = Literal["train", "validation"]
EnvironmentSettings = GraderSettings | PlayedSettings


@dataclass(frozen=True, kw_only=True)
class RowSettings(Section):
    """How rows are read. What a dataset leaves unset, it takes from `data`."""

    prompt_key: str | None = key(None, "The column of prompts or conversations. Unset: recognised by name.")
    answer_key: str | None = key(None, "The column of answers, for `math` or `sft`. Unset: recognised by name.")
    chosen_key: str | None = key(None, "The column of preferred answers. Unset: recognised by name.")
    rejected_key: str | None = key(None, "The column of rejected answers. Unset: recognised by name.")
    image_key: str | None = key(None, "The column of a row's image or images. Unset: recognised by name.")
    system_prompt: str | None = key(None, "Put before each prompt that has no system message of its own.")
    prompt_template: str | None = key(None, "Text around the last user message, with `{prompt}` in its place.")

    def row_settings(self) -> dict[str, Any]:
        """Those that are set."""
        return {field.name: value for field in fields(RowSettings) if (value := getattr(self, field.name)) is not None}


@dataclass(frozen=True, kw_only=True)
class DataSource(RowSettings):
    name: str | None = key(None, "A file, folder, glob, Hub dataset id, or `word-problems`.", path=True, min_length=1)
    subset: str | None = key(None, "The Hub dataset's configuration, or the task of `reasoning-gym`.")
    options: dict[str, Any] = key(
        dict, "Arguments of `transform`, or for `reasoning-gym` `size`, `seed` and the task's own."
    )
    split: str | None = key(None, "Of a Hub or built-in dataset. Unset: `train`; for validation, a held-out split.")
    repo: str | None = key(None, "In place of `name`: a DVC or Git repository, as a folder or URL.", path=True)
    path: str | None = key(None, "The file within `repo`.", min_length=1)
    revision: str | None = key(None, "A branch, tag or commit of `repo` or of the Hub dataset. Unset: the newest.")
    transform: str | None = key(None, "`file.py:name` of a function from the rows to other rows.", path=True)
    weight: float | None = key(None, "In a training mixture, its share of the draws. Unset: by its size.", gt=0)
    environment: EnvironmentSettings | None = key(None, "Its own reward. Unset: the recipe's.", discriminator="type")


@dataclass(frozen=True, kw_only=True)
class DataSettings(RowSettings):
    train: DataSource | tuple[DataSource, ...] = key(
        MISSING, "The training rows, or a list of datasets to mix. Plain text stands for `{name: TEXT}`."
    )
    validation: DataSource | tuple[DataSource, ...] | None = key(None, "The held-out rows, in the same form.")
    validation_split: float | None = key(
        None, "In place of `validation`: hold out this share of the training rows or, from 1 up, this many.", gt=0
    )
    shuffle: bool = key(True, "Draw the rows in a new seeded order each epoch.")
    overlong: Literal["drop", "truncate", "error"] = key("drop", "What to do with a row beyond `model.max_length`.")
    max_prompt_length: int | None = key(None, "When sampling, a prompt with more tokens is over-long too.", ge=1)
    malformed: Literal["error", "drop"] = key("error", "What to do with a row that lacks what the algorithm needs.")
    images: ImageSettings | None = key(None, "Limits on the images of rows and episodes. Unset: the defaults.")

    @property
    def has_validation(self) -> bool:
        return self.validation is not None or self.validation_split is not None

    def stated(self, role: Role) -> dict[str, DataSource]:
        """The datasets as the recipe has them, by their place in `data`: `train`, or `train.0`, `train.1`..."""
        given = getattr(self, role)
        if isinstance(given, tuple):
            return {f"{role}.{index}": source for index, source in enumerate(given)}
        return {} if given is None else {role: given}

    def sources(self, *roles: Role) -> dict[str, DataSource]:
        """As `stated`, by default for both roles, with the settings that each dataset takes from this section."""
        stated = (item for role in roles or ("train", "validation") for item in self.stated(role).items())
        shared = self.row_settings()
        return {place: replace(source, **shared | source.row_settings()) for place, source in stated}
