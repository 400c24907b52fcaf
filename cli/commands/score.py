"""`pawl score`, which tries a reward on existing completions."""

import json
from typing import Annotated

from pawl.cli.app import TRAINING, command
from pawl.cli.parameters import Overrides, RecipeName, argument


@command("pawl score recipe.yaml completions.jsonl", TRAINING)
def score(
    recipe: RecipeName,
    file: Annotated[str, argument("FILE", 'JSONL rows, each with a "completion".')],
    overrides: Overrides,
) -> None:
    """Grade existing completions with a recipe's reward."""
    from pawl.pipelines.commands.score import scored_rows

    for row in scored_rows(recipe, file, overrides):
        print(json.dumps(row), flush=True)
