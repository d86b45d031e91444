"""Read LeRobot data sets, v2.0 to v3.0, without importing lerobot."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError
from vla_rl._support.files import read_json
from vla_rl.data._decode import read_still, read_video, timeline
from vla_rl.data._names import clean, order_cameras
from vla_rl.data._parquet import Rows, read_records
from vla_rl.data._recording import Broken, Conventions, Recording, reading
from vla_rl.data._store import Store
from vla_rl.types import ActionSpec

FORMAT = 1  # of SIDECAR, which says what LeRobot's own files cannot: conventions, and the scenes recorded
SIDECAR = "meta/vla_rl.json"
IMAGE_PREFIX = "observation.images."
_REMEDY = "Copy the data set again."
_ALIASES = {"action": ("action", "actions"), "state": ("observation.state", "state")}
_SUCCESS = ("next.success", "success", "is_success", "is_episode_successful")
_REWARD = ("next.reward", "reward")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::([0-9]{1,2})d)?\}")


def read_lerobot(store: Store) -> list[Recording]:
    data = _DataSet(store)
    episodes: dict[str, Recording] = {}
    for row in sorted(data.episode_rows(), key=lambda row: row["episode_index"]):
        name = f"episode_{row['episode_index']:06d}"
        episodes[name] = Broken(name, f"{name} is listed twice.") if name in episodes else _Episode(name, data, row)
    return list(episodes.values())


class _DataSet:
    """What meta/ says."""

    def __init__(self, store: Store) -> None:
        self.store, self._info = store, read_json(store.fetch("meta/info.json"), _REMEDY)
        version, features, fps = (self._info.get(field) for field in ("codebase_version", "features", "fps"))
        if not re.fullmatch(r"v?[23]\.[0-9]", str(version)):
            raise self._puzzle("codebase_version", "v2.0, v2.1 and v3.0 can be read")
        if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
            raise self._puzzle("features", "it must give each column's dtype")
        self.shared_files = str(version).lstrip("v").startswith("3")
        self.features: dict[str, dict[str, Any]] = features
        self.fps = float(fps) if isinstance(fps, int | float) and 0 < fps < np.inf else None
        keys = [key for key, feature in features.items() if _is_camera(key, feature)]
        short = [re.sub(r"^observation\.(images?\.)?", "", key) for key in keys]
        self.cameras = dict(zip(short if len(set(short)) == len(keys) else keys, keys, strict=True))
        self.conventions = self._sidecar() if store.has(SIDECAR) else None
        self._peaks: dict[str, float | None] = {}
        self.path({"episode_index": 0})  # a template that cannot be filled spoils every episode

    def episode_rows(self) -> list[dict[str, Any]]:
        names = self.store.glob("meta/episodes/*/*.parquet") if self.shared_files else ["meta/episodes.jsonl"]
        if not names:
            raise UserError(f"{self.store.name} has nothing in meta/episodes. {_REMEDY}")
        rows = [row for name in names for row in self._records(name)]
        for row in rows:
            if not isinstance(row, dict) or not isinstance(row.get("episode_index"), int):
                raise UserError(f"{self.store.name}: a row of {names[0]} has no episode_index. {_REMEDY}")
        if isinstance(total := self._info.get("total_episodes"), int) and 0 < len(rows) < total:
            say(f"Warning: {self.store.name} lists {len(rows)} episodes, and its meta/info.json counts {total}.")
        return rows

    def path(self, row: dict[str, Any], video_key: str | None = None) -> str:
        """The file that holds an episode's rows, or its video."""
        field, prefix = ("video_path", f"videos/{video_key}") if video_key else ("data_path", "data")
        chunk, file = (row.get(f"{prefix}/{part}_index") or 0 for part in ("chunk", "file"))
        if not self.shared_files:
            size = self._info.get("chunks_size", 1000)
            if not isinstance(size, int) or size < 1:
                raise self._puzzle("chunks_size", "it must be a count")
            chunk = row["episode_index"] // size
        values = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file}
        values |= {"episode_index": row["episode_index"], "video_key": video_key}
        template = self._info.get(field)
        if not isinstance(template, str):
            raise self._puzzle(field, "it must be a path")

        def fill(found: re.Match) -> str:
            value = values.get(found[1])
            if value is None:
                raise self._puzzle(field, f"{found[1]} is not among {', '.join(values)}")
            return str(int(value) if isinstance(value, float) else value).zfill(int(found[2] or 0))

        name = _PLACEHOLDER.sub(fill, template)
        if name.startswith("/") or ".." in name.split("/") or "{" in name:
            raise self._puzzle(field, f"{name} is not a path inside the data set")
        return name

    @cached_property
    def tasks(self) -> dict[int, Any]:
        rows = self._records("meta/tasks.parquet" if self.shared_files else "meta/tasks.jsonl")
        return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}

    def peak(self, column: str) -> float | None:
        """The column's greatest value in the whole data set, if the statistics give it."""
        if column not in self._peaks:
            peak = None
            with suppress(OSError, ValueError, LookupError, TypeError):
                if self.store.has("meta/stats.json"):
                    peak = np.max(read_json(self.store.fetch("meta/stats.json"), "")[column]["max"])
                elif self.store.has("meta/episodes_stats.jsonl"):
                    with self.store.fetch("meta/episodes_stats.jsonl").open("rb") as lines:
                        peak = max(np.max(json.loads(line)["stats"][column]["max"]) for line in lines if line.strip())
            self._peaks[column] = peak
        return self._peaks[column]

    def _records(self, name: str) -> list[Any]:
        try:
            with reading(name):
                path = self.store.fetch(name)
                if name.endswith(".parquet"):
                    return read_records(path)
                return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except Unusable as error:
            raise UserError(f"{self.store.name}: {str(error).removesuffix(' ' + _REMEDY)} {_REMEDY}") from None

    def _sidecar(self) -> Conventions:
        sidecar = read_json(self.store.fetch(SIDECAR), _REMEDY)
        try:
            if sidecar["format"] > FORMAT:
                raise UserError(f"{self.store.name} was recorded by a newer vla-rl. Upgrade vla-rl.")
            action_spec = ActionSpec.from_json(sidecar["action_spec"])
            return Conventions(action_spec, order_cameras(self.cameras), sidecar["scene"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.store.name}: {SIDECAR} is damaged ({error}). {_REMEDY}") from None

    def _puzzle(self, field: str, reason: str) -> UserError:
        value = repr(self._info.get(field))[:100]
        return UserError(f"{self.store.name}: cannot understand {field}={value} in meta/info.json: {reason}.")


class _Episode(Recording):
    def __init__(self, name: str, data: _DataSet, row: dict[str, Any]) -> None:
        self.name, self.fps, self._conventions, self._data, self._row = name, data.fps, data.conventions, data, row
        self.cameras = order_cameras(
            camera
            for camera, key in data.cameras.items()
            if data.features[key]["dtype"] == "image" or data.store.has(data.path(row, key))
        )

    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        texts = self._row.get("tasks") or []
        texts = texts if isinstance(texts, list) else [texts]
        if len(texts) != 1 or not isinstance(texts[0], str):  # the list has no order, and may hold notes: "valid"
            with suppress(UserError, LookupError, TypeError, AttributeError):
                texts = [self._data.tasks[self._first("task_index")[0]]]  # type: ignore[index]
        wordings = [clean(part) for text in texts for part in clean(text).split("|")]  # DROID's: "a | b | c"
        return next(filter(None, wordings), "")

    @cached_property
    def success(self) -> bool | None:  # type: ignore[override]
        for name in _SUCCESS:
            if isinstance(self._row.get(name), bool):
                return self._row[name]
        for name in (name for name in _SUCCESS + _REWARD if name in self._data.features):
            try:
                values = self.column(name)
            except Unusable:
                return None
            if values is None or values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
                continue  # a shaped reward says nothing of success
            if self._conventions:
                return bool(values[-1].all() if name in _REWARD else values.any())
            # Converters fill columns with zeros, so zeros mean failure only if the column is not zero everywhere.
            peak = self._data.peak(name)
            if name in _SUCCESS and (values.any() or peak != 0):
                return bool(values.any())
            if name in _REWARD and (peak in (1, None) if values[-1].all() else peak == 1 and not values.any()):
                return bool(values[-1].all())
        return None

    def _count(self) -> int:
        length = self._row.get("length")
        return length if isinstance(length, int) else len(self._rows())

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        key, store = self._data.cameras[camera], self._data.store
        if self._data.features[key]["dtype"] == "image":
            rows = self._rows(self.length)
            if key not in rows.columns:
                raise Unusable(f"{self.name} has no column {key}, though meta/info.json lists it.")
            for cell in rows.cells(key, indices):
                yield read_still(io.BytesIO(cell["bytes"]) if cell["bytes"] else store.fetch(cell["path"]))
            return
        path, first = store.fetch(self._data.path(self._row, key)), 0
        if (seconds := self._row.get(f"videos/{key}/from_timestamp")) is not None:
            first = timeline(path).frame_at(seconds)
        elif self._data.shared_files:  # no word of files or times: one video holds every frame
            first = self._row["dataset_from_index"]
        yield from read_video(path, [first + index for index in indices])

    def _column(self, name: str) -> np.ndarray | None:
        if name == "gripper":
            return self._gripper()
        return self._first(*_ALIASES.get(name, [name]))

    def _first(self, *names: str) -> np.ndarray | None:
        with reading(self.name):
            rows = self._rows(self.length)
            name = next((name for name in names if name in rows.columns), None)
            return None if name is None or name in self._data.cameras.values() else rows.array(name)

    def _gripper(self) -> np.ndarray | None:
        """Commands come before measurements. Two grippers give their mean."""
        features = self._data.features
        for name in sorted(features, key=lambda name: not name.startswith("action")):
            labels = features[name].get("names")
            labels = next(iter(labels.values()), None) if isinstance(labels, dict) else labels
            labels = labels if isinstance(labels, list) else []
            places = [place for place, label in enumerate(labels) if "gripper" in str(label).lower()]
            if (places or "gripper" in name.lower()) and (values := self._first(name)) is not None:
                values = values.reshape(len(values), -1)
                if values.dtype.kind in "biuf" and (not places or len(labels) == values.shape[1]):
                    chosen = values[:, places or slice(None)]
                    # A Panda's two fingers are measured with opposite signs.
                    return (chosen if chosen.shape[1] == 1 else np.abs(chosen)).mean(1)
        actions = self._first(*_ALIASES["action"])
        if actions is None or actions.ndim != 2:
            return None
        switched = actions.shape[1] == 7 and np.isin(actions[:, -1], (-1, 0, 1)).all()
        return actions[:, -1] if self._conventions or switched else None

    def _rows(self, expected: int | None = None) -> Rows:
        name = self._data.path(self._row)
        with reading(name):
            rows = Rows(self._data.store.fetch(name), self._row["episode_index"])
        if expected not in (None, len(rows)):
            raise Unusable(f"{name} has {len(rows)} rows of {self.name}, whose length is {expected}. {_REMEDY}")
        return rows


def _is_camera(key: str, feature: dict[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info")
    depth = "depth" in key.lower() or (isinstance(details, dict) and details.get("video.is_depth_map"))
    return feature.get("dtype") in ("video", "image") and not depth
