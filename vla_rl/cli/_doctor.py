"""`vla-rl doctor`: try each part of the product on this machine."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import UserError, require
from vla_rl._support.files import cache_dir, explain

_TASK = "libero_object/0"
_CACHE_GIGABYTES = 2.0  # the assets, their download, and every scene


def doctor(out: Path | None) -> bool:
    """Whether all that training needs works. Optional parts are reported, but do not count."""
    checks: dict[str, dict[str, object]] = {}
    for name, (check, needed) in _CHECKS.items():
        try:
            works, text = True, check()
        except Exception as error:  # whatever breaks, the other checks must still run
            cause = explain(error) if isinstance(error, OSError) else error
            works, text = False, str(cause) if isinstance(cause, UserError) else f"{type(error).__name__}: {error}"
        checks[name] = {"works": works, "needed": needed, "detail": text}
        print(f"{'ok' if works else 'BROKEN' if needed else 'absent':7} {name}: {text}", flush=True)
    ready = all(check["works"] for check in checks.values() if check["needed"])
    say("Ready to train." if ready else "Mend what is BROKEN, then run this again.")
    if out:
        from vla_rl._output.runs import write_result

        write_result(out, "doctor", {"ready": ready, "checks": checks})
    return ready


def _packages() -> str:
    from vla_rl.sim._tier import exact_python, tier

    if tier() == "current":
        return f"mujoco {version('mujoco')}, the current tier; scenes and starts from {exact_python()}"
    for module in ("libero", "robosuite"):
        require(module, "libero")
    return ", ".join(f"{name} {version(name)}" for name in ("mujoco", "robosuite", "hf-libero", "torch"))


def _cache() -> str:
    folder = cache_dir()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    free = shutil.disk_usage(folder).free / 1e9
    if free < _CACHE_GIGABYTES:
        raise UserError(
            f"{folder} has {free:.1f} GB free, and may need {_CACHE_GIGABYTES}. Free space, or set VLA_RL_CACHE."
        )
    return f"{folder}, {free:.0f} GB free"


def _assets() -> str:
    from vla_rl.sim._assets import digests, ensure_assets

    return f"{len(digests())} files verified in {ensure_assets()}"


def _simulator(**settings: object) -> Callable[[], str]:
    def check() -> str:
        from vla_rl.sim.env import LiberoEnv

        with closing(LiberoEnv(1, [_TASK], image_size=64, **settings)) as env:  # type: ignore[arg-type]
            before = env.reset(seed=0)[0]
            after = env.step(np.tile([0, 0, 1.0, 0, 0, 0, -1], (1, 4, 1)))[0]
        if after["state"][0, 2] < before["state"][0, 2] + 0.01 or any(after[name].std() < 5 for name in env.cameras):
            raise UserError(
                f"The arm does not move, or a frame is blank. Delete {cache_dir()}, and check the OpenGL driver."
            )
        return "steps and draws" if env.cameras else "steps"

    return check


def _text_encoder() -> str:
    from vla_rl._nn.text import DEFAULT_ENCODER, embed

    return f"{DEFAULT_ENCODER}, {len(embed(DEFAULT_ENCODER, 'open the drawer'))} dimensions"


def _gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise UserError("torch sees none, so policies run on the CPU. If there is one, install a CUDA build of torch.")
    return str(torch.cuda.get_device_name())


def _extra(name: str) -> Callable[[], str]:
    def check() -> str:
        require(name, name)
        return version(name)

    return check


_CHECKS: dict[str, tuple[Callable[[], str], bool]] = {
    "packages": (_packages, True),
    "cache": (_cache, True),
    "assets": (_assets, True),
    "simulator": (_simulator(), True),
    "text encoder": (_text_encoder, True),
    "official engine": (_simulator(engine="official", cameras=()), False),
    "official engine's cameras": (_simulator(engine="official"), False),
    "OpenGL renderer (EGL)": (_simulator(renderer="opengl"), False),
    "GPU": (_gpu, False),
    "TensorBoard": (_extra("tensorboard"), False),
    "Weights & Biases": (_extra("wandb"), False),
}
