"""From a recipe and a model's files to one rank of the Megatron trainer."""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

from pawl.components.models.files import ModelFiles
from pawl.components.models.hardware import return_freed_memory
from pawl.components.models.language_model import LanguageModel
from pawl.components.recipe.megatron import MegatronSettings
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.recipe.schema import ModelSettings
from pawl.components.trainers.base import Trainer, TrainerSettings
from pawl.components.trainers.torch_building import Blueprint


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
    """Megatron's process groups are global, so a process has one layout at a time."""
    # It warns of the absence of packages that Pawl does not need.
    with warnings.catch_warnings(action="ignore", category=UserWarning), _on(device):
        from pawl.components.trainers.megatron.loading import load_stage
        from pawl.components.trainers.megatron.original import Original
        from pawl.components.trainers.megatron.trainer import MegatronTrainer

        _form_groups(backend)
        original = Original(Blueprint(kind, files, model, TorchSettings(), device))
        policy = load_stage(original, backend, dtype, device, value_head=len(settings.optimizers) > 1)
        needs_copy = with_reference and model.lora is None
        reference = load_stage(original, backend, dtype, device, frozen=True).stage if needs_copy else None
        trainer = MegatronTrainer(original, policy, reference, settings, backend)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")  # Megatron's calls.
    warnings.filterwarnings("ignore", "The next bucket's parameter all-gather")  # Heads have a buffer of their own.
    return_freed_memory()
    return trainer


def _on(device: torch.device) -> AbstractContextManager[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        return nullcontext()
    from pawl.components.trainers.megatron.cpu_stand_in import standing_in

    return standing_in()


_formed: dict[str, object] = {}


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
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is drawn, but its layers switch generators.
        _formed.update(wanted)
