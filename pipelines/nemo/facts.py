"""Looking at the model and at this machine, for the few keys whose meaning depends on them."""

from dataclasses import replace
from importlib.util import find_spec

from pawl.components.engines.external.environment import VERSIONS, default_folder
from pawl.components.errors import InputError
from pawl.components.images.formats import reads_images
from pawl.components.models.files import find_files, load_config
from pawl.components.recipe.schema import ModelSettings
from pawl.components.trainers.megatron.support import FAMILIES
from pawl.infra.environment import prepare_environment, runs_here
from pawl.pipelines.nemo.draft import Facts


def of_the_model(name: str) -> Facts:
    """One that cannot be opened is reported by whatever goes on to use it."""
    prepare_environment()
    try:
        files = find_files(name, None, "policy.model_name", with_weights=False)
        config = load_config(files, ModelSettings(name=name))
    except InputError:
        return Facts()
    return Facts(
        bool(getattr(config, "num_experts_per_tok", 0)), reads_images(files.folder), config.model_type in FAMILIES
    )


def of_the_model_and_machine(name: str) -> Facts:
    lacks = {tracker for tracker in ("wandb", "tensorboard") if not find_spec(tracker)}
    if runs_here():
        import torch

        lacks |= {engine for engine in VERSIONS if not (default_folder(engine).is_dir() or find_spec(engine))}
        lacks |= set() if torch.cuda.is_available() else {"gpu"}
    return replace(of_the_model(name), lacks=frozenset(lacks))
