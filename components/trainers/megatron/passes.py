"""The passes of a data-parallel shard's microbatches through Megatron's pipeline schedule."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from pawl.components.core.hardware import to_device
from pawl.components.core.work_meter import COMPUTED
from pawl.components.kernels.parallel_groups import Ranks, largest
from pawl.components.kernels.tree_attention import TreeAttention
from pawl.components.kernels.tree_recurrence import TreeRecurrence
from pawl.components.losses.base import LogitReader, ModelOutput
from pawl.components.models.token_outputs import Outputs, token_outputs
from pawl.components.packing.microbatches import model_input
from pawl.components.packing.tree import build_tree
from pawl.components.records import Sample, Sampling, contexts_of
from pawl.components.trainers.base import FILLER, Microbatches
from pawl.components.trainers.megatron.routing import RoutedPass
from pawl.components.trainers.megatron.row import Row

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
    routed: RoutedPass | None = None,
) -> list[Result]:
    """Run the microbatches through `model`, which is a stage, perhaps in Megatron's data-parallel wrapper.

    The last stage calls `finish` for each microbatch's loss, if any, and result. Only that stage has the results.
    """
    stage = getattr(model, "module", model)
    routing_of = (routed or RoutedPass(stage)).routing_of

    def forward(rounds: Iterator[Sequence[Sample]], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        samples = next(rounds)
        tree = build_tree([model_input(context) for context in contexts_of(samples) or [FILLER]])
        attention = TreeAttention(tree, (), stage.parallel_groups, kernel=stage.pass_kernels.attention)
        recurrence = TreeRecurrence(attention.row, (), stage.parallel_groups.context, stage.scan_kernels)
        token_ids, positions = (to_device(x, stage.device) for x in (attention.token_ids, attention.positions))
        routing = routing_of(samples, attention.paths)
        row = Row(positions=positions, attention=attention, recurrence=recurrence, routing=routing)
        COMPUTED.advance(len(samples))
        return model(token_ids, row), partial(conclude, samples, attention)

    def conclude(samples: Sequence[Sample], attention: TreeAttention, row: Tensor) -> tuple[Tensor, int, Result | None]:
        features, paths = attention.whole_row(row)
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

    # A data-parallel shard with nothing to do still needs one round, to join the collectives.
    count = int(largest(torch.tensor(max(len(microbatches), 1), device=stage.device), ranks_in_step()))
    rounds = [*microbatches, *[()] * (count - len(microbatches))]
    with torch.set_grad_enabled(learning == "everything"):
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(rounds),
            model=model,
            num_microbatches=len(rounds),
            seq_length=1,  # Megatron ignores this, since the stages send each other their shapes.
            micro_batch_size=1,
            forward_only=learning != "everything",
        )
    if model is not stage:
        finish_gathering(model)  # This leaves no communication in flight.
    return results[: len(microbatches)]


def from_last_stage(stage: Any, value: Result) -> Result:
    """Broadcast the last stage's `value` to every stage, and return it."""
    message, stages = [value], stage.pp_group
    if stages.size() > 1:
        dist.broadcast_object_list(message, group=stages, group_src=stages.size() - 1)
    return message[0]


def finish_gathering(model: Any) -> None:
    """Wait for all the new weights. With `overlap`, an update leaves each data-parallel rank only its slice."""
    if model.ddp_config.overlap_param_gather:
        for buckets in model.bucket_groups + model.expert_parallel_bucket_groups:
            buckets.finish_param_sync(skip_next_bucket_dispatch=True)


def ranks_in_step() -> Ranks:
    """Return the ranks that must run the model equally often, because they exchange tokens for their experts."""
    return dist.group.WORLD if parallel_state.get_expert_tensor_and_model_parallel_world_size() > 1 else None
