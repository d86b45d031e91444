"""ROS's standard messages as DDS types. rosbags knows their fields, and makes their bytes."""

import functools
from typing import Any

import numpy as np
from cyclonedds import idl
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_typestore

from vla_rl._support.errors import UserError


def build(kind: str, fields: dict[str, Any]) -> Any:
    """Return a message of this type. Fields that are left out are zero or empty."""
    values = {name: _build_field(description, fields.get(name)) for name, description in _fields(kind)}
    return _store().types[kind](**values)


@functools.cache
def wire_type(kind: str) -> Any:
    """Return the type as DDS knows it. An instance wraps a message, as its `message`.

    DDS's own serialiser loops over every byte of an image, so rosbags' takes its place.
    """
    if kind not in _store().fielddefs:
        raise UserError(f"{kind} is not one of ROS's standard messages.")
    fields = {name: _idl_type(description) for name, description in _fields(kind)}
    package, _, name = kind.split("/")
    wire: Any = idl.make_idl_struct(f"{name}_", f"{package}::msg::dds_::{name}_", fields, dataclassify=False)
    wire.__init__ = lambda self, message: setattr(self, "message", message)
    wire.serialize = lambda self, **options: bytes(_store().serialize_cdr(self.message, kind))
    wire.deserialize = classmethod(lambda cls, data, **options: cls(_store().deserialize_cdr(data, kind)))
    wire.deserialize_key = classmethod(lambda cls, data, **options: None)
    return wire


def ros_type_name(dds_name: str) -> str:
    """Return pkg/msg/Name, for pkg::msg::dds_::Name_."""
    return dds_name.replace("::dds_::", "/").replace("::", "/").removesuffix("_")


@functools.cache
def _store() -> Any:
    return get_typestore(Stores.ROS2_JAZZY)


def _fields(kind: str) -> list[tuple[str, tuple]]:
    """Each field's name and description, which is (NAME, type), (BASE, (type, bound)) or (a list, (item, length))."""
    _constants, fields = _store().fielddefs[kind]
    return fields


def _build_field(description: tuple, given: Any) -> Any:
    shape, detail = description
    if shape == Nodetype.NAME:
        return build(detail, given or {})
    if shape == Nodetype.BASE:
        base, _bound = detail
        zero = "" if base == "string" else 0
        return zero if given is None else given
    (item_shape, item_detail), _length = detail
    items = () if given is None else given
    if item_shape == Nodetype.NAME:
        return [build(item_detail, item) for item in items]
    base, _bound = item_detail
    return list(items) if base == "string" else np.asarray(items, base)


def _idl_type(description: tuple) -> Any:
    types: Any = idl.types
    shape, detail = description
    if shape == Nodetype.NAME:
        return wire_type(detail)
    if shape == Nodetype.BASE:
        base, _bound = detail
        return {"string": str, "bool": bool}.get(base) or getattr(types, base)
    item, length = detail
    if shape == Nodetype.ARRAY:
        return types.array[_idl_type(item), length]
    return types.sequence[_idl_type(item)]
