"""The pilot, the link and the guard together, on a clock that the tests move, against an arm with dynamics."""

import json
import runpy
from collections import defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from vla_rl import UserError
from vla_rl._support.framing import Framing
from vla_rl.real import load_profile
from vla_rl.real._checks import _guard_fault, _tool_fault
from vla_rl.real._driver import TICK
from vla_rl.real._guard import Guard
from vla_rl.real._link import Link
from vla_rl.real._node import header, pose_fields
from vla_rl.real._operator import Input
from vla_rl.real._pilot import Pilot
from vla_rl.real._profile_checks import make_profile, merged

ARMS = runpy.run_path(str(Path(__file__).with_name("programs") / "dynamics.py"))
CLOCKED = "clock driver first_motion guard interlocks limiter link node pilot tool tracking"
START = np.array([0.45, 0, 0.25])
DOWN = [1.0, 0, 0, 0]
STEP, SPEED, WATCHDOG, DATA, STALL = 0.02, 0.1, 0.25, 0.5, 0.5
KINDS = ["pose", "twist", "trajectory"]
RUNNING = {"hardware": {"topic": "/mock/ok", "type": "a/msg/B", "field": "data", "allowed": [True], "latched": True}}


def message(fields):
    return SimpleNamespace(**{key: message(each) if isinstance(each, dict) else each for key, each in fields.items()})


def shipped_interlocks(name):
    return yaml.safe_load((Path(__file__).parents[2] / "configs" / "robot" / f"{name}.yaml").read_text())["interlocks"]


class SteppedPilot(Pilot):
    """It has no thread, and its policy answers at once, with `action`."""

    action = np.zeros(7)

    def _run(self):
        pass

    def _ask_policy(self):
        self._plan = deque([self.action])

    def tick(self):
        with self._changed:
            self._phase = "homing" if self._phase == "idle" else self._phase
            self._tick()
        return self._phase


