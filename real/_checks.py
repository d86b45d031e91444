"""What is checked before any motion: topics, QoS, rates, clocks, joints, frames and the guard. It only listens."""

import difflib
import functools
import time
from collections import defaultdict
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.real._dds import DdsNode, Endpoint
from vla_rl.real._guard import PROTOCOL
from vla_rl.real._images import message_type
from vla_rl.real._link import Link
from vla_rl.real._node import JOINT_STATE, JOY, POSE, TEXT, stamp
from vla_rl.real._profile import COMMAND_TYPES, Profile

_DISCOVERY_SECONDS, _LISTEN_SECONDS = 6.0, 1.0
_SLOWEST = 0.7  # of the policy's rate: fewer messages than that, and too many steps act on the same one


def check_arm(link: Link) -> dict[str, dict[str, float]]:
    """Each stream's rate and delay. The error names every fault of the first kind that is found."""
    profile, streams = link.profile, {link.profile.joint_states: JOINT_STATE}
    streams |= {profile.pose: POSE} if profile.pose else {}
    streams |= {camera.topic: message_type(camera.topic) for camera in link.cameras.values()}
    deadline = time.monotonic() + _DISCOVERY_SECONDS
    while (faults := _wiring(profile, streams, link.node.endpoints())) and time.monotonic() < deadline:
        time.sleep(0.05)
    _refuse(faults)
    delays, names, rates = _listen(profile, streams)
    link.node.poll()
    _refuse([fault for topic in streams if (fault := _timing(profile, topic, delays[topic], rates[topic]))])
    if missing := [name for name in link.arm.angles if name not in names]:
        found = ", ".join(sorted(names))
        _refuse([f"{profile.joint_states} has no joint {', '.join(missing)}. It has: {found}. Mend the profile."])
    if fault := link.arm.fault():
        _refuse([f"{fault}. Mend the profile, or move the arm by its own tools."])
    if (link.status.get("protocol"), link.status.get("profile")) != (PROTOCOL, profile.digest):
        _refuse(["The guard runs with another profile or release. Pack it again with `vla-rl guard`, and restart it."])
    try:
        link.frames()
    except UserError as error:
        _refuse([f"{error}. Name a colour camera's topic."])
    return {topic: {"rate_hz": rates[topic], "delay": float(np.median(delays[topic]))} for topic in streams}


def _refuse(faults: list[str]) -> None:
    if faults:
        raise UserError("\n  ".join(["The arm is not ready, and nothing was moved.", *faults]))


def _wiring(profile: Profile, streams: dict[str, str], endpoints: list[Endpoint]) -> list[str]:
    wanted = [(topic, kind, True) for topic, kind in streams.items()]
    wanted += [(profile.joy["topic"], JOY, True)] if profile.joy else []
    wanted += [(profile.command["topic"], COMMAND_TYPES[profile.command["type"]], False)]
    if profile.gripper and profile.gripper["topic"]:
        wanted.append((profile.gripper["topic"], profile.gripper["type"], False))
    others = sorted({endpoint.topic for endpoint in endpoints if endpoint.publishes})
    if not others:
        where = f"domain {profile.domain}, network {profile.network}"
        return [f"No ROS topic is published on {where}. Start the arm, or check those two keys of the profile."]
    faults = []
    for topic, kind, publishes in wanted:
        found = [endpoint for endpoint in endpoints if (endpoint.topic, endpoint.publishes) == (topic, publishes)]
        if not found:
            near = difflib.get_close_matches(topic, [name for name in others if name != topic], 1) * publishes
            hint = f"Did you mean {near[0]}?" if near else "Start its node, or mend the profile."
            faults.append(f"Nothing {'publishes' if publishes else 'subscribes to'} {topic}. {hint}")
        elif all(endpoint.kind != kind for endpoint in found):
            faults.append(f"{topic} carries {found[0].kind}, not {kind}. Mend the profile.")
        elif demands := next(filter(None, (endpoint.demands for endpoint in found)), None):
            faults.append(f"The QoS of {topic} does not match: its subscriber asks for {demands}. Relax the driver's.")
    publishers = [(endpoint.topic, endpoint.kind) for endpoint in endpoints if endpoint.publishes]
    if (profile.topic("status"), TEXT) not in publishers:
        faults.append(
            f"No guard runs in {profile.namespace}. Pack it with `vla-rl guard`, and run it beside the driver."
        )
    if [topic for topic, _ in publishers].count(profile.command["topic"]) > 1:
        faults.append(f"Another node than the guard publishes on {profile.command['topic']}. End it.")
    action = profile.gripper and profile.gripper["action"]
    if action and f"{action}/_action/status" not in others:
        faults.append(f"The gripper's action {action} has no server. Start its controller, or mend the profile.")
    return faults


def _listen(profile: Profile, streams: dict[str, str]) -> tuple[dict[str, list[float]], set[str], dict[str, float]]:
    """Each stream's delays, all joints' names, and each stream's rate. Its own node ends with this call."""
    node = DdsNode(profile.domain, profile.network)
    names: set[str] = set()
    delays: dict[str, list[float]] = defaultdict(list)

    def note(topic: str, message: Any) -> None:
        delays[topic].append(time.time() - stamp(message))
        names.update(getattr(message, "name", ()))

    for topic, kind in streams.items():
        node.subscribe(topic, kind, functools.partial(note, topic), reliable=False, depth=16)
    deadline = time.monotonic() + _DISCOVERY_SECONDS / 2
    while len(delays) < len(streams) and time.monotonic() < deadline:
        node.poll(0.05)
    delays.clear()
    started = time.monotonic()
    while (seconds := time.monotonic() - started) < _LISTEN_SECONDS:
        node.poll(0.05)
    return delays, names, {topic: len(delays[topic]) / seconds for topic in streams}


def _timing(profile: Profile, topic: str, delays: list[float], rate: float) -> str | None:
    if not delays:
        return f"{topic} has a publisher, but no message came. Check the driver; on a slow network, compress images."
    if abs(skew := min(delays)) > profile.timeouts["data"] / 2:
        side = "behind" if skew > 0 else "ahead of"
        return (
            f"The stamps of {topic} are {abs(skew):.2f} s {side} this clock. Synchronise the computers, as chrony does."
        )
    if rate < _SLOWEST * (wanted := profile.actions["rate_hz"]):
        return f"{topic} comes at {rate:.0f} Hz, and the policy acts at {wanted:g}. Raise its rate, or compress it."
    return None
