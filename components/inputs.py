"""Everything that a recipe refers to, opened and checked before any resource is taken."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from pawl.components.algorithm_inputs import AlgorithmInputs, open_algorithm_inputs
from pawl.components.data.assembly import Tables, build_datasets, open_tables, rows_digest
from pawl.components.data.dataset import Dataset
from pawl.components.data.findings import notes_on, notes_on_template
from pawl.components.data.rendering import Renderer
from pawl.components.data.tables import RepositoryReader
from pawl.components.environments import identity
from pawl.components.episodes.identity import episode_code, episode_key, require_call_format
from pawl.components.errors import InputError
from pawl.components.families import family_warnings
from pawl.components.handles import Progress
from pawl.components.images.sight import Sight, open_sight
from pawl.components.models.files import ModelInfo, inspect_model, load_config
from pawl.components.recipe.algorithms import GrpoSettings, SftSettings, TaughtOfflineSettings
from pawl.components.recipe.data_rules import has_rewards
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.recipe.rules import idle_settings
from pawl.components.recipe.schema import Recipe
from pawl.components.rollout import RolloutSpec, spec_of


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    model: ModelInfo
    train: Dataset
    validation: Dataset | None
    reward_code: str | None  # A hash of the user's reward files, the modules that they import, and reward models.
    algorithm: AlgorithmInputs
    episode_code: str | None  # The same for the files of episodes, tools and agents.

    @property
    def tokenizer(self) -> Any:
        return self.train.renderer.tokenizer

    @property
    def sight(self) -> Sight | None:
        return self.train.renderer.sight

    @property
    def reward_name(self) -> str | None:
        return identity.reward_name(self.recipe) if self.recipe.on_policy else None

    @property
    def reward_key(self) -> str | None:
        """A hash of all that decides the grade of a sample."""
        return identity.reward_key(self.recipe, self.reward_code) if self.recipe.on_policy else None

    def draw_limit(self) -> int:
        epochs = self.recipe.train.epochs
        return epochs * len(self.train) if epochs else sys.maxsize

    def total_steps(self, progress: Progress) -> int:
        draws_left = max(self.draw_limit() - progress.cursor, 0)
        return min(progress.step + -(-draws_left // self.recipe.rows_per_step), self.recipe.train.steps or sys.maxsize)

    def next_draws(self, progress: Progress) -> range:
        """The draw numbers of the step after `progress`. The last step of the last epoch may be short."""
        end = progress.cursor + self.recipe.rows_per_step
        return range(progress.cursor, min(end, self.draw_limit()))

    def draws_ahead(self, progress: Progress) -> list[range]:
        """The rounds after the next one that may begin now. A step takes at least one, so none gets too old."""
        rounds = [self.next_draws(progress)]
        for _ in range(min(self.recipe.rollout.max_age, self.total_steps(progress) - progress.step - 1)):
            rounds.append(self.next_draws(Progress(progress.step, rounds[-1].stop)))
        return rounds[1:]

    def draws_key(self, draws: range) -> tuple[object, ...]:
        """All that decides the rows and tokens of these draws, without making them."""
        return self.train.identity, self.recipe.shuffle_seed, draws.start, draws.stop

    def rollout_spec(self, held_out: bool = False) -> RolloutSpec:
        return spec_of(self.recipe, self.model, held_out, episode_key(self.recipe, self.episode_code))

    def notes(self) -> list[str]:
        """What the user should know about idle settings and rows that do not fit as they are."""
        notes = [*idle_settings(self.recipe), *notes_on(self.train)]
        config = load_config(self.model.files, self.recipe.model)
        notes += family_warnings(self.recipe, config, self.tokenizer.chat_template)
        if self.validation:
            notes += notes_on(self.validation)
        if self.recipe.algorithm.type in ("sft", "dpo", "off_policy_distillation", "xtoken"):
            notes += notes_on_template(self.train, self.model.stop_token_ids)
        if self.recipe.on_policy:
            others = (x.model.files.name for x in self.algorithm.teachers if x.reading)
            notes += [f"The teacher {name} has another tokenizer, so it scores chunks of text." for name in others]
        return notes


def open_inputs(recipe: Recipe, read_repository: RepositoryReader | None = None) -> Inputs:
    """The cheap checks come first, so that a mistyped file name is reported at once."""
    train = open_tables(recipe.data, "train", read_repository)
    return _open(recipe, train | open_tables(recipe.data, "validation", read_repository))


def open_held_out(recipe: Recipe, read_repository: RepositoryReader | None = None) -> Inputs:
    """For evaluating. The held-out rows also stand in for the training rows, which need not be at hand."""
    recipe = replace(recipe, train=replace(recipe.train, backend=TorchSettings()))  # One plain process scores.
    if isinstance(recipe.algorithm, TaughtOfflineSettings):  # Its measure is the cross-entropy, which needs no teacher.
        recipe = replace(recipe, algorithm=SftSettings(turns=recipe.algorithm.turns))
    elif recipe.teachers and has_rewards(recipe, "validation"):
        recipe = replace(recipe, algorithm=GrpoSettings())
    if recipe.data.validation is None:
        return open_inputs(recipe, read_repository)
    tables = open_tables(recipe.data, "validation", read_repository)
    stand_ins = {place.replace("validation", "train"): table for place, table in tables.items()}
    return _open(replace(recipe, data=replace(recipe.data, train=recipe.data.validation)), tables | stand_ins)


def _open(recipe: Recipe, tables: Tables) -> Inputs:
    reward_code = identity.reward_code(recipe) if recipe.on_policy else None
    code = episode_code(recipe)
    model, tokenizer = inspect_model(recipe.model)
    for token_id in recipe.rollout.stop_token_ids:
        if not 0 <= token_id < model.vocab_size:
            raise InputError(f"rollout.stop_token_ids: {token_id} is not among the model's {model.vocab_size} tokens")

    renderer = Renderer(tokenizer, recipe.model.chat_template_kwargs, open_sight(recipe, model.files.folder))
    train, validation = build_datasets(recipe, tables, model, renderer)
    # Added tokens beyond the model's vocabulary are common, and harmless unless the template uses them.
    highest = max(tokenizer.vocab_size - 1, *(sequence.ids.max() for sequence in train.first().sequences))
    if highest >= model.vocab_size:
        raise InputError(f"model.tokenizer: it gives id {highest}, but the model has only {model.vocab_size} tokens")
    require_call_format(recipe, train.renderer)
    return Inputs(recipe, model, train, validation, reward_code, open_algorithm_inputs(recipe, model, tokenizer), code)


def training_rows_digest(recipe: Recipe, read_repository: RepositoryReader | None = None) -> str:
    """What `open_inputs(recipe).train.digest()` gives, without opening a model."""
    return rows_digest(recipe.data, open_tables(recipe.data, "train", read_repository), "train")
