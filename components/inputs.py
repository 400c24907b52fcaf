"""Everything that a recipe refers to, opened and checked before any resource is taken."""

import sys
from dataclasses import dataclass

from pawl.components.algorithm_inputs import AlgorithmInputs, open_algorithm_inputs
from pawl.components.data.prompts import PromptSet, scan_prompts
from pawl.components.data.rendering import Renderer
from pawl.components.data.tables import RepositoryReader, open_table
from pawl.components.environments.grader import Grader
from pawl.components.errors import InputError
from pawl.components.handles import Progress
from pawl.components.models.files import ModelInfo, inspect_model
from pawl.components.recipe.data import PythonSettings
from pawl.components.recipe.rules import idle_settings
from pawl.components.recipe.schema import Recipe
from pawl.components.rollout import RolloutSpec
from pawl.components.seeds import derive_seed


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    model: ModelInfo
    train: PromptSet
    validation: PromptSet | None
    reward_code: str | None  # A hash of the user's reward file and the modules beside it that it imports.
    algorithm: AlgorithmInputs

    @property
    def reward_name(self) -> str:
        environment = self.recipe.environment
        return environment.function.rpartition(":")[2] if isinstance(environment, PythonSettings) else environment.type

    def draw_limit(self) -> int:
        epochs = self.recipe.train.epochs
        return epochs * len(self.train) if epochs else sys.maxsize

    def total_steps(self, progress: Progress) -> int:
        if self.recipe.train.steps:
            return self.recipe.train.steps
        draws_left = max(self.draw_limit() - progress.cursor, 0)
        return progress.step + -(-draws_left // self.recipe.rows_per_step)

    def next_draws(self, progress: Progress) -> range:
        """The draw numbers of the step after `progress`. The last step of the last epoch may be short."""
        end = progress.cursor + self.recipe.rows_per_step
        return range(progress.cursor, min(end, self.draw_limit()))

    def rollout_spec(self, held_out: bool = False) -> RolloutSpec:
        rollout = self.recipe.rollout
        settings = self.recipe.validation if held_out else rollout
        return RolloutSpec(
            seed=derive_seed(self.recipe.seed, "validation" if held_out else "train"),
            samples_per_prompt=settings.samples_per_prompt,
            max_new_tokens=settings.max_new_tokens or rollout.max_new_tokens,
            max_length=self.model.max_length,
            sampling=settings.sampling,
            stop_token_ids=(*self.model.stop_token_ids, *rollout.stop_token_ids),
            stop_strings=rollout.stop_strings,
        )

    def notes(self) -> list[str]:
        """What the user should know about idle settings and rows that do not fit as they are."""
        notes, limit = list(idle_settings(self.recipe)), f"model.max_length ({self.model.max_length})"
        for prompts in filter(None, (self.train, self.validation)):
            if prompts.overlong:
                first = prompts.table.where(prompts.overlong[0])
                notes.append(f"Dropped {len(prompts.overlong)} rows whose prompt cannot fit {limit}. First: {first}")
            if prompts.num_cramped:
                notes.append(
                    f"{prompts.table.name}: in {prompts.num_cramped} rows, {limit} leaves the completion "
                    "less room than max_new_tokens"
                )
        return notes


def open_inputs(recipe: Recipe, read_repository: RepositoryReader | None = None) -> Inputs:
    """The cheap checks come first, so that a mistyped file name is reported at once."""
    data, new_tokens = recipe.data, recipe.rollout.max_new_tokens
    train_table = open_table(data.train, False, read_repository)
    validation_table = open_table(data.validation, True, read_repository) if data.validation else None
    with Grader(recipe) as grader:
        reward_code = grader.code_digest
    model, tokenizer = inspect_model(recipe.model)
    for token_id in recipe.rollout.stop_token_ids:
        if not 0 <= token_id < model.vocab_size:
            raise InputError(f"rollout.stop_token_ids: {token_id} is not among the model's {model.vocab_size} tokens")

    renderer = Renderer(tokenizer, data, recipe.model.chat_template_kwargs)
    train = scan_prompts(train_table, recipe, renderer, model.max_length, new_tokens)
    # Added tokens beyond the model's vocabulary are common, and harmless unless the template uses them.
    highest = max(tokenizer.vocab_size - 1, *train.draw([0])[0].token_ids)
    if highest >= model.vocab_size:
        raise InputError(f"model.tokenizer: it gives id {highest}, but the model has only {model.vocab_size} tokens")
    validation = None
    if validation_table is not None:
        new_tokens, max_rows = recipe.validation.max_new_tokens or new_tokens, recipe.validation.max_rows
        validation = scan_prompts(validation_table, recipe, renderer, model.max_length, new_tokens, max_rows)
    return Inputs(recipe, model, train, validation, reward_code, open_algorithm_inputs(recipe, model, tokenizer))
