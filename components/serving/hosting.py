"""The loop that serves loaded models through the endpoint, outside a run."""

import select
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from itertools import count

from pawl.components.config.episodes import EndpointSettings
from pawl.components.serving.api import PendingCompletion
from pawl.components.serving.dialogue import LoadedModel
from pawl.components.serving.server import Server

_IDLE_SECONDS = 0.1


def host(
    models: Sequence[LoadedModel], settings: EndpointSettings, on_ready: Callable[[], None], is_over: Callable[[], bool]
) -> None:
    """Answer requests until `is_over`. The models take turns, and each decodes its own requests as one batch."""
    numbers, unanswered = count(), [dict[Hashable, PendingCompletion]() for _ in models]
    with closing(Server([model.served for model in models], settings)) as server:
        inboxes = [api.inbox for api in server.apis]
        try:
            on_ready()
            while not is_over():
                select.select([inbox.bell for inbox in inboxes], [], [], 0 if any(unanswered) else _IDLE_SECONDS)
                for model, inbox, pending in zip(models, inboxes, unanswered, strict=True):
                    for call in inbox.take_calls():
                        call.answer(LookupError("There are no episodes outside a run."))
                    if new := {next(numbers): each for each in inbox.take_completions()}:
                        model.engine.submit({name: each.request for name, each in new.items()})
                        pending.update(new.items())
                    for name in [name for name, each in pending.items() if not each.is_wanted()]:
                        model.engine.cancel(name)
                        del pending[name]
                    for name, completion in model.engine.step().items():
                        pending.pop(name).answer(completion)
        finally:
            for model in models:
                model.engine.close()  # It drops the unfinished requests, and can be used again.
