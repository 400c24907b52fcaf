"""Images and episodes on the real vLLM and SGLang, on a CPU."""

import pytest

from tests.engine_contract import Subject, changed, install
from tests.external_engines import engine_python, started
from tests.image_contract import ImageContract, assert_exact, image_requests
from tests.tiny_vlm import Viewer
from tests.tool_model import DOUBLE, LESSONS, WITH_TOOL, staged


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
        with started(viewer.folder, engine_type, sight=viewer.sight) as engine:
            install(engine, module := changed(viewer.module(), 2))
            yield Subject(engine, module)


@pytest.mark.parametrize("viewer", ["smolvlm", "qwen2_5_vl"], indirect=True)
def test_the_tower_too_is_read_from_the_models_files(engine_type, viewer):
    with started(viewer.folder, engine_type, blank=False, sight=viewer.sight) as engine:
        asked = image_requests(viewer, samples=1)
        assert_exact(Subject(engine, viewer.module()), viewer, asked, engine.generate(asked))


def test_tool_calls_keep_their_sampled_ids(engine_type, playing, tool_model):
    engine = {"type": engine_type, "python": str(engine_python(engine_type))}
    recipe = playing(
        DOUBLE, WITH_TOOL, [{"prompt": "one"}], tool_model, max_new_tokens=40, temperature=0.3, engine=engine
    )
    with staged(recipe, "model.max_length=96") as stage:
        samples = stage.play()
    stage.assert_sampled_as_stored(samples)
    assert [stage.trained_text(x) for x in samples] == [f"{LESSONS['one'][0]}</s>got 4</s>"] * 2
