"""Keep what a frozen language model computed while acting, so that an update need not compute it again.

A prefix's keys and values take 7 to 13 MB, far more than an episode's trace. Taking them to the host and back would
cost more than computing them, so they stay on the device, in a buffer of fixed size.
"""

import hashlib
import threading
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_GPU_SHARE = 0.25  # of its memory
_BYTES_OFF_GPU = 2**30
_SAMPLED_NUMBERS = 4096


class Found(NamedTuple):
    """The rows of a batch that were in the cache."""

    rows: list[int]
    prefixes: Tensor | None  # [len(rows), ...]


def fingerprints(image_tokens: np.ndarray | Tensor, *others: np.ndarray) -> list[bytes]:
    """Return a key for each row's inputs. A sample of the image tokens is enough, since each depends on every pixel."""
    flat = image_tokens.reshape(len(image_tokens), -1)
    stride = (flat.shape[1] // _SAMPLED_NUMBERS) | 1  # odd, so that it does not keep to a few channels
    sample = flat[:, ::stride]
    arrays = [sample.cpu().numpy() if isinstance(sample, Tensor) else sample, *others]
    return [
        hashlib.blake2b(b"".join(array[row].tobytes() for array in arrays), digest_size=16).digest()
        for row in range(len(flat))
    ]


class PrefixCache:
    """The latest decisions' prefixes. Any thread may use it.

    It takes all its memory at the first `put`, so that a microbatch which fits at the start of a run still fits later.
    `gigabytes` None stands for a quarter of a GPU's memory, but at most half of what is free.
    """

    def __init__(self, gigabytes: float | None = 0) -> None:
        self.enabled = gigabytes != 0
        self._gigabytes = gigabytes
        self._lock = threading.Lock()
        self._buffer: Tensor | None = None  # [slots, ...], written in a ring
        self._next_slot = 0
        self._slots: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}  # by slot
        self._version: Hashable = None

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy of a policy acts or scores, but does not do both, so a copy of this is disabled."""
        return PrefixCache, ()

    def put(self, keys: Sequence[bytes], prefixes: Tensor, version: Hashable) -> None:
        """Store a prefix under each key, in place of the oldest. `version` names the weights that computed them."""
        with self._lock:
            buffer = self._buffer_for(prefixes, version)
            first = max(len(keys) - len(buffer), 0)
            slots = [self._take_slot(key, len(buffer)) for key in keys[first:]]
            if slots:
                buffer.index_copy_(0, torch.tensor(slots, device=buffer.device), prefixes[first:])

    def get(self, keys: Sequence[bytes], version: Hashable) -> Found:
        """Return the prefixes that it has, of those that the weights named by `version` computed."""
        with self._lock:
            rows = [row for row, key in enumerate(keys) if key in self._slots]
            if self._buffer is None or version != self._version or not rows:
                return Found([], None)
            slots = torch.tensor([self._slots[keys[row]] for row in rows], device=self._buffer.device)
            return Found(rows, self._buffer.index_select(0, slots))

    def _buffer_for(self, prefixes: Tensor, version: Hashable) -> Tensor:
        if version != self._version:
            self._version = version
            self._slots.clear()
            self._keys.clear()
        if self._buffer is not None and _kind(self._buffer) == _kind(prefixes):
            return self._buffer

        self._buffer = None  # freed before another is made
        self._slots.clear()
        self._keys.clear()
        self._next_slot = 0
        slots = int(self._budget(prefixes.device) // prefixes[0].nbytes)
        with torch.inference_mode(False):  # or else it could not be written to outside that mode
            self._buffer = torch.empty(slots, *prefixes.shape[1:], dtype=prefixes.dtype, device=prefixes.device)
        return self._buffer

    def _budget(self, device: torch.device) -> float:
        if self._gigabytes is not None:
            return self._gigabytes * 1e9
        if device.type != "cuda":
            return _BYTES_OFF_GPU
        free, total = torch.cuda.mem_get_info(device)
        return min(_GPU_SHARE * total, free / 2)

    def _take_slot(self, key: bytes, capacity: int) -> int:
        slot = self._next_slot
        self._next_slot = (slot + 1) % capacity
        oldest = self._keys.get(slot)
        if oldest is not None and self._slots.get(oldest) == slot:  # it may have been stored again since
            del self._slots[oldest]
        self._slots[key] = slot
        self._keys[slot] = key
        return slot


def _kind(prefixes: Tensor) -> Hashable:
    return prefixes.shape[1:], prefixes.dtype, prefixes.device
