"""Write episodes as a LeRobot v3.0 data set."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vla_rl._output.video import VideoWriter
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic, read_json, write_json
from vla_rl._support.framing import Framing
from vla_rl.data._lerobot.meta import INFO, REMEDY, SIDECAR, SIDECAR_FORMAT, STATS, TASKS, Meta, Row
from vla_rl.data._lerobot.parquet import Rows
from vla_rl.data._lerobot.statistics import FRAME_STRIDE, PixelStatistics, column_statistics, pixel_counts
from vla_rl.data._lerobot.store import Store
from vla_rl.data._recording import reading
from vla_rl.types import ActionSpec

_IMAGE_PREFIX = "observation.images."
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES = "meta/episodes/chunk-000/file-000.parquet"
_FILES_A_CHUNK = 1000

Columns = dict[str, np.ndarray]  # [T, ...] each


class Film(NamedTuple):
    """One camera's frames of one episode, which are in a video file of their own."""

    shape: list[int]  # height, width, 3
    pixel_counts: np.ndarray  # [3, 256]


class LeRobotWriter:
    """Writes a data set into `root`: call `add` for each episode, then `close`. Frames go straight to disk.

    `close` may follow every `add`. The data set then opens whenever the process dies. With `append`, the writer goes on
    after the episodes that an earlier one closed in `root`, if there are any. `framing` is what has been done to the
    cameras' frames. Data whose actions have no known meaning have no `action_spec`, and need an `fps`.

    Episodes that are too long for memory take `film` and then `add_filmed`, in place of `add`.
    """

    def __init__(
        self,
        root: Path,
        action_spec: ActionSpec | None,
        scene: dict[str, Any],
        episodes_a_file: int = 100,
        robot: str | None = "panda",
        append: bool = False,
        framing: Framing | None = None,
        fps: int | None = None,
    ) -> None:
        self._root = root
        self._action_spec = action_spec
        self._scene = scene
        self._episodes_a_file = episodes_a_file
        self._robot = robot
        self._framing = framing
        if fps is None:
            assert action_spec
            fps = round(action_spec.rate_hz)
        self._fps = fps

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
        instructions = [instruction] * len(columns["action"])
        columns = columns | self._index_columns(instructions)
        videos = {_IMAGE_PREFIX + camera: frames for camera, frames in images.items()}
        self._check_like_the_first(columns, videos)
        row: Row = {}
        for key, frames in videos.items():
            row.update(self._add_video(key, frames))
        self._add_rows(instructions, columns, row)

    def film(self, cameras: Mapping[str, Iterable[np.ndarray]]) -> dict[str, Film]:
        """Write the next episode's videos, a frame [h, w, 3] at a time. If reading one fails, none is left."""
        with ExitStack() as stack:
            paths = {camera: self._video_path(_IMAGE_PREFIX + camera, self.episodes) for camera in cameras}
            scratch = {camera: stack.enter_context(atomic(path)) for camera, path in paths.items()}
            return {camera: self._write_film(scratch[camera], frames) for camera, frames in cameras.items()}

    def add_filmed(self, instructions: Sequence[str], columns: Columns, films: Mapping[str, Film], notes: Row) -> None:
        """Add the episode that was filmed, with an instruction for each frame. `notes` go into meta/episodes."""
        row = dict(notes)
        for camera, film in films.items():
            key = _IMAGE_PREFIX + camera
            self._frame_shapes[key] = film.shape
            self._pixels.setdefault(key, PixelStatistics()).add(film.pixel_counts, len(instructions))
            row.update(self._video_row(key, self.episodes, 0, len(instructions)))
        self._add_rows(instructions, columns | self._index_columns(instructions), row)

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
        if self._action_spec:
            sidecar = {"format": SIDECAR_FORMAT, "action_spec": asdict(self._action_spec), "scene": self._scene}
            if self._framing:
                sidecar["framing"] = self._framing.to_json()
            write_json(self._root / SIDECAR, sidecar)
        write_json(self._root / INFO, self._info(columns))

    def _reopen(self) -> None:
        """Files beyond those that meta/ lists were left by a kill, and will be written over."""
        meta = Meta(Store(self._root))
        if not (meta.conventions and self._action_spec):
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

    def _index_columns(self, instructions: Sequence[str]) -> Columns:
        """Return the columns that every LeRobot data set has, for the next episode."""
        steps = np.arange(len(instructions))
        tasks = self._tasks_with(instructions)
        return {
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(len(steps), self.episodes),
            "index": self.frames + steps,
            "task_index": np.array([tasks[instruction] for instruction in instructions]),
        }

    def _tasks_with(self, instructions: Sequence[str]) -> dict[str, int]:
        tasks = dict(self._tasks)
        for instruction in instructions:
            tasks.setdefault(instruction, len(tasks))
        return tasks

    def _add_rows(self, instructions: Sequence[str], columns: Columns, more: Row) -> None:
        length = len(instructions)
        chunk, file = divmod(self._files, _FILES_A_CHUNK)
        row = {
            "episode_index": self.episodes,
            "tasks": list(dict.fromkeys(instructions)),
            "length": length,
            "dataset_from_index": self.frames,
            "dataset_to_index": self.frames + length,
            "data/chunk_index": chunk,
            "data/file_index": file,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        self._tasks = self._tasks_with(instructions)
        self._rows.append(row | more)
        self._columns.append(columns)
        self.frames += length
        if self.episodes - self._stored == self._episodes_a_file:
            self._finish_file()

    def _add_video(self, key: str, frames: np.ndarray) -> Row:
        """Return what the episode's row says of these frames."""
        if key not in self._videos:
            path = self._video_path(key, self._files)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._videos[key] = VideoWriter(path, self._fps, frames.shape[1], frames.shape[2], exact=True)
        video = self._videos[key]
        first = video.frames
        video.write(frames)
        self._frame_shapes[key] = list(frames.shape[1:])
        self._pixels.setdefault(key, PixelStatistics()).add(pixel_counts(frames[::FRAME_STRIDE]), len(frames))
        return self._video_row(key, self._files, first, video.frames)

    def _write_film(self, path: Path, frames: Iterable[np.ndarray]) -> Film:
        frames = iter(frames)
        first = next(frames)
        counts = pixel_counts(first)
        with closing(VideoWriter(path, self._fps, first.shape[0], first.shape[1], exact=True)) as video:
            video.write(first[None])
            for frame in frames:
                if video.frames % FRAME_STRIDE == 0:
                    counts += pixel_counts(frame)
                video.write(frame[None])
        return Film(list(first.shape), counts)

    def _video_path(self, key: str, number: int) -> Path:
        chunk, file = divmod(number, _FILES_A_CHUNK)
        return self._root / _VIDEO_PATH.format(video_key=key, chunk_index=chunk, file_index=file)

    def _video_row(self, key: str, number: int, first: int, end: int) -> Row:
        chunk, file = divmod(number, _FILES_A_CHUNK)
        return {
            f"videos/{key}/chunk_index": chunk,
            f"videos/{key}/file_index": file,
            f"videos/{key}/from_timestamp": first / self._fps,
            f"videos/{key}/to_timestamp": end / self._fps,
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
