"""Each fault strikes a moving arm. The guard and the mock driver are real rclpy processes.

With VLA_RL_TEST_ARM=compliant, every arm has dynamics and carries a load. test_dynamics.py always runs both.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from vla_rl._support.framing import Framing
from vla_rl.cli import main
from vla_rl.data import read_episodes
from vla_rl.real._link import Link, open_node
from vla_rl.real._node import header
from vla_rl.real._profile_checks import make_profile

WATCHDOG, DATA, POLICY = 0.25, 0.5, 1.0  # the default time-outs
CHUNK = 0.4  # seconds of actions that were sound when they were made
SCHEDULING = 0.3  # allowed to a busy machine; test_guard.py has the exact times
LOADED = {"physics": {"payload": 0.3}}
COMPLIANT = os.environ.get("VLA_RL_TEST_ARM") == "compliant"
SETTLING = 0.5 if COMPLIANT else 0  # seconds for which a spring swings


@pytest.fixture
def moving(new_rig):
    """A rig in its second episode, and the policy's process."""

    def make(command="twist", **settings):  # a twist is the worst case: left alone, it never ends
        rig = new_rig(command, **(LOADED if COMPLIANT else {}) | settings)
        policy = rig.deploy()
        rig.begin()
        rig.moves(0.005)
        rig.press("success")
        rig.begin(2)
        rig.moves()
        return rig, policy

    return make


def assert_holds(rig, struck, seconds, reason):
    rig.wait(lambda: not rig.armed, 10)
    assert reason in rig.last("status")["reason"]
    time.sleep(0.3)
    rig.press("start")  # which must do nothing now
    times, places = zip(*rig.logged("position", struck), strict=True)
    moved = np.flatnonzero(np.abs(np.diff(places, axis=0)).max(1) > 1e-4)
    took = times[moved[-1] + 1] - struck if len(moved) else 0
    print(f"Still after {took:.2f} s: {reason}")
    assert took < seconds + SCHEDULING + SETTLING
    assert not rig.armed


def assert_goes_on_once_armed(rig, policy, stopped):
    """Arming alone moves nothing, so no old command was kept. Then a new episode runs, and all three were recorded."""
    quiet = time.time()
    rig.wait(lambda: rig.armed or rig.press("arm"))
    time.sleep(0.3)
    assert not rig.logged("command", quiet)
    rig.begin(3)
    rig.moves(0.005)
    policy.send_signal(signal.SIGINT)
    policy.wait(60)
    takes = json.loads((rig.out / "result.json").read_text())["takes"]
    assert re.search(stopped, takes[1]["stopped"])
    assert_recorded(rig, [True, False, False])


def assert_recorded(rig, outcomes):
    episodes = read_episodes(rig.out)
    assert [episode.success for episode in episodes] == outcomes
    assert all(
        np.isfinite(episode.column("action")).all() and episode.frames("wrist", [0]).any() for episode in episodes
    )


@contextmanager
def cut_off(process):
    """Drop every packet to and from its ports. The network is the tests' own."""
    ports = {socket.laddr.port for socket in psutil.Process(process.pid).net_connections("udp")}
    rules = [f"pref 10 ipproto udp {side} {port} blackhole" for port in ports for side in ("sport", "dport")]

    def ip(*lines):
        subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)

    ip("rule add pref 100 lookup local", "rule del pref 0", *(f"rule add {rule}" for rule in rules))
    yield time.time()
    ip(*(f"rule del {rule}" for rule in rules), "rule add pref 0 lookup local", "rule del pref 100")


@pytest.mark.parametrize("command", ["twist", "pose", "trajectory"])
def test_the_policys_process_is_killed(moving, command):
    rig, policy = moving(command)
    policy.kill()
    assert_holds(rig, time.time(), WATCHDOG, "commands stopped coming")
    assert_recorded(rig, [True])


def test_the_link_is_cut_and_restored(moving):
    rig, policy = moving()
    with cut_off(policy) as struck:
        rig.wait(lambda: not rig.armed, 10)
        time.sleep(1)
    assert_holds(rig, struck, WATCHDOG, "commands stopped coming")
    assert_goes_on_once_armed(rig, policy, "silent|stale")  # the guard and the joints time out together


@pytest.mark.parametrize(("camera", "reason"), [("silent", "camera is stale"), ("frozen", "shows the same frame")])
def test_a_camera_freezes(moving, camera, reason):
    rig, policy = moving()
    assert_holds(rig, rig.tell(camera=camera), DATA, reason)
    rig.tell(camera="live")
    assert_goes_on_once_armed(rig, policy, reason)


def test_inference_stalls_for_two_seconds(moving):
    rig, policy = moving()
    struck = rig.tell(policy, stall=2)
    assert_holds(rig, struck, CHUNK, f"took over {POLICY:g} s")
    time.sleep(max(struck + CHUNK + 2.2 - time.time(), 0))  # the late chunk has come by now
    assert not rig.logged("command", struck + CHUNK + SCHEDULING + WATCHDOG)
    assert_goes_on_once_armed(rig, policy, "took over")


def test_the_policy_gives_nan(moving):
    rig, policy = moving()
    assert_holds(rig, rig.tell(policy, action=float("nan")), CHUNK, "NaN")
    assert np.isfinite([value for _, value in rig.logged("command")]).all()
    rig.tell(policy, action=1)
    assert_goes_on_once_armed(rig, policy, "NaN")


