"""Images in the text of a conversation. Faults are `ValueError`s."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from pawl.components.data.messages import IMAGE_MARK, Message
from pawl.components.images.formats import ImageFormat

_LITERAL = "\ue002"  # For a placeholder that is part of someone's text, while the template writes its own.


def text_with_images(
    messages: Sequence[Message],
    render: Callable[[list[Message]], str],
    image_format: ImageFormat,
    placeholder: str,
    needs_parts: bool,
) -> str:
    """`render` applies the chat template, and it `needs_parts` if it cannot read text as a message's content."""
    literal = re.compile(f"(?:{re.escape(placeholder)})+")
    shaped = [_shaped(x | {"content": literal.sub(_LITERAL, x["content"])}, needs_parts) for x in messages]
    pieces = render(shaped).split(placeholder)
    images = [image for message in messages for image in message.get("images", ())]
    if images and len(pieces) != len(images) + 1:
        raise ValueError(
            f"it has {len(images)} images, and the chat template writes {placeholder} {len(pieces) - 1} times; "
            "see model.chat_template"
        )
    texts = [image_format.text(image_format.footprint(x["width"], x["height"]), placeholder) for x in images]
    joints = texts or [placeholder] * (len(pieces) - 1)  # The description of a tool may have one.
    return "".join(map(str.__add__, pieces, [*joints, ""])).replace(_LITERAL, placeholder)


def _shaped(message: Message, needs_parts: bool) -> Message:
    if "images" not in message:
        return message | {"content": [{"type": "text", "text": message["content"]}]} if needs_parts else message
    pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
    parts: list[Any] = [{"type": "image"} if x == IMAGE_MARK else {"type": "text", "text": x} for x in pieces]
    return {name: value for name, value in message.items() if name != "images"} | {"content": parts}
