import json
import os
import re
import shutil
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from pawl.infra.process.environment import prepare_environment

# Tests use only servers that they start themselves.
for name in (
    "PREFECT_API_URL",
    "PREFECT_API_KEY",
    "PREFECT_API_AUTH_STRING",
    "PREFECT_PROFILE",
    "RAY_ADDRESS",
    "MLFLOW_TRACKING_URI",
):
    os.environ.pop(name, None)
os.environ["PREFECT_PROFILES_PATH"] = str(Path(__file__).with_name("no-profiles.toml"))
os.environ.update(WANDB_MODE="offline", AWS_EC2_METADATA_DISABLED="true")
prepare_environment()

import torch  # noqa: E402

from tests.runs import SETTINGS, shared_fork_server  # noqa: E402
from tests.sandboxes import bubblewrap, no_bubblewrap  # noqa: E402, F401
from tests.tiny import toy_recipe, write_rows  # noqa: E402

torch.set_num_threads(1)  # Tiny models gain nothing from more, and idle threads spin against the servers.

# Keeps the browser itself, and anything that a page asks for, on this machine.
BROWSER_FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


# Reasons for a skip that no installation can remove.
_HARDWARE = re.compile("GPU|x86|oneDNN")


def pytest_addoption(parser):
    parser.addoption("--require-prerequisites", action="store_true", help="Fail a test that lacks a program or a file.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Fail a test of a suite that was chosen with `-m` if it is skipped, unless it lacks only hardware."""
    report, config = (yield), item.config
    is_required = "-m" in config.invocation_params.args or config.getoption("require_prerequisites")
    if is_required and report.skipped and not _HARDWARE.search(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"A prerequisite is missing. {reason}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """When tests run side by side, all that may start servers stay in one process, and so does each other file."""
    for item in items:
        is_component = item.path.is_relative_to(Path(__file__).with_name("components"))
        item.add_marker(pytest.mark.xdist_group(item.path.stem if is_component else "servers"))


@pytest.fixture(scope="session", autouse=True)
def pawl_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ["PAWL_HOME"] = str(home)
    return home


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture
def compiled_for_h100(tmp_path, monkeypatch):
    """Lists the Triton kernels that are launched, which are compiled with that call's types and are not run."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    def compile_only(kernel, *arguments, **options):
        built.append(run(kernel, *arguments, **options | {"warmup": True}))

    h100, run, built = mock.Mock(), JITFunction.run, []
    h100.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(type(driver), "active", h100)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    return built


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return toy_recipe(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def school(tmp_path_factory):
    from tests.teachers import school

    return school(tmp_path_factory.mktemp("school"))


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    from tests.tool_model import save_tool_model

    return save_tool_model(tmp_path_factory.mktemp("tool-model"))


@pytest.fixture
def playing(toy, tmp_path):
    """`playing(code, environment, rows)` is a recipe whose environment may name what the code defines as `OWN:name`."""

    def recipe(code, environment, rows=({"prompt": "a"},), model=None, **rollout):
        (tmp_path / "own.py").write_text(f"from pawl.components.episodes.base import Step\n{textwrap.dedent(code)}")
        return {
            "model": {"name": str(model or toy["model"]["name"]), "precision": "float32"},
            "data": {"train": str(write_rows(tmp_path / "rows.jsonl", rows))},
            "environment": json.loads(json.dumps(environment).replace("OWN", str(tmp_path / "own.py"))),
            "rollout": {"prompts_per_step": len(rows), "samples_per_prompt": 2, "max_new_tokens": 3} | rollout,
            "resources": {"gpus_per_node": 0},
        }

    return recipe


@pytest.fixture
def recipe_with(toy):
    from pawl.components.recipe.load import load_recipe  # Not above: the compute tests run without pydantic.

    return lambda *overrides: load_recipe(toy, overrides)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """`ranks(2).run(function, *arguments)` calls a function on two processes that are joined over gloo."""
    from tests.ranks import RankProcesses

    folder, groups = tmp_path_factory.mktemp("ranks"), {}
    yield lambda size: groups.setdefault(size, RankProcesses(size, folder))
    for group in groups.values():
        group.close()


@pytest.fixture
def gsm8k():
    folder = Path(os.environ.get("GSM8K_DIR") or Path(__file__).parents[2] / "shared/data/gsm8k")
    if not folder.is_dir():
        pytest.skip("set GSM8K_DIR to a folder with GSM8K's train.jsonl and test.jsonl")
    return folder


@pytest.fixture(scope="session")
def prefect_server(pawl_home):
    """Runs in this process and in its children join this server, so it starts once."""
    from pawl.infra.services.prefect_server import local_prefect

    with local_prefect() as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="session")
def cluster():
    """The GPUs are only numbers for Ray's scheduler. Runs leave them alone, as the toy recipe asks for none."""
    from pawl.infra.cluster.ray_cluster import ray_cluster

    with shared_fork_server() as name, ray_cluster(name, num_cpus=2, num_gpus=2):
        yield


@pytest.fixture(scope="session")
def unbroken(toy, tmp_path_factory, prefect_server, cluster):
    """The directory of a run with `SETTINGS` that nothing disturbed. Tests change only copies of it."""
    from pawl import pipelines

    run_dir = tmp_path_factory.mktemp("runs") / "unbroken"
    pipelines.train(toy, *SETTINGS, run_dir=run_dir)
    return run_dir


@pytest.fixture
def page(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "install Chromium, or name it in CHROMIUM"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS).new_page()
        page.set_viewport_size({"width": 1600, "height": 1400})
        page.set_default_timeout(60_000)
        yield page
        page.screenshot(path=tmp_path / "last-page.png")
