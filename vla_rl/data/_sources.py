"""Tell what a source is, and hand it to its reader."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from vla_rl._settings.data import Data, DataSource, data_sources
from vla_rl._support.errors import UserError
from vla_rl._support.files import explain
from vla_rl.data._decode import STILL_SUFFIXES, VIDEO_SUFFIXES
from vla_rl.data._described import describe
from vla_rl.data._folders import read_lone_video, read_stills, read_videos
from vla_rl.data._hdf5 import HDF5_SUFFIXES, read_hdf5
from vla_rl.data._labels import TABLE_SUFFIXES
from vla_rl.data._lerobot.episode import read_lerobot
from vla_rl.data._lerobot.store import HubStore, Store
from vla_rl.data._names import episode_name, natural
from vla_rl.data._recording import Recording

_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)
_MAX_FILES = 1_000_000
_SOURCES = "Give a LeRobot data set, a LIBERO .hdf5 file, a video, or a folder of videos or stills."


def read_episodes(source: Data) -> Sequence[Recording]:
    """Return the episodes of a data set, a video, or a folder of videos or stills. Only metadata is read here.

    A string such as "lerobot/libero" is a data set on the Hugging Face hub, unless its first folder exists. A list
    names several data sets. A mapping has a `path`, and the keys that docs/data.md lists, such as `state_columns`.
    """
    sources = data_sources(source)
    if len(sources) == 1:
        (only,) = sources
        episodes = _read_source(only)
        return episodes if only == DataSource(path=only.path) else describe(episodes, only, prefix="")
    episodes = []
    for each, label in zip(sources, _labels(sources), strict=True):
        episodes += describe(_read_source(each), each, prefix=f"{label}/")
    return episodes


def _labels(sources: list[DataSource]) -> list[str]:
    """Return each path's last part, numbered where it repeats, so that episodes keep their names if it is moved."""
    labels: list[str] = []
    for source in sources:
        path = Path(os.path.abspath(source.path))
        name = episode_name(path, path)
        label = name
        repeats = 1
        while label in labels:
            repeats += 1
            label = f"{name}-{repeats}"
        labels.append(label)
    return labels


def _read_source(settings: DataSource) -> list[Recording]:
    source = settings.path
    path = Path(os.path.abspath(os.path.expanduser(source)))
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            episodes = _read_folder(path)
        elif path.is_file() and suffix in VIDEO_SUFFIXES:
            episodes = [read_lone_video(path)]
        elif path.is_file() and suffix in HDF5_SUFFIXES:
            episodes = read_hdf5(path, [path])
        elif path.exists():
            hint = "Give the folder that holds it." if suffix in STILL_SUFFIXES + TABLE_SUFFIXES else _SOURCES
            raise UserError(f"{source} is not a file of episodes. {hint}")
        elif isinstance(source, str) and _is_hub_id(source, path):
            episodes = read_lerobot(HubStore(source))
        else:
            raise UserError(f"There is no data set at {source}. Check the path, or record one with `vla-rl demos`.")
    except OSError as error:
        raise explain(error) from None
    if not episodes:
        raise UserError(f"{source} holds no episodes. {_SOURCES}")
    return episodes


def _is_hub_id(source: str, path: Path) -> bool:
    """A slip in a local path must not be sent to the hub."""
    looks_local = path.parent.exists() or path.suffix.lower() in VIDEO_SUFFIXES + HDF5_SUFFIXES
    return bool(_HUB_ID.fullmatch(source)) and not looks_local


def _read_folder(root: Path) -> list[Recording]:
    for folder in (root, root / "dataset"):
        if _is_lerobot(folder):
            return read_lerobot(Store(folder))
    files = _walk(root)

    def having(suffixes: tuple[str, ...]) -> list[Path]:
        return [path for path in files if path.suffix.lower() in suffixes]

    hdf5_files = having(HDF5_SUFFIXES)
    videos = having(VIDEO_SUFFIXES)
    stills = having(STILL_SUFFIXES)
    if hdf5_files:
        episodes = read_hdf5(root, hdf5_files)
        if any(episode.cameras for episode in episodes) or not videos:  # otherwise they are logs beside the videos
            return episodes
    if videos:
        return read_videos(root, videos, having(TABLE_SUFFIXES))
    if stills:
        return read_stills(root, stills, having(TABLE_SUFFIXES))
    return []


def _is_lerobot(folder: Path) -> bool:
    half_copied = (folder / "meta").is_dir() and any(folder.glob("data/chunk-*"))
    return half_copied or (folder / "meta/info.json").is_file()


def _walk(root: Path) -> list[Path]:
    """Return every file that is not hidden, in natural order. Links are followed, each folder once."""
    files: list[Path] = []
    seen = set()
    for place, folders, names in os.walk(root, onerror=_raise, followlinks=True):
        folder = Path(place)
        real = folder.resolve()
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        if "meta" in folders and _is_lerobot(folder):
            raise UserError(f"{root} holds the data set {folder.relative_to(root)}. Give one data set's own folder.")
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        paths = (folder / name for name in names if not _is_hidden(name))
        files += [path for path in paths if path.is_file() or not path.exists()]  # no pipes; a dead link is listed
        if len(files) > _MAX_FILES:
            raise UserError(f"{root} holds more than {_MAX_FILES:,} files, the limit. Give a folder inside it.")
    return sorted(files, key=lambda path: natural(str(path)))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "lost+found")


def _raise(error: OSError) -> None:
    raise error
