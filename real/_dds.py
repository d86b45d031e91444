"""ROS 2 topics, spoken as DDS by cyclonedds, with rosbags for the bytes. No ROS is installed, and no thread is run."""

import functools
import os
from collections.abc import Callable
from typing import Any

from cyclonedds import builtin, core
from cyclonedds.core import Policy, Qos
from cyclonedds.domain import Domain, DomainParticipant
from cyclonedds.pub import DataWriter
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic

from vla_rl._support.errors import UserError
from vla_rl.real._dds_types import build, ros_type_name, wire_type
from vla_rl.real._node import Ask, Endpoint, Publish

# Without multicast, peers are looked for port by port. A domain has ports for 120 of them.
_LOOPBACK = """<General><Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces>
<AllowMulticast>false</AllowMulticast></General><Discovery><ParticipantIndex>auto</ParticipantIndex>
<MaxAutoParticipantIndex>119</MaxAutoParticipantIndex><Peers><Peer Address="127.0.0.1"/></Peers></Discovery>"""
_INTERFACE = '<General><Interfaces><NetworkInterface name="{}"/></Interfaces></General>'
# Without the first of these, no data flows from Fast DDS 3. The second is for raw frames.
_CONFIG = """<CycloneDDS><Domain Id="any">{}
<Compatibility><IgnoreTypeInformation>1.15</IgnoreTypeInformation></Compatibility>
<Internal><SocketReceiveBufferSize max="4MB"/></Internal></Domain></CycloneDDS>"""
_ANY = core.SampleState.Any | core.ViewState.Any | core.InstanceState.Any
_MAX_DEPTH = 128
_FOREVER = 2**62  # nanoseconds


class DdsNode:
    """A `PolledNode` with no ROS. Callbacks run inside `poll`, in the caller's thread. Any thread may publish."""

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
        self._publications = builtin.BuiltinDataReader(self._participant, builtin.BuiltinTopicDcpsPublication)
        self._subscriptions = builtin.BuiltinDataReader(self._participant, builtin.BuiltinTopicDcpsSubscription)

    def subscribe(self, topic: str, kind: str, callback: Callable[[Any], None], *, reliable: bool, depth: int) -> None:
        """Have `poll` call `callback` with each new message."""
        self._read(topic, kind, callback, _qos(reliable, depth))

    def subscribe_latched(self, topic: str, kind: str, callback: Callable[[Any], None]) -> None:
        """Have `poll` call `callback` with a topic's stored message, and then with each new one."""
        self._read(topic, kind, callback, Qos(Policy.Durability.TransientLocal, base=_qos(True, 4)))

    def service_client(self, name: str, kind: str, callback: Callable[[Any], None], request: dict[str, Any]) -> Ask:
        """Refuse: DDS vendors frame services differently."""
        raise UserError(f"Only guard.pyz can call {name}. Run that, and set guard=false.")

    def publisher(self, topic: str, kind: str, *, reliable: bool = True, depth: int = 1) -> Publish:
        """Return a function that publishes a message."""
        writer: DataWriter = DataWriter(self._participant, self._topic(topic, kind), _qos(reliable, depth))
        return lambda fields: writer.write(wire_type(kind)(build(kind, fields)))

    def poll(self, seconds: float = 0.0) -> None:
        """Hand over what has come, after waiting this long at most for anything to come."""
        if seconds > 0:
            self._waiting.wait(round(seconds * 1e9))
        for reader, callback in self._readers:
            for sample in reader.take(_MAX_DEPTH):
                if sample.sample_info.valid_data:
                    callback(sample.message)

    def endpoints(self) -> list[Endpoint]:
        """Return the publishers and subscriptions that have been discovered, and are still there."""
        self._discover(self._publications, publishes=True)
        self._discover(self._subscriptions, publishes=False)
        return list(self._endpoints.values())

    def count_publishers(self, topic: str) -> int:
        """Return how many publishers a topic has."""
        return sum(endpoint.publishes and endpoint.topic == topic for endpoint in self.endpoints())

    def _read(self, topic: str, kind: str, callback: Callable[[Any], None], qos: Qos) -> None:
        reader: DataReader = DataReader(self._participant, self._topic(topic, kind), qos)
        self._waiting.attach(core.ReadCondition(reader, _ANY))
        self._readers.append((reader, callback))

    def _discover(self, reader: Any, publishes: bool) -> None:
        for sample in reader.take(1024):
            info = sample.sample_info
            if info.instance_state != core.InstanceState.Alive:
                self._endpoints.pop(info.instance_handle, None)
            elif info.valid_data and sample.topic_name.startswith("rt/"):
                self._endpoints[info.instance_handle] = Endpoint(
                    topic=sample.topic_name.removeprefix("rt"),
                    kind=ros_type_name(sample.type_name),
                    publishes=publishes,
                    demands=None if publishes else _demands(sample.qos),
                )

    def _topic(self, topic: str, kind: str) -> Topic:
        return Topic(self._participant, f"rt{topic}", wire_type(kind))


@functools.cache
def _configure(domain: int, network: str) -> Domain | None:
    """Kept for the life of the process, which has one configuration for each domain."""
    if os.environ.get("CYCLONEDDS_URI"):
        return None
    return Domain(domain, _CONFIG.format(_LOOPBACK if network == "loopback" else _INTERFACE.format(network)))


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
