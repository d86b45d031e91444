"""What features.json says of an episode's values, and how each kind is stored."""

import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl._support.files import read_json
from vla_rl.data._decode import read_still
from vla_rl.data._rlds.records import Example

STEPS = "steps/"
_NUMBER_TYPES = (
    "bool",
    "float16",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
)
_MAX_VALUES = 4096 * 4096 * 3  # in one step's tensor


@dataclass(frozen=True)
class Feature:
    """A value that each step has, if its key starts with `STEPS`, or else that the episode has once."""

    key: str  # such as steps/observation/state
    dtype: str  # NumPy's name, or "string"
    shape: tuple[int, ...]
    encoding: str  # "none": a flat list; "bytes" or "zlib": an array's memory; "image": a PNG or JPEG

    @property
    def is_picture(self) -> bool:
        """Whether it is a colour image."""
        return self.dtype == "uint8" and len(self.shape) == 3 and self.shape[2] == 3 and "depth" not in self.key

    @property
    def is_numbers(self) -> bool:
        """Whether it is a number, a vector or a matrix."""
        return self.dtype != "string" and self.encoding != "image" and len(self.shape) < 3

    def count(self, example: Example) -> int:
        """Return how many rows the episode has of it."""
        values = len(self._stored(example))
        return values // prod(self.shape) if self.encoding == "none" else values

    def texts(self, example: Example) -> list[bytes]:
        """Return the text of each row. Language Table stores it as character codes."""
        if self.dtype == "string":
            return self._stored(example)[:: prod(self.shape)]
        rows = self.numbers(example).reshape(-1, prod(self.shape))
        return ["".join(map(chr, row[row > 0].tolist())).encode() for row in rows]

    def numbers(self, example: Example) -> np.ndarray:
        """Return [rows, *shape]."""
        stored = self._stored(example)
        if self.encoding == "none":
            return np.array(stored).astype(self.dtype).reshape(-1, *self.shape)
        return np.stack([self._array(data) for data in stored])

    def picture(self, example: Example, row: int) -> np.ndarray:
        """Return uint8 [h, w, 3]."""
        stored = self._stored(example)
        if self.encoding == "image":
            return read_still(io.BytesIO(stored[row]))
        if self.encoding == "none":
            size = prod(self.shape)
            return np.array(stored[row * size : (row + 1) * size], np.uint8).reshape(self.shape)
        return self._array(stored[row])

    def _stored(self, example: Example) -> Any:
        if self.key not in example:
            raise Unusable(f"An episode has no {self.key}, though features.json lists it.")
        lists = example[self.key]
        if self.encoding != "none" or self.dtype == "string":
            return lists.bytes_list.value
        return lists.float_list.value if self.dtype.startswith("float") else lists.int64_list.value

    def _array(self, data: bytes) -> np.ndarray:
        if self.encoding == "zlib":
            data = zlib.decompressobj().decompress(data, prod(self.shape) * np.dtype(self.dtype).itemsize)
        return np.frombuffer(data, self.dtype).reshape(self.shape)


def read_features(path: Path) -> list[Feature]:
    """Return the features of a known kind and shape. The others, such as audio and nested lists, are left out."""
    remedy = "Copy it again, or save the data set with a recent TensorFlow Datasets."
    try:
        features = list(_flatten("", read_json(path, remedy)))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} cannot be understood ({type(error).__name__}: {error}). {remedy}") from None
    if not any(feature.key.startswith(STEPS) for feature in features):
        raise UserError(f"{path} lists no steps, so this is not RLDS. Give a data set of episodes.")
    return features


def _flatten(key: str, node: dict[str, Any]) -> Iterator[Feature]:
    if "featuresDict" in node:
        for name, child in sorted(node["featuresDict"].get("features", {}).items()):
            yield from _flatten(f"{key}/{name}" if key else name, child)
    elif "sequence" in node and key == "steps" and "featuresDict" in node["sequence"]["feature"]:
        yield from _flatten(key, node["sequence"]["feature"])
    elif "text" in node:
        yield Feature(key, "string", (), "none")
    elif "classLabel" in node:
        yield Feature(key, "int64", (), "none")
    elif "image" in node:
        yield Feature(key, node["image"]["dtype"], _shape(node["image"]), "image")
    elif "tensor" in node:
        tensor = node["tensor"]
        shape = _shape(tensor)
        has_fixed_shape = min(shape, default=1) > 0 and prod(shape) <= _MAX_VALUES
        if has_fixed_shape and tensor["dtype"] in (*_NUMBER_TYPES, "string"):
            yield Feature(key, tensor["dtype"], shape, tensor.get("encoding", "none").lower())


def _shape(node: dict[str, Any]) -> tuple[int, ...]:
    return tuple(int(size) for size in node.get("shape", {}).get("dimensions", ()))
