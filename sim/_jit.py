"""How the simulator's kernels are compiled: without the GIL, and cached on disk."""

import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, UserProvidedCacheLocator

from vla_rl._support.console import say
from vla_rl._support.files import cache_dir

_DAMAGED = (EOFError, pickle.UnpicklingError)  # what reading a cut file raises


def kernel(*sources: str, **options: Any) -> Callable[[Callable], Any]:
    """Return a decorator for kernels that are written in `sources`, which are paths relative to this folder.

    Numba renews a cached kernel only when its own file changes, not its callee's. So the cache's folder is named for
    the content of all the sources.
    """
    content = b"".join((Path(__file__).parent / name).read_bytes() for name in sources)
    folder = cache_dir() / "kernels" / hashlib.sha256(content).hexdigest()[:12]

    def decorate(function: Callable) -> Any:
        dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
        with _caching_in(folder):
            dispatcher._cache = _TolerantCache(function)  # as `cache=True` does, with Numba's own class
        return dispatcher

    return decorate


class Locator(UserProvidedCacheLocator):
    """Tells Numba where a kernel is cached."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        """Return no subfolder, so that every checkout and install of the same sources shares one cache."""
        return ""

    @classmethod
    def from_function(cls, py_func: Callable, py_file: str) -> "Locator":
        """Return a locator even if the folder is read-only, since it may hold the kernels already."""
        return cls(py_func, py_file)


class _TolerantCache(FunctionCache):
    """A cache that is damaged or read-only costs a compilation, and never the run."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the compiled kernel, or None if it must be compiled."""
        try:
            return super().load_overload(sig, target_context)
        except (OSError, *_DAMAGED):
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        """Store the compiled kernel if that is possible."""
        try:
            try:
                super().save_overload(sig, data)
            except _DAMAGED:
                self.flush()  # writes an empty index over the damaged one
                super().save_overload(sig, data)
        except OSError:
            _warn_once(Path(self.cache_path).parent)


@functools.cache
def _warn_once(folder: Path) -> None:
    say(f"Warning: {folder} cannot be written, so the simulator is compiled anew in each run. Set VLA_RL_CACHE.")


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    """Numba takes a cache's place from its global settings, which other libraries share."""
    config: Any = numba.config
    usual_folder = config.CACHE_DIR
    usual_locators = config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR = str(folder)
    config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator"
    try:
        yield
    finally:
        config.CACHE_DIR = usual_folder
        config.CACHE_LOCATOR_CLASSES = usual_locators
