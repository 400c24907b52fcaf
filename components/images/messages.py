"""The images of chat messages and dataset rows: replacing each with a reference to the store, and rendering them."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from pawl.components.errors import RowError
from pawl.components.images.formats import ImageFormat, Spell
from pawl.components.images.inputs import ImageInputs
from pawl.components.images.sources import Downloads, ImageReader, Picture
from pawl.components.records import Row
from pawl.components.rows.columns import IMAGES, find, matches
from pawl.components.rows.messages import IMAGE_MARK, Conversation, Message, read_messages
from pawl.components.rows.tool_calls import from_json_text

_WRITTEN_MARK = "<image>"  # How LLaVA's and verl's rows say where an image goes.
# These hide a placeholder and a mark in a message's text, so that only the template's are expanded.
_LITERAL, _LITERAL_MARK = "\ue002", "\ue004"


def media_of(messages: Iterable[Message]) -> tuple[str, ...]:
    """Return the hashes of the messages' images, in order."""
    return tuple(image["sha256"] for message in messages for image in message.get("images", ()))


def stored_messages(
    value: object, image_inputs: ImageInputs | None, *, allow_paths: bool, key: str = "messages"
) -> list[Message]:
    """Add the images of OpenAI-style messages to the store, and return messages for a `Renderer`. It is idempotent."""
    messages = read_messages(value, key)
    if image_inputs is None:
        require_text(messages)
        return messages
    reader = ImageReader(image_inputs.limits, image_inputs.store, (Path.cwd(),) if allow_paths else ())
    messages, pictures = with_references(messages, reader, image_inputs)
    for picture in pictures:
        image_inputs.store.add(picture.content)
    return messages


def require_text(messages: Iterable[Message]) -> None:
    if any("images" in message for message in messages):
        raise RowError("it has content of type 'image', and the model reads only text; see model.vision")


def with_references(
    messages: Sequence[Message], read: Callable[[object], Picture], image_inputs: ImageInputs
) -> tuple[list[Message], list[Picture]]:
    """Read each image of the messages. Return the messages with references in their place, and the images."""
    changed, pictures = list(messages), list[Picture]()
    for index, message in enumerate(messages):
        if "images" in message:
            if message["role"] == "assistant":
                raise RowError("an assistant's turn has an image, and the model writes only text")
            if any(source is None for source in message["images"]):
                raise RowError("a part of type 'image' has no image, and no column gives one; see data.image_key")
            found = [read(source) for source in message["images"]]
            for picture in found:  # This call refuses a shape that the model cannot read.
                image_inputs.format.footprint(picture.width, picture.height)
            changed[index] = message | {"images": [picture.reference for picture in found]}
            pictures += found
    return changed, pictures


def column_images(row: Row, image_key: str | None, detects: bool) -> list[Any]:
    """Return the sources in the row's image column, which may hold one, several or none."""
    if not image_key and not (detects and matches(row, IMAGES)):
        return []
    name, value = find(row, image_key, IMAGES, "image")
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = from_json_text(value, name)
    values = value if isinstance(value, list) else [value]
    return [x for x in values if x is not None and not (isinstance(x, str) and not x.strip())]


def with_column(messages: Sequence[Message], sources: Sequence[Any]) -> list[Message]:
    """Put `sources` at the empty image parts and `<image>` marks, or else before the first user message's text."""
    changed = [message if message["role"] == "assistant" else _with_empty_image_parts(message) for message in messages]
    places = sum(source is None for message in changed for source in message.get("images", ()))
    if not places and sources:
        first = next(index for index, message in enumerate(changed) if message["role"] == "user")
        content, images = IMAGE_MARK * len(sources) + changed[first]["content"], changed[first].get("images", [])
        if not images:
            content = IMAGE_MARK * len(sources) + content.replace(IMAGE_MARK, "")
        changed[first] = changed[first] | {"content": content, "images": [*sources, *images]}
        return changed
    if places != len(sources):
        raise RowError(f"its text has places for {places} images, and its column {len(sources)}; see data.image_key")
    unplaced = iter(sources)
    return [
        x | {"images": [next(unplaced) if source is None else source for source in x["images"]]} if "images" in x else x
        for x in changed
    ]


