"""Methods that vLLM adds to each of its ranks. They are its `reload_weights`, taken apart to go a bucket at a time."""

from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from .buckets import read_bucket


class WeightReceiver:
    """Between beginning and end, a layer takes a checkpoint's tensors and repacks them into its old memory."""

    @torch.no_grad()
    def pawl_begin_update(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config):
            start_reload(self.model_runner.get_model())

    @torch.no_grad()
    def pawl_load(self: Any, bucket: dict[str, Any]) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.get_model().load_weights(read_bucket(bucket))

    @torch.no_grad()
    def pawl_end_update(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config):
            finish_reload(self.model_runner.get_model(), self.model_config, self.device)
        self.model_runner.on_target_weights_replaced()
