"""Files are written piece by piece. safetensors' own reader and writer are the reference."""

import tracemalloc

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch.profiler import profile

from vla_rl import UserError
from vla_rl._nn import storage


def test_safetensors_reads_what_it_would_have_written_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "PIECE_BYTES", 16)
    grid = torch.arange(35.0).view(5, 7)
    tensors = {str(dtype): grid.to(dtype) for dtype in storage._DTYPE_NAMES}
    tensors |= {"tied": grid, "tied too": grid, "transposed": grid.T, "column": grid[:, 2], "corner": grid[:1, 3]}
    tensors |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 2), "é": torch.ones(1).expand(3)}
    storage.write(tmp_path / "file", {"format": 1, "kind": "é"}, tensors)

    wanted = load(save({name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}))
    torch.testing.assert_close(load_file(tmp_path / "file"), wanted, rtol=0, atol=0)
    assert storage.read(tmp_path / "file", "kind", 1, "")[0] == {"format": 1, "kind": "é"}


def test_writing_holds_no_copy_of_the_tensors(tmp_path):
    tensors = {str(index): torch.rand(2**18) for index in range(16)}  # 1 MiB each
    tracemalloc.start()
    with profile(profile_memory=True) as profiler:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        storage.write(tmp_path / "file", {"format": 1}, tensors)
        in_python = tracemalloc.get_traced_memory()[1] - before
        tracemalloc.stop()
    in_torch = sum(max(event.cpu_memory_usage, 0) for event in profiler.events())
    assert in_python + in_torch < 2**20


def test_a_sparse_tensor_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="`links`"):
        storage.write(tmp_path / "file", {"format": 1}, {"links": torch.eye(2).to_sparse()})