def without_bytes(value: Any, pictures: Sequence[Picture]) -> Any:
    """Return a row, or a value in one, with each inline image replaced by `sha256:HASH`."""
    if isinstance(value, dict):
        return {name: without_bytes(item, pictures) for name, item in value.items()}
    if isinstance(value, list):
        return [without_bytes(item, pictures) for item in value]
    for picture in pictures if isinstance(value, str) else ():
        value = value.replace(picture.inline, f"sha256:{picture.sha256}") if picture.inline else value
    return value


def _with_empty_image_parts(message: Message) -> Message:
    if _WRITTEN_MARK not in message["content"]:
        return message
    text, given = message["content"], iter(message.get("images", ()))
    text = text if "images" in message else text.replace(IMAGE_MARK, "")
    images = [next(given) if x == IMAGE_MARK else None for x in re.findall(f"{IMAGE_MARK}|{_WRITTEN_MARK}", text)]
    return message | {"content": text.replace(_WRITTEN_MARK, IMAGE_MARK), "images": images}


class RowImages:
    """The reader of the images in a dataset's rows."""

    def __init__(self, image_inputs: ImageInputs, image_key: str | None) -> None:
        self._image_inputs, self._image_key = image_inputs, image_key
        self._downloads = Downloads() if image_inputs.limits.allow_remote else None

    def attach(
        self, conversations: Sequence[Conversation], row: Row, folder: Path | None, decodes: bool
    ) -> tuple[tuple[Conversation, ...], tuple[Picture, ...]]:
        """Add the row's images to its conversations. A relative path is tried in `folder`, then the current one."""
        folders = (folder, Path.cwd()) if folder else (Path.cwd(),)
        reader = ImageReader(self._image_inputs.limits, self._image_inputs.store, folders, self._downloads, decodes)
        sources = column_images(row, self._image_key, self._image_inputs.limits.detect_column)
        changed, pictures = [], list[Picture]()
        for conversation in conversations:
            messages, found = with_references(with_column(conversation.messages, sources), reader, self._image_inputs)
            changed.append(conversation._replace(messages=messages))
            pictures += found
        return tuple(changed), tuple(pictures)


def text_with_images(
    messages: Sequence[Message], render: Callable[[list[Message]], str], image_format: ImageFormat, spell: Spell
) -> str:
    """Apply the chat template with `render`, and expand each image's mark into all of its tokens."""
    placeholder, mark = spell(image_format.token_id), spell(image_format.mark_id)
    literal = re.compile(f"(?:{re.escape(placeholder)})+")
    hidden = (x | {"content": literal.sub(_LITERAL, x["content"]).replace(mark, _LITERAL_MARK)} for x in messages)
    pieces = render([_with_content_parts(message) for message in hidden]).split(mark)
    images = [image for message in messages for image in message.get("images", ())]
    if images and len(pieces) != len(images) + 1:
        raise RowError(
            f"it has {len(images)} images, and the chat template writes {mark} {len(pieces) - 1} times; "
            "see model.chat_template"
        )
    texts = [image_format.text(image_format.footprint(x["width"], x["height"]), spell) for x in images]
    joints = texts or [mark] * (len(pieces) - 1)  # The description of a tool may hold one.
    text = "".join(a + b for a, b in zip(pieces, [*joints, ""], strict=True))
    return (text if mark == placeholder else text.replace(_LITERAL_MARK, mark)).replace(_LITERAL, placeholder)


def _with_content_parts(message: Message) -> Message:
    if "images" not in message:
        return message
    pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
    parts: list[Any] = [{"type": "image"} if x == IMAGE_MARK else {"type": "text", "text": x} for x in pieces]
    return {name: value for name, value in message.items() if name != "images"} | {"content": parts}
