"""The images of messages, from their sources to references. Faults are `ValueError`s."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from pawl.components.data.columns import IMAGES, find, matches
from pawl.components.data.messages import IMAGE_MARK, Message, from_json_text, read_messages
from pawl.components.images.sight import Sight
from pawl.components.images.sources import ImageReader, Picture
from pawl.components.records import Row

_WRITTEN_MARK = "<image>"  # How LLaVA's and verl's rows say where an image goes.


def media_of(messages: Iterable[Message]) -> tuple[str, ...]:
    """The hashes of their images, in order."""
    return tuple(image["sha256"] for message in messages for image in message.get("images", ()))


def stored_messages(value: object, sight: Sight | None, *, allow_paths: bool, key: str = "messages") -> list[Message]:
    """OpenAI's messages as a `Renderer` takes them, with their images in the store. Such messages pass unchanged."""
    messages = read_messages(value, key)
    if sight is None:
        require_text(messages)
        return messages
    reader = ImageReader(sight.limits, sight.store, (Path.cwd(),) if allow_paths else ())
    messages, pictures = with_references(messages, reader, sight)
    for picture in pictures:
        sight.store.add(picture.content)
    return messages


def require_text(messages: Iterable[Message]) -> None:
    if any("images" in message for message in messages):
        raise ValueError("it has content of type 'image', and the model reads only text")


def with_references(
    messages: Sequence[Message], read: Callable[[object], Picture], sight: Sight
) -> tuple[list[Message], list[Picture]]:
    changed, pictures = list(messages), list[Picture]()
    for index, message in enumerate(messages):
        if "images" in message:
            if message["role"] == "assistant":
                raise ValueError("an assistant's turn has an image, and the model writes only text")
            if any(source is None for source in message["images"]):
                raise ValueError("a part of type 'image' has no image, and no column gives one; see data.image_key")
            own = [read(source) for source in message["images"]]
            for picture in own:
                sight.format.footprint(picture.width, picture.height)  # It refuses a shape that the model cannot read.
            changed[index] = message | {"images": [picture.reference for picture in own]}
            pictures += own
    return changed, pictures


def column_images(row: Row, image_key: str | None) -> list[Any]:
    """The sources in the row's column of images, which may hold one, several or none."""
    if not image_key and not matches(row, IMAGES):
        return []
    name, value = find(row, image_key, IMAGES, "image")
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = from_json_text(value, name)
    values = value if isinstance(value, list) else [value]
    return [x for x in values if x is not None and not (isinstance(x, str) and not x.strip())]


def with_column(messages: Sequence[Message], sources: Sequence[Any]) -> list[Message]:
    """They go to the parts that have no image and to each `<image>`, or else before the first user's text."""
    changed = [message if message["role"] == "assistant" else _with_open_places(message) for message in messages]
    places = sum(source is None for message in changed for source in message.get("images", ()))
    if not places and sources:
        first = next(index for index, message in enumerate(changed) if message["role"] == "user")
        content, images = IMAGE_MARK * len(sources) + changed[first]["content"], changed[first].get("images", [])
        if not images:
            content = IMAGE_MARK * len(sources) + content.replace(IMAGE_MARK, "")
        changed[first] = changed[first] | {"content": content, "images": [*sources, *images]}
        return changed
    if places != len(sources):
        raise ValueError(f"its text has places for {places} images, and its column {len(sources)}; see data.image_key")
    unplaced = iter(sources)
    return [
        x | {"images": [next(unplaced) if source is None else source for source in x["images"]]} if "images" in x else x
        for x in changed
    ]


def without_bytes(value: Any, pictures: Sequence[Picture]) -> Any:
    """A row in which `sha256:HASH` stands for each image that was written into it."""
    if isinstance(value, dict):
        return {name: without_bytes(item, pictures) for name, item in value.items()}
    if isinstance(value, list):
        return [without_bytes(item, pictures) for item in value]
    for picture in pictures if isinstance(value, str) else ():
        value = value.replace(picture.inline, f"sha256:{picture.sha256}") if picture.inline else value
    return value


def _with_open_places(message: Message) -> Message:
    if _WRITTEN_MARK not in message["content"]:
        return message
    text, given = message["content"], iter(message.get("images", ()))
    text = text if "images" in message else text.replace(IMAGE_MARK, "")
    images = [next(given) if x == IMAGE_MARK else None for x in re.findall(f"{IMAGE_MARK}|{_WRITTEN_MARK}", text)]
    return message | {"content": text.replace(_WRITTEN_MARK, IMAGE_MARK), "images": images}
