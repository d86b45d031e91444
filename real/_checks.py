"""What is checked before any motion: topics, QoS, rates, clocks, joints, frames and the guard. It only listens."""

import difflib
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.real._clock import CLOCK, CLOCK_TOPIC, Clock
from vla_rl.real._images import message_type
from vla_rl.real._link import Link
from vla_rl.real._node import JOINT_STATE, JOY, POSE, TEXT, Endpoint, PolledNode, read_stamp
from vla_rl.real._profile import COMMAND_TYPES, Profile

_DISCOVERY_SECONDS = 6.0
_LISTEN_SECONDS = 1.0
_SLOWEST = 0.7  # of the policy's rate: fewer messages than that, and too many steps act on the same one
_PACES = (0.7, 1.3)  # of a simulator's clock; actions and speed limits keep to this computer's


class _Stream:
    """What was heard on one of the arm's topics."""

    def __init__(self, topic: str, kind: str) -> None:
        self.topic = topic
        self.kind = kind
        self.delays: list[float] = []  # seconds from each message's stamp to its arrival
        self.joints: set[str] = set()
        self.rate_hz = 0.0

    def receive(self, clock: Clock, message: Any) -> None:
        """Note one message."""
        self.delays.append(clock.seconds() - read_stamp(message))
        if self.kind == JOINT_STATE:
            self.joints.update(message.name)


def check_arm(link: Link, open_node: Callable[[], PolledNode]) -> dict[str, dict[str, float]]:
    """Return each stream's rate and delay, or raise a `UserError` with every fault of the first kind that is found."""
    profile = link.profile
    joint_stream = _Stream(profile.joint_states, JOINT_STATE)
    streams = [joint_stream]
    if profile.pose:
        streams.append(_Stream(profile.pose, POSE))
    streams += [_Stream(camera.topic, message_type(camera.topic)) for camera in link.cameras.values()]

    _await_wiring(link, streams)
    pace = _listen(open_node(), profile, streams)
    link.node.poll()
    _refuse(_pace_fault(pace) if profile.use_sim_time else None)
    _refuse(*[_timing_fault(profile, stream) for stream in streams])
    _refuse(_joints_fault(link, joint_stream.joints))
    _refuse(_state_fault(link))
    _refuse(_tool_fault(link))
    _refuse(_guard_fault(link))
    _refuse(_frames_fault(link))
    return {stream.topic: {"rate_hz": stream.rate_hz, "delay": float(np.median(stream.delays))} for stream in streams}


def _refuse(*faults: str | None) -> None:
    found = [fault for fault in faults if fault]
    if found:
        raise UserError("\n  ".join(["The arm is not ready, and nothing was moved.", *found]))


def _await_wiring(link: Link, streams: list[_Stream]) -> None:
    deadline = time.monotonic() + _DISCOVERY_SECONDS
    while True:
        faults = _wiring_faults(link.profile, streams, link.node.endpoints())
        if not any(faults) or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    _refuse(*faults)


def _wiring_faults(profile: Profile, streams: list[_Stream], endpoints: list[Endpoint]) -> list[str | None]:
    publishers = [endpoint for endpoint in endpoints if endpoint.publishes]
    subscribers = [endpoint for endpoint in endpoints if not endpoint.publishes]
    published = [endpoint.topic for endpoint in publishers]
    if not publishers:
        where = f"domain {profile.domain}, network {profile.network}"
        return [f"No ROS topic is published on {where}. Start the arm, or check those two keys of the profile."]

    faults = [_publisher_fault(stream.topic, stream.kind, publishers) for stream in streams]
    if profile.command.feedback and profile.command.feedback != profile.pose:
        faults.append(_publisher_fault(profile.command.feedback, POSE, publishers))
    if profile.use_sim_time:
        faults.append(_publisher_fault(CLOCK_TOPIC, CLOCK, publishers))
    if profile.joy:
        faults.append(_publisher_fault(profile.joy.topic, JOY, publishers))
    faults.append(_subscriber_fault(profile.command.topic, COMMAND_TYPES[profile.command.type], subscribers))
    gripper = profile.gripper
    if gripper and gripper.topic:
        faults.append(_subscriber_fault(gripper.topic, gripper.type, subscribers))
    if _publisher_fault(profile.topic("status"), TEXT, publishers):
        remedy = "Pack it with `vla-rl guard`, and run it beside the driver."
        faults.append(f"No guard runs in {profile.namespace}. {remedy}")
    if published.count(profile.command.topic) > 1:
        faults.append(f"Another node than the guard publishes on {profile.command.topic}. End it.")
    if gripper and gripper.action and f"{gripper.action}/_action/status" not in published:
        remedy = "Start its controller, or mend the profile."
        faults.append(f"The gripper's action {gripper.action} has no server. {remedy}")
    return faults


