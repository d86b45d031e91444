"""Choose the device that a model runs on, say why a GPU cannot be used, and describe the device for results."""

import functools
import os
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl._support.errors import UserError

LARGE_MODEL = 200_000_000  # parameters, from which a CPU takes seconds for each decision
# For each major version of CUDA, the oldest NVIDIA driver that runs it on Linux.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_PIP = "pip install --force-reinstall torch"
_CUDA_12_INDEX = "--index-url https://download.pytorch.org/whl/cu126"


def resolve_device(name: str | torch.device, allow_meta: bool = False) -> torch.device:
    """Return the device for a setting such as `auto`, `cpu` or `cuda:1`. Under torchrun, `cuda` is this rank's GPU.

    `auto` is the GPU if torch can use one. The meta device holds no weights, so only callers that inspect allow it.
    """
    if name == "auto":
        return _automatic_device()
    device = _parse(name)
    if device.type == "meta" and isinstance(name, str) and not allow_meta:
        raise UserError("device=meta holds no weights. Use device=cpu or device=cuda, or run `vla-rl inspect`.")
    try:
        if device == torch.device("cuda") and ranks.size() > 1:
            device = torch.device("cuda", ranks.local_rank())
            torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise _unavailable(name, device, error) from None
    return device


def check_large_model(name: str | torch.device, parameters: int, model: str) -> None:
    """Never let `device=auto` put a large model on the CPU in silence. `name` is the setting, as the user gave it."""
    if name != "auto" or parameters < LARGE_MODEL or _automatic_device().type != "cpu":
        return
    size = f"{model} has {parameters / 1e9:.1f} billion parameters, and would be very slow on the CPU."
    problem = gpu_problem()
    if problem:
        raise UserError(f"{size} {problem} To run it on the CPU all the same, add device=cpu.")
    say(f"Warning: {size} It runs there, since no GPU was found.")


@functools.cache
def gpu_problem() -> str | None:
    """Return why torch cannot use this machine's NVIDIA GPU, with the remedy. None if it can, or if there is none."""
    if _cuda_is_available():
        return _kernel_problem()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return None
    answer = _ask_nvidia_smi()
    if "version mismatch" in answer:
        return "NVIDIA's driver was updated, and the old one is still loaded. Restart the machine."
    gpu, _, driver = answer.partition("\n")[0].rpartition(", ")
    major = driver.partition(".")[0]
    if not major.isdigit():
        return None

    cuda = torch.version.cuda
    if cuda is None:
        index = "" if int(major) >= max(_OLDEST_DRIVER.values()) else f" {_CUDA_12_INDEX}"
        return f"torch {torch.__version__} was built without CUDA, so it cannot use the {gpu}. Run: {_PIP}{index}"
    needed = _OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)
    if int(major) < needed:
        cause = f"The {gpu} has NVIDIA driver {driver}, and this torch, built for CUDA {cuda}, needs {needed} or later."
        if int(major) < _OLDEST_DRIVER[12]:
            return f"{cause} Update the driver."
        return f"{cause} Update the driver, or run: {_PIP} {_CUDA_12_INDEX}"
    return (
        f"torch cannot start CUDA on the {gpu}, though its driver {driver} is new enough. Check CUDA_VISIBLE_DEVICES, "
        "and in a container, that it was started with --gpus."
    )


def describe_gpus() -> str:
    """Return the GPUs that torch can use, in words. Raise `UserError` if it cannot use one that is there."""
    problem = gpu_problem()
    if problem:
        raise UserError(problem)
    if not _cuda_is_available():
        return "no NVIDIA GPU; models run on the CPU"
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = ", ".join(f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus)
    return f"{names}; CUDA {torch.version.cuda}"


