"""The episodes of a LeRobot data set."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._decode import Timeline, read_still, read_timeline, read_video
from vla_rl.data._lerobot.meta import REMEDY, Meta, Row
from vla_rl.data._lerobot.parquet import Rows
from vla_rl.data._lerobot.store import Store
from vla_rl.data._names import clean, order_cameras
from vla_rl.data._outcomes import SUCCESS_NAMES, Flags, is_binary
from vla_rl.data._recording import Broken, Recording, reading, switched_gripper

_ALIASES = {"action": ("action", "actions"), "state": ("observation.state", "state")}
_NOT_NUMBERS = ("video", "image", "string")
_INDICES = ("index", "episode_index", "frame_index", "task_index")
_REWARD_COLUMNS = ("next.reward", "reward")


def read_lerobot(store: Store) -> list[Recording]:
    """Return a data set's episodes, in the order of their indices, and then any list of them that is damaged."""
    meta = Meta(store)
    flags = Flags([name for name in SUCCESS_NAMES if name in meta.features])
    episodes: dict[str, Recording] = {}
    for row in sorted(meta.episode_rows, key=lambda row: row["episode_index"]):
        name = f"episode_{row['episode_index']:06d}"
        is_repeated = name in episodes
        episodes[name] = Broken(name, f"{name} is listed twice.") if is_repeated else _Episode(name, meta, row, flags)
    if not any(episode.cameras for episode in episodes.values()):
        for episode in episodes.values():  # so that reading one names the video that is missing
            episode.cameras = order_cameras(meta.cameras)
    for name, cause in meta.damaged.items():
        say(f"Warning: {store.name}: {cause} The episodes that are listed elsewhere are read.")
        episodes[name] = Broken(name, cause)
    return list(episodes.values())


