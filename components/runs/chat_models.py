"""The loading of a model to talk to, into the built-in engine in this process."""

import tempfile
from pathlib import Path

from pawl.components.chat.rendering import Renderer
from pawl.components.config.data import RowSettings
from pawl.components.core.hardware import local_device
from pawl.components.core.pins import pinned
from pawl.components.engines import engine_spec
from pawl.components.engines.native.decoding import DecodingEngine
from pawl.components.engines.spec import EngineContext
from pawl.components.episodes.chat import Chat
from pawl.components.models.files import inspect_model, open_image_inputs
from pawl.components.rollout.banned_tokens import with_banned_tokens
from pawl.components.rollout.generation import rollout_spec_of
from pawl.components.runs.chat_recipes import ChatSource, with_weights
from pawl.components.serving.api import ServedModel
from pawl.components.serving.dialogue import LoadedModel
from pawl.components.serving.requests import requested_spec

_CACHED_CONVERSATIONS = 8


def load_for_chat(source: ChatSource) -> LoadedModel:
    """Load a model. It needs no files afterwards, so a run that is still training may replace them."""
    with pinned(source.pins), tempfile.TemporaryDirectory() as scratch:
        recipe = with_weights(source, Path(scratch))
        model, tokenizer = inspect_model(recipe.model)
        spec = with_banned_tokens(rollout_spec_of(recipe, model, held_out=True), recipe, tokenizer)
        images = open_image_inputs(recipe, model.files.local_folder())
        renderer = Renderer(tokenizer, recipe.model.chat_template_kwargs, images)
        device = local_device(recipe.resources.gpus_per_node)
        context = EngineContext(model.files, model.max_length, device, tokenizer.decode, image_inputs=images)
        engine = engine_spec(recipe).build(recipe, context)  # This applies adapters as the trainer does, unmerged.
    assert isinstance(engine, DecodingEngine)
    # An export lists the recipe's own stop tokens among the model's. As in training, their text stays in a reply.
    said = {id for id in recipe.rollout.stop_token_ids if tokenizer.decode([id], skip_special_tokens=True)}
    ends = frozenset(spec.stop_token_ids) - said
    chat, framing = Chat(renderer, ends, model.vocab_size), RowSettings(**recipe.data.row_settings())
    banned = recipe.rollout.banned_tokens
    served = ServedModel(source.name, chat, [spec], banned, _CACHED_CONVERSATIONS, requested_spec, framing)
    return LoadedModel(served, renderer, engine, ends)
