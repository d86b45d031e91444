"""Write episodes as a LeRobot v3.0 data set, without importing lerobot."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vla_rl._output.video import VideoWriter
from vla_rl._support.files import atomic, write_json
from vla_rl.data._lerobot import FORMAT, IMAGE_PREFIX, SIDECAR
from vla_rl.types import ActionSpec

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_A_CHUNK = 1000


class LeRobotWriter:
    """Call `add` for each episode, then `close`. Frames go straight to disk.

    With one episode a file, `close` may follow every `add`, and the data set opens whenever the process dies.
    """

    def __init__(
        self,
        root: Path,
        action_spec: ActionSpec,
        scene: dict[str, Any],
        episodes_a_file: int = 100,
        robot: str | None = "panda",
    ) -> None:
        self._root, self._fps, self._robot = root, round(action_spec.rate_hz), robot
        self._episodes_a_file, self._stored = episodes_a_file, 0
        self._sidecar = {"format": FORMAT, "action_spec": asdict(action_spec), "scene": scene}
        self._episodes: list[dict[str, Any]] = []
        self._columns: list[dict[str, np.ndarray]] = []
        self._tasks: dict[str, int] = {}
        self._videos: dict[str, VideoWriter] = {}
        self._shapes: dict[str, list[int]] = {}
        self._pixels: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((3, 256)))  # histograms, for statistics
        self.frames = 0

    def add(self, instruction: str, columns: dict[str, np.ndarray], images: dict[str, np.ndarray]) -> None:
        """`columns` and `images` have one row for each frame."""
        index, length = len(self._episodes), len(columns["action"])
        chunk, file = divmod(index // self._episodes_a_file, _FILES_A_CHUNK)
        steps = np.arange(length)
        self._columns.append(
            columns
            | {
                "timestamp": (steps / self._fps).astype(np.float32),
                "frame_index": steps,
                "episode_index": np.full(length, index),
                "index": self.frames + steps,
                "task_index": np.full(length, self._tasks.setdefault(instruction, len(self._tasks))),
            }
        )
        row = {"episode_index": index, "tasks": [instruction], "length": length}
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
        row |= {"data/chunk_index": chunk, "data/file_index": file}
        row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        for camera, frames in images.items():
            key = IMAGE_PREFIX + camera
            if key not in self._videos:
                path = self._path(_VIDEO_PATH.format(video_key=key, chunk_index=chunk, file_index=file))
                self._videos[key] = VideoWriter(path, self._fps, frames.shape[1], frames.shape[2], exact=True)
            video, self._shapes[key] = self._videos[key], list(frames.shape[1:])
            span = {"from_timestamp": video.frames / self._fps, "to_timestamp": (video.frames + length) / self._fps}
            row |= {
                f"videos/{key}/{name}": value
                for name, value in ({"chunk_index": chunk, "file_index": file} | span).items()
            }
            video.write(frames)
            self._pixels[key] += [np.bincount(frames[::4, ..., channel].ravel(), minlength=256) for channel in range(3)]
        self._episodes.append(row)
        self.frames += length
        if len(self._episodes) % self._episodes_a_file == 0:
            self._end_videos()

    def close(self) -> None:
        self._end_videos()
        for first in range(self._stored, len(self._episodes), self._episodes_a_file):
            row, columns = self._episodes[first], _join(self._columns[first : first + self._episodes_a_file])
            path = _DATA_PATH.format(chunk_index=row["data/chunk_index"], file_index=row["data/file_index"])
            self._write_table(path, pd.DataFrame({name: list(values) for name, values in columns.items()}))
        self._stored = len(self._episodes)
        tasks = pd.DataFrame({"task_index": self._tasks.values()}, index=pd.Index(self._tasks, name="task"))
        self._write_table("meta/tasks.parquet", tasks, index=True)
        self._write_table("meta/episodes/chunk-000/file-000.parquet", pd.DataFrame(self._episodes))
        columns = _join(self._columns)
        stats = {name: _column_stats(values) for name, values in columns.items()}
        stats |= {key: _pixel_stats(histogram, self.frames) for key, histogram in self._pixels.items()}
        write_json(self._root / "meta/stats.json", stats)
        write_json(self._root / SIDECAR, self._sidecar)
        write_json(self._root / "meta/info.json", self._info(columns))

    def _write_table(self, name: str, table: pd.DataFrame, index: bool = False) -> None:
        with atomic(self._root / name) as scratch:
            table.to_parquet(scratch, index=index)

    def _info(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        features: dict[str, Any] = {
            name: {"dtype": values.dtype.name, "shape": list(values.shape[1:]) or [1], "names": None}
            for name, values in columns.items()
        }
        for key, shape in self._shapes.items():
            video = {"height": shape[0], "width": shape[1], "codec": "h264", "pix_fmt": "yuv444p", "fps": self._fps}
            details = {
                f"video.{name}": value for name, value in (video | {"channels": 3, "is_depth_map": False}).items()
            }
            features[key] = {
                "dtype": "video",
                "shape": shape,
                "names": ["height", "width", "channels"],
                "info": details,
            }
        return {
            "codebase_version": "v3.0",
            "robot_type": self._robot,
            "fps": self._fps,
            "total_episodes": len(self._episodes),
            "total_frames": self.frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{len(self._episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": features,
        }

    def _end_videos(self) -> None:
        while self._videos:
            self._videos.popitem()[1].close()

    def _path(self, name: str) -> Path:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return self._root / name


def _join(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _column_stats(values: np.ndarray) -> dict[str, list]:
    table = values.reshape(len(values), -1).astype(np.float64)
    stats = {name: getattr(table, name)(0) for name in ("min", "max", "mean", "std")}
    stats |= {f"q{percent:02d}": np.percentile(table, percent, 0) for percent in (1, 10, 50, 90, 99)}
    return {name: value.tolist() for name, value in stats.items()} | {"count": [len(values)]}


def _pixel_stats(histogram: np.ndarray, frames: int) -> dict[str, list]:
    """For each channel, from 0 to 1, shaped [3, 1, 1] as LeRobot has them."""
    levels, share = np.linspace(0, 1, 256), histogram / histogram.sum(1, keepdims=True)
    mean = share @ levels
    stats = {"min": levels[(share > 0).argmax(1)], "max": 1 - levels[(share[:, ::-1] > 0).argmax(1)], "mean": mean}
    stats["std"] = np.sqrt(np.maximum(share @ levels**2 - mean**2, 0))
    return {name: value.reshape(3, 1, 1).tolist() for name, value in stats.items()} | {"count": [frames]}