@pytest.mark.parametrize("command", ["twist", "pose"])
def test_targets_leave_the_workspace(moving, command):
    rig, policy = moving(command, edit=lambda values: values["limits"]["workspace"].update(x=[0, 0.42]))
    overshoot = 0.005 if command == "twist" else 1e-9
    if COMPLIANT:
        overshoot = 0.01  # a step, beyond which the guard would stop it
    rig.tell(policy, action=1e6)
    rig.wait(lambda: rig.x > 0.419)
    time.sleep(0.5 + SETTLING)
    assert max(place[0] for _, place in rig.logged("position")) < 0.42 + overshoot
    assert rig.armed
    rig.press("failure")
    rig.begin(3)
    sent = read_episodes(rig.out)[1].column("action")[:, 0]
    assert (sent.max(), sent[-1]) == (pytest.approx(1, abs=1e-3), pytest.approx(0, abs=0.2))


def test_a_second_node_commands_the_driver(moving):
    rig, _ = moving()
    assert_holds(rig, rig.tell(rival=True), WATCHDOG, "another node publishes")
    rig.press("arm")
    assert not rig.armed
    assert_recorded(rig, [True, False])


def test_a_second_process_commands_the_guard(moving):
    from vla_rl.real._dds import DdsNode

    rig, policy = moving()
    publish = DdsNode(77, "loopback").publisher(f"{rig.prefix}/guard/command", "std_msgs/msg/String")
    while rig.armed:
        command = {"commander": "rival", "time": rig.last("status")["time"], "target": [0, 0, 0, 1, 0, 0, 0]}
        publish({"data": json.dumps(command | {"closed": None})})
        struck = time.time()
        time.sleep(0.05)
    assert_holds(rig, struck, WATCHDOG, "a second commander")
    assert min(speed[0] for _, speed in rig.logged("command")) > -0.1  # the rival would have gone back at 0.2
    assert_goes_on_once_armed(rig, policy, "a second commander")


def test_interlocks_on_a_service_and_a_latched_topic(new_rig, capsys):
    def add_interlocks(values):
        prefix = values["namespace"].removesuffix("/guard")
        controller = {"service": f"{prefix}/controller_state", "type": "std_srvs/srv/Trigger", "field": "message"}
        program = {"topic": f"{prefix}/running", "type": "std_msgs/msg/Bool", "field": "data", "latched": True}
        values["interlocks"] = {
            "controller": controller | {"allowed": ["active"]},
            "program": program | {"allowed": [True]},
        }

    rig = new_rig("pose", edit=add_interlocks, controller="inactive", running=True, **LOADED)
    rig.wait(lambda: "inactive" in ((rig.last("status") or {}).get("interlock") or ""))
    words = [f"robot={rig.file}", "policy=operator", "instruction=go", "dry_run=true", f"out={rig.out}"]
    assert main(["deploy", *words]) == 2
    assert "is 'inactive', not 'active'" in capsys.readouterr().err
    assert not rig.logged("command")

    rig.tell(controller="active")
    rig.deploy()
    rig.begin()
    rig.moves()
    rig.tell(braked=True, running=False)
    rig.wait(lambda: not rig.armed, 10)
    assert "running is False" in rig.last("status")["reason"]
    time.sleep(0.3)
    braked_at = rig.x
    rig.tell(braked=False, running=True)
    rig.press("start")
    time.sleep(0.7)
    assert rig.x == pytest.approx(braked_at, abs=0.002) and not rig.armed


def test_a_gripper_that_aborts_its_goal_stops_the_arm(new_rig):
    rig = new_rig(gripper_aborts=True)
    rig.deploy()
    rig.begin(start=False)
    rig.wait(lambda: not rig.armed or rig.press("start"))
    assert "aborted a goal" in rig.last("status")["reason"] and len(rig.logged("grip")) == 1


def test_a_grippers_few_joint_states_outlast_the_arms_many(ros_python, values):
    profile = make_profile(values("trajectory", "/split") | {"fingers": ["finger"]})
    link = Link(open_node(profile), profile, (), Framing(16))
    publish = open_node(profile).publisher(profile.joint_states, "sensor_msgs/msg/JointState", depth=128)
    for _ in range(5):  # ticks of 0.1 s, at 1 kHz
        time.sleep(0.05)
        publish({"header": header(), "name": ["finger"], "position": [0.04]})
        for _ in range(100):
            publish({"header": header(), "name": list("abc"), "position": [0.0] * 3})
        link.node.poll()
    assert link.arm.fault() is None


def test_ctrl_c(moving):
    rig, policy = moving()
    policy.send_signal(signal.SIGINT)
    assert_holds(rig, time.time(), WATCHDOG, "the deployment ended")
    policy.wait(60)
    assert_recorded(rig, [True, False])
    assert not json.loads((rig.out / "result.json").read_text())["finished"]


def test_a_guard_that_is_ended_first_holds_the_arm(moving):
    rig, _ = moving()
    rig.guard.terminate()
    assert rig.guard.wait(10) == 0
    assert rig.last("command") == [0, 0, 0]


def test_the_loopback_network_that_users_get_has_room_for_many_nodes(ros_python):
    code = """
from vla_rl.real._dds import DdsNode
nodes, heard = [DdsNode(78, "loopback") for _ in range(24)], []
nodes[0].subscribe("/a", "std_msgs/msg/String", heard.append, reliable=True, depth=1)
publish = nodes[-1].publisher("/a", "std_msgs/msg/String")
while not heard:
    publish({"data": "here"})
    nodes[0].poll(0.1)
"""
    env = {name: value for name, value in os.environ.items() if name != "CYCLONEDDS_URI"}
    subprocess.run([sys.executable, "-P", "-c", code], env=env, check=True, timeout=60)