class _Episode(Recording):
    def __init__(self, name: str, meta: Meta, row: Row, flags: Flags) -> None:
        self.name = name
        self.fps = meta.fps
        self.conventions = meta.conventions
        self._meta = meta
        self._row = row
        self._flags = flags
        self.cameras = order_cameras(
            camera
            for camera, key in meta.cameras.items()
            if meta.features[key]["dtype"] == "image" or meta.store.has(meta.video_file(row, key))
        )

    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        texts = self._row.get("tasks") or []
        if not isinstance(texts, list):
            texts = [texts]
        if len(texts) != 1 or not isinstance(texts[0], str):  # the list has no order, and may hold notes: "valid"
            with suppress(UserError, LookupError, TypeError, AttributeError):
                texts = [self._meta.tasks[self._numbers("task_index")[0]]]  # type: ignore[index]
        return next(filter(None, map(_first_wording, texts)), "")

    @cached_property
    def success(self) -> bool | None:  # type: ignore[override]
        listed = {name: self._row[name] for name in SUCCESS_NAMES if isinstance(self._row.get(name), bool)}
        if listed:
            return self._flags.agreed(self.name, listed)
        try:
            stated = self._outcomes(self._flags.columns, self._flag_outcome)
            if stated:
                return self._flags.agreed(self.name, stated)
            return next(iter(self._outcomes(_REWARD_COLUMNS, self._last_reward).values()), None)
        except Unusable:
            return None

    def _outcomes(self, names: Sequence[str], judge: Callable[[str, np.ndarray], bool | None]) -> dict[str, bool]:
        """Return the outcome that each of these columns gives, if it gives one."""
        columns = {name: self.column(name) for name in names if name in self._meta.features}
        outcomes = {name: judge(name, values) for name, values in columns.items() if is_binary(values)}
        return {name: outcome for name, outcome in outcomes.items() if outcome is not None}

    def _flag_outcome(self, name: str, flags: np.ndarray) -> bool | None:
        """Converters fill columns with zeros, so zeros mean failure only if the column is not zero everywhere."""
        if flags.any():
            return True
        is_filler = not self.conventions and self._meta.maximum(name) == 0
        return None if is_filler else False

    def _last_reward(self, name: str, rewards: np.ndarray) -> bool | None:
        """In other people's data, a reward tells the outcome only if the statistics show it to be sparse."""
        ends_rewarded = bool(rewards[-1].all())
        if self.conventions:
            return ends_rewarded
        maximum = self._meta.maximum(name)
        if ends_rewarded and maximum in (1, None):
            return True
        if not rewards.any() and maximum == 1:
            return False
        return None

    def _instructions(self) -> np.ndarray:
        """Frames whose task is blank or unknown get the episode's."""
        listed = self._row.get("tasks")
        indices = None if isinstance(listed, list) and len(listed) == 1 else self._numbers("task_index")
        if indices is not None:
            with suppress(UserError, LookupError, TypeError, AttributeError):
                tasks = indices.ravel().tolist()
                texts = {task: _first_wording(self._meta.tasks.get(task)) or self.instruction for task in set(tasks)}
                return np.array([texts[task] for task in tasks], object)
        return super()._instructions()

    def _why_no_camera(self, camera: str) -> str:
        reason = super()._why_no_camera(camera)
        if camera not in self._meta.cameras:
            return reason
        return f"{reason} {self._meta.video_file(self._row, self._meta.cameras[camera])} is missing."

    def _count(self) -> int:
        length = self._row.get("length")
        return length if isinstance(length, int) else len(self._rows())

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        key = self._meta.cameras[camera]
        if self._meta.features[key]["dtype"] == "image":
            return self._read_images(key, indices)
        return self._read_video(key, indices)

    def _read_images(self, key: str, indices: list[int]) -> Iterator[np.ndarray]:
        rows = self._rows(self.length)
        if key not in rows.columns:
            raise Unusable(f"{self.name} has no column {key}, though meta/info.json lists it.")
        for cell in rows.cells(key, indices):
            yield read_still(io.BytesIO(cell["bytes"]) if cell["bytes"] else self._meta.store.fetch(cell["path"]))

    def _read_video(self, key: str, indices: list[int]) -> Iterator[np.ndarray]:
        path = self._meta.store.fetch(self._meta.video_file(self._row, key))
        start = self._row.get(f"videos/{key}/from_timestamp")
        if start is not None:
            timeline = read_timeline(path)
            first = timeline.frame_at(start)
            self._check_stretch(key, timeline, start)
        elif self._meta.shares_files:  # no word of files or times: one video holds every frame
            first = self._row["dataset_from_index"]
        else:
            first = 0
        return read_video(path, [first + index for index in indices])

    def _check_stretch(self, key: str, timeline: Timeline, start: float) -> None:
        """Refuse an episode that dropped frames: the rest are out of step with its rows, and end in the next one's."""
        end = self._row.get(f"videos/{key}/to_timestamp")
        if end is None or not end > start:
            return
        count = timeline.frame_at(end) - timeline.frame_at(start)
        if count == self.length - 1 and end not in self._meta.video_starts(self._row, key):
            return  # some converters give the time of the last frame, and not of its end
        if count < self.length:
            raise Unusable(f"{self.name} has {self.length} rows, and only {count} frames of {key}.")

    def _column(self, name: str) -> np.ndarray | None:
        if name == "gripper":
            return self._gripper()
        return self._numbers(*_ALIASES.get(name, [name]))

    def _column_names(self) -> Sequence[str]:
        features = self._meta.features
        return [name for name in features if features[name].get("dtype") not in _NOT_NUMBERS and name not in _INDICES]

    def _numbers(self, *names: str) -> np.ndarray | None:
        """Return the first of these columns that the episode has, unless it is a camera's."""
        with reading(self.name):
            rows = self._rows(self.length)
            name = next((name for name in names if name in rows.columns), None)
            if name is None or name in self._meta.cameras.values():
                return None
            return rows.array(name)

    def _gripper(self) -> np.ndarray | None:
        """Commands come before measurements."""
        for name in sorted(self._meta.features, key=lambda name: not name.startswith("action")):
            gripper = self._labelled_gripper(name)
            if gripper is not None:
                return gripper
        actions = self._numbers(*_ALIASES["action"])
        if actions is None or actions.ndim != 2:
            return None
        return actions[:, -1] if self.conventions else switched_gripper(actions)

    def _labelled_gripper(self, name: str) -> np.ndarray | None:
        """Return [T] from a column that is named after the gripper, or has such numbers. Two give their mean."""
        labels = _number_names(self._meta.features[name])
        indices = [index for index, label in enumerate(labels) if "gripper" in str(label).lower()]
        if not indices and "gripper" not in name.lower():
            return None
        values = self._numbers(name)
        if values is None or values.dtype.kind not in "biuf":
            return None
        values = values.reshape(len(values), -1)
        if indices:
            if len(labels) != values.shape[1]:
                return None
            values = values[:, indices]
        if values.shape[1] > 1:  # a Panda's two fingers are measured with opposite signs
            values = np.abs(values)
        return values.mean(axis=1)

    def _rows(self, expected: int | None = None) -> Rows:
        """lerobot reads all data files as one table, so nobody notices when a converter leaves `file_index` stale."""
        try:
            return self._rows_in(self._meta.data_file(self._row), expected)
        except Unusable:
            if self._meta.shares_files:
                for name in self._meta.files_by_episode.get(self._row["episode_index"], ()):
                    with suppress(Unusable):
                        return self._rows_in(name, expected)
            raise

    def _rows_in(self, name: str, expected: int | None) -> Rows:
        with reading(name):
            rows = Rows(self._meta.store.fetch(name), self._row["episode_index"])
        if len(rows) == 0:
            raise Unusable(f"{name} has no rows of {self.name}. {REMEDY}")
        if expected not in (None, len(rows)):
            raise Unusable(f"{name} has {len(rows)} rows of {self.name}, whose length is {expected}. {REMEDY}")
        return rows


def _first_wording(task: object) -> str:
    """DROID joins several wordings of a task, as in "a | b | c"."""
    wordings = (clean(wording) for wording in clean(task).split("|"))
    return next(filter(None, wordings), "")


def _number_names(feature: dict[str, Any]) -> list[Any]:
    """Return the names of a feature's numbers, which are a list, or as in {"motors": [...]}."""
    names = feature.get("names")
    if isinstance(names, dict):
        names = next(iter(names.values()), None)
    return names if isinstance(names, list) else []
