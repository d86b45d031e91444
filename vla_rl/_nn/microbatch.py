"""How many rows go through a network in one pass: as many as fit, and fewer after running out of memory."""

import gc
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from vla_rl._distributed import collective
from vla_rl._support.console import console
from vla_rl._support.errors import UserError

Result = TypeVar("Result")
_USABLE_SHARE = 0.85  # of a GPU's memory; the rest is for fragmentation, and for acting
_REMEDY = "Use policy.lora=32 and policy.checkpointing=true, shard=true on several GPUs, or a larger GPU."


class PassTooLarge(UserError):
    """Memory ran out in a pass that cannot be tried again in this process. `size` is what to try next."""

    def __init__(self, message: str, size: int) -> None:
        super().__init__(message)
        self.size = size


class Microbatch:
    """`size` None means a whole batch. `key` is the setting that a message names."""

    def __init__(self, size: int | None, key: str) -> None:
        self.size = size
        self._key = key

    def run(self, work: Callable[[], Result], rows: int, can_retry: bool = True) -> Result:
        """Call `work`, which reads `size` and handles `rows` rows. If memory runs out, halve the size and call again.

        So `work` must begin by clearing what an earlier call left, such as gradients. It cannot be retried if it sends
        messages to other ranks, as a sharded policy's passes do.
        """
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            # Only now is the traceback gone, which kept the pass's tensors alive.
            tried = min(self.size or rows, rows)
            if tried <= 1:
                raise UserError(f"The device runs out of memory on a single row. {_REMEDY}")
            self.size = tried // 2
            if not can_retry:
                raise PassTooLarge(
                    f"The device ran out of memory on {tried} rows. Set {self._key}={self.size}.", self.size
                )
            console.print(f"The device ran out of memory on {tried} rows. Going on with {self._key}={self.size}.")
            gc.collect()
            torch.cuda.empty_cache()


def out_of_memory(error: Exception) -> bool:
    """Return whether an allocation failed. On the CPU, torch says so with a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def microbatches(rows: np.ndarray, size: int | None, in_step: bool = False) -> Iterator[np.ndarray]:
    """Yield `rows` in parts of `size`, or whole.

    With `in_step`, every rank yields as many parts, some of them empty: sharded ranks run each pass together.
    """
    size = size or max(len(rows), 1)
    count = math.ceil(len(rows) / size)
    if in_step:
        count = max(collective.gather(count))
    for index in range(count):
        yield rows[index * size : (index + 1) * size]


def largest_size(run_pass: Callable[[int], None], most: int, device: torch.device, set_aside: int) -> int:
    """Return how many rows, up to `most`, a GPU holds in one pass, with `set_aside` bytes left for the optimiser.

    `run_pass(rows)` goes forward and backward, and keeps its gradients as accumulation does. The rows are doubled
    while the next peak is predicted to fit, so memory never runs out: sharded ranks could not recover from that.
    """
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    budget = _USABLE_SHARE * (free + torch.cuda.memory_reserved(device)) - set_aside

    def peak_bytes(rows: int) -> int:
        torch.cuda.reset_peak_memory_stats(device)
        run_pass(rows)
        return torch.cuda.max_memory_allocated(device)

    run_pass(1)  # so that the gradients exist
    rows = 1
    peak = peak_bytes(rows)
    if peak > budget:
        raise UserError(
            f"One row and the optimiser need {(peak + set_aside) / 1e9:.0f} GB, and the GPU has "
            f"{(budget + set_aside) / 1e9:.0f} GB to spare. {_REMEDY}"
        )
    bytes_per_row = peak - torch.cuda.memory_allocated(device)  # at most
    while True:
        fitting = rows + int((budget - peak) // max(bytes_per_row, 1))
        fitting = min(collective.gather(max(min(fitting, most), 1)))
        if fitting <= 2 * rows:
            return fitting
        doubled = peak_bytes(2 * rows)
        bytes_per_row = (doubled - peak) // rows
        rows *= 2
        peak = doubled
