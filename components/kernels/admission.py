"""The choice of a model's kernels. A tuned one is used only if it agrees with the plain path on the user's device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pawl.components.core.hardware import to_device
from pawl.components.errors import brief, is_allocation_failure
from pawl.components.kernels import library_scans, pointwise
from pawl.components.kernels.attention_hook import AttentionShape
from pawl.components.kernels.blocked_attention import BlockedAttention
from pawl.components.kernels.forest_scan import ForestScan
from pawl.components.kernels.fused_head import LogitRule, PlainRows, RowKernels, logprobs_and_entropy
from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer, RecurrentShape, RecurrentState
from pawl.components.kernels.scan import PLAIN, ScanKernels
from pawl.components.kernels.tree_attention import TreeKernel
from pawl.components.packing.forest import Forest
from pawl.components.packing.tree import TreeRow, build_tree

# Returns the kernel's results and the plain path's, in the same order, from the same inputs.
Comparison = Callable[[], tuple[Sequence[Tensor], Sequence[Tensor]]]

# Rounding stays several times below these, and a wrong index, mask or scale far above.
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 3e-2}
POINTWISE, TREE_ATTENTION, HEAD = "norms and activations", "attention over prefix trees", "logprobs and entropy"
SCAN, CONVOLUTION = "recurrent layers", "the convolution in recurrent layers"
_NO_SCAN_KERNEL = "This model's recurrent layers are faster with their kernels: pip install 'pawl-rl[hybrid]'."
_CHECKED_TEMPERATURE = 0.7
Results = tuple[list[Tensor], list[Tensor]]  # The kernel's, and the plain path's.

_SHARED_SIZE = 4  # The scale of an offset common to all queries and keys, which puts raw scores in the thousands.
_LONGEST_REACH = 300


def compare_tree_attention(
    kind: TreeKernel, shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> Results:
    """Compare attention on a tree that has a cached prefix, and tiles that are full, partly masked and empty."""
    prompts = [np.arange(400), np.concatenate([np.arange(100), np.zeros(37, dtype=np.int64)])]
    tree = build_tree([np.append(prompt, np.full(length, length)) for prompt in prompts for length in (3, 70, 150)])
    row, normal = TreeRow.whole(tree, start=50), _seeded_normal(dtype, device)
    # A window or chunk that is longer than the tree would go unchecked.
    window, chunk = (size and min(size, _LONGEST_REACH) for size in (shape.rule.window, shape.rule.chunk))
    rule = replace(shape.rule, window=window, chunk=chunk)
    shared = _SHARED_SIZE * normal(1, 1, shape.key_width)
    query = normal(shape.heads, len(row.runs[0]), shape.key_width) + shared
    key = normal(shape.key_heads, len(row.places), shape.key_width) / _SHARED_SIZE + shared
    value = normal(shape.key_heads, len(row.places), shape.value_width)

    def through(each: TreeKernel) -> Callable[..., Sequence[Tensor]]:
        def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> list[Tensor]:
            own = replace(rule, sinks=sinks)
            return [each(row, own, device)(query, key, value, own)]

        return attend

    # A sink matters only if it is about as large as the scores.
    sinks = [normal(shape.heads) + (query * shared).sum(-1).mean(1) * rule.scale + 4] if shape.has_sinks else []
    results, expected = _both_ways(through(kind), through(BlockedAttention), [query, key, value, *sinks])
    # Along the shared part a query's gradient is a sum that cancels, which every bfloat16 kernel gets only roughly.
    direction = torch.nn.functional.normalize(shared.float(), dim=-1)
    for each in (results, expected):
        each[1] = each[1] - (each[1] * direction).sum(-1, keepdim=True) * direction
    return results, expected


def compare_head(kernels: RowKernels, vocab: int, rule: LogitRule, dtype: torch.dtype, device: torch.device) -> Results:
    rows, tokens = to_device([[0, 1, 1, 3, 4], [0, 1, vocab - 1, vocab // 2, 1]], device)
    raw, results, expected = 4 * _seeded_normal(dtype, device)(5, vocab), list[Tensor](), list[Tensor]()
    for with_entropy in (False, True):

        def through(each: RowKernels, entropy: bool = with_entropy) -> Callable[[Tensor], Sequence[Tensor]]:
            return lambda x: logprobs_and_entropy(x.clone(), rows, tokens, rule, entropy, each)

        tuned, plain = _both_ways(through(kernels), through(PlainRows()), [raw])
        results, expected = [*results, *tuned], [*expected, *plain]
    return results, expected


def compare_pointwise(kernels: pointwise.Pointwise, width: int, dtype: torch.dtype, device: torch.device) -> Results:
    def through(each: pointwise.Pointwise) -> Callable[..., Sequence[Tensor]]:
        return lambda hidden, weight, gate, up: [
            pointwise.rms_norm(hidden, weight, 1e-6, each),
            pointwise.swiglu(gate, up, each),
        ]

    normal = _seeded_normal(dtype, device)
    inputs = [3 * normal(1, 301, width), normal(width), *normal(2, 1, 301, width)]
    return _both_ways(through(kernels), through(pointwise.EAGER), inputs)


def compare_scan(kernels: ScanKernels, shape: RecurrentShape, dtype: torch.dtype, device: torch.device) -> Results:
    """Compare a recurrent layer on a tree with an initial state, a fork, and runs that end within a chunk."""
    tree = build_tree([np.append(np.arange(150), np.full(length, length)) for length in (5, 70, 77)])
    forest, normal = Forest.of_tree(tree, ends=[path[-1] for path in tree.paths]), _seeded_normal(dtype, device)
    rates = torch.linspace(-5, 0, shape.heads, device=device).to(dtype)  # Some heads must remember the initial state.

    def through(each: ScanKernels) -> Callable[..., Sequence[Tensor]]:
        def scan(channels: Tensor, gates: Tensor, conv: Tensor, state: Tensor, *weights: Tensor) -> list[Tensor]:
            taps, log_rate, *bias_and_skip = weights
            bias, skip = bias_and_skip or (None, None)
            layer = RecurrentLayer(0, shape, taps, bias, -log_rate.float().exp(), skip)
            time_step, strength = gates.float().sigmoid()
            inputs = RecurrentInputs(channels, time_step, strength if shape.is_delta else time_step)
            output, final = ForestScan(forest, each)(layer, inputs, RecurrentState(conv, state.float()))
            return [output, final.scan]

        return scan

    inputs = [normal(len(forest.parents), shape.channels), normal(2, len(forest.parents), shape.heads)]
    inputs += [normal(*x.shape) for x in RecurrentState.zeros(shape, 1, dtype, device)]
    inputs += [normal(shape.channels, shape.taps) / 2, rates]
    inputs += [] if shape.is_delta else [normal(shape.channels) / 2, normal(shape.heads)]
    return _both_ways(through(kernels), through(PLAIN), inputs)


def _seeded_normal(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


@torch.inference_mode(False)
@torch.enable_grad()
def _both_ways(
    tuned: Callable[..., Sequence[Tensor]], plain: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Results:
    """Run both functions, the plain one in float32. Return each one's outputs and then the gradients of its inputs."""

    def run(function: Callable[..., Sequence[Tensor]], dtype: torch.dtype) -> list[Tensor]:
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        outputs, normal = function(*leaves), _seeded_normal(inputs[0].dtype, inputs[0].device)
        return [*outputs, *torch.autograd.grad(outputs, leaves, [normal(*x.shape).to(x) for x in outputs])]

    return run(tuned, inputs[0].dtype), run(plain, torch.float32)


