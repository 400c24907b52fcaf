"""Block-wise E4M3 quantisation, in the layout of FP8 checkpoints on the Hugging Face Hub."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 128
FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix in FP8, and for each block the float32 factor that restores it."""
    rows, columns = weight.shape
    padded = pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / _LARGEST).clamp(min=_SMALLEST_SCALE)
    values = (blocks / scales).clamp(-_LARGEST, _LARGEST).to(FP8)  # E4M3 has no infinity: too much would be NaN.
    return values.reshape(padded.shape)[:rows, :columns].contiguous(), scales[:, 0, :, 0]