class World:
    """The arm, its operator and the network. It is the node of both the guard and the link."""

    def __init__(self, patch, values, kind="pose", arm="CompliantArm", profile=None, **physics):
        self.now = 100.0
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now, time_ns=lambda: int(self.now * 1e9))
        for module in CLOCKED.split():
            patch.setattr(f"vla_rl.real._{module}.time", clock)
        self.kind = kind
        self.arm = ARMS[arm](kind, START, **physics)
        self.quat = np.array(DOWN)
        self.callbacks = defaultdict(list)
        self.answers = {}  # of services
        self.silent = set()  # topics whose messages are lost
        self.publishers = 1
        self.commands, self.path, self.events = [], [], set()
        self.ticks, self.phase, self.policy_alive = 0, "idle", True

        size = 3 if kind == "trajectory" else 6
        docs_example = {"actions": {"rate_hz": 10, "scale": [0.01] * size}, "limits": {"step": STEP, "speed": SPEED}}
        self.profile = make_profile(merged(merged(make_profile(values(kind)).values, docs_example), profile or {}))
        self.guard = Guard(self, self.profile, lambda text: None, pose_is_controllers=lambda: "tool" not in physics)
        self.link = Link(self, self.profile, ("wrist",), Framing(16))
        self.pilot = SteppedPilot(self.link, [self], 10**6, False, lambda text: None)
        self.act()
        self.run(0.2)

    def subscribe(self, topic, kind, callback, **qos):
        self.callbacks[topic].append(callback)

    subscribe_latched = subscribe

    def service_client(self, name, kind, callback, request):
        return lambda: name in self.answers and callback(self.answers[name])

    def publisher(self, topic, kind, **qos):
        return self.drive if topic == "/mock/drive" else lambda fields: self.publish(topic, fields)

    def count_publishers(self, topic):
        return self.publishers

    def poll(self):
        pass

    def read(self):
        events, self.events = self.events, set()
        return Input(events)

    def publish(self, topic, fields):
        if topic not in self.silent:
            for callback in self.callbacks[topic]:
                callback(message(fields))

    def drive(self, fields):
        if self.kind == "trajectory":
            values = fields["points"][0]["positions"]
        else:
            values, turn = (list(part.values()) for part in fields[self.kind].values())
            self.quat = np.array(turn) if self.kind == "pose" else self.quat
        self.commands.append(values)
        self.arm.command(values)

    def run(self, seconds, until=lambda: False):
        """Return the seconds that passed."""
        for tick in range(round(seconds / TICK)):
            if until():
                return tick * TICK
            self.now += TICK
            self.ticks += 1
            self.arm.advance(TICK)
            self.path.append(self.arm.position)
            self.report()
            self.guard.tick()
            if self.policy_alive and self.ticks % 4 == 0:
                self.phase = self.pilot.tick()
        return seconds

    def report(self):
        stamp = {"header": header("base")}
        position = self.arm.position
        self.publish("/mock/joints", stamp | {"name": list("abc"), "position": position})
        self.publish("/mock/pose", stamp | {"pose": pose_fields(np.r_[position, self.quat])})
        if self.profile.command.feedback:
            self.publish("/mock/own_pose", stamp | {"pose": pose_fields(np.r_[position + self.arm.tool, self.quat])})
        self.publish("/mock/joy", {"buttons": [0] * 8})
        if self.ticks % 2 == 0:
            layout = {"encoding": "mono8", "width": 1, "height": 1, "step": 1}
            self.publish("/mock/camera", stamp | layout | {"data": np.array([self.ticks % 256], np.uint8)})

    def act(self, *action):
        size = len(self.profile.actions.scale) + 1
        self.pilot.action = np.array([*action, *[0.0] * size][:size])

    def get_ready(self):
        """Arm it, and run until it waits for an episode, or has stopped."""
        refusal = self.guard.arm()
        self.run(0.1)
        self.run(20, until=lambda: self.phase == "waiting" or not self.guard.armed)
        return refusal

    def begin(self, *action):
        assert self.get_ready() is None and self.guard.armed, self.reason
        self.act(*action)
        self.events.add("start")
        self.run(0.5)
        assert self.phase == "running", self.reason
        return self

    def farthest(self, since=0):
        """From where the arm was at that tick."""
        return np.linalg.norm(np.array(self.path[since:]) - self.path[since], axis=1).max()

    def seconds_to_stop(self, at_most=3):
        seconds = self.run(at_most, until=lambda: not self.guard.armed)
        assert not self.guard.armed
        self.run(0.1)
        return seconds

    @property
    def reason(self):
        self.run(0.05)
        return self.link.status.reason


@pytest.fixture
def world(monkeypatch, values):
    return lambda *args, **settings: World(monkeypatch, values, *args, **settings)


# Loads


@pytest.mark.parametrize(("kind", "seconds"), [("pose", 60), ("twist", 5), ("trajectory", 5)])
def test_half_a_kilogram_and_zero_actions_keep_the_hand_within_two_centimetres(world, kind, seconds):
    world = world(kind, payload=0.5).begin()
    began = len(world.path)
    world.run(seconds)
    assert world.guard.armed and len(world.pilot.episode.steps) >= 10 * seconds
    assert world.farthest(began) < 0.001
    assert kind == "trajectory" or world.farthest() < 0.02  # with the first motion, which for joints is in radians


