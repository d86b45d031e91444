"""Episodes as loose files: videos, folders with a video for each camera, and folders of stills."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._decode import VIDEO_SUFFIXES, read_still, read_video, timeline
from vla_rl.data._labels import TABLE_SUFFIXES, Label, read_labels
from vla_rl.data._names import clean, is_camera, natural, order_cameras, outcome_of, read_name
from vla_rl.data._recording import Broken, Recording, reading, stretch

_KEYFRAMES, _INSTRUCTIONS = "annotated_keyframes.json", "task_instruction.json"  # Robo-Dopamine's
_VLAC = re.compile(r"([0-9]+)-([0-9]+)-([0-9]+)-([0-9])")  # episode, frame, length, view


class _Videos(Recording):
    def __init__(self, name: str, paths: dict[str, Path]) -> None:
        self.name, self.cameras, self._paths = name, order_cameras(paths), paths

    @cached_property
    def fps(self) -> float | None:  # type: ignore[override]
        try:
            with reading(self.name):
                return timeline(self._paths[self.cameras[0]]).fps
        except Unusable:
            return None

    def _count(self) -> int:
        return timeline(self._paths[self.cameras[0]]).count

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        return read_video(self._paths[camera], indices)


class _Stills(Recording):
    def __init__(self, name: str, paths: dict[str, dict[int, Path]]) -> None:
        """`paths` has each camera's files by their time."""
        self.name, self.cameras, self._paths = name, order_cameras(paths), paths
        self._times = sorted(paths[self.cameras[0]])

    def _count(self) -> int:
        return len(self._times)

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        shape = None if size else self._still(camera, 0).shape[:2]  # so that sizes do not depend on what is asked
        for index in indices:
            pixels = self._still(camera, index)
            yield stretch(pixels, *shape) if shape else pixels

    def _still(self, camera: str, index: int) -> np.ndarray:
        if (path := self._paths[camera].get(self._times[index])) is None:
            raise Unusable(f"{self.name} has no still from {camera} for frame {self._times[index]}.")
        with reading(path.name):
            return read_still(path)


def read_lone_video(path: Path) -> Recording:
    episode = _describe(_Videos(_name(path.parent, path), {"main": path}), path.parent, path.stem)
    for table in sorted(path.parent.iterdir()):
        if table.suffix.lower() in TABLE_SUFFIXES and not table.name.startswith((".", "~$")):
            try:
                _apply([row for row in read_labels(table) if _key(row.video) == _key(path.name)], episode)
            except UserError as error:  # the table was not asked for, and may belong to something else
                say(f"Warning: ignoring a table beside the video. {error}")
    return episode


def read_videos(root: Path, videos: list[Path], tables: list[Path]) -> list[Recording]:
    rows = _read_tables(tables)
    listed = {_key(row.video).rpartition("/")[2] for _, row in rows}
    episodes: dict[Path, Recording] = {}
    for folder, paths in _by_folder(videos).items():
        stems = {path.stem: path for path in paths}
        views = len(stems) == len(paths) and (all(map(is_camera, stems)) or (folder / _KEYFRAMES).is_file())
        if views and not any(_key(path.name) in listed for path in paths):
            episodes[folder] = _describe(_Videos(_name(root, folder), stems), folder, folder.name)
        else:
            for path in paths:
                episodes[path] = _describe(_Videos(_name(root, path), {"main": path}), folder, path.stem)
    return _labelled(root, episodes, rows)


def read_stills(root: Path, stills: list[Path], tables: list[Path]) -> list[Recording]:
    """A folder is an episode, or a camera of the one above if it is named after a camera."""
    views: dict[Path, dict[str, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))
    for folder, paths in _by_folder(stills).items():
        coded = [found for path in paths if (found := _VLAC.fullmatch(path.stem))]
        # Dates and times have four numbers too, but not one length for each episode.
        lengths = {(found[1], found[3]) for found in coded}
        several = len({found[1] for found in coded})
        if len(coded) == len(paths) and len(lengths) == several and all(int(f[2]) <= int(f[3]) for f in coded):
            for found, path in zip(coded, paths, strict=True):
                views[folder / found[1] if several > 1 else folder][f"view_{found[4]}"][int(found[2])] = path
        elif folder != root and is_camera(folder.name) and folder.name.lower() not in ("image", "images", "rgb"):
            views[folder.parent][folder.name] = dict(enumerate(paths))
        else:
            views[folder]["main"] = dict(enumerate(paths))
    episodes = {
        folder: _describe(_Stills(_name(root, folder), dict(paths)), folder, folder.name)
        for folder, paths in views.items()
    }
    return _labelled(root, episodes, _read_tables(tables))


