"""The recipe's `data` section: the datasets, and how their rows are read."""

from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal

from pawl.components.config.episodes import MultiTurnSettings
from pawl.components.config.grading import GraderSettings
from pawl.components.config.images import ImageSettings
from pawl.components.config.section import CONTENT, FREE, Section, key

Role = Literal["train", "validation"]
EnvironmentSettings = GraderSettings | MultiTurnSettings


@dataclass(frozen=True, kw_only=True)
class RowSettings(Section):
    """The keys that say how rows are read. A dataset inherits from `data` those that it leaves unset."""

    prompt_key: str | None = key(None, "The column of prompts or conversations. Unset: detected.")
    answer_key: str | None = key(None, "The column of answers, for `math`, `sft` or `kto`. Unset: detected.")
    chosen_key: str | None = key(None, "The column of preferred answers. Unset: detected.")
    rejected_key: str | None = key(None, "The column of rejected answers. Unset: detected.")
    label_key: str | None = key(None, "The column of true or false labels, for `kto`. Unset: detected.", if_absent=None)
    image_key: str | None = key(None, "The column of images. Unset: detected.")
    system_prompt: str | None = key(None, "A system message for prompts that have none.")
    prompt_template: str | None = key(None, "Text around the last user message, which `{prompt}` stands for.")

    def row_settings(self) -> dict[str, Any]:
        """Return the row settings that are set, by name."""
        return {field.name: value for field in fields(RowSettings) if (value := getattr(self, field.name)) is not None}


@dataclass(frozen=True, kw_only=True)
class DataSource(RowSettings):
    name: str | None = key(None, "A file, folder, glob, Hub dataset id, or `word-problems`.", path=True, min_length=1)
    subset: str | None = key(
        None, "A configuration in the dataset's card, a Hub dataset's file, or the task of `reasoning-gym`."
    )
    options: dict[str, Any] = key(
        dict, "Arguments of `transform`, or of a `reasoning-gym` task, with `size` and `seed`."
    )
    split: str | None = key(
        None, "The split, such as `train[:1000]`, `train+dev` or `all`. Unset: `train`, or a held-out split."
    )
    repo: str | None = key(None, "A DVC or Git repository's folder or URL, instead of `name`.", path=True)
    path: str | None = key(None, "The file within `repo`.", min_length=1)
    revision: str | None = key(None, "A branch, tag or commit of `repo` or the Hub dataset. Unset: the newest.")
    transform: str | None = key(None, "A function that reshapes the rows, as `file.py:name`.", path=True)
    weight: float | None = key(None, "The dataset's weight in a training mixture. Unset: its size.", gt=0)
    environment: EnvironmentSettings | None = key(None, "The dataset's reward. Unset: the recipe's.")


@dataclass(frozen=True, kw_only=True)
class DataSettings(RowSettings):
    train: DataSource | tuple[DataSource, ...] = key(
        MISSING,
        "The training dataset, or a list to mix. Plain text stands for `{name: TEXT}`.",
        resume=CONTENT,
    )
    validation: DataSource | tuple[DataSource, ...] | None = key(None, "The held-out dataset, or a list.", resume=FREE)
    validation_split: float | None = key(
        None, "Instead of `validation`, hold out this fraction or number of training rows.", gt=0
    )
    shuffle: bool = key(True, "Draw the rows in a new seeded order each epoch.")
    overlong: Literal["drop", "truncate", "error"] = key("drop", "What to do with a row beyond `model.max_length`.")
    max_prompt_length: int | None = key(None, "When sampling, a prompt with more tokens is over-long too.", ge=1)
    malformed: Literal["error", "drop"] = key("error", "What to do with a row that lacks what the algorithm needs.")
    images: ImageSettings | None = key(None, "Limits on the images of rows and episodes.")

    @property
    def has_validation(self) -> bool:
        return self.validation is not None or self.validation_split is not None

    def stated(self, role: Role) -> dict[str, DataSource]:
        """Return one role's datasets as written, by their key within `data`: `train`, or `train.0`, `train.1`..."""
        given = getattr(self, role)
        if isinstance(given, tuple):
            return {f"{role}.{index}": source for index, source in enumerate(given)}
        return {} if given is None else {role: given}

    def sources(self, *roles: Role) -> dict[str, DataSource]:
        """Return the datasets as `stated` does, with the inherited row settings. The default is both roles."""
        stated = (item for role in roles or ("train", "validation") for item in self.stated(role).items())
        shared = self.row_settings()
        return {name: replace(source, **shared | source.row_settings()) for name, source in stated}