@pytest.mark.parametrize("step", [0.01, 0.02])
def test_a_load_that_is_picked_up_sinks_once_through_noise_rests_and_stops(world, step):
    world = world(profile={"limits": {"step": step}}).begin()
    height = world.arm.position[2]
    world.arm.payload = 0.5
    world.run(1)
    for tick in range(40):
        world.act(0.5 * (-1) ** (tick // 10), 0, 0.2 * (-1) ** tick)
        world.run(0.1)
    for _ in range(3):
        world.events.add("failure")
        world.run(0.5)
        world.events.add("stop")
        world.run(0.5)
        world.begin()
    assert world.arm.position[2] == pytest.approx(height - 0.5 * 9.81 / 400, abs=0.004)


@pytest.mark.parametrize(("payload", "action"), [(1.2, 0), (1.2, 0.1), (3, 0)])
def test_a_load_that_it_cannot_hold_stops_it_with_the_reason_and_does_not_drag_the_target(world, payload, action):
    world = world().begin(action)
    height = world.arm.position[2]
    world.arm.payload = payload
    if action:  # it stands still only once the policy does
        world.run(0.5)
        world.act()
    world.seconds_to_stop()
    assert "along z" in world.reason and "load is too heavy" in world.reason
    world.run(3)
    assert world.arm.position[2] == pytest.approx(height - payload * 9.81 / 400, abs=0.003)


def test_an_arm_whose_targets_follow_it_down_is_stopped(world):
    world = world(payload=0.5, profile={"actions": {"origin": "measured"}, "first_motion": False})
    world.get_ready()
    world.events.add("start")
    world.seconds_to_stop()
    assert "drifted" in world.reason and "actions.origin" in world.reason
    world.run(2)
    assert world.farthest() < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_it_gets_home_against_load_and_friction(world, kind):
    home = [0.5, 0.05, 0.3]
    world = world(kind, payload=0.4, friction=2.5, profile={"home": home if kind == "trajectory" else home + DOWN})
    world.get_ready()
    assert world.phase == "waiting", world.reason
    assert np.abs(world.arm.position - home).max() <= STEP / 4


def test_the_recorded_actions_add_up_to_the_targets_that_the_driver_got(world):
    world = world().begin(1, 0, -0.5)
    world.run(1)
    steps = world.pilot.episode.steps
    targets = np.array(world.commands[-len(steps) :])
    assert np.diff(targets, axis=0) == pytest.approx(0.01 * np.array([step.action[:3] for step in steps[1:]]), abs=1e-6)
    assert targets[-1, 0] - targets[0, 0] > 0.08


# Frames


def test_a_second_tool_frame_is_refused_before_anything_is_sent(world):
    world = world(tool=0.103, profile={"command": {"feedback": "/mock/own_pose"}})
    assert "by +103 mm along z" in world.get_ready()
    assert "by +103 mm along z" in _tool_fault(world.link)
    assert not world.commands and world.farthest() == 0


def test_a_pose_from_another_node_than_the_controllers_needs_feedback(world):
    world = world(tool=0.103)
    assert "/mock/pose may be of another tool than /mock/drive moves" in world.get_ready()
    assert "command.feedback" in _guard_fault(world.link)
    assert not world.commands and world.farthest() == 0


def test_a_feedback_topic_that_is_not_the_controllers_lets_the_arm_move_by_the_offset_once(world):
    world = world(tool=0.103, profile={"command": {"feedback": "/mock/pose"}})
    world.get_ready()
    assert "along z" in world.reason and "tool" in world.reason
    world.run(3)
    assert world.arm.position - START == pytest.approx([0, 0, -0.103], abs=0.003)


def test_a_controller_in_another_base_frame_is_caught_within_a_centimetre(world):
    world = world("twist", mirrored=True)
    world.get_ready()
    assert "sent along +x, the arm went -" in world.reason
    world.run(2)
    assert world.farthest() < 0.01


@pytest.mark.parametrize("kind", ["pose", "twist"])
@pytest.mark.parametrize("arm", ["IdealArm", "CompliantArm"])
def test_the_first_motion_is_a_few_millimetres_along_each_axis(world, arm, kind):
    world = world(kind, arm)
    world.get_ready()
    moved = np.array(world.path) - START
    assert world.phase == "waiting" and (moved.max(0) >= 0.002).all() and np.abs(moved).max() < 0.01


def test_an_arm_that_goes_faster_than_its_limit_is_stopped(world):
    world = world("pose", "IdealArm").begin()
    world.arm.command = lambda values: None
    middle = world.arm.position
    for swing in (-0.03, -0.01, 0.01, 0.03):  # around its target, so it never leaves that by two steps
        assert world.guard.armed
        world.arm.position = middle + np.array([swing, 0, 0])
        world.run(2 * TICK)
    assert "too fast" in world.reason


def test_an_arm_that_goes_against_its_twists_is_stopped(world):
    world = world("twist", "IdealArm").begin()
    obey = world.arm.command
    world.arm.command = lambda values: obey(-np.array(values))
    world.act(0.5)
    world.seconds_to_stop()
    assert "along x" in world.reason and world.commands[-1] == [0, 0, 0] and world.farthest() < 0.04


def test_the_hand_turns_no_farther_than_its_range(world):
    profile = {"actions": {"scale": [0.01] * 3 + [0.1] * 3}, "limits": {"rotation": 0.5}}
    world = world("pose", "IdealArm", profile=profile).begin(0, 0, 0, 0, 0, 1)
    world.run(2)
    turned = Rotation.from_quat(world.quat) * Rotation.from_quat(DOWN).inv()
    assert world.guard.armed and turned.as_rotvec() == pytest.approx([0, 0, 0.5], abs=1e-6)


# Hardware stops and inactive controllers


def assert_still_until_armed(world):
    assert world.pilot.episode.stopped and not world.guard.armed
    world.run(0.5)
    released = len(world.path) - 1
    world.arm.braked = False
    world.events.add("start")
    world.run(2)
    # No twist can take back the lag behind the target that its driver has added up.
    assert world.farthest(released) < (0.01 if world.kind == "twist" else 0.002) and not world.guard.armed
    world.begin(1).run(0.5)
    assert world.farthest(released) > 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_hardware_stop_that_the_driver_reports_nothing_moves_until_it_is_armed(world, kind):
    world = world(kind, profile={"interlocks": RUNNING})
    assert "has told nothing yet" in world.guard.arm()
    world.publish("/mock/ok", {"data": True})
    world.run(0.1)
    world.begin(1)
    world.arm.braked = True
    world.publish("/mock/ok", {"data": False})
    world.publish("/mock/ok", {"data": True})  # however short it is
    assert world.seconds_to_stop() <= TICK
    assert "data of /mock/ok is False, not True" in world.reason
    assert_still_until_armed(world)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hardware_stop_that_nothing_reports_is_seen_as_a_stall(world, kind):
    world = world(kind, payload=0.5).begin(1)
    world.arm.braked = True
    assert world.seconds_to_stop() <= STALL + 0.35
    assert "did not follow" in world.reason
    assert_still_until_armed(world)


def test_the_ur_profile_reads_the_drivers_program_and_safety_mode(world):
    world = world("twist", profile={"interlocks": shipped_interlocks("ur_servo")})
    for running, mode, allowed in ((True, 1, True), (True, 3, False), (True, 2, True), (False, 1, False)):
        world.publish("/io_and_status_controller/robot_program_running", {"data": running})
        world.publish("/io_and_status_controller/safety_mode", {"mode": mode})
        world.run(0.1)
        assert (world.guard.arm() is None) == allowed


def list_controllers(world, state):
    listed = {"joint_trajectory_controller": "active", "cartesian_impedance_controller": state}
    controllers = [SimpleNamespace(name=name, state=each) for name, each in listed.items()]
    world.answers["/controller_manager/list_controllers"] = SimpleNamespace(controller=controllers)
    world.run(0.2)


def test_the_franka_profile_sends_nothing_to_an_inactive_controller(world):
    world = world(active=False, profile={"interlocks": shipped_interlocks("franka")})
    list_controllers(world, "inactive")
    assert "is 'inactive', not 'active'" in world.get_ready()
    assert "is 'inactive', not 'active'" in _guard_fault(world.link)
    assert not world.commands
    world.arm.activate()
    list_controllers(world, "active")
    world.begin(1)
    world.answers.clear()
    assert world.seconds_to_stop() <= DATA + TICK and "is silent" in world.reason


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("midway", [False, True])
def test_an_inactive_controller_is_caught_and_does_not_jump_when_it_is_activated(world, kind, midway):
    world = world(kind, active=midway)
    if midway:
        world.begin(1)
        world.arm.active = False
        world.seconds_to_stop()
    else:
        world.get_ready()
    assert "did not follow" in world.reason and "controller is" in world.reason
    for place in ([0.3, 0.1, 0.49], [0.5, 0.2, 1.2]):  # by another controller, and then out of the workspace
        world.arm.position = np.array(place)
        world.run(1)
    activated = len(world.path) - 1
    world.arm.activate()
    world.run(2)
    assert world.farthest(activated) < 0.001


def test_replacing_a_buffered_target_does_not_follow_a_loaded_arm_down(world):
    world = world().begin(1)
    world.arm.braked = True
    world.seconds_to_stop()
    world.arm.braked = False
    world.run(2)
    height = world.arm.position[2]
    world.arm.payload = 0.5
    world.run(10)
    assert height - world.arm.position[2] < 2.1 * 0.5 * 9.81 / 400


# Every other fault, on both arms


def second_commander(world):
    command = {"commander": "rival", "time": world.now, "target": None, "closed": None}
    world.publish("/mock/guard/command", {"data": json.dumps(command)})


FAULTS = {  # the reason, how to cause it, and the seconds allowed
    "commands stopped coming": (lambda world: setattr(world, "policy_alive", False), WATCHDOG),
    "/mock/joints (a) is stale": (lambda world: world.silent.add("/mock/joints"), DATA + TICK),
    "/mock/camera is stale": (lambda world: world.silent.add("/mock/camera"), DATA + 0.1),
    "/mock/joy is silent": (lambda world: world.silent.add("/mock/joy"), DATA + TICK),
    "the guard is silent": (lambda world: world.silent.add("/mock/guard/status"), WATCHDOG * 2),
    "another node publishes": (lambda world: setattr(world, "publishers", 2), TICK),
    "a second commander": (second_commander, 0),
    "malformed": (lambda world: world.publish("/mock/guard/command", {"data": "[NaN]"}), 0),
    "the stop button": (lambda world: world.publish("/mock/joy", {"buttons": [0, 1]}), 0),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("arm", ["IdealArm", "CompliantArm"])
def test_each_fault_holds_the_arm_in_time(world, arm, kind):
    world = world(kind, arm, **({"payload": 0.5} if arm == "CompliantArm" else {}))
    for number, (reason, (strike, seconds)) in enumerate(FAULTS.items()):
        world.begin((-1) ** number)
        strike(world)
        assert world.run(1, until=lambda: not world.guard.armed) <= seconds + 1e-9, reason
        stopped = len(world.path) - 1
        world.silent, world.publishers, world.policy_alive = set(), 1, True
        world.run(0.6)
        assert reason in world.reason or reason == "the guard is silent"
        assert world.farthest(stopped) < (1.25 if "joints" in reason else 0.75) * STEP, reason  # back to the last known
        assert np.linalg.norm(world.arm.velocity) < 0.003, reason
    assert abs(world.arm.position[2] - START[2]) < 0.02


# Profiles


def test_a_released_franka_profile_now_reads_the_controllers_own_tool(tmp_path):
    limits = {"workspace": {axis: [-1, 1] for axis in "xyz"}, "step": 0.02, "speed": 0.1, "turn": 0.1, "turn_speed": 1}
    values = {"extends": "franka", "cameras": {"wrist": "/wrist"}, "limits": limits}
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(values))
    profile = load_profile(str(tmp_path / "arm.yaml"))
    assert profile.pose == profile.command.feedback and profile.keeps_target and profile.first_motion


@pytest.mark.parametrize(
    ("change", "named"),
    [({"allowed": []}, "allowed"), ({"service": "/a"}, "topic or service"), ({"feild": "a"}, "Did you mean")],
)
def test_a_wrong_interlock_is_named(values, change, named):
    with pytest.raises(UserError, match=named):
        make_profile(values() | {"interlocks": {"hardware": RUNNING["hardware"] | change}})


def test_after_an_episode_it_goes_home_only_when_the_operator_says(world):
    world = world(profile={"home": [*START.tolist(), *DOWN]}).begin(1)
    world.events.add("success")
    world.run(1)
    ended = len(world.path) - 1
    world.run(3)
    assert world.farthest(ended) < 1e-3 and world.arm.position[0] > START[0] + STEP / 2
    world.events.add("start")
    world.run(5)
    assert world.phase == "waiting" and np.abs(world.arm.position - START).max() <= STEP / 4