def _by_folder(paths: list[Path]) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for path in paths:
        folders[path.parent].append(path)
    return folders


def _name(root: Path, path: Path) -> str:
    name = root.name if path == root else path.relative_to(root).as_posix()
    return name.encode(errors="backslashreplace").decode()  # a name that is not UTF-8 could not go into JSON


def _describe(episode: Recording, folder: Path, stem: str) -> Recording:
    """Fill in what the episode's name and the files around it say."""
    episode.instruction, episode.success = read_name(stem)
    if episode.success is None:
        episode.success = outcome_of((folder.parent if stem == folder.name else folder).name)
    path = folder / _KEYFRAMES
    try:
        if path.is_file():
            episode.keyframes = tuple(sorted({int(part["end_frame_id"]) for part in json.loads(path.read_bytes())}))
        for path in (folder / _INSTRUCTIONS, folder.parent / _INSTRUCTIONS):
            if path.is_file():
                wordings = json.loads(path.read_bytes())
                episode.instruction = clean(wordings if isinstance(wordings, str) else wordings[0])
                break
    except (OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        return Broken(episode.name, f"{path.name} is damaged ({type(error).__name__}: {error}). Mend or remove it.")
    return episode


def _read_tables(tables: list[Path]) -> list[tuple[Path, Label]]:
    return [(table.parent, row) for table in tables for row in read_labels(table)]


def _key(name: str) -> str:
    """A path as it compares across systems, without a video's suffix."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").casefold())
    return str(path.with_suffix("") if path.suffix in VIDEO_SUFFIXES else path)


def _labelled(root: Path, episodes: dict[Path, Recording], rows: list[tuple[Path, Label]]) -> list[Recording]:
    """Give each row to its episode. A row only ever chooses among the files that were found."""
    by_name = defaultdict(list)
    for path in episodes:
        by_name[_key(path.name)].append(path)
    labels = defaultdict(list)
    for folder, row in rows:
        path, key = folder / row.video, _key(row.video)
        if path not in episodes:
            # A row may leave out folders, or keep those of the machine on which it was written.
            near = [other for other in by_name[key.rpartition("/")[2]] if other.is_relative_to(folder)]
            keys = {other: _key(other.relative_to(folder).as_posix()) for other in near}
            absolute = re.match("/|[a-z]:/", key) or key.startswith(f"{_key(folder.name)}/")
            found = [other for other in near if keys[other] == key] or [
                other
                for other in near
                if keys[other].endswith(f"/{key}") or (absolute and key.endswith(f"/{keys[other]}"))
            ]
            if len(found) > 1:
                names = " or ".join(_name(root, other) for other in found[:2])
                raise UserError(f"{row.where}: {row.video} could be {names}. Give its folder and suffix.")
            if found:
                path = found[0]
            else:
                name = _name(root, path) if path.is_relative_to(root) else row.video
                episodes[path] = Broken(name, f"{row.where} names {row.video}, which is not in the folder.")
        labels[path].append(row)
    for path, own in labels.items():
        _apply(own, episodes[path])
    return sorted(episodes.values(), key=lambda episode: natural(episode.name))


def _apply(rows: list[Label], episode: Recording) -> None:
    for field in ("instruction", "success"):
        given = {getattr(row, field): row for row in rows if getattr(row, field) not in ("", None)}
        if len(given) > 1:
            first, second, *_ = given.values()
            raise UserError(f"{first.where} and {second.where} differ on the {field} of {episode.name}. Delete one.")
        for value in given:
            setattr(episode, field, value)
