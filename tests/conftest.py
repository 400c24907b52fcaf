import os
from pathlib import Path

import pytest

from pawl.infra.environment import prepare_environment

# Tests use only servers that they start themselves.
for name in ("PREFECT_API_URL", "PREFECT_API_KEY", "RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
os.environ["WANDB_MODE"] = "offline"
prepare_environment()

import torch  # noqa: E402

from tests.tiny import save_tiny_model, write_rows  # noqa: E402

torch.set_num_threads(1)  # Tiny models gain nothing from more, and idle threads spin against the servers.

TOY_REWARD = '''
def score(prompt, completion, row):
    """The toy task: answer with the digit that the prompt ends on."""
    return completion.count(row["digit"]) / 3
'''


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


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A recipe, as a mapping, for a tiny model on a toy task."""
    folder = tmp_path_factory.mktemp("toy")
    rows = [{"prompt": f"{letter} {digit}", "digit": digit} for letter in "abcdefghijklm" for digit in "17"]
    (folder / "reward.py").write_text(TOY_REWARD)
    return {
        "model": {"name": str(save_tiny_model(folder / "model", initializer_range=0.02)), "precision": "float32"},
        "data": {
            "train": str(write_rows(folder / "train.jsonl", rows[:20])),
            "validation": str(write_rows(folder / "validation.jsonl", rows[20:])),
        },
        "environment": {"type": "python", "function": f"{folder / 'reward.py'}:score"},
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 8, "max_new_tokens": 3},
        "train": {"steps": 4, "optimizer": {"lr": 3e-3}},
        "resources": {"gpus_per_node": 0},
    }


@pytest.fixture
def recipe_with(toy):
    from pawl.components.recipe.load import load_recipe  # Not above: the compute tests run without pydantic.

    return lambda *overrides: load_recipe(toy, overrides)


@pytest.fixture
def gsm8k():
    folder = Path(os.environ.get("GSM8K_DIR") or Path(__file__).parents[2] / "shared/data/gsm8k")
    if not folder.is_dir():
        pytest.skip("set GSM8K_DIR to a folder with GSM8K's train.jsonl and test.jsonl")
    return folder


@pytest.fixture(scope="session")
def prefect_server(pawl_home):
    """Runs in this process and in its children join this server, so it starts once."""
    from pawl.infra.prefect_server import local_prefect

    with local_prefect() as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="session")
def cluster():
    """The GPUs are only numbers for Ray's scheduler. Runs leave them alone, as the toy recipe asks for none."""
    from pawl.infra.cluster import ray_cluster

    with ray_cluster(num_cpus=2, num_gpus=2):
        yield
