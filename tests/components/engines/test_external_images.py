"""Images and episodes on the real vLLM and SGLang, on a CPU."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from pawl.components.chat.rendering import Renderer
from pawl.components.engines import ENGINES
from pawl.components.engines.external.child import cpu
from pawl.components.models.files import inspect_model, open_image_inputs
from pawl.components.runs.export import complete_model_folder
from tests.engine_contract import Subject, changed, install
from tests.external_engines import engine_python, started
from tests.image_contract import ImageContract, assert_exact, image_requests
from tests.tiny_releases import RELEASES
from tests.tiny_vlm import Viewer, noise, save_tiny_vlm, user, vlm_tokenizer
from tests.tool_model import DOUBLE, LESSONS, WITH_TOOL, staged
from tests.vision_training import recipe_for


@pytest.fixture(scope="class", params=[pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("vllm", "sglang")])
def engine_type(request):
    return request.param


@pytest.fixture(scope="class")
def viewer(request, tmp_path_factory):
    return Viewer.of(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("viewer", ["idefics3", "qwen2_vl", "qwen3_vl"], indirect=True, scope="class")
class TestImages(ImageContract):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, engine_type, viewer):
        with started(viewer.folder, engine_type, image_inputs=viewer.image_inputs) as engine:
            install(engine, module := changed(viewer.module(), 2))
            yield Subject(engine, module)


@pytest.mark.parametrize("viewer", ["smolvlm", "qwen2_5_vl"], indirect=True)
def test_the_tower_too_is_read_from_the_models_files(engine_type, viewer):
    with started(viewer.folder, engine_type, blank=False, image_inputs=viewer.image_inputs) as engine:
        asked = image_requests(viewer, samples=1)
        assert_exact(Subject(engine, viewer.module()), viewer, asked, engine.generate(asked))


@pytest.mark.parametrize("viewer", RELEASES, indirect=True)
def test_a_multimodal_release_follows_an_update(engine_type, viewer):
    if viewer.image_inputs.format.looks_ahead and not ENGINES[engine_type].supports_two_way_images:
        pytest.skip("a recipe with this engine is refused")
    with started(viewer.folder, engine_type, image_inputs=viewer.image_inputs) as engine:
        install(engine, module := changed(viewer.held_module(), 2))
        asked = image_requests(viewer, samples=1)
        for _ in range(2):  # The second time, the prompts may come from the cache.
            assert_exact(Subject(engine, module, tolerance=5e-4), viewer, asked, engine.generate(asked))


def test_tool_calls_keep_their_sampled_ids(engine_type, playing, tool_model):
    engine = {"type": engine_type, "python": str(engine_python(engine_type))}
    recipe = playing(
        DOUBLE, WITH_TOOL, [{"prompt": "one"}], tool_model, max_new_tokens=40, temperature=0.3, engine=engine
    )
    with staged(recipe, "model.max_length=96") as stage:
        samples = stage.play()
    stage.assert_sampled_as_stored(samples)
    assert [stage.trained_text(x) for x in samples] == [f"{LESSONS['one'][0]}</s>got 4</s>"] * 2


_STOCK_PROCESSOR = """
import sys, torch
import transformers
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer

def processor_of(folder):
    if "nemotron" not in folder:
        return AutoProcessor.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)  # Its releases do not describe all of their processors.
    parts = {"image_processor": AutoImageProcessor.from_pretrained(folder), "tokenizer": tokenizer}
    parts["video_processor"] = transformers.NemotronH_Omni_Reasoning_V3VideoProcessor()
    parts["feature_extractor"] = transformers.Wav2Vec2FeatureExtractor()
    return transformers.NemotronH_Omni_Reasoning_V3Processor(**parts, chat_template=tokenizer.chat_template)

for folder in sys.argv[1:]:
    images = [Image.open(f"{folder}/{number}.png") for number in range(3)]
    message = {"role": "user", "content": [{"type": "image", "image": image} for image in images]}
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    inputs = processor_of(folder).apply_chat_template([message], **options)
    torch.save(dict(inputs), f"{folder}/out.pt")
"""


@pytest.mark.vllm
def test_ids_and_pixels_are_those_of_the_exported_processor(tmp_path):
    """transformers' whole processors need torchvision, which vLLM's environment has."""
    images, exports = [noise(1, 50, 21), noise(2, 300, 90), noise(3, 9, 6)], {}
    for release in ("qwen3_5", "gemma4", "gemma4_unified", "gemma3", "nemotron_h_omni"):
        folder, export = save_tiny_vlm(tmp_path / release, release), tmp_path / f"{release}-export"
        for file in folder.glob("processor_config.json"):
            file.write_text(file.read_text().replace('"do_resize": false', '"do_resize": true'))
        recipe = recipe_for(folder)
        shutil.copytree(folder, export, ignore=shutil.ignore_patterns("*processor_config.json"))
        complete_model_folder(export, recipe, inspect_model(recipe.model)[0])
        exports[export] = Viewer(folder, Renderer(vlm_tokenizer(release), {}, open_image_inputs(recipe, folder)))
        for number, image in enumerate(images):
            image.save(export / f"{number}.png")
    script = (Path(cpu.__file__).parent / "torchvision_fix.py").read_text() + _STOCK_PROCESSOR
    subprocess.run([engine_python("vllm"), "-I", "-c", script, *exports], check=True)
    for export, viewer in exports.items():
        theirs, (ids, media) = torch.load(export / "out.pt"), viewer.prompt(user(*images))
        assert theirs["input_ids"][0].tolist() == list(ids), export.name
        ours = [viewer.image_inputs.pixels(sha256) for sha256 in media]
        for name in ours[0]:  # PIL and torchvision clip a few resized pixels differently.
            got = torch.cat([x[name] for x in ours])
            assert got.shape == theirs[name].shape and (got - theirs[name]).abs().float().mean() < 0.005, export.name
