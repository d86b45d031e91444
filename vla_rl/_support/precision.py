"""The precision in which a part of a model computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Autocasting(nn.Module):
    """A model that tells FSDP in which precision its linear layers compute."""

    @property
    def linear_dtype(self) -> torch.dtype | None:
        """What the trained linear layers within its repeated layers are cast to before use. None if they are not."""
        return None


@contextmanager
def full_precision(like: Tensor) -> Iterator[None]:
    """Suspend autocast on this tensor's device, and TF32."""
    with torch.autocast(like.device.type, enabled=False), tf32(False):
        yield


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Let a GPU round the factors of float32 matrix products to 10 bits, for its tensor cores, or forbid that."""
    matmul = torch.backends.cuda.matmul
    try:
        changes = torch.cuda.is_initialized() and matmul.allow_tf32 != enabled
    except RuntimeError:  # the program has made its own choice, through torch's newer `fp32_precision`
        changes = False
    if changes:
        matmul.allow_tf32 = enabled
    try:
        yield
    finally:
        if changes:
            matmul.allow_tf32 = not enabled
