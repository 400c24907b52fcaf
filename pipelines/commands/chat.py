"""`pawl chat`: talk to a run, a checkpoint, an adapter or a model, or serve it, in this process."""

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pawl.components.config.episodes import EndpointSettings
from pawl.components.core.handles import Listener
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.serving.access import api_key, endpoint_note
from pawl.infra.process.environment import prepare_environment

if TYPE_CHECKING:
    from pawl.components.serving.dialogue import Dialogue


class ChatSession:
    """One or two loaded models, each with a conversation of its own in `dialogues`."""

    def __init__(self, dialogues: Sequence["Dialogue"], endpoint: EndpointSettings, notes: Sequence[str]) -> None:
        self.dialogues, self.endpoint, self.notes = dialogues, endpoint, notes

    def check(self, text: str) -> None:
        """Raise `InputError` unless every model can be given this message, so that none gets it alone."""
        for dialogue in self.dialogues:
            dialogue.request(text)

    def ask(self, text: str) -> dict[str, str]:
        """Say something to each model, and return the replies by the models' names."""
        self.check(text)
        return {dialogue.name: "".join(dialogue.stream(text)) for dialogue in self.dialogues}

    def reset(self) -> None:
        """Forget the conversations."""
        for dialogue in self.dialogues:
            dialogue.reset()

    def serve(self, listener: Listener = print, stop: threading.Event | None = None) -> None:
        """Serve the models by OpenAI's API until `stop` is set. `listener` gets the address once they are served."""
        from pawl.components.serving.hosting import host

        names = ", ".join(dialogue.name for dialogue in self.dialogues)
        note = f"{endpoint_note(self.endpoint)}\nModels: {names}"
        models = [dialogue.model for dialogue in self.dialogues]
        host(models, self.endpoint, lambda: listener(note), (stop or threading.Event()).is_set)


def chat(
    source: str | os.PathLike[str], *overrides: Override, against: str | os.PathLike[str] | None = None
) -> ChatSession:
    """Load a run, a checkpoint, an adapter or a model, to be prompted as it was in training.

    `against` is a second such model, or `base` for the one that `source` was trained from.
    """
    prepare_environment()
    from pawl.components.runs.chat_recipes import chat_sources

    other = None if against is None else os.fspath(against)
    sources = chat_sources(os.fspath(source), other, override_texts(overrides))
    if endpoint := sources[0].recipe.rollout.endpoint:  # A large model takes minutes to load.
        from pawl.components.serving.server import listen

        api_key(endpoint)
        listen(endpoint.host, endpoint.port).close()

    from transformers.utils import logging

    from pawl.components.runs.chat_models import load_for_chat
    from pawl.components.serving.dialogue import Dialogue

    logging.disable_progress_bar()
    dialogues = [Dialogue(load_for_chat(each)) for each in sources]
    return ChatSession(dialogues, endpoint or EndpointSettings(), [note for each in sources for note in each.notes])
