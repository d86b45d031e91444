"""The person at the arm, by keyboard or by a Joy topic. They start, judge and guide episodes here, but cannot arm."""

import os
import select
import termios
import time
import tty
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl.real._node import JOY, Node
from vla_rl.real._profile import Profile

KEYS = (
    "Enter: start. y, n: success, failure. Space: stop. c, v: close, open.\n"
    "w/s, a/d, r/f: x, y, z. u/o, i/k, j/l: roll, pitch, yaw. In joint space, those and t/g move joints 1 to 7."
)
_EVENTS = {"\n": "start", "y": "success", "n": "failure", " ": "stop", "c": "close", "v": "open"}
_AXES = ("ws", "ad", "rf", "uo", "ik", "jl", "tg")
_KEY_SPEED, _KEY_SECONDS = 0.4, 0.12  # of a full action; longer than the gap between a held key's repeats
_CONTROL_SECONDS = 0.6  # a person keeps the arm this long after their last input


@dataclass
class Input:
    events: set[str] = field(default_factory=set)
    axes: np.ndarray | None = None  # from -1 to 1, while the person has the arm


def has_keyboard() -> bool:
    """A job in the background may not read its terminal."""
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


class Keyboard:
    def __init__(self, size: int, terminal: int = 0) -> None:
        self._size, self._terminal, self._settings = size, terminal, termios.tcgetattr(terminal)
        tty.setcbreak(terminal)  # Ctrl-C still interrupts
        self._axes, self._pressed = np.zeros(size), -np.inf

    def read(self) -> Input:
        ready = select.select([self._terminal], [], [], 0)[0]
        keys = os.read(self._terminal, 1024).decode(errors="ignore") if ready else ""
        keys = keys.partition("\x1b")[0].lower()  # an arrow key ends in a letter
        for key in keys:
            axes = np.array([(key == pair[0]) - (key == pair[1]) for pair in _AXES] + [0] * self._size)[: self._size]
            if axes.any() or key in "cv":
                self._axes, self._pressed = _KEY_SPEED * axes, time.monotonic()
        idle = time.monotonic() - self._pressed
        held = None if idle > _CONTROL_SECONDS else self._axes * (idle < _KEY_SECONDS)
        return Input({_EVENTS[key] for key in keys if key in _EVENTS}, held)

    def close(self) -> None:
        termios.tcsetattr(self._terminal, termios.TCSAFLUSH, self._settings)


class Joystick:
    """The axes count only while the guide button is down, so a stick that drifts never takes the arm."""

    def __init__(self, node: Node, profile: Profile) -> None:
        assert profile.joy
        self._joy, self._timeout = profile.joy, profile.timeouts["watchdog"]
        self._down: set[str] | None = None
        self._input, self._heard = Input(), -np.inf
        node.subscribe(profile.joy["topic"], JOY, self._on_joy, reliable=False, depth=16)

    def read(self) -> Input:
        events, axes, self._input.events = self._input.events, self._input.axes, set()
        if axes is not None and time.monotonic() - self._heard > self._timeout:
            self._input.axes = None
            return Input({"lost"})  # handing the arm to the policy would surprise the person who holds it
        return Input(events, axes)

    def _on_joy(self, message: Any) -> None:
        pressed = np.flatnonzero(message.buttons).tolist()
        down = {name for name, number in self._joy["buttons"].items() if number in pressed}
        self._input.events |= down - (down if self._down is None else self._down) | down & {"stop", "open", "close"}
        self._down, self._heard = down, time.monotonic()
        axes = np.array([message.axes[index] if 0 <= index < len(message.axes) else 0.0 for index in self._joy["axes"]])
        self._input.axes = np.nan_to_num(axes).clip(-1, 1) * self._joy["gains"] if "guide" in down else None
