"""What every command's output folder has in common."""

import os
import platform
from contextlib import closing, nullcontext, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._errors import UserError
from vla_rl._files import write_json
from vla_rl._ranks import leads
from vla_rl._report import Report
from vla_rl.rollout import collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.gym import GymEnv
from vla_rl.types import LIBERO_ACTIONS, Episode, EpisodeSpec, Observation, Sample

Env = LiberoEnv | GymEnv
RESULT_FORMAT = 1
CONFIG = "config.yaml"
_PACKAGES = (
    "vla-rl",
    "mujoco",
    "mujoco-warp",
    "mani-skill",
    "robosuite",
    "hf-libero",
    "numba",
    "numpy",
    "torch",
    "gymnasium",
    "transformers",
    "lerobot",
)


def check_unused(out: Path, *allowed: str) -> None:
    if not leads():  # by now the first rank may have written here
        return
    if out.is_file():
        raise UserError(f"{out} is a file. Give a new folder as out=.")
    if out.is_dir() and any(entry.name not in allowed and not entry.name.startswith(".") for entry in out.iterdir()):
        hint = ", or add resume=true to go on with it" if (out / "latest").is_dir() else ""
        raise UserError(f"{out} is not empty, and nothing is ever overwritten. Give a new folder as out={hint}.")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def hardware() -> str:
    names = [platform.processor() or platform.machine()]
    with suppress(OSError):
        names += [
            line.partition(":")[2].strip()
            for line in Path("/proc/cpuinfo").read_text().splitlines()
            if "model name" in line
        ]
    return f"{names[-1]}, {os.cpu_count()} cores, {platform.system()}"


def write_result(out: Path, command: str, result: dict[str, Any]) -> dict[str, Any]:
    """result.json is written last, so it marks a finished run."""
    result = {"format": RESULT_FORMAT, "command": command} | result | {"versions": versions(), "hardware": hardware()}
    if leads():
        write_json(out / "result.json", result)
    return result


def add_video(report: Report, env: Env, spec: EpisodeSpec, actions: np.ndarray, label: str) -> None:
    """Replay an episode's actions in the fast engine, to film every step at 256 px whatever the policy saw.

    Another simulator films its own, so it must still be open, have a camera, and be able to repeat the start.
    """
    other = isinstance(env, GymEnv)
    if not len(actions) or not leads() or (isinstance(env, GymEnv) and (not env.cameras or env._cannot_repeat)):
        return
    with nullcontext(env) if other else closing(LiberoEnv(**env.scene, max_steps=len(actions))) as studio:
        replay = Replay({spec.seed: actions})
        replay.action_spec = env.action_spec
        (episode,) = collect(studio, replay, [spec], keep_images=True)
    frames = np.concatenate([episode.images[camera] for camera in studio.cameras], axis=2)
    report.video(frames, round(env.action_spec.rate_hz), f"{label}: {episode.instruction}")


def outcome(episode: Episode) -> str:
    return "succeeds" if episode.success else "diverges" if episode.diverged else "fails"


class Replay:
    """Plays recorded actions [steps, A] again, by each episode's seed."""

    action_spec = LIBERO_ACTIONS
    cameras: tuple[str, ...] = ()

    def __init__(self, actions: dict[int, np.ndarray], horizon: int = 1) -> None:
        self._actions, self._ahead = actions, np.arange(horizon)

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        chunks = [self._actions[seed].take(step + self._ahead, 0, mode="clip") for seed, step in obs.keys.tolist()]
        return Sample(np.array(chunks))
