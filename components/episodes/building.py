"""Starting what a recipe's episodes and endpoint need."""

from contextlib import ExitStack, closing

from pawl.components.data.rendering import Renderer
from pawl.components.episodes.chat import Chat
from pawl.components.episodes.director import Director
from pawl.components.episodes.nursery import Nursery
from pawl.components.models.files import ModelInfo
from pawl.components.recipe.data_rules import episodic_environments
from pawl.components.recipe.schema import Recipe
from pawl.components.rollout import spec_of


def build_director(
    recipe: Recipe, model: ModelInfo, renderer: Renderer, code: str | None, replica: int = 0
) -> Director | None:
    """None if every sample is a single turn and nothing is served."""
    environments, endpoint = episodic_environments(recipe), recipe.rollout.endpoint
    if not environments and not endpoint:
        return None
    chat, nursery, server = Chat(renderer, model.stop_token_ids, model.vocab_size), None, None
    with ExitStack() as stack:
        if environments:
            nursery = stack.enter_context(closing(Nursery(recipe)))
            nursery.require_code(code)
        if endpoint or any(settings.type == "agent" for settings in environments.values()):
            from pawl.components.serving.server import Server

            specs = [spec_of(recipe, model), spec_of(recipe, model, held_out=True)]
            server = Server(recipe, chat, specs, replica)
        stack.pop_all()
    return Director(recipe, chat, nursery, server)
