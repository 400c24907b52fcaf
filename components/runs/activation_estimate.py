"""Estimates of the bytes that a forward pass holds for each token."""

from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.kernels.pointwise import replaceable_layers
from pawl.components.models.layer_sizes import attention_sizes, dense_features, has_experts
from pawl.components.models.stock_layers import recurrent_shapes_of
from pawl.components.models.structure import layers_of

_FLOAT32 = 4


def kept_per_token(recipe: Recipe, module: Any, width: int, on_gpu: bool) -> float:
    """Estimate what is kept for the backward pass. `width` is the bytes of a number in the compute precision.

    Pipelining saves none: the first stage holds one microbatch for each stage, which adds up to all the layers.
    """
    backend, config = recipe.train.backend, module.config.get_text_config()
    layers = [_kept_by_layer(recipe, layer, config, width, on_gpu) for layer in layers_of(module)]
    if not recipe.train.activation_checkpointing:
        return sum(layers)
    sequence = backend.tensor_parallel if backend.sequence_parallel else 1
    return len(layers) * config.hidden_size * width / sequence + 2 * max(layers, default=0)


def passing_per_token(module: Any, width: int) -> float:
    """Estimate the peak of a pass without gradients, in which only one layer's activations exist at a time."""
    config = module.config.get_text_config()
    features = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    return (3 * features + 4 * config.hidden_size) * width


def _kept_by_layer(recipe: Recipe, layer: Any, config: Any, width: int, on_gpu: bool) -> float:
    backend, hidden, parts = recipe.train.backend, config.hidden_size, dict(layer.named_modules())
    tensor, sequence = backend.tensor_parallel, backend.tensor_parallel if backend.sequence_parallel else 1
    # Pawl's norm and SwiGLU kernels keep only their input. The stock ones also keep their intermediate results.
    replaces = backend.type == "torch" and not backend.compile
    lean = list(replaceable_layers(layer)) if replaces else []
    norm = width if any(hasattr(part, "variance_epsilon") for part in lean) else _FLOAT32 + width
    if norm > width and replaces:  # A norm that is not Llama's also applies its weight in float32.
        norm = 2 * _FLOAT32
    norms = sum("Norm" in type(part).__name__ for part in layer.children())
    by_token = hidden * (norms * norm + min(norms, 2) * width)  # What only sequence parallelism divides.
    by_feature = (3 if any(hasattr(part, "down_proj") for part in lean) else 4) * dense_features(layer, config) * width
    if has_experts(layer):
        chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 1)
        features = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        by_token += chosen * (4 * features + 3 * hidden) * width
    for size in attention_sizes(layer, config):
        # FlexAttention keeps its output, beside the copy that the next product keeps.
        by_feature += ((2 + on_gpu) * size.queries + size.keys + size.values) * width
        by_feature += any(name.endswith("q_norm") for name in parts) * (size.queries + size.keys) * norm
        by_token += (size.latent or 0) * 2 * (norm + width)
    for shape in recurrent_shapes_of(layer):  # The convolution's input, sum and output; the gate, scan and norm's.
        by_token += 3 * (shape.channels + shape.heads * shape.value_width) * width
    if (lora := recipe.model.lora) and lora.dropout:  # Each adapter keeps a mask, and its own copy of a dropped input.
        adapted = [x for x in parts.values() if hasattr(x, "lora_A") and not hasattr(x, "parameter_name")]
        by_token += sum(x.in_features * (1 + width) if lora.dropout_on == "input" else x.out_features for x in adapted)
    return by_token / sequence + by_feature / tensor
