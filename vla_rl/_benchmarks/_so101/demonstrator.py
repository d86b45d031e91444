"""How a scripted person moves the leader arm. They know where the cube and the mat are."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

RATE_HZ = 50
Waypoint = tuple[float, np.ndarray]  # the seconds that it takes to get there, and the joints' angles

# Of assets/so101.xml, in metres: forward and up.
_PAN_AXIS = 0.0388
_SHOULDER = complex(0.0304, 0.1166)
_UPPER_ARM = complex(0.028, 0.1126)
_FOREARM = complex(0.1349, 0.0052)
_HAND = 0.159  # from the wrist to the fingertips

_SHORT = 0.012  # only the outer jaw moves, so the hand comes down this far short of the cube's centre
_LOW, _HIGH = 0.012, 0.06  # the fingertips' heights, of which the arm's sag takes some
_OPEN, _CLOSED = 0.6, 0.0
_UNSTEADINESS = 0.01  # of the high waypoints, so that the demonstrations show corrections


def pick_and_place(cube: np.ndarray, mat: np.ndarray, rng: np.random.Generator) -> list[Waypoint]:
    """Return the waypoints that put the cube on the mat."""

    def above(place: np.ndarray, gripper: float) -> np.ndarray:
        return _pointing_down(place + rng.normal(0, _UNSTEADINESS, 2), _HIGH, gripper)

    return [
        (0.7, above(cube, _OPEN)),
        (0.5, _pointing_down(cube, _LOW, _OPEN)),
        (0.5, _pointing_down(cube, _LOW, _CLOSED)),
        (0.3, above(cube, _CLOSED)),
        (0.7, above(mat, _CLOSED)),
        (0.4, _pointing_down(mat, _LOW, _CLOSED)),
        (0.4, _pointing_down(mat, _LOW, _OPEN)),
        (0.4, above(mat, _OPEN)),
    ]


def path(start: np.ndarray, waypoints: Sequence[Waypoint]) -> Iterator[np.ndarray]:
    """Yield the joints' angles at `RATE_HZ`."""
    for seconds, end in waypoints:
        yield from np.linspace(start, end, round(seconds * RATE_HZ) + 1)[1:]
        start = end


def _pointing_down(place: np.ndarray, height: float, gripper: float) -> np.ndarray:
    """The joints that have the jaws around `place`. Links are complex numbers in the arm's own plane."""
    forward = place[0] - _PAN_AXIS
    wrist = complex(math.hypot(forward, place[1]) - _SHORT, height + _HAND) - _SHOULDER
    cosine = (abs(wrist) ** 2 + abs(_UPPER_ARM) ** 2 - abs(_FOREARM) ** 2) / (2 * abs(wrist) * abs(_UPPER_ARM))
    upper_arm = abs(_UPPER_ARM) * np.exp(1j * (np.angle(wrist) + math.acos(cosine)))
    lift = np.angle(_UPPER_ARM / upper_arm)  # a joint's angle pitches its link down
    forearm_pitch = np.angle(_FOREARM / (wrist - upper_arm))
    pan = -math.atan2(place[1], forward)
    return np.array([pan, lift, forearm_pitch - lift, math.pi / 2 - forearm_pitch, 0, gripper])
