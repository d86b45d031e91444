"""The operator's controls beside a guard in this process: a key that arms it, a robot's buttons, and its leader arm."""

from collections.abc import Callable

import numpy as np

from vla_rl.real._link import Link
from vla_rl.real._operator import Input, InputDevice
from vla_rl.real._station import Station

CONSOLE_HELP = "!: arm. Tab: take the arm with the leader, or give it back."
_ALIGNED = 0.15  # radians: a leader's joint that is this near to the arm's is followed as it is


class Console:
    """An `InputDevice` that adds all of those to the `keyboard`, if there is one."""

    def __init__(self, station: Station, link: Link, keyboard: InputDevice | None, say: Callable[[str], None]) -> None:
        self._station = station
        self._link = link
        self._keyboard = keyboard
        self._say = say
        self._clutch_is_in = False
        self._offset: np.ndarray | None = None  # from the leader to the arm's target, while the leader has the arm

    def read(self) -> Input:
        """Return the input since the last call."""
        typed = self._keyboard.read() if self._keyboard else Input()
        if "arm" in typed.events and "stop" not in typed.events:
            self._station.arm()
        events = set(typed.events)
        while not self._station.presses.empty():
            events.add(self._station.presses.get())
        axes = self._follow_leader("clutch" in typed.events)
        return Input(events, typed.axes if axes is None else axes)

    def _follow_leader(self, clutch_pressed: bool) -> np.ndarray | None:
        """Return the axes that lead the arm after the leader, if that has it."""
        bridge = self._station.bridge
        leader = bridge.leader if bridge else None
        status = self._link.status
        if bridge is None or leader is None or status is None or status.armed_at is None:
            self._clutch_is_in = False
            self._offset = None
            return None
        if clutch_pressed:
            self._clutch_is_in = not self._clutch_is_in
            self._say("The leader has the arm." if self._clutch_is_in else "The leader has let go.")
        if not (self._clutch_is_in or "guide" in bridge.buttons):
            self._offset = None
            return None

        profile = self._link.profile
        origin = self._link.arm.limiter.origin
        if self._offset is None:  # the leader lies wherever it was left, and the arm must not swing there
            apart = origin - leader
            self._offset = np.where(np.abs(apart) > _ALIGNED, apart, 0)
        return ((leader + self._offset - origin) / profile.guided_step).clip(-1, 1)
