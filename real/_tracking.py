"""Whether the arm goes where it is sent. Limits on targets say nothing of that."""

import math
import time

import numpy as np

from vla_rl.real._limits import SPEED_WINDOW, Limits, Trail
from vla_rl.real._messages import Stop
from vla_rl.real._profile import Profile
from vla_rl.real._state import ArmState

SETTLED_SECONDS = 0.2  # an arm that has been still this long is in balance
MAX_SAG = 20  # in `Limits.unit`s
_JUST_NOW = 0.01  # seconds: less than a tick
_STILL = 0.5  # units
_STRAINED = 0.9  # of a step: the target can hardly be farther ahead
_PULLED_AWAY = 1.1  # steps: no target is put that far ahead, so the arm has left it
_RUNAWAY = 2  # steps
_CATCHING_UP = 1.5  # steps that an arm may gain on its targets within the speed's window
_DRIFT_SECONDS = 2.0  # over which motion is compared with the deltas that were sent
_DRIFT_SLACK = 1.25  # an arm lags, so its motion is more recent than its deltas, and has faded less
_RUNAWAY_CAUSES = "A load is too heavy, something else moves it, or the controller has another frame or tool"
_STALL_CAUSES = "It is blocked, its hardware has stopped, or its controller is not active"


class Stillness:
    """How long a position has not changed by more than a sensor's noise."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._position: np.ndarray | None = None
        self._since = 0.0

    def seconds(self, position: np.ndarray) -> float:
        """Note the newest position, and return how long it has held."""
        limits = self._limits
        if self._position is None or (limits.distances(self._position, position) > _STILL * limits.unit).any():
            self._position = position
            self._since = time.monotonic()
        return time.monotonic() - self._since


class _Drift:
    """Motion that no delta asked for. Both are added up, and fade."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._went = np.zeros(len(limits.step))
        self._asked_forward = np.zeros(len(limits.step))
        self._asked_back = np.zeros(len(limits.step))
        self._position: np.ndarray | None = None
        self._updated_at = time.monotonic()

    def ask(self, delta: np.ndarray) -> None:
        """Note a delta from the measured position."""
        self._asked_forward += delta.clip(min=0)
        self._asked_back += delta.clip(max=0)

    def update(self, position: np.ndarray) -> np.ndarray:
        """Note the newest position, and return the offset that nobody asked for."""
        now = time.monotonic()
        for total in (self._went, self._asked_forward, self._asked_back):
            total *= math.exp((self._updated_at - now) / _DRIFT_SECONDS)
        if self._position is not None:
            self._went += self._limits.offset(self._position, position)
        self._position = position
        self._updated_at = now
        return self._went - self._went.clip(_DRIFT_SLACK * self._asked_back, _DRIFT_SLACK * self._asked_forward)


class Tracking:
    """Compares the arm with the target that its driver holds. It also learns the arm's sag, for the limiter."""

    def __init__(self, profile: Profile, state: ArmState) -> None:
        self._profile = profile
        self._limits = profile.limits
        self._state = state
        self.restart()

    def restart(self) -> None:
        """Forget all but the sag."""
        limits = self._limits
        self._trail = Trail(limits)
        self._arm_stillness = Stillness(limits)
        self._target_stillness = Stillness(limits)
        self._error_when_aimed = np.zeros(len(limits.step))  # when the target last changed
        self._strained_since = math.inf
        self._drift = _Drift(limits)
        self._unanswered = np.zeros(len(limits.step))  # the deltas since the arm last moved, added up

    def note_command(self, target: np.ndarray) -> None:
        """Note a target that was sent."""
        if not self._profile.keeps_target:
            delta = self._limits.offset(self._state.position, target)
            self._drift.ask(delta)
            self._unanswered += delta * ~self._profile.grasps

    def check(self, target: np.ndarray) -> Stop | None:
        """Return why the arm must stop, if there is a reason. Call it at each tick on which there is a target."""
        still_seconds = self._arm_stillness.seconds(self._state.position)
        sank = self._learn_sag(target, still_seconds)
        error = self._limits.offset(self._state.limiter.holding_target, target) * ~self._profile.grasps
        if (np.abs(error) > np.maximum(_RUNAWAY * self._limits.step, MAX_SAG * self._limits.unit)).any():
            return self._left_target(error)
        if self._is_stalled(error, still_seconds):
            if sank or (np.abs(error) > _PULLED_AWAY * self._limits.step).any():
                return self._left_target(error)
            return Stop(f"the arm did not follow a target {self._limits.describe(error)}. {_STALL_CAUSES}", "stalled")
        return self._overspeed() or self._drifted()

    def _left_target(self, error: np.ndarray) -> Stop:
        return Stop(f"the arm left its target by {self._limits.describe(-error)}. {_RUNAWAY_CAUSES}", "runaway")

    def _learn_sag(self, target: np.ndarray, still_seconds: float) -> bool:
        """Return whether the arm has moved away from a target that stood still, as only a force makes it.

        An arm that merely stays behind may be braked, and that must never be taken for sag.
        """
        limits = self._limits
        limiter = self._state.limiter
        error = limits.offset(self._state.position, target) * ~self._profile.grasps
        aimed_seconds = self._target_stillness.seconds(target)
        if aimed_seconds < _JUST_NOW:
            self._error_when_aimed = error
        grew = np.abs(error) > np.abs(self._error_when_aimed) + limits.unit
        settled = min(still_seconds, aimed_seconds) >= SETTLED_SECONDS
        if settled and self._profile.keeps_target:
            shrank = np.abs(error) < np.abs(limiter.sag)
            believable = np.abs(error) <= MAX_SAG * limits.unit
            limiter.sag = np.where((grew | shrank) & believable, error, limiter.sag)
        return bool(grew.any())

    def _is_stalled(self, error: np.ndarray, still_seconds: float) -> bool:
        now = time.monotonic()
        if still_seconds < _JUST_NOW:
            self._unanswered[:] = 0
        asked = error if self._profile.keeps_target else self._unanswered
        if (self._limits.lengths(asked) >= _STRAINED * self._limits.step).any():
            self._strained_since = min(self._strained_since, now)
        else:
            self._strained_since = math.inf
        return min(now - self._strained_since, still_seconds) > self._profile.timeouts.stall

    def _overspeed(self) -> Stop | None:
        limits = self._limits
        self._trail.add(time.monotonic(), self._state.position)
        seconds = max(self._trail.seconds, SPEED_WINDOW)
        if (self._trail.reach() <= limits.speed * seconds + _CATCHING_UP * limits.step).all():
            return None
        moved = limits.describe(limits.offset(self._trail.earliest, self._state.position))
        return Stop(f"the arm went too fast: {moved} in {self._trail.seconds:.2f} s. {_RUNAWAY_CAUSES}", "runaway")

    def _drifted(self) -> Stop | None:
        """Targets that start from the measured position follow a sinking arm down, so it never leaves them."""
        if self._profile.keeps_target:
            return None
        drift = self._drift.update(self._state.position)
        if (np.abs(drift) <= np.maximum(self._limits.step, MAX_SAG * self._limits.unit)).all():
            return None
        reason = f"the arm drifted by {self._limits.describe(drift)}. {_RUNAWAY_CAUSES}"
        if self._profile.command.type != "twist":
            reason += ". For a load, set actions.origin to target"
        return Stop(reason, "runaway")
