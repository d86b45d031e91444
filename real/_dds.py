"""ROS 2 topics, spoken as DDS by cyclonedds, with rosbags for the bytes. No ROS is installed, and no thread is run."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cyclonedds import builtin, core, idl
from cyclonedds.core import Policy, Qos
from cyclonedds.domain import Domain, DomainParticipant
from cyclonedds.pub import DataWriter
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_typestore

from vla_rl._support.errors import UserError
from vla_rl.real._node import Publish

_LOOPBACK = """<General><Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces>
<AllowMulticast>false</AllowMulticast></General><Discovery><ParticipantIndex>auto</ParticipantIndex>
<MaxAutoParticipantIndex>16</MaxAutoParticipantIndex><Peers><Peer Address="127.0.0.1"/></Peers></Discovery>"""
_INTERFACE = '<General><Interfaces><NetworkInterface name="{}"/></Interfaces></General>'
# Without the first of these, no data flows from Fast DDS 3. The second is for raw frames.
_CONFIG = """<CycloneDDS><Domain Id="any">{}
<Compatibility><IgnoreTypeInformation>1.15</IgnoreTypeInformation></Compatibility>
<Internal><SocketReceiveBufferSize max="4MB"/></Internal></Domain></CycloneDDS>"""
_ANY = core.SampleState.Any | core.ViewState.Any | core.InstanceState.Any
_FOREVER = 2**62  # nanoseconds


@dataclass(frozen=True)
class Endpoint:
    """Another node's publisher or subscription."""

    topic: str
    kind: str
    publishes: bool
    demands: str | None  # what a subscription's QoS asks that a plain reliable publisher does not offer


class DdsNode:
    """Callbacks run inside `poll`, in the caller's thread. Publishers may be called from any."""

    def __init__(self, domain: int, network: str) -> None:
        try:
            _configure(domain, network)
            self._participant = DomainParticipant(domain)
        except core.DDSException:
            cause = f"Cannot open ROS domain {domain} on the network {network}"
            raise UserError(f"{cause}. Check the profile's network against `ip link`, and CYCLONEDDS_URI.") from None
        self._waiting = core.WaitSet(self._participant)
        self._readers: list[tuple[DataReader, Callable[[Any], None]]] = []
        self._endpoints: dict[int, Endpoint] = {}
        kinds = {True: builtin.BuiltinTopicDcpsPublication, False: builtin.BuiltinTopicDcpsSubscription}
        self._discovery = {side: builtin.BuiltinDataReader(self._participant, kind) for side, kind in kinds.items()}

    def subscribe(self, topic: str, kind: str, callback: Callable[[Any], None], *, reliable: bool, depth: int) -> None:
        reader: DataReader = DataReader(self._participant, self._topic(topic, kind), _qos(reliable, depth))
        self._waiting.attach(core.ReadCondition(reader, _ANY))
        self._readers.append((reader, callback))

    def publisher(self, topic: str, kind: str, *, reliable: bool = True, depth: int = 1) -> Publish:
        writer: DataWriter = DataWriter(self._participant, self._topic(topic, kind), _qos(reliable, depth))
        return lambda fields: writer.write(_wire_type(kind)(build(kind, fields)))

    def poll(self, seconds: float = 0.0) -> None:
        """Hand over what has come, after waiting this long at most for anything to come."""
        if seconds > 0:
            self._waiting.wait(round(seconds * 1e9))
        for reader, callback in self._readers:
            for sample in reader.take(16):
                if sample.sample_info.valid_data:
                    callback(sample.message)

    def endpoints(self) -> list[Endpoint]:
        for publishes, reader in self._discovery.items():
            for sample in reader.take(1024):
                info = sample.sample_info
                if info.instance_state != core.InstanceState.Alive:
                    self._endpoints.pop(info.instance_handle, None)
                elif info.valid_data and sample.topic_name.startswith("rt/"):
                    kind = sample.type_name.replace("::dds_::", "/").replace("::", "/").removesuffix("_")
                    demands = None if publishes else _demands(sample.qos)
                    self._endpoints[info.instance_handle] = Endpoint(sample.topic_name[2:], kind, publishes, demands)
        return list(self._endpoints.values())

    def count_publishers(self, topic: str) -> int:
        return sum(endpoint.publishes and endpoint.topic == topic for endpoint in self.endpoints())

    def _topic(self, topic: str, kind: str) -> Topic:
        return Topic(self._participant, f"rt{topic}", _wire_type(kind))