class Kernels:
    """The tuned kernels that one model uses. `notes` explain to the user why any kernel was left out."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.notes: list[str] = []
        self.errors: dict[str, float] = {}  # The largest relative error of each kernel that was admitted.
        self._tolerance = _TOLERANCES.get(dtype, _TOLERANCES[torch.float32])

    def admit(self, name: str, compare: Comparison) -> bool:
        """Run the comparison, and return whether the kernel may be used. Running out of memory is raised."""
        try:
            error = largest_error(*compare())
            if error <= self._tolerance:
                self.errors[name] = max(error, self.errors.get(name, 0.0))
                return True
            reason = f"its result differs from the plain path's by {error:.2g}, and the limit is {self._tolerance:g}"
        except Exception as failure:  # Compilers and drivers raise many types that all mean "it cannot run here".
            if is_allocation_failure(failure):
                raise
            reason = f"it cannot run on this machine ({brief(failure)})"
        self.errors.pop(name, None)
        self.notes.append(f"The kernel for {name} is not used, because {reason}.")
        return False


def largest_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative error of any pair, in the Euclidean norm. A NaN counts as infinite."""
    pairs = ((a.detach().float(), b.detach().float()) for a, b in zip(results, expected, strict=True))
    errors = torch.stack([(a - b).norm() / b.norm().clamp(min=torch.finfo(torch.float32).tiny) for a, b in pairs])
    return errors.nan_to_num(torch.inf, torch.inf).max().item()


