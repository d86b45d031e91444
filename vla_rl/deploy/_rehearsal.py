"""A LIBERO scene as an ordinary ROS 2 arm, in real time, with a guard and, if asked, a scripted operator."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import UserError, check_choice, check_count, check_flag, check_number
from vla_rl.evaluate import MakeEnv, evaluation_specs
from vla_rl.real import _rotations
from vla_rl.real._dds import DdsNode
from vla_rl.real._guard import TICK, Guard
from vla_rl.real._guard_node import TERMINAL, read_terminal
from vla_rl.real._images import RAW, message_type
from vla_rl.real._node import JOINT_STATE, JOY, POSE, TEXT, Publish, header, pose_fields, read_pose
from vla_rl.real._profile import BUTTONS, Profile
from vla_rl.rollout import reset_rows
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import LIBERO_ACTIONS, RESERVED_PLACEMENTS, EpisodeSpec, Observation

_GUIDED_STEPS = (10, 60)  # the shorter ones hand the arm back on the way, and the longer ones finish the task
_SETTLING_TICKS = 3  # between a reset and the start


def rehearse(
    profile: Profile, make_env: MakeEnv, *, starts: str, operator: str, guidance: float, guard: bool, seed: int
) -> None:
    """Runs until it is interrupted. The scene is reset whenever a deployment waits for its next episode."""
    check_choice("set of starts", starts, ("fresh", "official", "reserved"))
    check_choice("operator", operator, ("person", "scripted"))
    check_number("guidance", guidance, 0, 1)
    check_flag("guard", guard)
    check_count("seed", seed, 0)
    if guidance and operator != "scripted":
        raise UserError("guidance is the scripted operator's. Add operator=scripted.")
    _check_profile(profile, operator == "scripted")
    with closing(make_env(cameras=tuple(profile.cameras), max_steps=10**9, threads=1)) as env:
        if len(env.tasks) > 1:
            raise UserError("A simulated arm has one scene. Name one task, as in env.tasks=libero_object/0.")
        rng, node = np.random.default_rng(seed), DdsNode(profile.domain, profile.network)
        fixed = None if starts == "fresh" else evaluation_specs(env, starts, None)

        def scene(number: int) -> EpisodeSpec:
            return fixed[number % len(fixed)] if fixed else EpisodeSpec(0, 0, int(rng.integers(RESERVED_PLACEMENTS)))

        arm = _SimulatedArm(node, profile, env, scene)
        # With a person at the keyboard, the joystick is there but silent.
        joy, hands = profile.joy and node.publisher(profile.joy["topic"], JOY, reliable=False), None
        if joy and operator == "scripted":
            hands = _ScriptedOperator(node, profile, joy, guidance, np.random.default_rng([seed, 1]))
        if guard:
            threading.Thread(target=_keep_guard, args=(profile,), daemon=True).start()
        say(f"A simulated arm is on ROS domain {profile.domain}. Its task: {arm.info['instruction'][0]}")
        say("Ctrl-C ends it." + f" This is its guard too. {TERMINAL}" * guard)
        due, period = time.monotonic(), 1 / LIBERO_ACTIONS.rate_hz
        while True:
            time.sleep(max(due - time.monotonic(), 0))
            due = max(due + period, time.monotonic())
            node.poll()
            arm.advance()
            if hands:
                hands.press(arm)
            arm.publish()


class _SimulatedArm:
    """A Cartesian impedance controller: it is drawn to the last target that it was sent."""

    obs: dict[str, Any]
    info: dict[str, Any]
    ticks: int  # since the last reset
    _target: np.ndarray | None

    def __init__(self, node: DdsNode, profile: Profile, env: LiberoEnv, scene: Callable[[int], EpisodeSpec]) -> None:
        assert profile.pose and profile.gripper
        self._profile, self._env, self._scene = profile, env, scene
        self.phase, self._episode, self._grip = "idle", 0, -1.0
        self._reset()
        env.step(np.zeros((1, 7)))  # compiled now, and not against the clock
        node.subscribe(profile.command["topic"], POSE, self._on_target, reliable=True, depth=1)
        node.subscribe(profile.gripper["topic"], profile.gripper["type"], self._on_grip, reliable=True, depth=1)
        node.subscribe(profile.topic("episode"), TEXT, self._on_episode, reliable=False, depth=1)
        self._joints = node.publisher(profile.joint_states, JOINT_STATE, reliable=False)
        self._pose = node.publisher(profile.pose, POSE, reliable=False)
        self._cameras = {name: node.publisher(topic, RAW, reliable=False) for name, topic in profile.cameras.items()}

    @property
    def pose(self) -> np.ndarray:
        state = self.obs["state"][0].astype(float)
        return np.r_[state[:3], _rotations.from_vector(state[3:6])]

    def advance(self) -> None:
        if self._target is not None:
            motion = self._profile.limits.offset(self.pose, self._target) / LIBERO_ACTIONS.scale
            self.obs, *_, self.info = self._env.step(np.r_[motion, self._grip][None])
        self.ticks += 1

    def publish(self) -> None:
        profile, stamped = self._profile, {"header": header(self._profile.frame)}
        angles = np.r_[self.info["sim_state"][0][1:8], self.obs["state"][0, 6:]]
        self._joints(stamped | {"name": profile.joints + profile.fingers, "position": angles})
        self._pose(stamped | {"pose": pose_fields(self.pose)})
        for name, publish in self._cameras.items():
            size = len(frame := self.obs[name][0])
            publish(
                stamped | {"height": size, "width": size, "encoding": "rgb8", "step": 3 * size, "data": frame.ravel()}
            )

    def _reset(self) -> None:
        self.obs, self.info = reset_rows(self._env, {0: self._scene(max(self._episode - 1, 0))}, first=True)
        self._target, self._grip, self.ticks = None, -1.0, 0

    def _on_target(self, message: Any) -> None:
        if self.ticks >= _SETTLING_TICKS - 1:  # the last episode's hold may still be on its way
            self._target = read_pose(message)

    def _on_grip(self, message: Any) -> None:
        self._grip = 1.0 if message.data[0] < 0.02 else -1.0

    def _on_episode(self, message: Any) -> None:
        told = json.loads(message.data)
        self.phase = told["phase"]
        if self.phase == "waiting" and told["episode"] != self._episode:
            self._episode = told["episode"]
            self._reset()


class _ScriptedOperator:
    """Stands in for a person with a joystick: it arms, starts, calls success, and guides as the expert would."""

    def __init__(
        self, node: DdsNode, profile: Profile, joy: Publish, guidance: float, rng: np.random.Generator
    ) -> None:
        assert profile.joy
        self._joy, self._guidance, self._rng, self._expert = profile.joy, guidance, rng, ScriptedExpert()
        self._publish = joy
        node.subscribe(profile.topic("status"), TEXT, self._on_status, reliable=False, depth=1)
        self._armed, self._guided, self._guiding = True, 0, False

    def press(self, arm: _SimulatedArm) -> None:
        down, axes = set(), np.zeros(self._joy["axes"].max() + 1)
        if not self._armed:
            down |= {"arm"} if arm.ticks % 20 < 2 else set()
        elif arm.phase == "waiting" and arm.ticks >= _SETTLING_TICKS:
            down |= {"start"} if arm.ticks % 3 < 2 else set()
            self._guided = int(self._rng.integers(*_GUIDED_STEPS)) * (self._rng.random() < self._guidance)
            self._guiding = False
        elif arm.phase == "running" and arm.info["success"][0]:
            down |= {"success"} | ({"guide"} if self._guiding and self._guided else set())
        elif arm.phase == "running" and self._guided:
            self._guiding |= self._guidance == 1 or arm.info["stage"][0] == "carry"
            if self._guiding:
                self._guided -= self._guidance < 1
                seen = Observation({}, arm.obs["state"], [], np.zeros((1, 2), np.int64), arm.info)
                *axes[self._joy["axes"]], grip = self._expert.sample(seen).actions[0, 0]
                down |= {"guide", "close" if grip > 0 else "open"}
        buttons = np.zeros(max(self._joy["buttons"].values()) + 1, np.int32)
        buttons[[self._joy["buttons"][name] for name in down]] = 1
        self._publish({"header": header(), "axes": axes, "buttons": buttons})

    def _on_status(self, message: Any) -> None:
        self._armed = json.loads(message.data)["armed_at"] is not None


def _keep_guard(profile: Profile) -> None:
    node = DdsNode(profile.domain, profile.network)
    guard = Guard(node, profile, lambda text: say(f"Guard: {text}"))
    while True:
        due = time.monotonic() + TICK
        while (left := due - time.monotonic()) > 0:
            node.poll(left)
        read_terminal(guard)
        guard.tick()


def _check_profile(profile: Profile, scripted: bool) -> None:
    fits = profile.command["type"] == "pose" and (len(profile.joints), len(profile.fingers)) == (7, 2)
    fits &= (profile.gripper or {}).get("type") == "std_msgs/msg/Float64MultiArray"
    fits &= all(message_type(topic) == RAW for topic in profile.cameras.values())
    if not fits or (scripted and set((profile.joy or {}).get("buttons", ())) != set(BUTTONS)):
        raise UserError("The simulated arm has the interfaces of the profile `simulated`. Extend that one.")
