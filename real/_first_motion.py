"""Before a policy may run, prove with a few millimetres on each axis that commands and measurements agree."""

import time
from collections.abc import Iterator

import numpy as np

from vla_rl.real._messages import Stop
from vla_rl.real._profile import Profile
from vla_rl.real._state import ArmState
from vla_rl.real._tracking import MAX_SAG, SETTLED_SECONDS, Stillness

# In `Limits.unit`s, which are millimetres for a hand.
_ENOUGH = 2  # along the axis
_BACKWARD = 1
_SIDEWAYS = 5
_SPEED = 20  # of the target, in a second

_LEAD_SECONDS = 1.0  # for which the target moves, to overcome friction
_AXIS_SECONDS = 1.5
_PAUSE_SECONDS = 0.1
_SETTLING_SECONDS = 3.0
_FRAMES = "Check that the controller and the profile have the same frame, tool and joints"


class FirstMotionFailed(Exception):
    """The arm did not do as it was told."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop.stop)
        self.stop = stop


def first_motion(profile: Profile, arm: ArmState) -> Iterator[np.ndarray]:
    """Yield a target for each tick: stay, and then move a little along x, y and z, or each joint.

    Raises `FirstMotionFailed` as soon as the arm disagrees.
    """
    yield from _stay(profile, arm, 1.5 * SETTLED_SECONDS)  # long enough for the guard to learn the sag
    for axis in np.flatnonzero(~profile.grasps[: len(profile.limits.low)]).tolist():
        yield from _nudge(profile, arm, axis)
        yield from _stay(profile, arm, _PAUSE_SECONDS)


def _stay(profile: Profile, arm: ArmState, seconds: float) -> Iterator[np.ndarray]:
    """Ask for no motion, until the arm has been still for `seconds`."""
    limits = profile.limits
    stillness = Stillness(limits)
    start = arm.position
    deadline = time.monotonic() + _SETTLING_SECONDS
    while stillness.seconds(arm.position) < seconds and time.monotonic() < deadline:
        went = limits.offset(start, arm.position)
        if (np.abs(went) > MAX_SAG * limits.unit).any():
            cause = f"told to stay, the arm went {limits.describe(went)}. {_FRAMES}, and that it can bear its load"
            raise FirstMotionFailed(Stop(cause, "runaway"))
        yield arm.limiter.origin


def _nudge(profile: Profile, arm: ArmState, axis: int) -> Iterator[np.ndarray]:
    """Lead the arm along one axis, until it follows."""
    limits = profile.limits
    start = arm.position
    room_ahead = limits.high[axis] - start[axis]
    room_behind = start[axis] - limits.low[axis]
    room_needed = _SPEED * _LEAD_SECONDS * limits.unit[axis]
    sign = 1 if room_ahead >= min(room_needed, room_behind) else -1  # a hand goes up if it can
    delta = np.zeros(len(limits.step))
    delta[axis] = sign * _SPEED * limits.unit[axis] / profile.actions.rate_hz
    sent = f"sent along {'+' if sign > 0 else '-'}{limits.axes[axis]}"

    for tick in range(round(_AXIS_SECONDS * profile.actions.rate_hz)):
        leads = tick < _LEAD_SECONDS * profile.actions.rate_hz
        yield limits.moved(arm.limiter.origin, delta) if leads else arm.limiter.origin
        went = limits.offset(start, arm.position)
        units = (went / limits.unit)[: len(limits.low)]
        along = sign * units[axis]
        if along < -_BACKWARD or (np.abs(np.delete(units, axis)) > _SIDEWAYS).any():
            raise FirstMotionFailed(Stop(f"{sent}, the arm went {limits.describe(went)}. {_FRAMES}"))
        if along >= _ENOUGH:
            return
    cause = f"{sent}, the arm did not follow. Check that its controller is active, and its hardware running"
    raise FirstMotionFailed(Stop(cause, "stalled"))
