"""The guard alone, on a clock that the tests move, with an arm that goes at once wherever it is told."""

import json
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from vla_rl.real import _rotations
from vla_rl.real._driver import TICK
from vla_rl.real._guard import Guard
from vla_rl.real._node import header, pose_fields
from vla_rl.real._profile_checks import make_profile

STEP, SPEED, TURN, TURN_SPEED, WATCHDOG, DATA = 0.01, 0.2, 0.1, 1, 0.25, 0.5


def message(fields):
    return json.loads(json.dumps(fields), object_hook=lambda found: SimpleNamespace(**found))


class Bench:
    """It is the guard's node, too."""

    def __init__(self, values, patch):
        self.now, self.callbacks, self.sent, self.publishers, self.live = 100.0, {}, defaultdict(list), 1, True
        for module in ("_clock", "_driver", "_guard", "_limiter", "_node", "_tool", "_tracking"):
            clock = {"monotonic": lambda: self.now, "time": lambda: self.now, "time_ns": lambda: round(self.now * 1e9)}
            patch.setattr(f"vla_rl.real.{module}.time", SimpleNamespace(**clock))
        self.kind = values["command"]["type"]
        self.position = np.array([0.99, 0, -0.99] + [1.0, 0, 0, 0] * (self.kind != "trajectory"))
        self.gripper_is_busy = False
        gripping = {"grip": self.sent["grip"].append, "grip_is_busy": lambda: self.gripper_is_busy}
        self.guard = Guard(self, make_profile(values), lambda text: None, pose_is_controllers=lambda: True, **gripping)
        self.drives, self.path = self.sent["/mock/drive"], []
        self.down = (0,)  # the arm button, stuck from the start
        self.run(2)

    def subscribe(self, topic, kind, callback, **qos):
        self.callbacks[topic] = callback

    def publisher(self, topic, kind, **qos):
        return self.sent[topic].append

    def count_publishers(self, topic):
        return self.publishers

    def run(self, ticks=1):
        for _ in range(ticks):
            self.now += TICK
            if self.drives:
                self.position = self.obeyed(self.drives[-1])
            self.path.append(self.position)
            if self.live:
                self.report(self.position)
            self.buttons(*self.down)
            self.guard.tick()

    def report(self, position):
        stamped = {"header": header("base")}
        self.callbacks["/mock/joints"](message(stamped | {"name": list("abc"), "position": position[:3].tolist()}))
        if self.kind != "trajectory":
            self.callbacks["/mock/pose"](message(stamped | {"pose": pose_fields(position)}))

    def obeyed(self, command):
        if self.kind == "trajectory":
            return np.array(command["points"][0]["positions"])
        first, second = (np.array(list(part.values())) for part in command[self.kind].values())
        if self.kind == "pose":
            return np.r_[first, second]
        turned = Rotation.from_rotvec(second * TICK) * Rotation.from_quat(self.position[3:])
        return np.r_[self.position[:3] + first * TICK, turned.as_quat()]

    def command(self, target=None, **fields):
        target = [0, 0, 0, 1, 0, 0, 0][: len(self.position)] if target is None else target
        self.say(json.dumps({"commander": "us", "time": self.now, "target": target, "closed": None} | fields))

    def say(self, text):
        self.callbacks["/mock/guard/command"](SimpleNamespace(data=text))

    def buttons(self, *down):
        self.down = down
        self.callbacks["/mock/joy"](SimpleNamespace(buttons=[int(number in down) for number in range(8)]))

    @property
    def armed(self):
        return self.guard.armed_at is not None


@pytest.fixture
def bench(values, monkeypatch):
    return Bench(values("twist"), monkeypatch)


@pytest.fixture
def moving(bench):
    bench.guard.arm()
    bench.command()
    bench.run()
    return bench


numbers = st.one_of(st.floats(-2, 2), st.floats(-1e300, 1e300))
turns = st.tuples(*[st.floats(-4, 4)] * 3).map(lambda vector: Rotation.from_rotvec(vector).as_quat().tolist())
# A target, how often it is sent, and the ticks after each time. With none, commands outrun the arm's state.
bursts = st.tuples(st.tuples(numbers, numbers, numbers), turns, st.integers(1, 12), st.integers(0, 3))


