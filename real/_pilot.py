"""The thread that moves one arm, a step at each tick of its clock, whatever the policy is doing.

Between episodes it waits to be armed, checks the arm's first motion, goes home, and lets the operator reset the scene.
In an episode it plays the policy's chunks, and asks for the next one early enough that it arrives as this one ends.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.real._actions import Actions
from vla_rl.real._episode import ArmEpisode, ArmObservation, ArmStep
from vla_rl.real._first_motion import FirstMotionFailed, first_motion
from vla_rl.real._link import Link
from vla_rl.real._messages import StopKind
from vla_rl.real._node import TEXT
from vla_rl.real._operator import Input, InputDevice

_GRACE = 0.5  # of a period: a chunk that comes this soon still starts on its own tick
_LATENCY_MARGIN = 0.1  # of a period
_HOME_SECONDS = 30
_AT_HOME = 0.25  # of a step

Phase = Literal["idle", "homing", "waiting", "running", "closed"]


class ArmClosed(Exception):
    """The arm was given up while someone waited for it."""


@dataclass
class _Request:
    """An observation that the policy has yet to answer with a chunk."""

    time: float
    steps_since: int = 0
    overruled: bool = False  # whether a person has had the arm since


class Pilot:
    """Moves an arm in a thread of its own. The public methods are for other threads.

    With `manual`, only the operator moves it. `played` counts the episodes before its first.
    """

    _observation: ArmObservation  # at the latest tick of an episode

    def __init__(
        self,
        link: Link,
        devices: Sequence[InputDevice],
        max_steps: int,
        manual: bool,
        say: Callable[[str], None],
        played: int = 0,
    ) -> None:
        self._link = link
        self._devices = devices
        self._max_steps = max_steps
        self._manual = manual
        self._say = say
        self._profile = link.profile
        self._actions = Actions(link.profile)
        self._how_to_arm = "Arm it at the guard." if link.profile.transport == "ros2" else "Press ! to arm it."
        self._period = 1 / self._actions.spec.rate_hz
        self._announce = link.node.publisher(link.profile.topic("episode"), TEXT)
        link.open()

        self._changed = threading.Condition()  # held by whoever reads or writes the rest
        self.episode = ArmEpisode(ended=True)
        self._episode_number = played
        self._phase: Phase = "idle"
        self._notice = ""  # the last that the operator was told
        self._ticks = 0
        self._moving = False
        self._gripper_closed: bool | None = None
        self._homing_since = 0.0
        self._may_go_home = True  # arming says so. After an episode, the operator must say it again
        self._needs_first_motion = link.profile.first_motion
        self._first_motion: Iterator[np.ndarray] | None = None  # while it is under way

        self._offered: ArmObservation | None = None  # for the policy, until it takes it
        self._request: _Request | None = None
        self._plan: deque[np.ndarray] = deque()  # the actions that are still to be played
        self._horizon = 0  # the last chunk's length
        self._latencies: deque[float] = deque([0.0], maxlen=5)

        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def begin(self) -> ArmObservation:
        """Wait until the operator starts the next episode, and return its first observation."""
        with self._changed:
            self.end(success=False)
            self._episode_number += 1
            self._offered = None
            self._homing_since = time.monotonic()
            if self._phase == "idle":
                self._phase = "homing"
            return self._await_observation()

    def play(self, chunk: np.ndarray) -> ArmObservation:
        """Play a chunk [H, A]. Return an observation when the next chunk is wanted, or the episode has ended."""
        with self._changed:
            request = self._request
            self._request = None
            self.episode.helped.append(request is not None and request.overruled)
            if self.episode.ended:
                self._offered = self._observation
            elif not np.isfinite(chunk).all():
                self._stop("the policy gave NaN")
            elif request and not request.overruled:
                self._latencies.append(time.monotonic() - request.time)
                # Its first actions are for the steps that ran meanwhile. A tick at rest is no step.
                self._plan = deque(chunk[request.steps_since :])
                self._horizon = len(chunk)
                self._changed.notify_all()
            return self._await_observation()

    def end(self, success: bool, episode: ArmEpisode | None = None) -> None:
        """End the episode under way. If `episode` is given, end only that one."""
        with self._changed:
            if (episode or self.episode).ended:
                return
            self.episode.success = success
            self.episode.ended = True
            if self._phase == "running":
                self._phase = "idle"
                self._may_go_home = self._profile.home is None or bool(self.episode.stopped)
            self._plan.clear()
            self._rest()
            self._offered = self._observation
            self._changed.notify_all()

    def close(self, reason: str) -> None:
        """Stop the arm, and end the thread."""
        with self._changed:
            if self._phase != "closed":
                self._phase = "closed"
                self._stop(reason)
                self._changed.notify_all()
        self._thread.join()

    def _await_observation(self) -> ArmObservation:
        self._changed.wait_for(lambda: self._offered or self._phase == "closed")
        if self._error:
            raise self._error
        if not self._offered:
            raise ArmClosed
        observation = self._offered
        self._offered = None
        return observation

    def _run(self) -> None:
        due = time.monotonic()
        try:
            while True:
                time.sleep(max(due - time.monotonic(), 0))
                due = max(due + self._period, time.monotonic() + _GRACE * self._period)  # lost time is not made up
                with self._changed:
                    if self._phase == "closed":
                        return
                    self._tick()
        except BaseException as error:
            with self._changed:
                self._error = error
                self._phase = "closed"
                self._changed.notify_all()
                self._link.stop("the policy's process failed")

    def _tick(self) -> None:
        self._link.node.poll()
        operator = self._read_devices()
        if "stop" in operator.events:
            self._stop("the operator stopped it")
        elif "lost" in operator.events:
            self._stop("the joystick fell silent")
        try:
            self._act(operator)
        except UserError as error:  # a frame that cannot be read
            self._stop(str(error))
        self._ticks += 1
        if self._ticks % 2:
            self._announce({"data": json.dumps({"episode": self._episode_number, "phase": self._phase})})

    def _read_devices(self) -> Input:
        """All devices' events, and the axes of the first that guides."""
        merged = Input()
        for device in self._devices:
            read = device.read()
            merged.events.update(read.events)
            if merged.axes is None:
                merged.axes = read.axes
        return merged

    def _act(self, operator: Input) -> None:
        fault = self._link.fault()
        if fault:
            self._interrupt(fault)
            return
        if self._phase == "idle":
            return
        if self._needs_first_motion:
            self._check_first_motion()
            return
        if operator.axes is not None and operator.events & {"open", "close"}:
            self._gripper_closed = "close" in operator.events
        if self._phase == "homing" and not self._may_go_home:
            self._await_clear_way(operator)
            return
        if self._phase == "homing" and operator.axes is None:
            self._go_home()
            return
        if self._phase == "running" or "start" in operator.events:
            self._step_episode(operator)
        else:
            self._phase = "waiting"
            self._tell(f"Episode {self._episode_number}: reset the scene, then press start.")
            self._guide(operator.axes)

    def _step_episode(self, operator: Input) -> None:
        arm = self._link.arm
        self._observation = ArmObservation(self._link.frames(), self._actions.state(arm.position, arm.angles))
        verdicts = operator.events & {"success", "failure"}
        if self._phase != "running":
            self.episode = ArmEpisode()
            self._phase = "running"
            self._ask_policy()
        elif verdicts or len(self.episode.steps) >= self._max_steps:
            self.episode.failed = "failure" in verdicts
            self.end(success=verdicts == {"success"})
            return
        if operator.axes is None and not self._manual:
            self._follow_policy()
        else:
            self._overrule_policy()
            self._guide(operator.axes)

    def _follow_policy(self) -> None:
        if self._request is None and len(self._plan) <= self._lead():
            self._ask_policy()
        if not self._plan:
            self._changed.wait_for(lambda: self._plan or self._phase != "running", _GRACE * self._period)
        if self._phase != "running":
            return
        timeout = self._profile.timeouts.policy
        if self._plan:
            self._play_action(self._plan.popleft())
        elif self._request and time.monotonic() - self._request.time > timeout:
            self._stop(f"the policy took over {timeout:g} s")
        else:
            self.episode.late_ticks += 1
            self._rest()

    def _lead(self) -> int:
        """How many steps before a chunk's end the next one must be asked for."""
        periods = max(self._latencies) / self._period + _LATENCY_MARGIN - _GRACE
        return min(int(periods + 1), self._horizon // 2)

    def _ask_policy(self) -> None:
        self._offered = self._observation
        self._request = _Request(time.monotonic())
        self._changed.notify_all()

    def _play_action(self, action: np.ndarray) -> None:
        if self._request:
            self._request.steps_since += 1
        self._gripper_closed = self._actions.closes(action)
        self._move(self._actions.target(action, self._link.arm.limiter.origin), human=False)

    def _overrule_policy(self) -> None:
        self._plan.clear()
        if self._request:
            self._request.overruled = True
        else:
            self.episode.helped[-1] = True

    def _guide(self, axes: np.ndarray | None) -> None:
        if axes is None:
            self._rest()
        else:
            self._move(self._actions.guided_target(axes, self._link.arm.limiter.origin), human=True)

    def _check_first_motion(self) -> None:
        if self._first_motion is None:
            self._tell("Checking that the arm follows, by a few millimetres on each axis.")
            self._first_motion = first_motion(self._profile, self._link.arm)
        try:
            self._move(next(self._first_motion), human=False)
        except FirstMotionFailed as failure:
            self._stop(failure.stop.stop, failure.stop.kind)
        except StopIteration:
            self._needs_first_motion = False
            self._homing_since = time.monotonic()
            self._rest()

    def _await_clear_way(self, operator: Input) -> None:
        """An episode may end with the hand in a drawer, or holding something. Only a person can see that."""
        self._tell("Drive the arm clear and let go of what it holds, then press start to send it home.")
        self._guide(operator.axes)
        self._may_go_home = "start" in operator.events
        self._homing_since = time.monotonic()

    def _go_home(self) -> None:
        """In a straight line, under the same limits as any motion. The gripper is left as it is."""
        home = self._profile.home
        limits = self._profile.limits
        arm = self._link.arm
        if home is not None and self._profile.grasps.any():
            home = np.where(self._profile.grasps, arm.position, home)
        if home is None or (limits.distances(arm.position, home) <= _AT_HOME * limits.step).all():
            self._phase = "waiting"
        elif time.monotonic() - self._homing_since > _HOME_SECONDS:
            self._stop(f"the arm was not home after {_HOME_SECONDS} s")
        else:
            self._tell("Going home.")
            self._move(self._actions.homing_target(home, arm.position, arm.limiter.origin), human=False)

    def _move(self, target: np.ndarray, human: bool) -> None:
        origin = self._link.arm.limiter.origin
        sent = self._link.send(target, self._gripper_closed)
        self._moving = True
        if self._phase == "running":
            action = self._actions.action(sent, bool(self._gripper_closed), origin)
            self.episode.steps.append(ArmStep(self._observation, action, human, time.time()))

    def _rest(self) -> None:
        if self._moving:
            self._moving = False
            self._link.rest()

    def _stop(self, reason: str, kind: StopKind = "ordinary") -> None:
        self._link.stop(reason, kind)
        self._interrupt(reason)

    def _interrupt(self, reason: str) -> None:
        """The guard is stopped. End the episode, and start from home once it is armed again."""
        self._moving = False
        self._gripper_closed = None
        self._first_motion = None
        self._may_go_home = True
        self._homing_since = time.monotonic()
        if not self.episode.ended:
            self.episode.stopped = reason
            self.end(success=False)
        elif self._phase == "waiting":
            self._phase = "homing"
        if self._phase != "closed":
            self._tell(f"The arm is stopped: {reason}. {self._how_to_arm}")

    def _tell(self, notice: str) -> None:
        if notice != self._notice:
            self._notice = notice
            self._say(notice)
