"""How the simulator's kernels are compiled: without the GIL, and cached on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import UserProvidedCacheLocator

from vla_rl._support.files import cache_dir


class Locator(UserProvidedCacheLocator):
    """The folder is named for the sources already, so every checkout and install of them can share it."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return ""


def kernel(*sources: str, **options: Any) -> Callable[[Callable], Any]:
    """A decorator for kernels that are written in `sources`, given relative to this folder.

    Numba renews a cached kernel only when its own file changes, not its callee's, so the folder is named for all.
    """
    digest = hashlib.sha256(b"".join((Path(__file__).parent / name).read_bytes() for name in sources)).hexdigest()

    def decorate(function: Callable) -> Any:
        config: Any = numba.config
        usual = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = (
            str(cache_dir() / "kernels" / digest[:12]),
            f"{__name__}.Locator",
        )
        try:
            return numba.njit(nogil=True, cache=True, error_model="numpy", **options)(function)
        finally:
            config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = usual

    return decorate
