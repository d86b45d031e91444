"""TFRecord files, and the `tf.train.Example` in each of their records.

A record is its length (8 bytes), a checksum of that (4), its bytes, and a checksum of those (4).
"""

import functools
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from vla_rl._support.errors import Unusable
from vla_rl.data._recording import FileVersion, check_downloaded

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_MAX_RECORD_BYTES = 2 << 30  # of any protocol buffer
_EXAMPLE_SCHEMA = """
name: "example.proto"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "Bytes" }
  field { name: "float_list" number: 2 type_name: "Floats" }
  field { name: "int64_list" number: 3 type_name: "Integers" }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""

Example = Mapping[str, Any]  # for each key, a message with `bytes_list`, `float_list` and `int64_list`


class Record(NamedTuple):
    """Where a record's bytes are."""

    path: Path
    start: int
    size: int


def find_records(path: Path) -> Iterator[Record]:
    """Yield a file's records, from their headers alone. `Unusable` is raised where the rest cannot be found."""
    check_downloaded(path)
    end = path.stat().st_size
    position = 0
    with path.open("rb", buffering=0) as file:
        while position < end:
            file.seek(position)
            header = file.read(_HEADER.size).ljust(_HEADER.size)
            size, checksum = _HEADER.unpack(header)
            if checksum != _checksum(header[:8]) or size > _MAX_RECORD_BYTES:
                raise Unusable(f"{path.name} is damaged from byte {position} on. Copy it again.")
            start = position + _HEADER.size
            position = start + size + _CHECKSUM.size
            if position > end:
                raise Unusable(f"{path.name} ends in the middle of an episode. Copy it again.")
            yield Record(path, start, size)


def read_example(record: Record) -> Example:
    """Return what a record holds. The last two are remembered, since each camera and column is asked for in turn."""
    return _read_example(FileVersion.of(record.path), record.start, record.size)


@functools.lru_cache(2)
def _read_example(file: FileVersion, start: int, size: int) -> Example:
    with file.path.open("rb") as stream:
        stream.seek(start)
        data = stream.read(size)
        checksum = stream.read(_CHECKSUM.size)
    if checksum != _CHECKSUM.pack(_checksum(data)):
        raise Unusable(f"The episode at byte {start} of {file.path.name} does not match its checksum. Copy it again.")
    try:
        example = _example_class().FromString(data)
    except DecodeError:
        raise Unusable(f"The record at byte {start} of {file.path.name} is not an episode of RLDS.") from None
    return {entry.key: entry.value for entry in example.features.feature}


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as the format asks."""
    crc = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _example_class() -> Any:
    """In a pool of its own, so that it cannot clash with TensorFlow's in a program that has both."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
