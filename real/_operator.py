"""The person at the arm, by keyboard or by a Joy topic. They start, judge and guide episodes here."""

import os
import select
import termios
import time
import tty
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from vla_rl.real._node import JOY, Node
from vla_rl.real._profile import JoySection

KEYBOARD_HELP = (
    "Enter: start. y, n: success, failure. Space: stop. c, v: close, open.\n"
    "w/s, a/d, r/f: x, y, z. u/o, i/k, j/l: roll, pitch, yaw. In joint space, those and t/g move joints 1 to 7."
)
_KEY_EVENTS = {"\n": "start", "y": "success", "n": "failure", " ": "stop", "c": "close", "v": "open"}
_KEY_EVENTS |= {"!": "arm", "\t": "clutch"}  # only a `Console` acts on these
_AXIS_KEYS = ("ws", "ad", "rf", "uo", "ik", "jl", "tg")  # for each axis: forward, and back
_KEY_SPEED = 0.4  # of a full action
_KEY_SECONDS = 0.12  # longer than the gap between a held key's repeats
_CONTROL_SECONDS = 0.6  # a person keeps the arm this long after their last input
_HELD_EVENTS = {"stop", "open", "close"}  # these count for as long as their button is down


@dataclass
class Input:
    """What the operator did since the last tick."""

    events: set[str] = field(default_factory=set)  # names of buttons, or "lost" if the device has died
    axes: np.ndarray | None = None  # from -1 to 1, while the person has the arm


class InputDevice(Protocol):
    """A keyboard or a joystick."""

    def read(self) -> Input:
        """Return the input since the last call, without waiting."""


def has_keyboard() -> bool:
    """Return whether this process may read a terminal. A job in the background may not."""
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


class Keyboard:
    """Single keys from a terminal. `size` is the number of axes."""

    def __init__(self, size: int, terminal: int = 0) -> None:
        self._size = size
        self._terminal = terminal
        self._saved_settings = termios.tcgetattr(terminal)
        self._axes = np.zeros(size)
        self._pressed_at = -np.inf
        tty.setcbreak(terminal)  # Ctrl-C still interrupts

    def read(self) -> Input:
        """Return the input since the last call."""
        keys = self._typed()
        for key in keys:
            direction = self._direction(key)
            if direction.any() or key in "cv":
                self._axes = _KEY_SPEED * direction
                self._pressed_at = time.monotonic()
        events = {_KEY_EVENTS[key] for key in keys if key in _KEY_EVENTS}
        idle = time.monotonic() - self._pressed_at
        if idle > _CONTROL_SECONDS:
            return Input(events)
        if idle >= _KEY_SECONDS:
            return Input(events, np.zeros(self._size))
        return Input(events, self._axes)

    def close(self) -> None:
        """Put the terminal back as it was."""
        termios.tcsetattr(self._terminal, termios.TCSAFLUSH, self._saved_settings)

    def _typed(self) -> str:
        readable, _, _ = select.select([self._terminal], [], [], 0)
        if not readable:
            return ""
        keys = os.read(self._terminal, 1024).decode(errors="ignore")
        return keys.partition("\x1b")[0].lower()  # an arrow key ends in a letter

    def _direction(self, key: str) -> np.ndarray:
        direction = np.zeros(self._size)
        for axis, keys in enumerate(_AXIS_KEYS[: self._size]):
            if key in keys:
                direction[axis] = 1 if key == keys[0] else -1
        return direction


class Joystick:
    """A Joy topic. The axes count only while the guide button is down, so a stick that drifts never takes the arm."""

    def __init__(self, node: Node, joy: JoySection, timeout: float) -> None:
        self._joy = joy
        self._timeout = timeout
        self._pressed = set(joy.buttons)  # one that is down from the start was not pressed
        self._events: set[str] = set()
        self._axes: np.ndarray | None = None
        self._heard_at = -np.inf
        node.subscribe(joy.topic, JOY, self._on_joy, reliable=False, depth=16)

    def read(self) -> Input:
        """Return the input since the last call."""
        events = self._events
        self._events = set()
        if self._axes is not None and time.monotonic() - self._heard_at > self._timeout:
            self._axes = None
            return Input({"lost"})  # handing the arm to the policy would surprise the person who holds it
        return Input(events, self._axes)

    def _on_joy(self, message: Any) -> None:
        pressed = self._joy.pressed(message)
        self._events.update(pressed - self._pressed, pressed & _HELD_EVENTS)
        self._pressed = pressed
        self._heard_at = time.monotonic()
        if "guide" in pressed:
            axes = [message.axes[index] if 0 <= index < len(message.axes) else 0.0 for index in self._joy.axes]
            self._axes = np.nan_to_num(np.array(axes)).clip(-1, 1) * self._joy.gains
        else:
            self._axes = None
