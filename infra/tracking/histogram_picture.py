"""MLflow has no histogram type, but it shows a picture for each step. Pillow draws one in a millisecond."""

from PIL import Image, ImageDraw

from pawl.components.summary import Histogram

_WIDTH, _HEIGHT, _MARGIN = 480, 270, 30


def draw_histogram(title: str, histogram: Histogram) -> Image.Image:
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    canvas = ImageDraw.Draw(image)
    floor, bar_width = _HEIGHT - _MARGIN, (_WIDTH - 2 * _MARGIN) / len(histogram.counts)
    for index, count in enumerate(histogram.counts):
        if count:
            left, top = _MARGIN + index * bar_width, floor - count / max(histogram.counts) * (floor - 1.5 * _MARGIN)
            canvas.rectangle((left, top, left + bar_width - 2, floor), "steelblue")
            canvas.text((left + bar_width / 2, top - 3), str(count), "black", anchor="ms")
    canvas.line((_MARGIN, floor, _WIDTH - _MARGIN, floor), "black")
    for index in range(0, len(histogram.edges), 5):
        canvas.text((_MARGIN + index * bar_width, floor + 6), f"{histogram.edges[index]:.3g}", "black", anchor="mt")
    canvas.text((_WIDTH / 2, 8), title, "black", anchor="mt")
    return image