@dataclass(frozen=True)
class PassKernels:
    """The kernels of a forward pass that computes the logprobs of given tokens."""

    attention: TreeKernel = BlockedAttention
    head: RowKernels = field(default_factory=PlainRows)
    scan: ScanKernels = PLAIN


def use_pointwise_kernels(module: nn.Module, width: int, kernels: Kernels, device: torch.device) -> None:
    def compare() -> Results:
        return compare_pointwise(pointwise.compiled(), width, kernels.dtype, device)

    is_tuned = device.type == "cuda" and pointwise.replaceable_layers(module) and kernels.admit(POINTWISE, compare)
    pointwise.replace_layers(module, pointwise.compiled() if is_tuned else pointwise.EAGER)


def choose_pass_kernels(
    kernels: Kernels,
    shapes: Iterable[AttentionShape],
    vocab: int,
    scale: float,
    cap: float | None,
    device: torch.device,
) -> PassKernels:
    """Choose kernels for a model whose attention has `shapes`, and that applies `scale` and `cap` to its logits."""
    if device.type != "cuda":
        return PassKernels()

    def flex() -> TreeKernel:
        from pawl.components.kernels.flex_tree import FlexTreeAttention

        return FlexTreeAttention

    def triton_rows() -> RowKernels:
        from pawl.components.kernels.triton_head import TritonRows

        return TritonRows()

    def compare_flex(shape: AttentionShape) -> Results:
        return compare_tree_attention(flex(), shape, kernels.dtype, device)

    rule = LogitRule(scale, cap, _CHECKED_TEMPERATURE)
    has_head = kernels.admit(HEAD, lambda: compare_head(triton_rows(), vocab, rule, kernels.dtype, device))
    checks = [partial(compare_flex, shape) for shape in dict.fromkeys(shapes)]
    has_flex = checks and all(kernels.admit(TREE_ATTENTION, check) for check in checks)
    return PassKernels(flex() if has_flex else BlockedAttention, triton_rows() if has_head else PlainRows())


def choose_scan_kernels(kernels: Kernels, shapes: Iterable[RecurrentShape], device: torch.device) -> ScanKernels:
    """Choose, for a model whose recurrent layers have `shapes`, among the kernels of the installed packages."""
    kinds = list(dict.fromkeys(shapes))
    if not kinds or not _has_library_kernels(device):
        return PLAIN

    def first_admitted(name: str, part: str, offered: list[library_scans.LibraryKernel]) -> dict[str, Any]:
        for kernel in (kernel for kernel in offered if find_spec(kernel.module)):
            tried = PLAIN._replace(**{part: kernel.function})
            checks = (partial(compare_scan, tried, shape, kernels.dtype, device) for shape in kinds)
            if all(kernels.admit(f"{name} from {kernel.distribution}", check) for check in checks):
                return {part: kernel.function}
        return {}

    scans = library_scans.SCANS[kinds[0].rule]
    if not any(find_spec(kernel.module) for kernel in scans) and _NO_SCAN_KERNEL not in kernels.notes:
        kernels.notes.append(_NO_SCAN_KERNEL)
    convolution = first_admitted(CONVOLUTION, "convolve", library_scans.CONVOLUTIONS)
    return ScanKernels(**convolution, **first_admitted(SCAN, "scan", scans))


def _has_library_kernels(device: torch.device) -> bool:
    return device.type == "cuda"
