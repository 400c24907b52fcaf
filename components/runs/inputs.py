"""Everything that a recipe refers to, opened and checked before any resource is taken."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pawl.components.algorithms.evaluation import without_unneeded_teachers
from pawl.components.chat.rendering import Renderer
from pawl.components.config.images import VisionSettings
from pawl.components.config.parallelism import TorchSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.handles import Progress
from pawl.components.core.pins import NO_PINS, Pins, current_pins, pinned, pinned_date
from pawl.components.data.building import Tables, build_datasets, notes_on_sources, open_tables, rows_digest
from pawl.components.data.dataset import Dataset
from pawl.components.data.image_search import needs_unstated_tower
from pawl.components.data.tables import RepositoryReader
from pawl.components.data.token_stats import notes_on
from pawl.components.engines import engine_spec
from pawl.components.engines.capabilities import engines_with, require_image_support
from pawl.components.episodes.identity import episode_code, episode_key, require_call_format
from pawl.components.errors import InputError
from pawl.components.images.inputs import ImageInputs
from pawl.components.models.families.warnings import family_warnings
from pawl.components.models.files import ModelInfo, find_model, inspect_model, load_config, open_image_inputs
from pawl.components.recipe.rules import idle_settings
from pawl.components.records import RolloutSpec
from pawl.components.rewards import identity
from pawl.components.rollout.banned_tokens import banned_ids, with_banned_tokens
from pawl.components.rollout.generation import rollout_spec_of
from pawl.components.runs.algorithm_inputs import AlgorithmInputs, open_algorithm_inputs
from pawl.components.runs.source_runs import notes_on_source_runs


@dataclass(frozen=True)
class Inputs:
    """A recipe together with its opened model, datasets and code."""

    recipe: Recipe
    model: ModelInfo
    train: Dataset
    validation: Dataset | None
    reward_code: str | None  # A hash of the user's reward files, the modules that they import, and reward models.
    algorithm: AlgorithmInputs
    episode_code: str | None  # A hash of the files of episodes, tools and agents.
    pins: Pins  # The pins under which the same inputs can be opened again.
    ignores_images: bool  # The rows have images, but the run began without a vision tower.

    @property
    def tokenizer(self) -> Any:
        return self.train.renderer.tokenizer

    @property
    def image_inputs(self) -> ImageInputs | None:
        return self.train.renderer.image_inputs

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
        """Return the draw numbers of the step after `progress`. The last step of the last epoch may be short."""
        end = progress.cursor + self.recipe.rows_per_step
        return range(progress.cursor, min(end, self.draw_limit()))

    def draws_key(self, draws: Sequence[int]) -> tuple[object, ...]:
        """Return a hashable key for the rows and tokens of these draws, without reading or tokenising them."""
        numbers = (draws.start, draws.stop) if isinstance(draws, range) else (tuple(draws),)
        return self.train.identity, self.recipe.shuffle_seed, *numbers

    def rollout_spec(self, held_out: bool = False) -> RolloutSpec:
        spec = rollout_spec_of(self.recipe, self.model, held_out, episode_key(self.recipe, self.episode_code))
        return with_banned_tokens(spec, self.recipe, self.tokenizer)

    def notes(self) -> list[str]:
        """Return messages for the user about settings without effect, the model, and rows that do not fit."""
        notes = [*idle_settings(self.recipe), *notes_on(self.train), *self.recipe.algorithm.advice(self.train)]
        notes += notes_on_source_runs(self.recipe, self.pins)
        if self.ignores_images:
            notes.append("This run began without a vision tower, so it ignores its rows' images. A new run reads them.")
        config = load_config(self.model.files, self.recipe.model)
        notes += family_warnings(self.recipe, config, self.tokenizer.chat_template)
        if self.validation:
            notes += notes_on(self.validation)
        notes += notes_on_sources(self.train, self.validation)
        if self.recipe.on_policy:
            others = (x.model.files.name for x in self.algorithm.teachers if x.reading)
            notes += [f"The teacher {name} has another tokenizer, so it scores chunks of text." for name in others]
        return notes


def open_inputs(recipe: Recipe, read_repository: RepositoryReader | None = None, loads_code: bool = True) -> Inputs:
    """Open a recipe's inputs under the current pins. Cheap checks come first, so a typo is reported at once.

    Without `loads_code`, rewards, episodes and losses are left unopened, and the inputs have no hashes of them.
    """
    with pinned(NO_PINS):
        train = open_tables(recipe.data, "train", read_repository)
        return _open(recipe, train | open_tables(recipe.data, "validation", read_repository), loads_code)


def open_held_out(recipe: Recipe, read_repository: RepositoryReader | None = None) -> Inputs:
    """Open the inputs for an evaluation. The held-out rows stand in for the training rows, which may be absent."""
    recipe = replace(recipe, train=replace(recipe.train, backend=TorchSettings()))  # It runs in one process.
    recipe = without_unneeded_teachers(recipe)
    if recipe.data.validation is None:
        return open_inputs(recipe, read_repository)
    with pinned(NO_PINS):
        tables = open_tables(recipe.data, "validation", read_repository)
        stand_ins = {key.replace("validation", "train"): table for key, table in tables.items()}
        return _open(replace(recipe, data=replace(recipe.data, train=recipe.data.validation)), tables | stand_ins)


def _open(recipe: Recipe, tables: Tables, loads_code: bool = True) -> Inputs:
    reward_code = identity.reward_code(recipe, tables) if recipe.on_policy and loads_code else None
    code = episode_code(recipe) if loads_code else None
    needs_tower = needs_unstated_tower(recipe, find_model(recipe.model, with_weights=True).folder, tables.values())
    ignores_images = needs_tower and rows_digest(recipe.data, tables, "train") == current_pins().text_only_rows
    if needs_tower and not ignores_images:
        recipe = replace(recipe, model=replace(recipe.model, vision=VisionSettings()))
    model, tokenizer = inspect_model(recipe.model)
    for token_id in recipe.rollout.stop_token_ids:
        if not 0 <= token_id < model.vocab_size:
            problem = f"{token_id} is not among the model's {model.vocab_size} tokens"
            raise InputError(problem, key="rollout.stop_token_ids")
    banned_ids(recipe, tokenizer)  # This raises for text that is not one token.

    image_inputs = open_image_inputs(recipe, model.files.local_folder())
    if image_inputs and recipe.on_policy:
        require_image_support(recipe)
        _require_two_way_support(recipe, image_inputs)
    renderer = Renderer(tokenizer, recipe.model.chat_template_kwargs, image_inputs, pinned_date())
    train, validation = build_datasets(recipe, tables, model, renderer)
    # Added tokens beyond the model's vocabulary are common, and harmless unless the template uses them.
    highest = max(tokenizer.vocab_size - 1, *(sequence.ids.max() for sequence in train.first().sequences))
    if highest >= model.vocab_size:
        problem = f"it gives id {highest}, but the model has only {model.vocab_size} tokens"
        raise InputError(problem, key="model.tokenizer")
    require_call_format(recipe, train.renderer)
    algorithm = open_algorithm_inputs(recipe, model, tokenizer, loads_code)
    return Inputs(recipe, model, train, validation, reward_code, algorithm, code, current_pins(), ignores_images)


def _require_two_way_support(recipe: Recipe, image_inputs: ImageInputs) -> None:
    if image_inputs.format.looks_ahead and not engine_spec(recipe).supports_two_way_images:
        problem = "this model's image tokens see each other both ways, and the engine may show them only earlier ones"
        hint = f"Use {engines_with(lambda spec: spec.supports_two_way_images)}."
        raise InputError(problem, key="rollout.engine.type", hint=hint)


def training_rows_digest(recipe: Recipe, read_repository: RepositoryReader | None = None) -> str:
    """Return `open_inputs(recipe).train.digest()` without opening a model."""
    return rows_digest(recipe.data, open_tables(recipe.data, "train", read_repository), "train")
