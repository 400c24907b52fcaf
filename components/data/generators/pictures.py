"""Generated pictures of coloured shapes, with a question that is answered by counting some of them."""

import base64
import random

from PIL import Image, ImageDraw

from pawl.components.images.decoding import as_png
from pawl.components.records import Row

NAME = "pictures"
SPLITS = {"train": 512, "validation": 96}

_COLOURS = {"red": (220, 30, 30), "blue": (30, 60, 220), "green": (20, 160, 50)}
_CELL, _CELLS = 64, 3
_MOST = 4


def generate(split: str) -> list[Row]:
    """Return a split's rows. The answers are equally frequent, and the question gives no clue to them."""
    chooser, rows = random.Random(split), []
    for number in range(SPLITS[split]):
        count, (wanted, other) = number % _MOST + 1, chooser.sample(sorted(_COLOURS), 2)
        picture = _draw([wanted] * count + [other] * chooser.randint(0, 3), chooser)
        url = f"data:image/png;base64,{base64.b64encode(as_png(picture)).decode()}"
        rows.append({"image": url, "question": f"How many {wanted} shapes are there?", "answer": str(count)})
    return rows


def _draw(colours: list[str], chooser: random.Random) -> Image.Image:
    picture = Image.new("RGB", (_CELL * _CELLS,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    for colour, cell in zip(colours, chooser.sample(range(_CELLS**2), len(colours)), strict=True):
        side = chooser.randint(34, 48)
        left, top = (_CELL * index + chooser.randint(4, _CELL - side - 4) for index in divmod(cell, _CELLS))
        chooser.choice((pen.ellipse, pen.rectangle))((left, top, left + side, top + side), _COLOURS[colour])
    return picture
