"""The images of a dataset's rows. Faults are `ValueError`s."""

from collections.abc import Sequence
from pathlib import Path

from pawl.components.data.messages import Conversation
from pawl.components.images.messages import column_images, with_column, with_references
from pawl.components.images.sight import Sight
from pawl.components.images.sources import Downloads, ImageReader, Picture
from pawl.components.records import Row


class RowImages:
    def __init__(self, sight: Sight, image_key: str | None) -> None:
        self._sight, self._image_key = sight, image_key
        self._downloads = Downloads() if sight.limits.allow_remote else None

    def attach(
        self, conversations: Sequence[Conversation], row: Row, folder: Path | None, decodes: bool
    ) -> tuple[tuple[Conversation, ...], tuple[Picture, ...]]:
        """A relative path is looked for in `folder`, which is that of the row's file, and then in the current one."""
        folders = (folder, Path.cwd()) if folder else (Path.cwd(),)
        reader = ImageReader(self._sight.limits, self._sight.store, folders, self._downloads, decodes)
        sources, changed, pictures = column_images(row, self._image_key), [], list[Picture]()
        for conversation in conversations:
            messages, own = with_references(with_column(conversation.messages, sources), reader, self._sight)
            changed.append(conversation._replace(messages=messages))
            pictures += own
        return tuple(changed), tuple(pictures)
