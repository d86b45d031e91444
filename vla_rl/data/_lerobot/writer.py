"""Write episodes as a LeRobot v3.0 data set."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.video import VideoWriter
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic, read_json, write_json
from vla_rl._support.framing import Framing
from vla_rl.data._lerobot.meta import INFO, REMEDY, SIDECAR, SIDECAR_FORMAT, STATS, TASKS, Meta, Row
from vla_rl.data._lerobot.parquet import Rows
from vla_rl.data._lerobot.statistics import PixelStatistics, column_statistics
from vla_rl.data._lerobot.store import Store
from vla_rl.data._recording import reading
from vla_rl.types import ActionSpec

_IMAGE_PREFIX = "observation.images."
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES = "meta/episodes/chunk-000/file-000.parquet"
_FILES_A_CHUNK = 1000

Columns = dict[str, np.ndarray]  # [T, ...] each


class LeRobotWriter:
    """Writes a data set into `root`: call `add` for each episode, then `close`. Frames go straight to disk.

    `close` may follow every `add`. The data set then opens whenever the process dies. With `append`, the writer goes on
    after the episodes that an earlier one closed in `root`, if there are any. `framing` is what has been done to the
    cameras' frames.
    """

    def __init__(
        self,
        root: Path,
        action_spec: ActionSpec,
        scene: dict[str, Any],
        episodes_a_file: int = 100,
        robot: str | None = "panda",
        append: bool = False,
        framing: Framing | None = None,
    ) -> None:
        self._root = root
        self._action_spec = action_spec
        self._scene = scene
        self._episodes_a_file = episodes_a_file
        self._robot = robot
        self._framing = framing
        self._fps = round(action_spec.rate_hz)

        self._rows: list[Row] = []
        self._columns: list[Columns] = []  # of every episode, for the statistics
        self._tasks: dict[str, int] = {}
        self._frame_shapes: dict[str, list[int]] = {}
        self._pixels: dict[str, PixelStatistics] = {}
        self.frames = 0

        self._files = 0  # that are finished
        self._stored = 0  # episodes in those files
        self._videos: dict[str, VideoWriter] = {}
        if append and (root / INFO).exists():
            self._reopen()

    @property
    def episodes(self) -> int:
        """The number of episodes so far."""
        return len(self._rows)

    def add(self, instruction: str, columns: Columns, images: dict[str, np.ndarray]) -> None:
        """Add an episode. `columns` and `images` have one row for each frame."""
        length = len(columns["action"])
        steps = np.arange(length)
        columns = columns | {
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(length, self.episodes),
            "index": self.frames + steps,
            "task_index": np.full(length, self._tasks.get(instruction, len(self._tasks))),
        }
        videos = {_IMAGE_PREFIX + camera: frames for camera, frames in images.items()}
        self._check_like_the_first(columns, videos)

        chunk, file = divmod(self._files, _FILES_A_CHUNK)
        row = {
            "episode_index": self.episodes,
            "tasks": [instruction],
            "length": length,
            "dataset_from_index": self.frames,
            "dataset_to_index": self.frames + length,
            "data/chunk_index": chunk,
            "data/file_index": file,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        for key, frames in videos.items():
            row.update(self._add_video(key, frames, chunk, file))
        self._tasks.setdefault(instruction, len(self._tasks))
        self._rows.append(row)
        self._columns.append(columns)
        self.frames += length
        if self.episodes - self._stored == self._episodes_a_file:
            self._finish_file()

    def close(self) -> None:
        """Finish the open files, and write meta/ for all episodes so far."""
        if not self._rows:
            return
        self._finish_file()
        self._write_table(TASKS, {"task": list(self._tasks), "task_index": list(self._tasks.values())}, index="task")
        self._write_table(_EPISODES, self._rows)

        columns = _join(self._columns)
        statistics = {name: column_statistics(values) for name, values in columns.items()}
        statistics.update({key: pixels.summary() for key, pixels in self._pixels.items()})
        self._pixels = {key: PixelStatistics(statistics[key]) for key in self._pixels}  # rounds as appending would
        write_json(self._root / STATS, statistics)
        sidecar = {"format": SIDECAR_FORMAT, "action_spec": asdict(self._action_spec), "scene": self._scene}
        if self._framing:
            sidecar["framing"] = self._framing.to_json()
        write_json(self._root / SIDECAR, sidecar)
        write_json(self._root / INFO, self._info(columns))

    def _reopen(self) -> None:
        """Files beyond those that meta/ lists were left by a kill, and will be written over."""
        meta = Meta(Store(self._root))
        if not meta.conventions:
            raise UserError(f"{self._root} was not recorded by vla-rl, so nothing is added to it. Give a new folder.")
        self._action_spec.check(meta.conventions.action_spec, "new episodes'", "earlier ones'", "Give a new folder.")
        earlier = meta.conventions.framing
        if earlier and self._framing and not earlier.shows_the_same(self._framing, meta.cameras):
            raise UserError(f"The frames in {self._root} were {earlier.describe()}. Keep that, or give a new folder.")
        self._rows = meta.episode_rows
        self._tasks = {task: index for index, task in meta.tasks.items()}
        statistics = read_json(self._root / STATS, REMEDY)
        with reading(str(self._root)):
            for key in meta.cameras.values():
                self._frame_shapes[key] = meta.features[key]["shape"]
                self._pixels[key] = PixelStatistics(statistics[key])
            for row in self._rows:
                rows = Rows(meta.store.fetch(meta.data_file(row)), row["episode_index"])
                self._columns.append({name: rows.array(name) for name in rows.columns})
            last = self._rows[-1]
            self.frames = last["dataset_to_index"]
            self._files = last["data/chunk_index"] * _FILES_A_CHUNK + last["data/file_index"] + 1
        self._stored = self.episodes

    def _check_like_the_first(self, columns: Columns, videos: dict[str, np.ndarray]) -> None:
        if not self._columns:
            return
        expected = _row_shapes(self._columns[0]) | self._frame_shapes
        given = _row_shapes(columns | videos)
        for name in sorted(expected.keys() | given.keys()):
            if expected.get(name) != given.get(name):
                raise UserError(
                    f"The episodes in {self._root} have {name} of shape {expected.get(name, 'none')}, and the new one "
                    f"has {given.get(name, 'none')}. Give a new folder."
                )

    def _add_video(self, key: str, frames: np.ndarray, chunk: int, file: int) -> Row:
        """Return what the episode's row says of these frames."""
        if key not in self._videos:
            path = self._root / _VIDEO_PATH.format(video_key=key, chunk_index=chunk, file_index=file)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._videos[key] = VideoWriter(path, self._fps, frames.shape[1], frames.shape[2], exact=True)
        video = self._videos[key]
        first = video.frames
        video.write(frames)
        self._frame_shapes[key] = list(frames.shape[1:])
        self._pixels.setdefault(key, PixelStatistics()).add(frames)
        return {
            f"videos/{key}/chunk_index": chunk,
            f"videos/{key}/file_index": file,
            f"videos/{key}/from_timestamp": first / self._fps,
            f"videos/{key}/to_timestamp": video.frames / self._fps,
        }

    def _finish_file(self) -> None:
        if self._stored == self.episodes:
            return
        for video in self._videos.values():
            video.close()
        self._videos.clear()
        chunk, file = divmod(self._files, _FILES_A_CHUNK)
        columns = _join(self._columns[self._stored :])
        table = {name: list(values) for name, values in columns.items()}
        self._write_table(_DATA_PATH.format(chunk_index=chunk, file_index=file), table)
        self._files += 1
        self._stored = self.episodes

    def _write_table(self, name: str, contents: dict[str, list] | list[Row], index: str | None = None) -> None:
        import pandas as pd  # slow, and reading needs none of it

        table = pd.DataFrame(contents).set_index(index) if index else pd.DataFrame(contents)
        with atomic(self._root / name) as scratch:
            table.to_parquet(scratch, index=bool(index))

    def _info(self, columns: Columns) -> dict[str, Any]:
        features: dict[str, Any] = {
            name: {"dtype": values.dtype.name, "shape": list(values.shape[1:]) or [1], "names": None}
            for name, values in columns.items()
        }
        for key, shape in self._frame_shapes.items():
            features[key] = self._video_feature(shape)
        return {
            "codebase_version": "v3.0",
            "robot_type": self._robot,
            "fps": self._fps,
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": features,
        }

    def _video_feature(self, shape: list[int]) -> dict[str, Any]:
        return {
            "dtype": "video",
            "shape": shape,
            "names": ["height", "width", "channels"],
            "info": {
                "video.height": shape[0],
                "video.width": shape[1],
                "video.codec": "h264",
                "video.pix_fmt": "yuv444p",
                "video.fps": self._fps,
                "video.channels": 3,
                "video.is_depth_map": False,
            },
        }


def _join(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _row_shapes(columns: Columns) -> dict[str, list[int]]:
    return {name: list(values.shape[1:]) for name, values in columns.items()}
