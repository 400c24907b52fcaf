"""The construction of one rank of the Megatron trainer from a recipe and a model's files."""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

from pawl.components.config.model import ModelSettings
from pawl.components.config.parallelism import MegatronSettings, TorchSettings
from pawl.components.core.hardware import return_freed_memory
from pawl.components.models.files import ModelFiles
from pawl.components.models.language_model import LanguageModel
from pawl.components.trainers.base import Trainer, TrainerSettings
from pawl.components.trainers.torch_building import ModelSpec

_formed: dict[str, object] = {}  # The layout of the process groups that exist now.


def build_megatron_trainer(
    kind: type[LanguageModel],
    files: ModelFiles,
    model: ModelSettings,
    backend: MegatronSettings,
    device: torch.device,
    settings: TrainerSettings,
    dtype: torch.dtype,
    with_reference: bool,
) -> Trainer:
    """Build this rank's trainer. Megatron's process groups are global, so a process has one layout at a time."""
    # Megatron warns of the absence of packages that Pawl does not need.
    with warnings.catch_warnings(action="ignore", category=UserWarning), _use_device(device):
        from pawl.components.trainers.megatron.trainer import MegatronTrainer

        _form_groups(backend)
        model_spec = ModelSpec(kind, files, model, TorchSettings(), device, dtype)
        trainer = MegatronTrainer(model_spec, backend, settings, with_reference)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")  # Megatron calls these.
    warnings.filterwarnings("ignore", "The next bucket's parameter all-gather")  # Heads have a separate buffer.
    return_freed_memory()
    return trainer


def _use_device(device: torch.device) -> AbstractContextManager[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        return nullcontext()
    from pawl.components.trainers.megatron.cpu_stand_in import standing_in

    return standing_in()


def _form_groups(backend: MegatronSettings) -> None:
    from megatron.core import parallel_state, tensor_parallel

    sizes = {
        "tensor_model_parallel_size": backend.tensor_parallel,
        "pipeline_model_parallel_size": backend.pipeline_parallel,
        "context_parallel_size": backend.context_parallel,
        "expert_model_parallel_size": backend.expert_parallel,
        "expert_tensor_parallel_size": backend.expert_tensor_parallel,
    }
    if _formed != (wanted := sizes | {"world": dist.group.WORLD}):
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is drawn, but Megatron's layers switch generators.
        _formed.update(wanted)
