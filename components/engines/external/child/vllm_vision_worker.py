"""`vllm_worker` for a model that reads images. Each rank imports it before it builds the model."""

from vllm.model_executor.models import qwen3_vl

from .vllm_worker import WeightReceiver

__all__ = ["WeightReceiver"]

# On finding that it has no tower, Qwen3-VL would stop taking the features that are added after its first layers.
qwen3_vl.StageMissingLayer = ()