def describe_placement(model: object) -> dict[str, Any] | None:
    """Return, as JSON, where a model runs, in which precision, and its memory. None if it has no torch weights.

    `peak_gigabytes` is the most that torch has held on the GPU so far. It and `total_gigabytes` are None on a CPU.
    """
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    if not weights:
        return None
    device = weights[0].device
    dtypes = sorted({str(weight.dtype).removeprefix("torch.") for weight in weights})
    placement: dict[str, Any] = {
        "device": str(device),
        "name": None,
        "precision": " and ".join(dtypes),
        "weight_gigabytes": _gigabytes(sum(weight.numel() * weight.element_size() for weight in weights)),
        "peak_gigabytes": None,
        "total_gigabytes": None,
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        placement["name"] = gpu.name
        placement["peak_gigabytes"] = _gigabytes(torch.cuda.max_memory_allocated(device))
        placement["total_gigabytes"] = _gigabytes(gpu.total_memory)
    return placement


def placement_in_words(placement: dict[str, Any]) -> str:
    """Return one line for what `describe_placement` gave."""
    where = placement["device"]
    if placement["name"]:
        where += f" ({placement['name']}, {placement['total_gigabytes']:.0f} GB)"
    gigabytes = placement["weight_gigabytes"]
    size = f"{gigabytes:g} GB" if gigabytes >= 1 else f"{1000 * gigabytes:g} MB"
    return f"{where}; {size} of weights in {placement['precision']}"


@contextmanager
def weights_must_fit(model: str) -> Iterator[None]:
    """Turn running out of GPU memory, while a model is loaded, into a message with the remedy."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            f"The weights of {model} do not fit in the GPU's free memory. See what else uses it with nvidia-smi, and "
            "what the model needs with `vla-rl inspect`."
        ) from None


def _automatic_device() -> torch.device:
    problem = gpu_problem()
    if problem:
        _warn_once(f"Warning: {problem} Until then, models run on the CPU.")
    if problem or not _cuda_is_available():
        return torch.device("cpu")
    return resolve_device("cuda")


def _parse(name: str | torch.device) -> torch.device:
    try:
        return torch.device(name)
    except (RuntimeError, TypeError):
        raise UserError(f"The device {name!r} is not available. Use device=auto, cpu, cuda or cuda:N.") from None


def _unavailable(name: object, device: torch.device, error: Exception) -> UserError:
    cause = "Use device=cpu, or see `vla-rl doctor`."
    if device.type == "cuda":
        count = torch.cuda.device_count()
        if gpu_problem():
            cause = str(gpu_problem())
        elif "out of memory" in str(error):
            cause = "Its memory is full: see what uses it with nvidia-smi."
        elif 0 < count <= (device.index or 0):
            cause = f"torch sees {count} GPU(s), counted from cuda:0. Use one of them, with one rank for each."
    return UserError(f"The device {name!r} is not available. {cause}")


def _cuda_is_available() -> bool:
    with warnings.catch_warnings(action="ignore"):  # `gpu_problem` says the same, with the remedy
        return torch.cuda.is_available()


def _kernel_problem() -> str | None:
    """A build of torch runs on GPUs as new as its oldest architecture, or newer. This starts no CUDA context."""
    built_for = [int(arch.partition("_")[2].rstrip("af")) for arch in torch.cuda.get_arch_list() if "_" in arch]
    if not built_for:  # ROCm names its architectures otherwise
        return None
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    newest = max(gpus, key=lambda gpu: (gpu.major, gpu.minor))
    if 10 * newest.major + newest.minor < min(built_for):
        return f"The {newest.name} is too old for this build of torch. Run: {_PIP} {_CUDA_12_INDEX}"
    compiles_at_run_time = any(arch.startswith("compute_") for arch in torch.cuda.get_arch_list())
    if newest.major > max(built_for) // 10 and not compiles_at_run_time:
        return f"The {newest.name} is too new for this build of torch. Run: {_PIP}"
    return None


def _ask_nvidia_smi() -> str:
    """Return a line `NAME, DRIVER` for each GPU, or the tool's complaint, or nothing if there is no such tool."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


@functools.cache
def _warn_once(message: str) -> None:
    say(message)


def _gigabytes(size: int) -> float:
    return float(f"{size / 1e9:.3g}")
