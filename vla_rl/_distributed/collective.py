"""Messages between the ranks of a job. A job of one sends none, and does not import torch."""

import atexit
import datetime
import functools
from typing import Any

from vla_rl._support.ranks import size
from vla_rl._wire.packing import pack, unpack

_PATIENCE = datetime.timedelta(hours=6)  # a rank may wait out another's episodes; a dead one is noticed at once


def gather(value: Any = None) -> list[Any]:
    """Every rank's value, once all have given one. Values are plain data and arrays."""
    if size() == 1:
        return [value]
    import torch

    group, own = connect(), torch.frombuffer(bytearray(pack(value)), dtype=torch.uint8)
    lengths = [torch.zeros(1, dtype=torch.int64) for _ in range(size())]
    group.all_gather(lengths, torch.tensor([len(own)]))
    parts = [torch.empty(int(max(lengths)), dtype=torch.uint8) for _ in lengths]
    group.all_gather(parts, torch.nn.functional.pad(own, (0, len(parts[0]) - len(own))))
    return [unpack(part[: int(length)].numpy().tobytes()) for part, length in zip(parts, lengths, strict=True)]


@functools.cache
def connect() -> Any:
    """torch.distributed, initialised."""
    import torch.distributed

    if not torch.distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(backend, timeout=_PATIENCE)
        atexit.register(torch.distributed.destroy_process_group)
    return torch.distributed
