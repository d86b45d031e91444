"""Messages between the ranks of a job. A job of one sends none, and imports neither torch nor NumPy."""

import atexit
import datetime
import functools
from typing import Any

from vla_rl._support import ranks

_TIMEOUT = datetime.timedelta(hours=6)  # a rank may wait out another's episodes; a dead one is noticed at once


def gather(value: Any = None) -> list[Any]:
    """Return every rank's value, once all have given one. Values are plain data and arrays."""
    if ranks.size() == 1:
        return [value]
    import torch

    from vla_rl._wire.packing import pack, unpack

    distributed = connect()
    message = torch.frombuffer(bytearray(pack(value)), dtype=torch.uint8)
    counts = [torch.zeros(1, dtype=torch.int64) for _ in range(ranks.size())]
    distributed.all_gather(counts, torch.tensor([len(message)]))
    lengths = [int(count) for count in counts]

    # all_gather needs messages of one length.
    messages = [torch.empty(max(lengths), dtype=torch.uint8) for _ in lengths]
    distributed.all_gather(messages, torch.nn.functional.pad(message, (0, max(lengths) - len(message))))
    return [unpack(padded[:length].numpy().tobytes()) for padded, length in zip(messages, lengths, strict=True)]


@functools.cache
def connect() -> Any:
    """Return torch.distributed, initialised."""
    import torch.distributed

    if not torch.distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(backend, timeout=_TIMEOUT)
        atexit.register(torch.distributed.destroy_process_group)
    return torch.distributed


def gather_by_index(own: dict[int, Any]) -> dict[int, Any]:
    """Return the union of every rank's mapping."""
    return {index: value for part in gather(list(own.items())) for index, value in part}
