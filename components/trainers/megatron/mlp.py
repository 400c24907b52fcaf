"""The MLP of a dense layer, or of a shared expert."""

from typing import Any

from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor

from pawl.components.trainers.megatron.builder import Builder, Outputs, with_bias
from pawl.components.trainers.megatron.row import Row
from pawl.components.trainers.megatron.stock_parts import first_of


class DenseMlp(MLP):
    """Megatron's MLP, whose first linear layer gives this rank's gates, if it has any, and then its other features."""

    def __init__(self, builder: Builder, stock: Any) -> None:
        if hasattr(stock, "gate_up_proj"):
            outputs = Outputs.of(stock.gate_up_proj).chunks(2)
        else:
            outputs = [Outputs.of(getattr(stock, name)) for name in ("gate_proj", "up_proj") if hasattr(stock, name)]
        config = builder.config_with(
            ffn_hidden_size=stock.down_proj.in_features,
            gated_linear_unit=len(outputs) == 2,
            activation_func=first_of(stock, "act_fn", "activation_fn"),
            add_bias_linear=stock.down_proj.bias is not None,
        )
        parts = MLPSubmodules(linear_fc1=builder.column_class, linear_fc2=builder.row_class)
        super().__init__(config, parts, ffn_hidden_size=config.ffn_hidden_size, tp_group=builder.groups.tp)
        builder.place_outputs(self.linear_fc1, [builder.own(part) for part in outputs])
        builder.place_inputs(self.linear_fc2, stock.down_proj)

    def forward(self, hidden: Tensor, row: Row) -> Tensor:
        return with_bias(*super().forward(hidden))
