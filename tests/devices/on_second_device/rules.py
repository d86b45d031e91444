"""The second device must refuse what CUDA refuses, or the other tests here show nothing."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F


def test_it_refuses_the_host_s_tensors_but_for_scalars_and_indices(device):
    values = torch.arange(3.0, device=device)
    for mistake in (torch.add, torch.matmul, lambda ours, host: torch.cat([ours, host]), lambda a, b: b[a.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mistake(values, torch.ones(3))
    with pytest.raises((TypeError, RuntimeError)):
        np.asarray(values)
    assert (values[torch.tensor([2, 0])] * torch.tensor(2.0)).cpu().tolist() == [4, 0]


def test_precisions_mix_only_under_autocast(device):
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    inputs = torch.ones(1, 2, device=device, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="dtype"):
        F.linear(inputs, weight)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = F.linear(inputs, weight)
        assert outputs.dtype == torch.bfloat16
        assert outputs.softmax(-1).dtype == torch.float32
    outputs.sum().backward()
    assert weight.grad.device == device
    assert weight.grad.tolist() == [[1, 1], [1, 1]]
