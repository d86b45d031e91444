"""Tell each file's layout, and list its episodes."""

from collections.abc import Iterator
from pathlib import Path

import h5py

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._folders import label_files
from vla_rl.data._hdf5.aloha import AlohaEpisode, is_aloha
from vla_rl.data._hdf5.group import as_text, read_header
from vla_rl.data._hdf5.libero import is_libero, libero_demo
from vla_rl.data._hdf5.robomimic import RobomimicDemo, RobomimicFile
from vla_rl.data._names import episode_name, natural
from vla_rl.data._recording import Broken, Recording, check_downloaded, reading


def read_hdf5(source: Path, paths: list[Path], tables: list[Path], split: str | None) -> list[Recording]:
    """Return the episodes in `paths`. `source` is the one file, or their folder. `split` is a filter key."""
    demos: list[Recording] = []
    whole_files: dict[Path, Recording] = {}  # that are one episode each
    for path in paths:
        is_alone = path == source
        name = episode_name(source, path)
        try:
            with reading(name):
                check_downloaded(path)
                file = h5py.File(path, locking=False)
            with file:
                chosen = None if split is None else _filtered(name, file, split)
                with reading(name):
                    if is_aloha(file):
                        whole_files[path] = AlohaEpisode(name, path, file)
                    else:
                        demos += _read_demos(path, file, "" if is_alone else f"{name}/", chosen)
        except Unusable as error:
            if is_alone:
                raise UserError(str(error)) from None
            whole_files[path] = Broken(name, str(error))
    if any(episode.cameras for episode in whole_files.values()):
        return demos + label_files(source, whole_files, tables)
    return sorted([*demos, *whole_files.values()], key=lambda episode: natural(episode.name))


def _filtered(name: str, file: h5py.File, split: str) -> set[str]:
    """Return the demonstrations that one of robomimic's filter keys names."""
    with reading(name):
        masks = file.get("mask", {})
        keys = list(masks)
        if split in keys:
            return {as_text(demo) for demo in masks[split]}
    remedy = f"Choose from: {', '.join(keys)}." if keys else "It has no filter keys, so leave out split."
    raise UserError(f"{name} has no split {split!r}. {remedy}")


def _read_demos(path: Path, file: h5py.File, prefix: str, chosen: set[str] | None) -> Iterator[Recording]:
    data = file.get("data")
    if not isinstance(data, h5py.Group):
        raise Unusable(
            f"{path.name} has neither the group data of LIBERO and robomimic, nor ALOHA's action and observations. "
            f"It has: {', '.join(list(file)[:10]) or 'nothing'}."
        )
    header = read_header(data)
    robomimic = RobomimicFile(data, header)
    for key in sorted(data if chosen is None else chosen, key=natural):
        name = prefix + key
        try:
            with reading(name):
                demo = data.get(key)
                if not isinstance(demo, h5py.Group) or "actions" not in demo:
                    raise Unusable(f"{name} has no actions.")
                if is_libero(header, demo):
                    episode = libero_demo(name, path, header, demo)
                else:
                    episode = RobomimicDemo(name, path, robomimic, demo)
        except Unusable as error:
            episode = Broken(name, str(error))
        yield episode
