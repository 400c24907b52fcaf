"""Taking a share's microbatches through Megatron's pipeline schedule."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from pawl.components.losses.base import LogitReader, ModelOutput
from pawl.components.models.division import Ranks, largest
from pawl.components.models.token_outputs import Outputs, token_outputs
from pawl.components.models.tree_attention import TreeAttention
from pawl.components.packing.microbatches import model_input
from pawl.components.packing.tree import build_tree
from pawl.components.records import Sample, Sampling, contexts_of
from pawl.components.trainers.base import FILLER, Microbatches

Result = TypeVar("Result")
Learning = Literal["nothing", "value_head", "everything"]


def run_pass(
    model: Any,
    microbatches: Microbatches,
    sampling: Sampling,
    wanted: Collection[ModelOutput],
    finish: Callable[[Outputs, Sequence[Sample]], tuple[Tensor | None, Result]],
    learning: Learning = "nothing",
    reader: Callable[[Sequence[Sample]], LogitReader | None] = lambda samples: None,
) -> list[Result]:
    """`model` is a stage, or one in Megatron's data-parallel wrapper.

    The last stage calls `finish` for each microbatch's loss, if there is one, and result. All stages get the results.
    """
    stage = getattr(model, "module", model)

    def forward(rounds: Iterator[Sequence[Sample]], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        samples = next(rounds)
        tree = build_tree([model_input(context) for context in contexts_of(samples) or [FILLER]])
        attention = TreeAttention(tree, (), stage.division)
        row = (torch.as_tensor(x, device=stage.device) for x in (attention.token_ids, attention.positions))
        return model(*row, attention), partial(conclude, samples, attention)

    def conclude(samples: Sequence[Sample], attention: TreeAttention, own: Tensor) -> tuple[Tensor, int, Result | None]:
        features, paths = attention.whole_row(own)
        with torch.set_grad_enabled(learning != "nothing"):
            read, its_sampling = (contexts_of(samples), sampling) if samples else ([FILLER], Sampling())
            outputs = token_outputs(stage, features, paths, read, its_sampling, wanted, reader(samples))
            loss, result = finish(outputs, samples) if samples else (torch.cat([*outputs.values()]).sum() * 0, None)
            if learning == "everything" and model.ddp_config.overlap_grad_reduce:
                loss = loss + stage.zero_of_heads(features)
        if learning == "value_head":  # The schedule runs forward only, so the body is spared its backward pass.
            assert loss is not None
            with model.no_sync():
                loss.backward()
        return features if loss is None else loss, 0, result

    rounds = [*microbatches, *[()] * (_count_rounds(stage, len(microbatches)) - len(microbatches))]
    with torch.set_grad_enabled(learning == "everything"):
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(rounds),
            model=model,
            num_microbatches=len(rounds),
            seq_length=1,  # Not read, since the stages tell each other their shapes.
            micro_batch_size=1,
            forward_only=learning != "everything",
        )
    if model is not stage:
        finish_gathering(model)  # So that nothing is left in flight.
    message, stages = [results[: len(microbatches)]], stage.pp_group
    if stages.size() > 1:
        dist.broadcast_object_list(message, group=stages, group_src=stages.size() - 1)
    return message[0]


def finish_gathering(model: Any) -> None:
    """With `overlap`, an update leaves each data-parallel rank with only its own stretch of the new weights."""
    if model.ddp_config.overlap_param_gather:
        for buckets in model.bucket_groups + model.expert_parallel_bucket_groups:
            buckets.finish_param_sync(skip_next_bucket_dispatch=True)


def ranks_in_step() -> Ranks:
    """Those that must run the model equally often, as shares exchange tokens for their experts."""
    return dist.group.WORLD if parallel_state.get_expert_tensor_and_model_parallel_world_size() > 1 else None


def _count_rounds(stage: Any, own: int) -> int:
    """A share with nothing to do still needs one round, to join the collectives."""
    return int(largest(torch.tensor(max(own, 1), device=stage.device), ranks_in_step()))
