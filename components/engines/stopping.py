"""When a completion ends. Every engine goes by this rule."""

from collections.abc import Callable

from pawl.components.engines.base import Request
from pawl.components.records import FinishReason

Decode = Callable[[list[int]], str]  # From ids to text, special tokens included.


def finish_reason(request: Request, token_ids: list[int], decode: Decode) -> FinishReason | None:
    """Why the completion ends on the last of these ids, if it does. To be asked after each token."""
    if token_ids[-1] in request.stop_token_ids:
        return "stop"
    if request.stop_strings:
        # A token is at least a byte. The extra ones absorb what decoding does to the start of the text.
        reach = max(len(text.encode()) for text in request.stop_strings) + 4
        tail = decode(token_ids[-reach:])
        if any(text in tail for text in request.stop_strings):
            return "stop"
    return "length" if len(token_ids) >= request.max_new_tokens else None
