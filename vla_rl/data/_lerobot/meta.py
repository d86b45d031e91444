"""What a LeRobot data set's folder meta/ says."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError
from vla_rl._support.files import read_json
from vla_rl._support.framing import Framing
from vla_rl.data._lerobot.parquet import episodes_in, read_records
from vla_rl.data._lerobot.store import Store
from vla_rl.data._names import order_cameras
from vla_rl.data._recording import Conventions, reading
from vla_rl.types import ActionSpec

INFO = "meta/info.json"
STATS = "meta/stats.json"
TASKS = "meta/tasks.parquet"
SIDECAR = "meta/vla_rl.json"  # says what LeRobot's own files cannot: conventions, and the scenes recorded
SIDECAR_FORMAT = 1
REMEDY = "Copy the data set again."
_PLACEHOLDER = re.compile(r"\{(?P<name>\w+)(?::(?P<digits>[0-9]{1,2})d)?\}")

Row = dict[str, Any]  # what meta/episodes says of one episode


class Meta:
    """A data set's version, columns, cameras, tasks and episodes, and where its files are."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._info = read_json(store.fetch(INFO), REMEDY)
        self.damaged: dict[str, str] = {}  # files that could not be read whole, and why
        self._maxima: dict[str, float | None] = {}
        self._video_starts: dict[tuple[str, str], set[float | None]] = {}

        version = str(self._info.get("codebase_version"))
        if not re.fullmatch(r"v?[23]\.[0-9]", version):
            raise self._not_understood("codebase_version", "v2.0, v2.1 and v3.0 can be read")
        self.shares_files = version.lstrip("v").startswith("3")  # v2 has files for each episode

        features = self._info.get("features")
        if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
            raise self._not_understood("features", "it must give each column's dtype")
        self.features: dict[str, dict[str, Any]] = features
        self.cameras = _camera_keys(features)

        fps = self._info.get("fps")
        self.fps = float(fps) if isinstance(fps, int | float) and 0 < fps < np.inf else None
        self.conventions = self._read_sidecar() if store.has(SIDECAR) else None
        self.data_file({"episode_index": 0})  # a template that cannot be filled spoils every episode

    @cached_property
    def episode_rows(self) -> list[Row]:
        """The row of each episode. An interrupted recording spoils its own file, which is noted in `damaged`."""
        names = self.store.glob("meta/episodes/*/*.parquet") if self.shares_files else ["meta/episodes.jsonl"]
        if not names:
            raise UserError(f"{self.store.name} has nothing in meta/episodes. {REMEDY}")
        rows = []
        for name in names:
            try:
                rows += self._read_table(name)
            except Unusable as error:
                self.damaged[name] = str(error)
        if self.damaged and not rows:
            raise UserError(f"{self.store.name}: {next(iter(self.damaged.values()))}")
        for row in rows:
            if not isinstance(row, dict) or not isinstance(row.get("episode_index"), int):
                raise UserError(f"{self.store.name}: a row of {names[0]} has no episode_index. {REMEDY}")
        total = self._info.get("total_episodes")
        if isinstance(total, int) and 0 < len(rows) < total:
            say(f"Warning: {self.store.name} lists {len(rows)} episodes, and its {INFO} counts {total}.")
        return rows

    def data_file(self, row: Row) -> str:
        """Return the name of the file that holds an episode's rows."""
        return self._fill("data_path", self._placeholders(row, "data"))

    def video_file(self, row: Row, key: str) -> str:
        """Return the name of the file that holds an episode's video of the feature `key`."""
        return self._fill("video_path", self._placeholders(row, f"videos/{key}") | {"video_key": key})

    @cached_property
    def tasks(self) -> dict[int, Any]:
        """The text of each task, by its index."""
        rows = self._read_table(TASKS if self.shares_files else "meta/tasks.jsonl")
        return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}

    @cached_property
    def files_by_episode(self) -> dict[int, list[str]]:
        """The data files that really hold each episode's rows. Finding them opens every one."""
        files = defaultdict(list)
        for name in self.store.glob("data/*/*.parquet"):
            with suppress(Unusable), reading(name):
                for episode in episodes_in(self.store.fetch(name)):
                    files[episode].append(name)
        return dict(files)

    def video_starts(self, row: Row, key: str) -> set[float | None]:
        """Return the times at which episodes begin in the video that holds this one's."""
        file = self.video_file(row, key)
        if (key, file) not in self._video_starts:
            starts = defaultdict(set)
            for other in self.episode_rows:
                starts[key, self.video_file(other, key)].add(other.get(f"videos/{key}/from_timestamp"))
            self._video_starts.update(starts)
        return self._video_starts[key, file]

    def maximum(self, column: str) -> float | None:
        """Return the column's greatest value in the whole data set, if the statistics give it."""
        if column not in self._maxima:
            self._maxima[column] = self._read_maximum(column)
        return self._maxima[column]

    def _read_maximum(self, column: str) -> float | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            if self.store.has(STATS):
                return np.max(read_json(self.store.fetch(STATS), "")[column]["max"])
            if self.store.has("meta/episodes_stats.jsonl"):
                with self.store.fetch("meta/episodes_stats.jsonl").open("rb") as lines:
                    return max(np.max(json.loads(line)["stats"][column]["max"]) for line in lines if line.strip())
        return None

    def _placeholders(self, row: Row, prefix: str) -> dict[str, Any]:
        """Return the values for a path's template, under each name that converters have used."""
        file = row.get(f"{prefix}/file_index") or 0
        if self.shares_files:
            chunk = row.get(f"{prefix}/chunk_index") or 0
        else:
            chunk_size = self._info.get("chunks_size", 1000)
            if not isinstance(chunk_size, int) or chunk_size < 1:
                raise self._not_understood("chunks_size", "it must be a count")
            chunk = row["episode_index"] // chunk_size
        return {
            "chunk_index": chunk,
            "episode_chunk": chunk,
            "file_index": file,
            "episode_file": file,
            "episode_index": row["episode_index"],
        }

    def _fill(self, field: str, values: dict[str, Any]) -> str:
        """`str.format` is not used, since a template could then read any attribute of a value."""
        template = self._info.get(field)
        if not isinstance(template, str):
            raise self._not_understood(field, "it must be a path")

        def fill(placeholder: re.Match) -> str:
            value = values.get(placeholder["name"])
            if value is None:
                raise self._not_understood(field, f"{placeholder['name']} is not among {', '.join(values)}")
            if isinstance(value, float):
                value = int(value)
            return str(value).zfill(int(placeholder["digits"] or 0))

        name = _PLACEHOLDER.sub(fill, template)
        if name.startswith("/") or ".." in name.split("/") or "{" in name:
            raise self._not_understood(field, f"{name} is not a path inside the data set")
        return name

    def _read_table(self, name: str) -> list[Any]:
        """In JSON lines, a last line that is cut short is left out, and noted in `damaged`."""
        path = self.store.fetch(name)
        try:
            with reading(name):
                if name.endswith(".parquet"):
                    return read_records(path)
                *lines, unfinished = path.read_bytes().split(b"\n")
                rows = [json.loads(line) for line in lines if line.strip()]
        except Unusable as error:
            raise Unusable(f"{error} {REMEDY}") from None
        if unfinished.strip():
            try:
                rows.append(json.loads(unfinished))
            except ValueError:
                self.damaged[name] = f"{name} cannot be read to its end: line {len(lines) + 1} is cut short. {REMEDY}"
        return rows

    def _read_sidecar(self) -> Conventions:
        sidecar = read_json(self.store.fetch(SIDECAR), REMEDY)
        try:
            if sidecar["format"] > SIDECAR_FORMAT:
                raise UserError(f"{self.store.name} was recorded by a newer vla-rl. Upgrade vla-rl.")
            action_spec = ActionSpec.from_json(sidecar["action_spec"])
            framing = Framing.from_json(sidecar["framing"]) if sidecar.get("framing") else None
            if framing is None and self.cameras and "human" in self.features:  # release 0.1.0 stretched an arm's
                framing = Framing(self.features[next(iter(self.cameras.values()))]["shape"][0])
            return Conventions(action_spec, order_cameras(self.cameras), sidecar["scene"], framing)
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.store.name}: {SIDECAR} is damaged ({error}). {REMEDY}") from None

    def _not_understood(self, field: str, reason: str) -> UserError:
        value = repr(self._info.get(field))[:100]
        return UserError(f"{self.store.name}: cannot understand {field}={value} in {INFO}: {reason}.")


def _camera_keys(features: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Return the key of each camera's feature, by a short name if those are all different."""
    keys = [key for key, feature in features.items() if _is_camera(key, feature)]
    by_short_name = {re.sub(r"^observation\.(images?\.)?", "", key): key for key in keys}
    return by_short_name if len(by_short_name) == len(keys) else {key: key for key in keys}


def _is_camera(key: str, feature: dict[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info")
    is_depth = "depth" in key.lower() or (isinstance(details, dict) and details.get("video.is_depth_map"))
    return feature.get("dtype") in ("video", "image") and not is_depth
