"""Read the LeRobot v3.0 data sets that `vla-rl demos` writes, without importing lerobot."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
import pandas as pd
import psutil

from vla_rl._errors import UserError
from vla_rl._files import read_json
from vla_rl.types import ActionSpec

FORMAT = 1  # of SIDECAR, which says what LeRobot's own files cannot: conventions, and the scenes recorded
SIDECAR = "meta/vla_rl.json"
IMAGE_PREFIX = "observation.images."
_REMEDY = "Copy the data set again, or record it with `vla-rl demos`."


@dataclass(frozen=True)
class Frames:
    """A whole data set in memory, one row a frame."""

    images: dict[str, np.ndarray]  # uint8 [N, h, w, 3]
    state: np.ndarray
    actions: np.ndarray  # what the expert asked for
    disturbed: np.ndarray  # whether another action ran instead
    episode: np.ndarray
    task: np.ndarray  # an index into `instructions`
    instructions: list[str]
    action_spec: ActionSpec
    scene: dict[str, Any]  # the environment's tasks, shift and perturb


def read_frames(folder: Path) -> Frames:
    """`folder` is the data set, or the run that holds it."""
    root = folder / "dataset" if (folder / "dataset").is_dir() else folder
    if not (root / "meta").is_dir():
        raise UserError(f"There is no data set at {folder}. Record one with `vla-rl demos`.")
    info = read_json(root / "meta/info.json", _REMEDY)
    sidecar = read_json(root / SIDECAR, "Without it the camera and action conventions are unknown: use `vla-rl demos`.")
    try:
        if sidecar["format"] > FORMAT:
            raise UserError(f"{root} was recorded by a newer vla-rl. Upgrade vla-rl.")
        return _read(root, info, sidecar)
    except UserError:
        raise
    except (OSError, KeyError, IndexError, TypeError, ValueError, av.FFmpegError) as error:
        raise UserError(f"The data set {root} is damaged ({type(error).__name__}: {error}). {_REMEDY}") from None


def _read(root: Path, info: dict[str, Any], sidecar: dict[str, Any]) -> Frames:
    shapes = {key: feature["shape"] for key, feature in info["features"].items() if feature["dtype"] == "video"}
    needed = info["total_frames"] * sum(int(np.prod(shape)) for shape in shapes.values())
    if needed > (free := psutil.virtual_memory().available):
        raise UserError(f"{root} needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. Record less.")
    episodes = pd.concat(map(pd.read_parquet, sorted(root.glob("meta/episodes/*/*.parquet"))))

    def files(prefix: str, template: str, **names: str) -> list[Path]:
        places = episodes[[f"{prefix}/chunk_index", f"{prefix}/file_index"]].drop_duplicates().to_numpy()
        return [root / template.format(chunk_index=chunk, file_index=file, **names) for chunk, file in places]

    table = pd.concat(map(pd.read_parquet, files("data", info["data_path"])))
    state, actions = (np.stack(table[name].to_list()).astype(np.float32) for name in ("observation.state", "action"))
    if len(table) != info["total_frames"] or not (np.isfinite(state).all() and np.isfinite(actions).all()):
        raise ValueError("frames are missing, or hold NaN")
    images = {
        key.removeprefix(IMAGE_PREFIX): _decode(
            files(f"videos/{key}", info["video_path"], video_key=key), len(table), shape
        )
        for key, shape in shapes.items()
    }
    columns = (table[name].to_numpy() for name in ("disturbed", "episode_index", "task_index"))
    instructions = pd.read_parquet(root / "meta/tasks.parquet").sort_values("task_index").index.to_list()
    disturbed, episode, task = columns
    return Frames(
        images,
        state,
        actions,
        disturbed,
        episode,
        task,
        instructions,
        ActionSpec.from_json(sidecar["action_spec"]),
        sidecar["scene"],
    )


def _decode(paths: list[Path], count: int, shape: list[int]) -> np.ndarray:
    frames, total = np.empty((count, *shape), np.uint8), 0
    for path in paths:
        with av.open(str(path.absolute())) as video:
            for frame in video.decode(video=0):
                frames[total] = frame.to_ndarray(format="rgb24")
                total += 1
    if total != count:
        raise ValueError(f"{paths[-1]} ends after {total} of {count} frames")
    return frames
