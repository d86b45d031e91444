"""Episodes as loose files: videos, folders with a video for each camera, and folders of stills."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._decode import read_still, read_timeline, read_video
from vla_rl.data._evaluations import evaluation_labels
from vla_rl.data._labelling import apply_labels, label_episodes, path_key
from vla_rl.data._labels import TABLE_SUFFIXES, Label, read_labels
from vla_rl.data._names import clean, episode_name, hints_at_outcome, is_camera, order_cameras, outcome_of, read_name
from vla_rl.data._recording import Broken, Recording, check_downloaded, reading, stretch

# Robo-Dopamine's files.
_KEYFRAMES = "annotated_keyframes.json"
_INSTRUCTIONS = "task_instruction.json"

_VLAC_STILL = re.compile(r"(?P<episode>[0-9]+)-(?P<frame>[0-9]+)-(?P<length>[0-9]+)-(?P<view>[0-9])")
_CODEC_NOISE = 4  # of 255: the most by which the frames of a still picture differ
_EPISODE_FOLDERS = ("image", "images", "rgb")  # names of cameras that, on a folder of stills, only say what it holds


class _Videos(Recording):
    """An episode with one video for each camera."""

    def __init__(self, name: str, paths: dict[str, Path]) -> None:
        self.name = name
        self.cameras = order_cameras(paths)
        self._paths = paths
        self._checked_for_motion: set[str] = set()  # cameras

    @cached_property
    def fps(self) -> float | None:  # type: ignore[override]
        try:
            with reading(self.name):
                return read_timeline(self._paths[self.cameras[0]]).fps
        except Unusable:
            return None

    def _count(self) -> int:
        return read_timeline(self._paths[self.cameras[0]]).count

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        frames = read_video(self._paths[camera], indices)
        is_overview = len(indices) > 2 and indices[-1] - indices[0] >= self.length / 2
        if not is_overview or camera in self._checked_for_motion:
            return frames
        self._checked_for_motion.add(camera)
        return _warning_if_still(frames, self.name if len(self.cameras) == 1 else f"{camera} of {self.name}")


class _Stills(Recording):
    """An episode with a file for each frame. `paths` has each camera's files by their time."""

    def __init__(self, name: str, paths: dict[str, dict[int, Path]]) -> None:
        self.name = name
        self.cameras = order_cameras(paths)
        self._paths = paths
        self._times = sorted(paths[self.cameras[0]])

    def _count(self) -> int:
        return len(self._times)

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        shape = None if size else self._still(camera, 0).shape[:2]  # so that sizes do not depend on what is asked
        for index in indices:
            pixels = self._still(camera, index)
            yield stretch(pixels, *shape) if shape else pixels

    def _still(self, camera: str, index: int) -> np.ndarray:
        path = self._paths[camera].get(self._times[index])
        if path is None:
            raise Unusable(f"{self.name} has no still from {camera} for frame {self._times[index]}.")
        with reading(path.name):
            check_downloaded(path)
            return read_still(path)


def read_lone_video(path: Path) -> list[Recording]:
    """Return one video as an episode, labelled by any table beside it."""
    return label_files(path, {path: _Videos(episode_name(path.parent, path), {"main": path})}, [])


def label_files(source: Path, episodes: dict[Path, Recording], tables: list[Path]) -> list[Recording]:
    """Return episodes that are a file each, with what their names and the tables say. `source` may be the only one."""
    named = {path: _described(episode, path.parent, path.stem) for path, episode in episodes.items()}
    if source not in named:
        return _labelled(source, named, [label for table in tables for label in read_labels(table)])
    apply_labels(evaluation_labels([source]), named[source])
    for table in sorted(source.parent.iterdir()):
        if table.suffix.lower() not in TABLE_SUFFIXES or table.name.startswith((".", "~$")):
            continue
        try:
            labels = [label for label in read_labels(table) if path_key(label.video) == path_key(source.name)]
            apply_labels(labels, named[source])
        except UserError as error:  # the table was not asked for, and may belong to something else
            say(f"Warning: ignoring a table beside {source.name}. {error}")
    return _labelled(source, named, [])


def read_videos(root: Path, videos: list[Path], tables: list[Path]) -> list[Recording]:
    """Return an episode for each video, or for each folder whose videos are the cameras of one."""
    labels = [label for table in tables for label in read_labels(table)] + evaluation_labels(videos)
    listed = {path_key(label.video).rpartition("/")[2] for label in labels}
    episodes: dict[Path, Recording] = {}
    for folder, paths in _by_folder(videos).items():
        has_labels = any(path_key(path.name) in listed for path in paths)
        if _are_cameras(folder, paths) and not has_labels:
            cameras = {path.stem: path for path in paths}
            episodes[folder] = _described(_Videos(episode_name(root, folder), cameras), folder, folder.name)
        else:
            for path in paths:
                episodes[path] = _described(_Videos(episode_name(root, path), {"main": path}), folder, path.stem)
    return _labelled(root, episodes, labels)


