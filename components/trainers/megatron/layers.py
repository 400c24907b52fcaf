"""A decoder layer of any family, put together as its `MegatronLayers` says, and Megatron's configuration for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from pawl.components.config.parallelism import MegatronSettings
from pawl.components.models.families.megatron_layers import Path, Residual
from pawl.components.models.routers import Router
from pawl.components.trainers.megatron.attention import GroupedQueryAttention, LatentAttention
from pawl.components.trainers.megatron.builder import Builder
from pawl.components.trainers.megatron.experts import Mixture
from pawl.components.trainers.megatron.mlp import DenseMlp
from pawl.components.trainers.megatron.recurrent import RecurrentMixer
from pawl.components.trainers.megatron.row import Row
from pawl.components.trainers.megatron.stock_parts import MixerKind, count_experts, kind_of, paths_of

_MIXERS: dict[MixerKind, Callable[[Builder, Any], nn.Module]] = {
    "attention": GroupedQueryAttention,
    "latent_attention": LatentAttention,
    "recurrent": RecurrentMixer,
    "mlp": DenseMlp,
}


def megatron_config(decoder: Any, settings: MegatronSettings, dtype: torch.dtype) -> TransformerConfig:
    """Return what all parts of the stock `decoder` have in common. Each part sets its own sizes in a copy."""
    experts = count_experts(decoder)
    return TransformerConfig(
        num_layers=len(decoder.layers),
        hidden_size=decoder.config.hidden_size,
        num_attention_heads=decoder.config.num_attention_heads,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=settings.tensor_parallel,
        sequence_parallel=settings.sequence_parallel,
        context_parallel_size=settings.context_parallel,
        pipeline_model_parallel_size=settings.pipeline_parallel,
        num_layers_in_first_pipeline_stage=settings.first_stage_layers,
        num_layers_in_last_pipeline_stage=settings.last_stage_layers,
        expert_model_parallel_size=settings.expert_parallel,
        expert_tensor_parallel_size=settings.expert_tensor_parallel,
        num_moe_experts=experts or None,
        variable_seq_lengths=True,
        calculate_per_token_loss=True,  # This makes Megatron sum gradients. Pawl's losses normalise themselves.
        recompute_method="uniform",
        recompute_num_layers=1,
        moe_token_dispatcher_type="alltoall",
        **({"fp8": "hybrid", "fp8_recipe": settings.fp8} if settings.fp8 else {}),
    )


class _Path(nn.Module):
    def __init__(self, builder: Builder, layer: Any, path: Path, routers: Sequence[Router]) -> None:
        super().__init__()
        stock, self._routes_before_norm = getattr(layer, path.mixer), path.router is not None
        self.norm = builder.norm(getattr(layer, path.norm))
        if (kind := kind_of(stock)) == "experts":
            index = next(n for n, router in enumerate(routers) if builder.decoder.layers[router.layer] is layer)
            self.mixer: nn.Module = Mixture(builder, stock, routers[index], index)
        else:
            self.mixer = _MIXERS[kind](builder, stock)
        self.output_norm = builder.norm(getattr(layer, path.output_norm or "", None))

    def forward(self, hidden: Tensor, row: Row) -> Tensor:
        routed_by = [hidden] if self._routes_before_norm else []
        return self.output_norm(self.mixer(self.norm(hidden), row, *routed_by))


class _Residual(nn.Module):
    def __init__(self, builder: Builder, layer: Any, residual: Residual, routers: Sequence[Router]) -> None:
        super().__init__()
        self.paths = nn.ModuleList(_Path(builder, layer, path, routers) for path in paths_of(layer, residual))
        self.output_norm = builder.norm(getattr(layer, residual.output_norm or "", None))

    def forward(self, hidden: Tensor, row: Row) -> Tensor:
        first, *others = (path(hidden, row) for path in self.paths)
        return hidden + self.output_norm(sum(others, first))


class Layer(nn.Module):
    """The stock decoder's layer at `index`, for Megatron's block of layers. `routers` are the whole stock model's."""

    def __init__(self, builder: Builder, index: int, routers: Sequence[Router], **_: Any) -> None:
        super().__init__()
        stock, self.layer_number = builder.decoder.layers[index], index + 1
        present = (residual for residual in builder.layers.residuals if paths_of(stock, residual))
        self.residuals = nn.ModuleList(_Residual(builder, stock, residual, routers) for residual in present)
        self._scale: Tensor | None = None
        if name := builder.layers.output_scale:
            self._scale = torch.empty(1, device=builder.device)
            builder.place_copy(self._scale, getattr(stock, name))

    def forward(self, hidden_states: Tensor, packed_seq_params: Row, **_: Any) -> tuple[Tensor, None]:
        hidden = hidden_states
        for residual in self.residuals:
            hidden = residual(hidden, packed_seq_params)
        return hidden if self._scale is None else hidden * self._scale.to(hidden.dtype), None
