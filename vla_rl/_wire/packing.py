"""msgpack with NumPy arrays, as openpi writes it. Unlike a pickle, it can hold nothing but data.

msgpack is imported at the first use, so that a job of one rank, which packs nothing, runs without it.
"""

import re
from typing import Any

import numpy as np

_SCALARS = {"b": bool, "i": int, "u": int, "f": float, "S": bytes, "U": str}  # by the dtype's kind
_DTYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|[SU][0-9]{1,9})")  # NumPy would parse a whole language of records


def pack(value: Any) -> bytes:
    """Return the bytes of plain data, which may hold NumPy arrays and scalars."""
    import msgpack

    return msgpack.packb(value, default=_from_numpy)


def unpack(data: bytes, max_items: int | None = None) -> Any:
    """Return what was packed, with its arrays as read-only views. Anything malformed raises ValueError.

    Give `max_items`, the most entries in all lists and maps together, for a stranger's data: each byte of it could
    otherwise become an object.
    """
    import msgpack

    limit = len(data) if max_items is None else max_items
    items = 0

    def counted(entries: Any) -> Any:
        nonlocal items
        items += len(entries)
        if items > limit:
            raise ValueError(f"more than {limit} entries")
        return entries

    try:
        return msgpack.unpackb(
            data,
            object_hook=lambda entry: _to_numpy(counted(entry)),
            list_hook=counted,
            max_array_len=limit,
            max_map_len=limit,
            strict_map_key=False,
        )
    except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError, msgpack.UnpackException) as error:
        raise ValueError(str(error) or type(error).__name__) from None


def _from_numpy(value: Any) -> dict[bytes, Any]:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in _SCALARS:
        raise TypeError(f"Cannot send {getattr(value, 'dtype', type(value))}.")
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _to_numpy(entry: dict) -> Any:
    if b"__ndarray__" in entry:
        return _to_array(_to_dtype(entry[b"dtype"]), entry[b"data"], entry[b"shape"])
    if b"__npgeneric__" in entry:
        return _to_scalar(_to_dtype(entry[b"dtype"]), entry[b"data"])
    return entry


def _to_dtype(name: Any) -> np.dtype:
    if not (isinstance(name, str) and _DTYPE.fullmatch(name)):
        raise ValueError("a dtype that is not for truth values, numbers or text")
    return np.dtype(name)


def _to_array(dtype: np.dtype, data: Any, shape: Any) -> np.ndarray:
    has_shape = isinstance(shape, list) and all(type(side) is int and side >= 0 for side in shape)
    if not (isinstance(data, bytes) and has_shape):
        raise ValueError("an array without bytes or without a shape")
    return np.frombuffer(data, dtype).reshape(shape)


def _to_scalar(dtype: np.dtype, data: Any) -> np.generic:
    if not isinstance(data, _SCALARS[dtype.kind]):  # np.bytes_(n) would allocate n bytes
        raise ValueError(f"a scalar that is no {dtype}")
    with np.errstate(over="raise"):
        return dtype.type(data)
