"""A simulated scene as an ordinary ROS 2 arm, in real time, with a guard and, if asked, a scripted operator."""

import json
import math
import threading
import time
from typing import Any, Protocol

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.real import _rotations
from vla_rl.real._driver import TICK
from vla_rl.real._guard import Guard
from vla_rl.real._guard_node import TERMINAL_HELP, read_terminal
from vla_rl.real._images import RAW, message_type
from vla_rl.real._limits import SPEED_WINDOW
from vla_rl.real._link import open_node
from vla_rl.real._messages import decode_status
from vla_rl.real._node import JOINT_STATE, JOY, POSE, TEXT, Node, header, pose_fields, read_pose
from vla_rl.real._profile import BUTTONS, JoySection, Profile
from vla_rl.types import LIBERO_ACTIONS

_GUIDED_STEPS = (10, 60)  # the shorter ones hand the arm back on the way, and the longer ones finish the task
_DEAF_TICKS = 2  # after a reset: the last episode's hold may still be on its way
# A reset makes the hand jump. The speed limit counts that as motion, and allows no more until its window has passed.
_SETTLING_TICKS = math.ceil(SPEED_WINDOW * LIBERO_ACTIONS.rate_hz) + 2
_OPEN = -1.0
_CLOSED = 1.0


class Scene(Protocol):
    """One row of LIBERO. `obs` and `info` are its newest, with the row's axis."""

    obs: dict[str, Any]
    info: dict[str, Any]

    def reset(self, number: int) -> None:
        """Set the scene for an episode. They count from 0."""

    def step(self, action: np.ndarray) -> None:
        """Run one action [7]."""

    def expert_action(self) -> np.ndarray:
        """Return the action [7] that the scripted expert would take now."""


def check_simulated_profile(profile: Profile, scripted: bool) -> None:
    """Refuse a profile whose interfaces are not those of the simulated arm, or of its scripted operator."""
    fits = [
        profile.transport == "ros2",
        profile.command.type == "pose",
        len(profile.joints) == 7,
        len(profile.fingers) == 2,
        profile.gripper is not None and profile.gripper.type == "std_msgs/msg/Float64MultiArray",
        all(message_type(topic) == RAW for topic in profile.cameras.values()),
    ]
    if scripted:
        fits.append(profile.joy is not None and set(profile.joy.buttons) == set(BUTTONS))
    if not all(fits):
        raise UserError("The simulated arm has the interfaces of the profile `simulated`. Extend that one.")


def run_simulated_arm(
    profile: Profile, scene: Scene, *, scripted: bool, guidance: float, guard: bool, rng: np.random.Generator
) -> None:
    """Publish the scene until interrupted. It is reset whenever a deployment waits for its next episode."""
    node = open_node(profile)
    arm = _SimulatedArm(node, profile, scene)
    operator = None
    joystick = None
    if profile.joy:
        joystick = _Joystick(node, profile.joy)
    if joystick and scripted:
        operator = _ScriptedOperator(node, profile, joystick, guidance, rng)
    say(f"A simulated arm is on ROS domain {profile.domain}. Its task: {scene.info['instruction'][0]}")
    if guard:
        threading.Thread(target=_run_guard, args=(profile,), daemon=True).start()
        say(f"Ctrl-C ends it. This is its guard too. {TERMINAL_HELP}")
    else:
        say("Ctrl-C ends it.")

    period = 1 / LIBERO_ACTIONS.rate_hz
    due = time.monotonic()
    while True:
        time.sleep(max(due - time.monotonic(), 0))
        due = max(due + period, time.monotonic())
        node.poll()
        arm.advance()
        if operator:
            operator.act(arm)
        elif joystick:
            joystick.idle()
        arm.publish()


