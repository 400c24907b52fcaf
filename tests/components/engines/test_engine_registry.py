"""One file and one line add an engine, which gets nothing that belongs to another."""

import shutil
import subprocess
import sys
import venv
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pawl.components.engines import ENGINES, external_engines
from pawl.components.engines.base import Request
from pawl.components.engines.capabilities import can_share_weights, require_image_support, sampling_is_deterministic
from pawl.components.engines.external import process
from pawl.components.engines.spec import EngineSpec, ExternalSpec, build_external
from pawl.components.errors import InputError
from pawl.components.models.files import ModelFiles
from pawl.components.runs.backends import build_engine
from tests.engine_contract import EngineContract, Subject
from tests.external_engines import engine_recipe
from tests.tiny import save_tiny_model, tiny_module, tiny_tokenizer
from tests.toy_engine import TOY


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ENGINES, TOY.name, TOY)  # The one line.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def built(folder, engine, **settings):
    model = SimpleNamespace(files=ModelFiles(str(folder), folder, None, True), max_length=96)
    return build_engine(engine_recipe(folder, engine, **settings), model, torch.device("cpu"), tiny_tokenizer().decode)


class TestToyEngine(EngineContract):
    @pytest.fixture
    def subject(self, folder):
        return Subject(built(folder, "toy"), tiny_module(num_hidden_layers=1))


def test_a_new_engine_has_no_feature_that_its_spec_does_not_claim(folder):
    recipe = engine_recipe(folder, "toy")
    assert not can_share_weights(recipe, 1) and not sampling_is_deterministic(recipe)
    with pytest.raises(InputError, match=r"vision-language model needs rollout\.engine\.type builtin or"):
        require_image_support(recipe)
    with pytest.raises(InputError, match=r"ngram needs rollout\.engine\.type builtin or"):
        engine_recipe(folder, "toy", speculation={})
    with pytest.raises(InputError, match="with type toy: use vllm or sglang"):
        engine_recipe(folder, "toy", fp8={})


def test_an_unknown_engine_is_refused_with_the_choices(folder):
    with pytest.raises(InputError, match=r"rollout\.engine\.type.*sglang.*toy.*'tgi'"):
        engine_recipe(folder, "tgi")


DRIVER = """
import os
from .serving import serve

class Driver:
    def __init__(self, arguments):
        self.arguments = arguments

    def given(self):
        return self.arguments, [name for name in os.environ if name.startswith(("VLLM", "SGLANG", "THIRD"))]

    def step(self, joining):
        return [(request_id, [1], [0.0], True) for request_id in joining], {}

serve(Driver)
"""
THIRD = ExternalSpec(
    title="Third",
    version="1.0",
    driver_module="third_driver",
    arguments=lambda settings, launch: ({"colour": "red", "size": 1}, {"path": launch.folder}),
    refused_options={"use model.name": "path"},
    memory_option="memory",
    variables={"THIRD_HOST": "127.0.0.1"},
)


def test_a_third_external_engine_gets_only_its_own_arguments_and_variables(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "third", EngineSpec(name="third", build=build_external, external=THIRD))
    monkeypatch.setenv("PAWL_HOME", str(tmp_path))
    venv.create(environment := tmp_path / "engines/third", symlinks=True)
    (record := next(environment.glob("lib/*/site-packages")) / "third-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: third\nVersion: 1.0\n")
    shutil.copytree(Path(process.__file__).with_name("child"), tmp_path / "child")
    (tmp_path / "child/third_driver.py").write_text(DRIVER)
    monkeypatch.setattr(process, "__file__", str(tmp_path / "process.py"))
    with closing(built(folder, "third", options={"size": 2})) as engine:
        assert engine.process.call("given") == ({"colour": "red", "size": 2, "path": str(folder)}, ["THIRD_HOST"])
        assert engine.generate([Request((1, 2), 0, 1)])[0].token_ids.tolist() == [1]
    with pytest.raises(InputError, match=r"options\.path cannot be set: use model\.name"):
        engine_recipe(folder, "third", options={"path": "other"})


def test_the_registry_is_light_and_each_driver_exists():
    code = "import sys, pawl.components.engines; assert not {'numpy', 'torch', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
    for spec in external_engines().values():
        for module in filter(None, (spec.driver_module, spec.cpu_driver_module)):
            assert (Path(process.__file__).with_name("child") / f"{module.replace('.', '/')}.py").is_file()