def read_stills(root: Path, stills: list[Path], tables: list[Path]) -> list[Recording]:
    """Return an episode for each folder. A folder that is named after a camera belongs to the one above it."""
    files: dict[Path, dict[str, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))  # episode, camera, time
    for folder, paths in _by_folder(stills).items():
        codes = _vlac_codes(paths)
        if codes:
            holds_several = len({code["episode"] for code in codes}) > 1
            for code, path in zip(codes, paths, strict=True):
                episode = folder / code["episode"] if holds_several else folder
                files[episode][f"view_{code['view']}"][int(code["frame"])] = path
        elif folder != root and is_camera(folder.name) and folder.name.lower() not in _EPISODE_FOLDERS:
            files[folder.parent][folder.name] = dict(enumerate(paths))
        else:
            files[folder]["main"] = dict(enumerate(paths))
    episodes = {
        folder: _described(_Stills(episode_name(root, folder), dict(cameras)), folder, folder.name)
        for folder, cameras in files.items()
    }
    return _labelled(root, episodes, [label for table in tables for label in read_labels(table)])


def _labelled(root: Path, episodes: dict[Path, Recording], labels: list[Label]) -> list[Recording]:
    """Apply the labels, and warn of names that seem to give an outcome and do not."""
    hinting = [episode for path, episode in episodes.items() if hints_at_outcome(path.stem)]
    ordered = label_episodes(root, episodes, labels)
    unclear = [episode.name for episode in hinting if episode.success is None]
    if unclear:
        others = f" and {len(unclear) - 1} more" if len(unclear) > 1 else ""
        say(
            f"Warning: {unclear[0]}{others} could be a success or a failure, so the outcome is left unknown. "
            "End the name with _success or _failure, or give it in a CSV with the columns video,success."
        )
    return ordered


def _warning_if_still(frames: Iterator[np.ndarray], name: str) -> Iterator[np.ndarray]:
    """Yield the frames, and then warn if all were alike."""
    first = None
    moves = False
    for frame in frames:
        if first is None:
            first = frame.astype(np.int16)
        moves = moves or frame.shape != first.shape or np.abs(frame - first).max() > _CODEC_NOISE
        yield frame
    if not moves:
        say(f"Warning: nothing moves in {name}. Check its camera, or leave it out.")


def _by_folder(paths: list[Path]) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for path in paths:
        folders[path.parent].append(path)
    return folders


def _are_cameras(folder: Path, videos: list[Path]) -> bool:
    stems = {path.stem for path in videos}
    if len(stems) < len(videos):
        return False
    return all(is_camera(stem) for stem in stems) or (folder / _KEYFRAMES).is_file()


def _vlac_codes(stills: list[Path]) -> list[re.Match]:
    """Return the numbers in each name, or nothing unless all are named as VLAC's are."""
    matches = [_VLAC_STILL.fullmatch(path.stem) for path in stills]
    codes = [match for match in matches if match]
    if len(codes) < len(stills):
        return []
    # Dates and times have four numbers too, but not one length for each episode.
    episodes = {code["episode"] for code in codes}
    lengths = {(code["episode"], code["length"]) for code in codes}
    in_range = all(int(code["frame"]) <= int(code["length"]) for code in codes)
    return codes if len(lengths) == len(episodes) and in_range else []


def _described(episode: Recording, folder: Path, stem: str) -> Recording:
    """Return the episode with what its name and the files around it say."""
    episode.instruction, episode.success = read_name(stem)
    enclosing = folder.parent if stem == folder.name else folder
    outcomes = {episode.success, outcome_of(enclosing.name)} - {None}
    episode.success = outcomes.pop() if len(outcomes) == 1 else None
    path = folder / _KEYFRAMES
    try:
        if path.is_file():
            subtasks = json.loads(path.read_bytes())
            episode.keyframes = tuple(sorted({int(subtask["end_frame_id"]) for subtask in subtasks}))
        for path in (folder / _INSTRUCTIONS, folder.parent / _INSTRUCTIONS):
            if path.is_file():
                wordings = json.loads(path.read_bytes())
                episode.instruction = clean(wordings if isinstance(wordings, str) else wordings[0])
                break
    except (OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        return Broken(episode.name, f"{path.name} is damaged ({type(error).__name__}: {error}). Mend or remove it.")
    return episode
