"""`vla-rl doctor`: try each part of the product on this machine."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vla_rl._output.runs import write_result
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, require
from vla_rl._support.files import cache_dir, explain

_TASK = "libero_object/0"
_CACHE_GIGABYTES = 2.0  # the assets, their download, and every scene
_UPWARDS = [0, 0, 1.0, 0, 0, 0, -1]
_MIN_RISE = 0.01  # m, in four steps upwards
_MIN_CONTRAST = 5  # the deviation of a frame's pixels, of 255


class Check(NamedTuple):
    """One part to try."""

    run: Callable[[], str]  # returns what it found, or raises
    needed: bool  # for training; the other parts are optional


def doctor(out: Path | None) -> bool:
    """Print a line for each part, and return whether all that training needs works."""
    findings = {}
    for name, check in CHECKS.items():
        works, detail = _attempt(check)
        findings[name] = {"works": works, "needed": check.needed, "detail": detail}
        failure = "BROKEN" if check.needed else "absent"
        print(f"{'ok' if works else failure:7} {name}: {detail}", flush=True)
    ready = all(finding["works"] for finding in findings.values() if finding["needed"])
    say("Ready to train." if ready else "Mend what is BROKEN, then run this again.")
    if out:
        write_result(out, "doctor", {"ready": ready, "checks": findings})
    return ready


def _attempt(check: Check) -> tuple[bool, str]:
    try:
        return True, check.run()
    except UserError as error:
        return False, str(error)
    except OSError as error:
        return False, str(explain(error))
    except Exception as error:  # whatever breaks, the other checks must still run
        return False, f"{type(error).__name__}: {error}"


def _packages() -> str:
    from vla_rl.sim.runtime import exact_python, tier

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
    from vla_rl.sim.runtime import asset_digests, ensure_assets

    return f"{len(asset_digests())} files verified in {ensure_assets()}"


def _simulator(**settings: Any) -> str:
    from vla_rl.sim.env import LiberoEnv

    with closing(LiberoEnv(1, [_TASK], image_size=64, **settings)) as env:
        before, _ = env.reset(seed=0)
        after, *_ = env.step(np.tile(_UPWARDS, (1, 4, 1)))
    rise = after["state"][0, 2] - before["state"][0, 2]
    if rise < _MIN_RISE or any(after[camera].std() < _MIN_CONTRAST for camera in env.cameras):
        raise UserError(
            f"The arm does not move, or a frame is blank. Delete {cache_dir()}, and check the OpenGL driver."
        )
    return "steps and draws" if env.cameras else "steps"


def _text_encoder() -> str:
    from vla_rl._nn.text import DEFAULT_ENCODER, embed

    return f"{DEFAULT_ENCODER}, {len(embed(DEFAULT_ENCODER, 'open the drawer'))} dimensions"


def _gpu() -> str:
    import torch

    from vla_rl._nn.devices import describe_gpus

    description = describe_gpus()  # it raises, with the remedy, for a GPU that torch cannot use
    if not torch.cuda.is_available():
        raise UserError(description)
    return description


def _extra(name: str) -> str:
    require(name, name)
    return version(name)


CHECKS = {
    "packages": Check(_packages, needed=True),
    "cache": Check(_cache, needed=True),
    "assets": Check(_assets, needed=True),
    "simulator": Check(_simulator, needed=True),
    "text encoder": Check(_text_encoder, needed=True),
    "official engine": Check(functools.partial(_simulator, engine="official", cameras=()), needed=False),
    "official engine's cameras": Check(functools.partial(_simulator, engine="official"), needed=False),
    "OpenGL renderer (EGL)": Check(functools.partial(_simulator, renderer="opengl"), needed=False),
    "GPU": Check(_gpu, needed=False),
    "TensorBoard": Check(functools.partial(_extra, "tensorboard"), needed=False),
    "Weights & Biases": Check(functools.partial(_extra, "wandb"), needed=False),
}
