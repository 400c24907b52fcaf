"""A fake accelerator that has shapes and no values, for checking GPU code without a GPU.

Mixing its tensors with the host's raises, and a `DeviceMonitor` counts operators, host reads and memory. Tensors on the
host stay real. Whatever is read from the device is 1. Branches on `is_cuda` are not taken, and nothing is timed.
"""

import multiprocessing
import sys
import traceback
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "gpu"
aten = torch.ops.aten
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


def in_fresh_process(function, *arguments):
    """Call a function in a new process. The fake device is permanent, and must precede a process's first backward."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def fake_device():
    """Yield a `DeviceMonitor`, whose `device` is fake. Import the code under test first; see `in_fresh_process`."""
    if not hasattr(torch, NAME):
        torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
        getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    for module in [module for name, module in sys.modules.items() if name.startswith("pawl.")]:
        for table in vars(module).values():
            if isinstance(table, dict) and table.keys() == {"cpu", "cuda"}:
                table[NAME] = table["cuda"]
    monitor = DeviceMonitor()
    with (
        # transformers leaves out a host read when it sees a fake tensor, and would make it on a real device.
        mock.patch("transformers.masking_utils.is_tracing", lambda *_: False),
        mock.patch.object(FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist()),
        _Uploads(),
        monitor,
    ):
        yield monitor


def module_on(device, config, dtype=torch.bfloat16):
    """Build a stock causal model whose weights take no memory."""
    from transformers import AutoModelForCausalLM

    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


class DeviceMonitor(TorchDispatchMode):
    """A counter of `operators` by name, without views, and of `reads` by the line that made the host wait."""

    def __init__(self):
        super().__init__()
        self.device = torch.device(NAME, 0)
        self.operators, self.reads = Counter(), Counter()
        self.live_bytes = self.peak_bytes = 0
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._storages = weakref.WeakSet()

    def reset(self):
        self.operators.clear()
        self.reads.clear()
        self.peak_bytes = self.live_bytes

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if operator.namespace == "prim" or not any(map(_is_on_device, tree_leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        if torch.is_inference_mode_enabled() and operator.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # In other modes autograd has already taken such an operator apart.
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if (answer := self._read(operator, args, kwargs)) is not None:
            self.reads[_caller()] += 1
            return answer
        if operator in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1]):
            self.reads[_caller()] += 1  # The size of the selection has to be known.
            return self._with_every_entry_selected(operator, args)
        with self._fake:
            args, kwargs = tree_map_only(torch.Tensor, _without_values, (args, kwargs))
            result = operator(*args, **kwargs)
        if not operator.is_view and operator is not aten._unsafe_view.default:
            self.operators[operator.overloadpacket.__name__] += 1
            self._count_memory(result)
        return result

    def _read(self, operator, args, kwargs):
        """Return what the host gets if the operator is a host read, and otherwise None."""
        if operator is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if operator is aten.equal.default:
            return True
        if operator is aten.copy_.default and args[0].device.type == "cpu":
            return args[0].fill_(1)
        if operator is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device="cpu")
        if operator is aten.nonzero.default:
            with self._fake:
                return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)
        return None

    def _with_every_entry_selected(self, operator, args):
        with self._fake:
            if operator is not aten.index.Tensor:
                return args[0] if operator is aten.index_put_.default else args[0].clone()
            indices = []
            for index in args[1]:
                is_mask = index is not None and index.dtype == torch.bool
                indices += [index.new_empty(index.numel(), dtype=torch.int64)] * index.ndim if is_mask else [index]
            return operator(args[0], indices)

    def _count_memory(self, result):
        for tensor in filter(_is_on_device, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())

    def _add_bytes(self, count):
        self.live_bytes += count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


class _Uploads(TorchFunctionMode):
    """Tensors that are made from lists do not pass through the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            function, args, kwargs = torch.tensor, args[1:], {"device": args[0].device, "dtype": args[0].dtype} | kwargs
        is_upload = function in (torch.tensor, torch.as_tensor) and not any(map(torch.is_tensor, args))
        if is_upload and torch.device(kwargs.get("device") or "cpu").type == NAME:
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return function(*args, **kwargs)


def _is_on_device(value):
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == NAME


def _without_values(tensor):
    """Replace a real tensor with an empty one, or the fake mode would try to compute the result."""
    if isinstance(tensor, FakeTensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _caller():
    """Return the innermost line of the call stack that is outside torch and this file."""
    frames = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe()), lookup_lines=False)
    outside = (x for x in frames if x.filename != __file__ and not x.filename.startswith(torch.__path__[0]))
    frame = next(outside, None)
    return f"{Path(frame.filename).name}:{frame.lineno}" if frame else "torch"