def build(kind: str, fields: dict[str, Any]) -> Any:
    values = {}
    for name, (node, detail) in _store().fielddefs[kind][1]:
        given = fields.get(name)
        if node == Nodetype.NAME:
            values[name] = build(detail, given or {})
        elif node == Nodetype.BASE:
            values[name] = ("" if detail[0] == "string" else 0) if given is None else given
        elif detail[0][0] == Nodetype.NAME:
            values[name] = [build(detail[0][1], item) for item in given or ()]
        else:
            item = detail[0][1][0]
            values[name] = list(given or ()) if item == "string" else np.asarray(() if given is None else given, item)
    return _store().types[kind](**values)


@functools.cache
def _configure(domain: int, network: str) -> Domain | None:
    """Kept for the life of the process, which has one configuration for each domain."""
    if os.environ.get("CYCLONEDDS_URI"):
        return None
    return Domain(domain, _CONFIG.format(_LOOPBACK if network == "loopback" else _INTERFACE.format(network)))


@functools.cache
def _store() -> Any:
    return get_typestore(Stores.ROS2_JAZZY)


@functools.cache
def _wire_type(kind: str) -> Any:
    """The type as DDS knows it. Its own serialiser loops over every byte of an image, so rosbags' takes its place."""
    if kind not in _store().fielddefs:
        raise UserError(f"{kind} is not one of ROS's standard messages.")
    fields = {name: _idl(description) for name, description in _store().fielddefs[kind][1]}
    package, _, name = kind.split("/")
    wire: Any = idl.make_idl_struct(f"{name}_", f"{package}::msg::dds_::{name}_", fields, dataclassify=False)
    wire.__init__ = lambda self, message: setattr(self, "message", message)
    wire.serialize = lambda self, **options: bytes(_store().serialize_cdr(self.message, kind))
    wire.deserialize = classmethod(lambda cls, data, **options: cls(_store().deserialize_cdr(data, kind)))
    wire.deserialize_key = classmethod(lambda cls, data, **options: None)
    return wire


def _idl(description: tuple) -> Any:
    node, detail = description
    if node == Nodetype.NAME:
        return _wire_type(detail)
    if node == Nodetype.BASE:
        return {"string": str, "bool": bool}.get(detail[0]) or getattr(idl.types, detail[0])
    types: Any = idl.types
    return types.array[_idl(detail[0]), detail[1]] if node == Nodetype.ARRAY else types.sequence[_idl(detail[0])]


def _qos(reliable: bool, depth: int) -> Qos:
    reliability: Any = Policy.Reliability.Reliable(0) if reliable else Policy.Reliability.BestEffort
    representation = Policy.DataRepresentation(use_cdrv0_representation=True, use_xcdrv2_representation=False)
    return Qos(reliability, Policy.Durability.Volatile, Policy.History.KeepLast(depth), representation)


def _demands(qos: Any) -> str | None:
    if qos[Policy.Durability] not in (None, Policy.Durability.Volatile):
        return "transient-local durability, which would replay old commands"
    if getattr(qos[Policy.Deadline], "deadline", _FOREVER) < _FOREVER:
        return "a deadline"
    liveliness = qos[Policy.Liveliness]
    if liveliness and (liveliness.lease_duration < _FOREVER or not isinstance(liveliness, Policy.Liveliness.Automatic)):
        return "a liveliness lease"
    return None
