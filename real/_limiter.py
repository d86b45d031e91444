"""How far a command may take the arm. The link and the guard each apply this.

A compliant arm hangs below its target by its sag, and friction keeps it short of it. A target that started from the
measured position would let it sink by that sag at every step. So each target starts from the last one, unless the
profile's `actions.origin` is `measured`.
"""

import time

import numpy as np

from vla_rl.real import _rotations
from vla_rl.real._limits import SPEED_WINDOW, Trail
from vla_rl.real._profile import Profile


class Limiter:
    """Cuts targets to the limits, given where the arm is and where it has been sent."""

    _position: np.ndarray

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._limits = profile.limits
        self._measured = Trail(profile.limits)
        self.sag = np.zeros(len(profile.limits.step))  # the offset from the arm to a target that holds it there
        self.restart()

    def restart(self) -> None:
        """Forget all targets, as at each arming."""
        self._targets = Trail(self._limits)
        self._target: np.ndarray | None = None
        self._target_when_measured: np.ndarray | None = None
        self._usual_orientation: np.ndarray | None = None
        self._rotation = self._limits.rotation

    def measure(self, position: np.ndarray) -> None:
        """Note where the arm is."""
        self._position = position
        self._target_when_measured = self._target
        if not self._profile.keeps_target:
            self._measured.add(time.monotonic(), position)

    @property
    def holding_target(self) -> np.ndarray:
        """The target that would hold the arm where it is."""
        return self._limits.moved(self._position, self.sag) if self.sag.any() else self._position

    @property
    def origin(self) -> np.ndarray:
        """The position that the next delta starts from."""
        return self.holding_target if self._target is None else self._target

    def limit(self, wanted: np.ndarray) -> np.ndarray:
        """Return the target to send in place of `wanted`, and take it as sent."""
        allowed = self._within_rotation(self._limits.clipped(wanted))
        if not self._profile.keeps_target:
            return self._advance_from_measured(allowed)
        self._target = self._advance_from_target(self._near_arm(allowed))
        self._targets.add(time.monotonic(), self._target)
        return self._target

    def _within_rotation(self, target: np.ndarray) -> np.ndarray:
        """The usual orientation is home's, or else the hand's at its first command since arming."""
        if not self._limits.cartesian:
            return target
        if self._usual_orientation is None:
            home = self._profile.home
            self._usual_orientation = self._position[3:] if home is None else home[3:]
            # A hand that starts beyond the range is not turned back unasked.
            at_start = np.linalg.norm(_rotations.between(self._usual_orientation, self._position[3:]))
            self._rotation = max(self._rotation, float(at_start))
        turn = _rotations.between(self._usual_orientation, target[3:])
        angle = np.linalg.norm(turn)
        if angle <= self._rotation:
            return target
        return np.concatenate([target[:3], _rotations.turned(self._usual_orientation, turn * self._rotation / angle)])

    def _advance_from_measured(self, wanted: np.ndarray) -> np.ndarray:
        """By no more than a step, nor than is left of the distance that the speed allows."""
        limits = self._limits
        left = limits.speed * SPEED_WINDOW - self._measured.reach()
        move = limits.shortened(limits.offset(self._position, wanted), left.clip(0, limits.step))
        return limits.moved(self._position, move)

    def _near_arm(self, wanted: np.ndarray) -> np.ndarray:
        """Keep the target within a step of the arm on each axis, which bounds the force of a compliant one.

        On each axis it stays between the last target and `wanted`, so an arm that sinks never drags it along.
        """
        limits = self._limits
        here = self.holding_target
        to_last = limits.offset(here, self.origin)
        to_wanted = limits.offset(here, wanted)
        near = limits.shortened(to_wanted, limits.step)
        return limits.moved(here, near.clip(np.minimum(to_last, to_wanted), np.maximum(to_last, to_wanted)))

    def _advance_from_target(self, wanted: np.ndarray) -> np.ndarray:
        """By no more than the speed allows, nor than a step for each measurement."""
        limits = self._limits
        last = self.origin
        if self._target_when_measured is None:
            self._target_when_measured = last
        self._targets.add(time.monotonic(), last)
        left_of_speed = limits.speed * SPEED_WINDOW - self._targets.reach()
        left_of_step = limits.step - limits.distances(self._target_when_measured, last)
        left = np.minimum(left_of_speed, left_of_step).clip(min=0)
        return limits.moved(last, limits.shortened(limits.offset(last, wanted), left))
