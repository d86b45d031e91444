"""Where LIBERO's files are."""

import os

from vla_rl._support.errors import check_choice
from vla_rl.sim._scenes.assets import ensure_assets, package_dir

_FOLDERS = {"benchmark_root": ".", "bddl_files": "bddl_files", "init_states": "init_files", "datasets": "../datasets"}


def get_libero_path(query_key: str) -> str:
    """Return the folder of `bddl_files`, `init_states`, `assets`, `datasets` or `benchmark_root`."""
    check_choice("key", query_key, [*_FOLDERS, "assets"])
    if query_key == "assets":
        return get_assets_path()
    return os.path.normpath(package_dir("libero") / "libero" / _FOLDERS[query_key])


def get_assets_path() -> str:
    """Return the folder of LIBERO's meshes and textures. They are downloaded if this machine has none."""
    return str(ensure_assets())