class _SimulatedArm:
    """A Cartesian impedance controller: it is drawn to the last target that it was sent."""

    ticks: int  # since the last reset
    _target: np.ndarray | None
    _grip: float

    def __init__(self, node: Node, profile: Profile, scene: Scene) -> None:
        assert profile.pose and profile.gripper and profile.gripper.topic
        self.scene = scene
        self.phase = "idle"  # the deployment's
        self._profile = profile
        self._episode = 0
        self._reset()
        scene.step(np.zeros(7))  # compiled now, and not against the clock
        node.subscribe(profile.command.topic, POSE, self._on_target, reliable=True, depth=1)
        node.subscribe(profile.gripper.topic, profile.gripper.type, self._on_grip, reliable=True, depth=1)
        node.subscribe(profile.topic("episode"), TEXT, self._on_episode, reliable=False, depth=1)
        self._publish_joints = node.publisher(profile.joint_states, JOINT_STATE, reliable=False)
        self._publish_pose = node.publisher(profile.pose, POSE, reliable=False)
        self._cameras = {name: node.publisher(topic, RAW, reliable=False) for name, topic in profile.cameras.items()}

    def advance(self) -> None:
        """Move for one tick."""
        if self._target is not None:
            motion = self._profile.limits.offset(self._pose(), self._target) / LIBERO_ACTIONS.scale
            self.scene.step(np.append(motion, self._grip))
        self.ticks += 1

    def publish(self) -> None:
        """Publish the joints, the pose and the frames."""
        profile = self._profile
        stamp = header(profile.frame)
        joints = self.scene.info["sim_state"][0][1:8]  # after the time
        fingers = self.scene.obs["state"][0, 6:]
        names = profile.joints + profile.fingers
        self._publish_joints({"header": stamp, "name": names, "position": np.concatenate([joints, fingers])})
        self._publish_pose({"header": stamp, "pose": pose_fields(self._pose())})
        for name, publish in self._cameras.items():
            frame = self.scene.obs[name][0]
            layout = {"height": len(frame), "width": len(frame), "encoding": "rgb8", "step": 3 * len(frame)}
            publish({"header": stamp, **layout, "data": frame.ravel()})

    def _pose(self) -> np.ndarray:
        state = self.scene.obs["state"][0].astype(float)
        return np.concatenate([state[:3], _rotations.from_vector(state[3:6])])

    def _reset(self) -> None:
        self.scene.reset(max(self._episode - 1, 0))
        self._target = None
        self._grip = _OPEN
        self.ticks = 0

    def _on_target(self, message: Any) -> None:
        if self.ticks >= _DEAF_TICKS:
            self._target = read_pose(message)

    def _on_grip(self, message: Any) -> None:
        self._grip = _CLOSED if message.data[0] < 0.02 else _OPEN

    def _on_episode(self, message: Any) -> None:
        announced = json.loads(message.data)
        self.phase = announced["phase"]
        if self.phase == "waiting" and announced["episode"] != self._episode:
            self._episode = announced["episode"]
            self._reset()


class _Joystick:
    """Publishes the profile's Joy topic."""

    def __init__(self, node: Node, joy: JoySection) -> None:
        self._node = node
        self._joy = joy
        self._publish = node.publisher(joy.topic, JOY, reliable=False)

    def idle(self) -> None:
        """Stand in for a joystick that nobody touches, unless there is a real one."""
        if self._node.count_publishers(self._joy.topic) <= 1:
            self.hold()

    def hold(self, *buttons: str, motion: np.ndarray | float = 0.0) -> None:
        """Publish one message, in which these buttons are down."""
        axes = np.zeros(self._joy.axes.max() + 1)
        axes[self._joy.axes] = motion
        down = np.zeros(max(self._joy.buttons.values()) + 1, np.int32)
        down[[self._joy.buttons[name] for name in buttons]] = 1
        self._publish({"header": header(), "axes": axes, "buttons": down})


class _ScriptedOperator:
    """Stands in for a person with a joystick: it arms, starts, calls success, and guides as the expert would."""

    def __init__(
        self, node: Node, profile: Profile, joystick: _Joystick, guidance: float, rng: np.random.Generator
    ) -> None:
        self._joystick = joystick
        self._guidance = guidance
        self._rng = rng
        self._guard_is_armed = True  # until it says otherwise
        self._steps_to_guide = 0
        self._has_taken_over = False
        node.subscribe(profile.topic("status"), TEXT, self._on_status, reliable=False, depth=1)

    def act(self, arm: _SimulatedArm) -> None:
        """Use the joystick for one tick."""
        if not self._guard_is_armed:
            self._tap("arm", arm.ticks % 20)
        elif arm.phase == "waiting" and arm.ticks >= _SETTLING_TICKS:
            self._plan_episode()
            self._tap("start", arm.ticks % 3)
        elif arm.phase == "running":
            self._attend(arm.scene)
        else:
            self._joystick.hold()

    def _tap(self, button: str, ticks: int) -> None:
        """Only a fresh press counts, so the button is let go after two ticks."""
        if ticks < 2:
            self._joystick.hold(button)
        else:
            self._joystick.hold()

    def _plan_episode(self) -> None:
        steps = int(self._rng.integers(*_GUIDED_STEPS))
        self._steps_to_guide = steps if self._rng.random() < self._guidance else 0
        self._has_taken_over = False

    def _attend(self, scene: Scene) -> None:
        if scene.info["success"][0]:
            if self._has_taken_over and self._steps_to_guide:
                self._joystick.hold("success", "guide")
            else:
                self._joystick.hold("success")
            return
        if self._guidance == 1 or scene.info["stage"][0] == "carry":
            self._has_taken_over = True
        if not (self._has_taken_over and self._steps_to_guide):
            self._joystick.hold()
            return
        if self._guidance < 1:
            self._steps_to_guide -= 1
        action = scene.expert_action()
        self._joystick.hold("guide", "close" if action[-1] > 0 else "open", motion=action[:-1])

    def _on_status(self, message: Any) -> None:
        status = decode_status(message.data)
        if status:
            self._guard_is_armed = status.armed_at is not None


def _run_guard(profile: Profile) -> None:
    node = open_node(profile)
    guard = Guard(node, profile, lambda text: say(f"Guard: {text}"), pose_is_controllers=lambda: True)
    while True:
        due = time.monotonic() + TICK
        while time.monotonic() < due:
            node.poll(due - time.monotonic())
        read_terminal(guard)
        guard.tick()
