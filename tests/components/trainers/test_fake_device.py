"""The fake device notices what the budgets of other tests rely on."""

import pytest
import torch

from tests.fake_device import fake_device, in_fresh_process


def _check():
    with fake_device() as watch:
        x = torch.zeros(4, 256, device=watch.device, requires_grad=True)
        with pytest.raises(RuntimeError, match="device"):
            x + torch.zeros(4, 256)

        watch.reset()
        (x * 2).exp().T.sum().backward()
        assert x.grad.device == watch.device and not watch.reads
        assert (watch.operators["exp"], watch.operators["permute"]) == (1, 0)
        assert watch.live_bytes == 2 * x.nbytes < watch.peak_bytes

        y = x.detach()
        for mode in (torch.no_grad, torch.inference_mode):
            watch.reset()
            with mode():
                assert (y.sum().item(), y[0, :2].tolist(), y.cpu().numpy().shape) == (1, [1, 1], (4, 256))
                assert y.any() and y[y > 0].shape == (1024,) and y.nonzero().shape == (1024, 2)
                assert torch.tensor([1, 2], device=watch.device).device == y.new_tensor([1.0]).device == watch.device
            assert watch.reads.total() == 6
            assert all(line.startswith("test_fake_device.py:") for line in watch.reads)


def test_it_counts_operators_reads_and_memory_and_refuses_a_mix_of_devices():
    in_fresh_process(_check)