@pytest.mark.parametrize("kind", ["pose", "twist", "trajectory"])
@settings(max_examples=40)
@given(st.lists(bursts, max_size=6), st.sampled_from([None, "measured"]))
def test_no_sequence_of_commands_gets_past_the_limits(values, kind, sequence, origin):
    with pytest.MonkeyPatch.context() as patch:
        profile = values(kind)
        profile["actions"]["origin"] = origin
        bench = Bench(profile, patch)
        for place, turn, times, ticks in sequence:
            for _ in range(times):
                if not bench.armed:
                    bench.guard.arm()
                bench.command([*place, *turn][: len(bench.position)])
                bench.run(ticks)
        bench.run(20)
    path, window, exact = np.array(bench.path), round(0.25 / TICK), 1 + 1e-6
    assert np.abs(path[:, :3]).max() <= exact
    for apart, metres, radians in ((1, STEP, TURN), (window, SPEED * 0.25, TURN_SPEED * 0.25)):
        moves = path[apart:, :3] - path[:-apart, :3]
        assert np.linalg.norm(moves, np.inf if kind == "trajectory" else 2, axis=1).max() <= metres * exact
        if kind != "trajectory":
            turned = Rotation.from_quat(path[apart:, 3:]) * Rotation.from_quat(path[:-apart, 3:]).inv()
            assert turned.magnitude().max() <= radians * exact


@given(turns, st.tuples(*[st.floats(-1.8, 1.8)] * 3))
def test_rotations_agree_with_scipy(start, vector):
    end = _rotations.turned(np.array(start), np.array(vector))
    assert Rotation.from_quat(end).approx_equal(Rotation.from_rotvec(vector) * Rotation.from_quat(start), 1e-9)
    for sign in (1, -1):
        assert _rotations.between(np.array(start), sign * end) == pytest.approx(vector, abs=1e-7)


def test_it_starts_stopped_and_no_command_arms_it(bench):
    for fields in ({}, {"arm": True}, {"armed_at": bench.now}):
        bench.command(**fields)
        bench.run(2)
    assert not bench.drives and not bench.armed


def test_only_a_fresh_press_of_the_button_arms_it(bench):
    for down, armed in (([0], False), ([], False), ([0], True), ([0, 1], False), ([0], False)):
        bench.buttons(*down)
        assert bench.armed == armed


def test_silence_stops_it_within_the_watchdogs_time(moving):
    moving.run(round(WATCHDOG / TICK) - 3)
    assert moving.armed
    moving.run(2)
    assert not moving.armed and np.allclose(moving.obeyed(moving.drives[-1]), moving.position)


def test_an_arm_at_rest_stays_armed_and_gets_no_commands(moving):
    moving.say(json.dumps({"commander": "us", "time": moving.now, "target": None, "closed": None}))
    moving.run(10)
    count = len(moving.drives)
    moving.run(100)
    assert moving.armed and len(moving.drives) == count


def test_old_and_future_commands_are_dropped(bench):
    before = bench.now
    bench.run()
    bench.guard.arm()
    bench.command(time=before)
    bench.run(20)
    for quoted in (bench.now - WATCHDOG - 0.01, bench.now + 0.01, float("nan")):
        bench.command(time=quoted)
    assert not bench.drives
    bench.command()
    assert bench.drives


def test_stale_or_unsound_state_stops_it_and_refuses_arming(moving):
    moving.live = False
    for _ in range(round(DATA / TICK) + 1):
        moving.command()
        moving.run()
    assert not moving.armed and "stale" in moving.guard.arm()
    moving.report(moving.position * np.nan)
    assert "NaN" in moving.guard.arm()
    moving.report(moving.position + 0.1 * np.eye(7)[0])
    assert "outside its limits: x is 1.0" in moving.guard.arm()


@pytest.mark.parametrize(
    "fields",
    [{"target": [np.nan] * 7}, {"target": [0, 0, 0]}, {"target": [0] * 7}, {"target": "up"}, {"commander": "they"}],
)
def test_an_unsound_command_stops_it_for_good(moving, fields):
    moving.command(**fields)
    moving.run(5)
    count = len(moving.drives)
    moving.command()
    assert not moving.armed and len(moving.drives) == count


@pytest.mark.parametrize("text", ["", "[]", "3", "null", '"stop"', "{}", "[" * 100_000])
def test_text_that_is_no_command_stops_it(moving, text):
    moving.say(text)
    assert not moving.armed


def test_the_gripper_gets_one_goal_at_a_time(moving):
    moving.command(closed=True)
    moving.gripper_is_busy = True
    for closed in (False, True, False):
        moving.command(closed=closed)
    assert moving.sent["grip"] == [True]
    moving.gripper_is_busy = False
    moving.command(closed=False)
    assert moving.sent["grip"] == [True, False]


def test_the_gripper_gets_only_changes_and_keeps_its_grasp_in_a_stop(moving):
    for closed in (None, True, True, False, True):
        moving.command(closed=closed)
    moving.guard.stop("test")
    assert moving.sent["grip"] == [True, False, True]


def test_arming_it_again_in_motion_does_not_say_that_it_is_disarmed(moving):
    said = []
    moving.guard._log = said.append
    moving.guard.arm()
    assert moving.armed and said == ["Still armed: the arm is moving."]
