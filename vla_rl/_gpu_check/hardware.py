"""The device under test: finding it, timing work on it, and measuring or limiting its memory."""

import contextlib
import gc
import math
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from vla_rl._gpu_check.plan import Outcome
from vla_rl._nn.devices import gpu_problem

GIB = 2**30
_REPEATS = 3


class Speed(NamedTuple):
    """Items a second, as the median and range over repeats, and the most GPU memory that tensors held meanwhile."""

    per_second: float
    slowest: float
    fastest: float
    peak_gib: float


def choose_device(name: str) -> torch.device:
    """Return the device for `auto`, `cuda` or `second`. `auto` is the second device where torch has no GPU."""
    if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
        return torch.device("cuda", 0)
    from vla_rl._gpu_check import second_device

    return second_device.install()


def check_device(device: torch.device) -> Outcome:
    """Check that torch can use the machine's GPU, if it has one, and that a product in bfloat16 is right."""
    figures: dict[str, object] = {"nvidia_smi": _nvidia_cards(), "torch_cuda": torch.version.cuda}
    problem = gpu_problem()
    if problem:
        return Outcome(False, problem, figures)

    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else "The second device, which computes on the CPU"
    left, right = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = left.double() @ right.double()
    product = (left.to(device) @ right.to(device)).cpu().double()
    error = float((product - exact).norm() / exact.norm())
    figures.update(name=name, product_error=error)
    detail = f"{name}: a product in bfloat16 is off by {error:.2%}"
    if on_gpu:
        square = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
        teraflops = measure(lambda: square @ square, 2 * len(square) ** 3 / 1e12, device).per_second
        figures.update(teraflops=teraflops, memory_gib=torch.cuda.get_device_properties(device).total_memory / GIB)
        detail += f", and runs at {teraflops:.0f} TFLOP/s"
    return Outcome(error < 0.01, detail, figures)


def measure(work: Callable[[], object], items: float, device: torch.device) -> Speed:
    """Time `work`, which handles `items`. Its first call compiles and allocates, and is left out."""
    work()
    if device.type != "cuda":
        return Speed(math.nan, math.nan, math.nan, math.nan)
    torch.cuda.reset_peak_memory_stats(device)
    rates = []
    for _ in range(_REPEATS):
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        work()
        torch.cuda.synchronize(device)
        rates.append(items / (time.perf_counter() - began))
    return Speed(statistics.median(rates), min(rates), max(rates), torch.cuda.max_memory_allocated(device) / GIB)


def release_memory() -> None:
    """Give back the GPU memory that no tensor holds any more."""
    gc.collect()
    torch.cuda.empty_cache()


def memory_needed(work: Callable[[], object], device: torch.device) -> int:
    """Run `work`, and return the least limit under which it could run again, in bytes."""
    if device.type == "cuda":
        release_memory()
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_reserved(device)
    from vla_rl._gpu_check.second_device import memory

    memory.largest = 0
    work()
    return memory.largest


@contextlib.contextmanager
def memory_limit(limit: int, device: torch.device) -> Iterator[None]:
    """Inside, this process runs out of memory beyond `limit` bytes."""
    _set_memory_limit(limit, device)
    try:
        yield
    finally:
        _set_memory_limit(math.inf, device)


def _set_memory_limit(limit: float, device: torch.device) -> None:
    if device.type == "cuda":
        release_memory()
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), device)
    else:
        from vla_rl._gpu_check.second_device import memory

        memory.limit = limit


def _nvidia_cards() -> list[str]:
    """Each card's name, memory and driver. The driver knows them whether or not torch can use them."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
