"""Images in datasets: the ways to give one, what a person would see in it, and what is refused."""

import base64
import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pawl import pipelines
from pawl.components.errors import InputError
from pawl.components.images.decoding import decode, upright_size
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.inputs import open_inputs
from tests.tiny import write_rows
from tests.tiny_vlm import data_url, encoded, noise, save_tiny_vlm

PNG, OTHER = encoded(noise(1)), encoded(noise(2, 16, 16))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("model"), "qwen2_vl")


@pytest.fixture
def recipe_of(model, tmp_path):
    def recipe(rows):
        file = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return {"model": {"name": str(model)}, "data": {"train": str(file)}, "algorithm": {"type": "sft"}}

    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b é.png").write_bytes(OTHER)
    return recipe


def row(**columns):
    return {"question": "what", "answer": "this"} | columns


def images_of(recipe, *overrides):
    inputs = open_inputs(load_recipe(recipe, overrides))
    groups = inputs.train.examples(range(len(inputs.train)), None)
    return [list(map(inputs.image_inputs.store.read, group.samples[0].media)) for group in groups]


def test_each_way_to_give_images_leads_to_the_same_bytes(recipe_of, tmp_path):
    def parts(*content):
        return [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "this"}]

    rows = [
        row(image="a.png"),
        row(image=str(tmp_path / "a.png")),
        row(image=data_url(noise(1))),
        row(image=base64.b64encode(PNG).decode()),
        {"messages": parts({"type": "image_url", "image_url": {"url": data_url(noise(1))}})},
        row(images=["b é.png", "a.png"], question="<image> or <image>"),
        {"messages": parts({"type": "image"}, {"type": "image", "path": "a.png"}), "images": ["b é.png"]},
        row(image=None),
        row(images=[]),
    ]
    assert images_of(recipe_of(rows)) == [[PNG]] * 5 + [[OTHER, PNG]] * 2 + [[], []]


@pytest.mark.parametrize("column", [[PNG, None], [[{"bytes": PNG, "path": "gone.png"}], []]])
def test_bytes_in_parquet(recipe_of, tmp_path, column):
    pq.write_table(pa.table({"question": ["a", "b"], "answer": ["c", "d"], "image": column}), tmp_path / "rows.parquet")
    assert images_of(recipe_of(tmp_path / "rows.parquet")) == [[PNG], []]


def test_a_remote_image_is_fetched_only_if_that_is_allowed(recipe_of, tmp_path):
    asked = []
    handler = type("Handler", (SimpleHTTPRequestHandler,), {"log_request": lambda self, *_: asked.append(self.path)})
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        recipe = recipe_of([row(image=f"http://127.0.0.1:{server.server_port}/a.png")])
        with pytest.raises(InputError, match=r"line 1.*data\.images\.allow_remote"):
            images_of(recipe)
        assert not asked
        assert images_of(recipe, "data.images.allow_remote=true") == [[PNG]]
        server.shutdown()


@pytest.mark.parametrize(
    ("content", "columns", "overrides", "message"),
    [
        (None, {}, (), "'bad.png' is missing"),
        (b"", {}, (), "'bad.png' is damaged"),
        (b"<html>", {}, (), "'bad.png' is damaged"),
        (encoded(noise(3, 64, 64), "JPEG")[:-900], {}, (), "'bad.png' is damaged or cut short"),
        (encoded(noise(3, 64, 64)), {}, ("data.images.max_pixels=1000",), "has 64 x 64 pixels"),
        (encoded(noise(3, 64, 64)), {}, ("data.images.max_mb=0.01",), "larger than data.images.max_mb"),
        (PNG, {"question": "<image><image>"}, (), "places for 2 images"),
        (PNG, {"image": 7}, (), "must be a path"),
    ],
    ids=["missing", "empty", "text", "cut", "pixels", "bytes", "count", "number"],
)
def test_a_bad_image_is_named_with_its_row(recipe_of, tmp_path, content, columns, overrides, message):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    recipe = recipe_of([row(image="a.png"), row(image="bad.png") | columns])
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        pipelines.check(recipe, *overrides)
    assert pipelines.check(recipe, *overrides, "data.malformed=drop")["data"]["train_rows"] == 1


def test_a_model_of_text_refuses_images_and_their_settings(recipe_of, toy):
    parts = [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}, {"role": "assistant", "content": "b"}]
    text_model = f"model.name={toy['model']['name']}"
    with pytest.raises(InputError, match="reads only text"):
        pipelines.check(recipe_of([{"messages": parts}]), text_model)
    with pytest.raises(InputError, match=r"model\.vision has no effect"):
        pipelines.check(recipe_of([row()]), text_model, "model.vision.freeze=[tower]")


def test_a_changed_file_changes_the_lineage_and_stops_a_run_that_has_begun(recipe_of, tmp_path):
    recipe = load_recipe(recipe_of([row(image="a.png")]), ())
    before = open_inputs(recipe).train
    (tmp_path / "a.png").write_bytes(encoded(noise(5)))
    assert open_inputs(recipe).train.images_digest() != before.images_digest()
    with pytest.raises(InputError, match="line 1: an image has changed"):
        list(before.examples(range(1), None))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_exif_rotation(format):
    stored, exif = Image.new("RGB", (32, 16), "black"), Image.Exif()
    stored.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # The stored left is the top.
    content = encoded(stored, format, exif=exif)
    seen = decode(content)
    assert seen.size == upright_size(content) == (16, 32)
    assert seen.getpixel((8, 4))[0] > 240 > 15 > seen.getpixel((8, 28))[0]


@pytest.mark.parametrize(
    ("image", "options", "pixel"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 51)), {}, (204, 204, 204)),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("L", (2, 2), 90), {}, (90, 90, 90)),
        (Image.fromarray(np.full((2, 2), 90 << 8, np.uint16)), {}, (90, 90, 90)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), {"format": "TIFF"}, (0, 255, 255)),
    ],
)
def test_alpha_and_other_modes(image, options, pixel):
    assert decode(encoded(image, **options)).getpixel((0, 0)) == pixel


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.backend={tensor_parallel: 2, sequence_parallel: true}", "sequence_parallel is not for"),
        ("train.backend.type=megatron", "Megatron back end has no vision"),
        ("model.vision.freeze=[tower, connector, language]", "nothing to train"),
        ("model.vision.processor={do_image_splitting: false}", "for qwen2_vl the keys are"),
    ],
)
def test_what_cannot_work_with_the_model_is_refused(recipe_of, setting, message):
    with pytest.raises(InputError, match=message):
        pipelines.check(recipe_of([row()]), setting)
