"""Tell what a source is, and hand it to its reader."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from vla_rl._settings.data import Data, DataSource, data_sources
from vla_rl._support.errors import UserError, require
from vla_rl._support.files import explain
from vla_rl.data._decode import STILL_SUFFIXES, VIDEO_SUFFIXES
from vla_rl.data._described import describe
from vla_rl.data._folders import read_lone_video, read_stills, read_videos
from vla_rl.data._hdf5.files import read_hdf5
from vla_rl.data._labels import TABLE_SUFFIXES
from vla_rl.data._lerobot.episode import read_lerobot
from vla_rl.data._lerobot.store import HubStore, Store
from vla_rl.data._names import BAG_SUFFIXES, HDF5_SUFFIXES, episode_name, natural
from vla_rl.data._recording import Recording

_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)
_MAX_FILES = 1_000_000
_RLDS_SUFFIXES = (".tfrecord", ".array_record")
_SOURCES = "Give a LeRobot or RLDS data set, HDF5 files, ROS bags, a video, or a folder of videos or stills."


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


def _read_source(source: DataSource) -> list[Recording]:
    given = source.path
    path = Path(os.path.abspath(os.path.expanduser(given)))
    try:
        if path.is_dir():
            episodes = _read_folder(path, source)
        elif path.exists():
            episodes = _read_file(path, source)
        elif isinstance(given, str) and _is_hub_id(given, path):
            _check_keys(source, "LeRobot")
            episodes = read_lerobot(HubStore(given))
        else:
            raise UserError(f"There is no data set at {given}. Check the path, or record one with `vla-rl demos`.")
    except OSError as error:
        raise explain(error) from None
    if not episodes:
        raise UserError(f"{given} holds no episodes. {_SOURCES}")
    return episodes


def _check_keys(source: DataSource, kind: str) -> None:
    """Refuse a key that would have no effect on this kind of data."""
    if source.split is not None and kind not in ("RLDS", "HDF5"):
        raise UserError(f"split applies to RLDS and robomimic, and {source.path} is read as {kind}. Leave it out.")
    if source.robot is not None and kind != "ROS bags":
        raise UserError(f"robot applies to ROS bags, and {source.path} is read as {kind}. Leave it out.")


def _is_hub_id(source: str, path: Path) -> bool:
    """A slip in a local path must not be sent to the hub."""
    looks_local = path.parent.exists() or path.suffix.lower() in VIDEO_SUFFIXES + HDF5_SUFFIXES + BAG_SUFFIXES
    return bool(_HUB_ID.fullmatch(source)) and not looks_local


def _read_file(path: Path, source: DataSource) -> list[Recording]:
    suffix = path.suffix.lower() if path.is_file() else ""  # a pipe would never end
    if suffix in VIDEO_SUFFIXES:
        _check_keys(source, "a video")
        return read_lone_video(path)
    if suffix in HDF5_SUFFIXES:
        _check_keys(source, "HDF5")
        return read_hdf5(path, [path], [], source.split)
    if suffix in BAG_SUFFIXES:
        return _read_bags(path, [path], [], source)
    is_a_part = suffix in STILL_SUFFIXES + TABLE_SUFFIXES or suffix.startswith(".tfrecord")
    hint = "Give the folder that holds it." if is_a_part else _SOURCES
    raise UserError(f"{source.path} is not a file of episodes. {hint}")


def _read_folder(root: Path, source: DataSource) -> list[Recording]:
    for folder in (root, root / "dataset"):
        if _is_lerobot(folder):
            _check_keys(source, "LeRobot")
            return read_lerobot(Store(folder))
    files = _walk(root)

    def having(suffixes: tuple[str, ...]) -> list[Path]:
        return [path for path in files if path.suffix.lower() in suffixes]

    tables = having(TABLE_SUFFIXES)
    videos = having(VIDEO_SUFFIXES)
    stills = having(STILL_SUFFIXES)
    hdf5_files = having(HDF5_SUFFIXES)
    bags = _find_bags(files)
    rlds_folders = list(dict.fromkeys(path.parent for path in files if path.suffix.startswith(_RLDS_SUFFIXES)))
    if any((folder / "features.json").is_file() for folder in rlds_folders):
        return _read_rlds(root, rlds_folders, source)
    if bags and (source.robot is not None or not (hdf5_files or videos or stills)):
        return _read_bags(root, bags, tables, source)
    if hdf5_files:
        _check_keys(source, "HDF5")
        episodes = read_hdf5(root, hdf5_files, tables, source.split)
        if any(episode.cameras for episode in episodes) or not videos:  # otherwise they are logs beside the videos
            return episodes
    if videos or stills:
        _check_keys(source, "videos or stills")
        return read_videos(root, videos, tables) if videos else read_stills(root, stills, tables)
    if rlds_folders:
        raise UserError(f"{rlds_folders[0]} has no features.json, which says what its records hold. Copy it too.")
    return []


def _read_rlds(root: Path, folders: list[Path], source: DataSource) -> list[Recording]:
    from vla_rl.data._rlds.episode import read_rlds  # protobuf is slow to import

    if len(folders) > 1:
        names = ", ".join(folder.relative_to(root).as_posix() for folder in folders)
        raise UserError(f"{root} holds several data sets: {names}. Give one, or some with commas between them.")
    _check_keys(source, "RLDS")
    return read_rlds(folders[0], source.split)


def _read_bags(root: Path, bags: list[Path], tables: list[Path], source: DataSource) -> list[Recording]:
    _check_keys(source, "ROS bags")
    require("rosbags", "ros")
    from vla_rl.data._bags import read_bags

    return read_bags(root, bags, tables, None if source.robot is None else os.fspath(source.robot))


def _find_bags(files: list[Path]) -> list[Path]:
    """Return each bag's file, or its folder if ROS 2's metadata.yaml is there to join its files."""
    described = {path.parent for path in files if path.name == "metadata.yaml"}
    bags = []
    for path in files:
        suffix = Path(path.name.removesuffix(".zstd").removesuffix(".active")).suffix  # compressed; never closed
        if suffix in BAG_SUFFIXES:
            bags.append(path.parent if suffix != ".bag" and path.parent in described else path)
    return list(dict.fromkeys(bags))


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