def _publisher_fault(topic: str, kind: str, publishers: list[Endpoint]) -> str | None:
    found = [endpoint for endpoint in publishers if endpoint.topic == topic]
    if found:
        return _type_fault(topic, kind, found)
    nearest = difflib.get_close_matches(topic, sorted({endpoint.topic for endpoint in publishers}), 1)
    hint = f"Did you mean {nearest[0]}?" if nearest else "Start its node, or mend the profile."
    return f"Nothing publishes {topic}. {hint}"


def _subscriber_fault(topic: str, kind: str, subscribers: list[Endpoint]) -> str | None:
    found = [endpoint for endpoint in subscribers if endpoint.topic == topic]
    if not found:
        return f"Nothing subscribes to {topic}. Start its node, or mend the profile."
    fault = _type_fault(topic, kind, found)
    demands = [endpoint.demands for endpoint in found if endpoint.demands]
    if demands and not fault:
        return f"The QoS of {topic} does not match: its subscriber asks for {demands[0]}. Relax the driver's."
    return fault


def _type_fault(topic: str, kind: str, found: list[Endpoint]) -> str | None:
    if any(endpoint.kind == kind for endpoint in found):
        return None
    return f"{topic} carries {found[0].kind}, not {kind}. Mend the profile."


def _listen(node: PolledNode, profile: Profile, streams: list[_Stream]) -> float:
    """Measure the streams through a node of their own, which ends with this call. Return the pace of their clock."""
    clock = Clock(node, profile)
    for stream in streams:
        node.subscribe(stream.topic, stream.kind, functools.partial(stream.receive, clock), reliable=False, depth=16)
    deadline = time.monotonic() + _DISCOVERY_SECONDS / 2
    while (clock.fault() or not all(stream.delays for stream in streams)) and time.monotonic() < deadline:
        node.poll(0.05)
    for stream in streams:
        stream.delays.clear()
    started = time.monotonic()
    started_by_clock = clock.seconds()
    while time.monotonic() - started < _LISTEN_SECONDS:
        node.poll(0.05)
    seconds = time.monotonic() - started
    for stream in streams:
        stream.rate_hz = len(stream.delays) / seconds
    return (clock.seconds() - started_by_clock) / seconds


def _pace_fault(pace: float) -> str | None:
    slowest, fastest = _PACES
    if slowest <= pace <= fastest:
        return None
    return f"{CLOCK_TOPIC} runs at {pace:.2f} times real time. Run the simulator at {slowest} to {fastest}."


def _timing_fault(profile: Profile, stream: _Stream) -> str | None:
    topic = stream.topic
    if not stream.delays:
        return f"{topic} has a publisher, but no message came. Check the driver; on a slow network, compress images."
    skew = min(stream.delays)
    if abs(skew) > profile.timeouts.data / 2:
        side = "behind" if skew > 0 else "ahead of"
        remedy = "Synchronise the computers, as chrony does. For a simulator, the profile's use_sim_time must match."
        return f"The stamps of {topic} are {abs(skew):.2f} s {side} this clock. {remedy}"
    wanted = profile.actions.rate_hz
    if stream.rate_hz < _SLOWEST * wanted:
        remedy = "Raise its rate, or compress it."
        return f"{topic} comes at {stream.rate_hz:.0f} Hz, and the policy acts at {wanted:g}. {remedy}"
    return None


def _joints_fault(link: Link, heard: set[str]) -> str | None:
    missing = [name for name in link.arm.angles if name not in heard]
    if not missing:
        return None
    topic = link.profile.joint_states
    return f"{topic} has no joint {', '.join(missing)}. It has: {', '.join(sorted(heard))}. Mend the profile."


def _state_fault(link: Link) -> str | None:
    fault = link.arm.fault()
    return f"{fault}. Mend the profile, or move the arm by its own tools." if fault else None


def _tool_fault(link: Link) -> str | None:
    fault = link.arm.tool_fault()
    return f"{fault}. Set the profile's pose to the controller's own." if fault else None


def _guard_fault(link: Link) -> str | None:
    if link.status is None or link.status.profile != link.profile.digest:
        return "The guard runs with another profile or release. Pack it again with `vla-rl guard`, and restart it."
    if link.status.interlock:
        return f"{link.status.interlock}. Start the arm and activate its controller, or mend the profile."
    return None


def _frames_fault(link: Link) -> str | None:
    try:
        link.frames()
    except UserError as error:
        return f"{error}. Name a colour camera's topic."
    return None
