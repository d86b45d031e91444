"""The files that hold a task's starts. Most are pickles that torch wrote, and none may run code."""

import functools
import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError

_MAX_BYTES = 64 << 20
_STORAGES = {"DoubleStorage": "<f8", "FloatStorage": "<f4"}
_RECONSTRUCT = np.empty(0).__reduce__()[0]
_DAMAGE = (
    OSError,
    LookupError,
    EOFError,
    TypeError,
    ValueError,
    AttributeError,
    zipfile.BadZipFile,
    pickle.PickleError,
)


@functools.cache
def read_starts(path: Path) -> np.ndarray:
    """Return the states [N, 1 + nq + nv] in a start file. They are shared, so never written to."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise ValueError(f"it holds more than {_MAX_BYTES >> 20} MiB")
            if path.suffix == ".npz":
                states = np.load(io.BytesIO(archive.read("states.npy")), allow_pickle=False)
            else:
                states = _ArrayUnpickler(archive).load()
        states = np.atleast_2d(np.array(states, dtype=np.float64))
        if states.ndim != 2 or not states.size or not np.isfinite(states).all():
            raise ValueError("it is no table of finite numbers")
    except _DAMAGE as error:
        raise UserError(f"The start file {path} is damaged ({error}). Get it again, or remove it.") from None
    return states


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> np.ndarray:
    """Stands in for torch's own. NumPy refuses a view that reaches outside its storage."""
    if np.prod(shape, dtype=float) > len(storage):
        raise ValueError("a tensor is larger than its storage")
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage.data, offset * size, [stride * size for stride in strides])


_ALLOWED = {
    ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): str.encode,
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    **{("torch", name): dtype for name, dtype in _STORAGES.items()},
}


class _ArrayUnpickler(pickle.Unpickler):
    """It may build an array, from NumPy's form or from a torch tensor's, and nothing else."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._folder = archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(archive.read(f"{self._folder}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        """Return one of the few names that an array needs."""
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return _ALLOWED[module, name]

    def persistent_load(self, storage: Any) -> np.ndarray:
        """Return a tensor's numbers, which torch keeps in a member of their own."""
        _, dtype, key, *_ = storage
        return np.frombuffer(self._archive.read(f"{self._folder}/data/{key}"), dtype)
