"""The thread that moves one arm, a step at each tick of its clock, whatever the policy is doing.

Between episodes it waits to be armed, goes home, and lets the operator reset the scene. In an episode it plays the
policy's chunks, and asks for the next one early enough that it arrives as this one ends.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.real._actions import Actions
from vla_rl.real._link import Link
from vla_rl.real._node import TEXT
from vla_rl.real._operator import Input

_GRACE = 0.5  # of a period: a chunk that comes this soon still starts on its own tick
_HOME_SECONDS = 30
_AT_HOME = 0.25  # of a step


@dataclass(frozen=True)
class View:
    frames: dict[str, np.ndarray]
    state: np.ndarray


@dataclass(frozen=True)
class Step:
    view: View  # before the action
    action: np.ndarray  # as sent, after the limits
    human: bool
    time: float


@dataclass
class Take:
    """An episode as the arm lived it."""

    steps: list[Step] = field(default_factory=list)
    helped: list[bool] = field(default_factory=list)  # for each of the policy's decisions: whether a person cut in
    success: bool = False
    ended: bool = False
    stopped: str | None = None  # the fault that ended it
    late: int = 0  # ticks on which the arm held, for want of a chunk


class Closed(Exception):
    """The arm was given up while someone waited for it."""


class Pilot:
    _seen: View  # at the latest tick of an episode

    def __init__(
        self, link: Link, inputs: Sequence[Any], max_steps: int, manual: bool, say: Callable[[str], None]
    ) -> None:
        self._link, self._inputs, self._max_steps, self._manual, self._say = link, inputs, max_steps, manual, say
        self._profile, self._actions = link.profile, Actions(link.profile)
        self._period = 1 / self._actions.spec.rate_hz
        self._announce = link.node.publisher(link.profile.topic("episode"), TEXT)
        link.open()
        self._changed = threading.Condition()
        self.take, self._number, self._phase, self._notice = Take(ended=True), 0, "idle", ""
        self._plan: deque[np.ndarray] = deque()
        self._view: View | None = None  # for the policy, until it takes it
        self._asked: float | None = None  # when the view that the policy is answering was seen
        self._overruled = False  # whether a person has had the arm since then
        self._ran = self._horizon = 0  # steps since that view; the last chunk's length
        self._latencies: deque[float] = deque([0.0], 5)
        self._closed: bool | None = None
        self._moving, self._homing_since, self._ticks = False, 0.0, 0
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def begin(self) -> View:
        """Returns when the operator starts the next episode."""
        with self._changed:
            self.end(False)
            self._number, self._view, self._homing_since = self._number + 1, None, time.monotonic()
            self._phase = "homing" if self._phase == "idle" else self._phase
            return self._next_view()

    def play(self, chunk: np.ndarray) -> View:
        """Returns when the next chunk is wanted, or the episode has ended."""
        with self._changed:
            self.take.helped.append(self._overruled)
            if self.take.ended:
                self._view = self._seen
            elif not np.isfinite(chunk).all():
                self._stop("the policy gave NaN")
            elif not self._overruled and self._asked is not None:
                self._latencies.append(time.monotonic() - self._asked)
                # Its first actions are for the steps that ran meanwhile. A tick of holding is no step.
                self._plan, self._horizon = deque(chunk[self._ran :]), len(chunk)
                self._changed.notify_all()
            self._asked = None
            return self._next_view()

    def end(self, success: bool, take: Take | None = None) -> None:
        """With `take`, only if that episode is still under way."""
        with self._changed:
            if not (take or self.take).ended:
                self.take.success, self.take.ended = success, True
                self._phase = "idle" if self._phase == "running" else self._phase
                self._plan.clear()
                self._rest()
                self._view = self._seen
                self._changed.notify_all()

    def close(self, reason: str) -> None:
        with self._changed:
            if self._phase != "closed":
                self._phase = "closed"
                self._stop(reason)
                self._changed.notify_all()
        self._thread.join()

    def _next_view(self) -> View:
        self._changed.wait_for(lambda: self._view or self._phase == "closed")
        if self._error:
            raise self._error
        if not self._view:
            raise Closed
        view, self._view = self._view, None
        return view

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
                self._error, self._phase = error, "closed"
                self._changed.notify_all()
                self._link.stop("the policy's process failed")

    def _tick(self) -> None:
        self._link.node.poll()
        inputs: list[Input] = [source.read() for source in self._inputs]
        events = set().union(*(each.events for each in inputs))
        axes = next((each.axes for each in inputs if each.axes is not None), None)
        if events & {"stop", "lost"}:
            self._stop("the operator stopped it" if "stop" in events else "the joystick fell silent")
        try:
            if fault := self._link.fault():
                self._interrupt(fault)
            elif self._phase == "homing" and axes is None:
                self._go_home()
            elif self._phase != "idle":
                self._obey(events, axes)
        except UserError as error:  # a frame that cannot be read
            self._stop(str(error))
        self._ticks += 1
        if self._ticks % 2:
            self._announce({"data": json.dumps({"episode": self._number, "phase": self._phase})})

    def _obey(self, events: set[str], axes: np.ndarray | None) -> None:
        if events & {"open", "close"} and axes is not None:
            self._closed = "close" in events
        if self._phase != "running" and "start" not in events:
            self._phase = "waiting"
            self._tell(f"Episode {self._number}: reset the scene, then press start.")
            return self._guide(axes)
        self._seen = View(self._link.frames(), self._actions.state(self._link.arm.position, self._link.arm.angles))
        if self._phase != "running":
            self.take, self._phase = Take(), "running"
            self._ask()
        elif events & {"success", "failure"} or len(self.take.steps) >= self._max_steps:
            return self.end("success" in events and "failure" not in events)
        if axes is None and not self._manual:
            return self._follow()
        self._plan.clear()
        if self._asked is None:
            self.take.helped[-1] = True
        else:
            self._overruled = True
        return self._guide(axes)

    def _follow(self) -> None:
        lead = min(int(max(self._latencies) / self._period + 1.1 - _GRACE), self._horizon // 2)
        if self._asked is None and len(self._plan) <= lead:
            self._ask()
        if not self._plan:
            self._changed.wait_for(lambda: self._plan or self._phase != "running", _GRACE * self._period)
        if self._phase != "running":
            return
        if self._plan:
            self._ran += 1
            target, self._closed = self._actions.target(self._plan.popleft(), self._link.arm.position)
            self._move(target, human=False)
        elif self._asked is not None and time.monotonic() - self._asked > self._profile.timeouts["policy"]:
            self._stop(f"the policy took over {self._profile.timeouts['policy']:g} s")
        else:
            self.take.late += 1
            self._rest()

    def _ask(self) -> None:
        self._view, self._asked, self._ran, self._overruled = self._seen, time.monotonic(), 0, False
        self._changed.notify_all()

    def _guide(self, axes: np.ndarray | None) -> None:
        if axes is None:
            self._rest()
        else:
            self._move(self._actions.nudged(axes, self._link.arm.position), human=True)

    def _go_home(self) -> None:
        """In a straight line, under the same limits as any motion. The gripper is left as it is."""
        home, limits = self._profile.home, self._profile.limits
        if (
            home is None
            or (limits.lengths(limits.offset(self._link.arm.position, home)) <= _AT_HOME * limits.step).all()
        ):
            self._phase = "waiting"
        elif time.monotonic() - self._homing_since > _HOME_SECONDS:
            self._stop(f"the arm was not home after {_HOME_SECONDS} s")
        else:
            self._tell("Going home.")
            self._move(home, human=False)

    def _move(self, target: np.ndarray, human: bool) -> None:
        sent, self._moving = self._link.send(target, self._closed), True
        if self._phase == "running":
            action = self._actions.action(sent, bool(self._closed), self._link.arm.position)
            self.take.steps.append(Step(self._seen, action, human, time.time()))

    def _rest(self) -> None:
        if self._moving:
            self._moving = False
            self._link.rest()

    def _stop(self, reason: str) -> None:
        self._link.stop(reason)
        self._interrupt(reason)

    def _interrupt(self, reason: str) -> None:
        self._moving, self._closed, self._homing_since = False, None, time.monotonic()
        if not self.take.ended:
            self.take.stopped = reason
            self.end(False)
        elif self._phase == "waiting":
            self._phase = "homing"
        if self._phase != "closed":
            self._tell(f"The arm is stopped: {reason}. Arm it at the guard.")

    def _tell(self, notice: str) -> None:
        if notice != self._notice:
            self._notice = notice
            self._say(notice)
