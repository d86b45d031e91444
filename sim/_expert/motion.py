"""Feedback laws that bring the hand to a pose: over the clutter, then down a funnel, then in along one direction."""

import math
from dataclasses import dataclass

import numpy as np

from vla_rl.sim._expert.scene import UP, Scene

# An opening is the distance of one finger from the middle.
WIDE = 0.04
NARROW = 0.02
SHUT = 0.0
RELEASED = 0.015  # an opening that is clear of a rim or a handle
HOME = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1.0]])  # the hand straight down, its fingers along the world's y
FULL_SPEED = 0.05  # the error at which an action saturates
LEAD = 0.04  # how far the hand aims ahead of what it pushes or pulls
# The hand's underside, in its own frame.
FINGERTIPS = np.array([[-0.045, 0, 0.009], [0, 0, 0.009], [0.045, 0, 0.009]])
PALM = np.array([[x, y, -0.031] for x in np.linspace(-0.1, 0.1, 7) for y in (-0.028, 0.028)])

_GAIN = 1 / FULL_SPEED  # the arm then closes about a quarter of the error in each step
_MAX_TURN = 0.5  # of a full-scale action
_OPENING_STEP = 0.005  # how far one action moves a finger's set point
_MID_WRIST = np.array([[-0.42, 0.91, 0], [0.91, 0.42, 0], [0, 0, -1.0]])  # the wrist has more room on this side of HOME
_THROAT = 0.01  # the funnel's radius at the goal
_MOUTH = 0.04  # and at its top
_HOVER = 0.09  # its least height
_CLEARANCE = 0.03  # above the clutter
_MARGIN = 0.012  # beside it
_PRESSING_WITHIN = 0.025
_PATH = np.linspace(0, 1, 20)[:, None, None]  # the shares of a move at which the clutter is checked
_BENT_ELBOW = -0.9  # past this angle, the hand is drawn toward the base
_STRAIGHT_ELBOW = -0.5  # an elbow that passes straight locks against its limit
_METRES_A_RADIAN = 0.1  # what a turn still to make counts for in the funnel


@dataclass(frozen=True)
class Goal:
    """A pose for the hand, and the way into it."""

    position: np.ndarray
    frame: np.ndarray
    entry: np.ndarray | None = None  # the horizontal unit vector of the last stretch; None comes straight down
    standoff: float = 0.06  # the length of that stretch
    slack: float = 0.1  # radians that the hand may be off, and still go in


def command(scene: Scene, move: np.ndarray, frame: np.ndarray, opening: float) -> np.ndarray:
    """Return the action that heads for an offset, an orientation and an opening."""
    turn = np.clip(cross(scene.hand_frame, frame).sum(1), -_MAX_TURN, _MAX_TURN)
    if scene.elbow > _BENT_ELBOW:
        move = np.clip(move, -FULL_SPEED, FULL_SPEED)
        move -= FULL_SPEED * _ramp(scene.elbow, _BENT_ELBOW, _STRAIGHT_ELBOW) * horizontal(scene.hand - scene.base)
    if opening in (WIDE, SHUT):
        gripper = 1.0 if opening == SHUT else -1.0
    else:  # zero holds the fingers where they are
        gripper = min(max(round((scene.commanded_opening - opening) / (1.5 * _OPENING_STEP)), -1), 1)
    return np.concatenate([np.clip(_GAIN * move, -1, 1), turn, [gripper]])


def approach(scene: Scene, goal: Goal, subject: str | None = None, load: np.ndarray | None = None) -> np.ndarray:
    """Return the offset to head for.

    `subject` is no obstacle. `load` [N, 3] outlines the underside of what the hand holds.
    """
    move = goal.position - scene.hand
    twist = _twist(scene, goal)
    away = math.hypot(*move[:2])  # from the funnel's middle
    if goal.entry is not None:  # stay back until in line; the funnel is then a trough along the last stretch
        ahead = move @ goal.entry
        side = math.hypot(*(move - ahead * goal.entry)[:2])
        held_back = goal.standoff * _ramp(math.hypot(side, move[2]) + twist, 1.5 * _THROAT, _MOUTH)
        move -= held_back * goal.entry
        away = math.hypot(side, max(held_back - ahead, ahead - goal.standoff - _MOUTH, 0))
    away += twist

    outline = scene.hand + np.vstack([FINGERTIPS, PALM]) @ scene.hand_frame.T
    if load is not None:
        outline = np.vstack([outline, load])
    # How far below the clutter's top each point of the outline would be, at each step along a straight path.
    depths = scene.heights(outline + _PATH * move, _MARGIN, subject) - outline[:, 2]
    rise = depths.max() + _CLEARANCE  # to pass over all that is on the way
    move[2] += max(_HOVER, rise - move[2]) * _ramp(away, _THROAT, _MOUTH)
    if away > _MOUTH:
        move[:2] *= 1 - _ramp(rise, _CLEARANCE / 3, _CLEARANCE)  # up before across
    if load is None:
        return move

    covered = depths[0, -len(load) :] > scene.hand[2] - load[0, 2] + _CLEARANCE
    if away > _MOUTH and covered.any():  # something hangs over the load, so move out from under it first
        return FULL_SPEED * horizontal(load.mean(0) - load[covered].mean(0)) + _THROAT * UP
    move[:2] *= FULL_SPEED / max(math.hypot(*move[:2]), FULL_SPEED)  # in the straight line that was checked
    return move


def press(scene: Scene, goal: Goal, opening: float, subject: str | None = None) -> np.ndarray:
    """Return the action that gets behind a point of contact, then pushes on through it."""
    assert goal.entry is not None
    if arrived(scene, goal, _PRESSING_WITHIN):
        return command(scene, goal.position + LEAD * goal.entry - scene.hand, goal.frame, opening)
    action = withdraw(scene, goal)
    if action is not None:
        return action
    return command(scene, approach(scene, goal, subject), goal.frame, opening)


def let_go(scene: Scene) -> np.ndarray:
    """Return the action that holds the hand still and opens it."""
    return command(scene, np.zeros(3), scene.hand_frame, WIDE)


def withdraw(scene: Scene, goal: Goal) -> np.ndarray | None:
    """Return the action that backs a leaning hand out from under a handle or a roof, or None if it need not."""
    pointing = scene.hand_frame[:, 2]
    if -pointing[2] > math.cos(math.radians(45)) or math.dist(goal.position, scene.hand) < _MOUTH:
        return None
    if scene.heights(scene.hand, 2 * _MARGIN) < scene.hand[2]:
        return None
    if scene.opening < RELEASED:
        return let_go(scene)
    return command(scene, -FULL_SPEED * horizontal(pointing), scene.hand_frame, WIDE)


def arrived(scene: Scene, goal: Goal, within: float) -> bool:
    """Return whether the hand is this near to `goal`. A turn still to make counts as distance."""
    move = goal.position - scene.hand
    return math.hypot(*move[:2]) + _twist(scene, goal) < within and abs(move[2]) < within


def hand_frame(scene: Scene, across: np.ndarray, pointing: np.ndarray = -UP) -> np.ndarray:
    """Return a frame whose fingers close along `across`. Of the two, it is the one that the wrist reaches sooner."""
    normal = unit(cross(pointing, across))
    frame = np.array([cross(normal, pointing), normal, pointing]).T
    agreement = np.sum(frame[:, :2] * (scene.hand_frame + _MID_WRIST)[:, :2])
    return frame if agreement > 0 else half_turned(frame)


def half_turned(frame: np.ndarray) -> np.ndarray:
    """Return the hand's frame with its two fingers in each other's place."""
    return frame * [-1, -1, 1]


def leaning(heading: np.ndarray, angle: float) -> np.ndarray:
    """Return the direction `angle` from straight down, toward the horizontal `heading`."""
    return math.sin(angle) * heading - math.cos(angle) * UP


def rotation(axis: np.ndarray, angle: float) -> np.ndarray:
    """Return the matrix that turns by `angle` about the unit vector `axis`."""
    skew = cross(axis, np.eye(3))
    return np.eye(3) + math.sin(angle) * skew + (1 - math.cos(angle)) * skew @ skew


def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the cross product over the first axis. It is many times quicker than `np.cross` on so few numbers."""
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def unit(vector: np.ndarray) -> np.ndarray:
    """Return the vector, scaled to length 1."""
    return vector / max(math.hypot(*vector), 1e-9)


def horizontal(vector: np.ndarray) -> np.ndarray:
    """Return the unit vector that points the same way, seen from above."""
    return unit(vector * [1, 1, 0])


def _twist(scene: Scene, goal: Goal) -> float:
    """Return the distance that the turn still to make counts for."""
    angle = math.acos(min(max((np.sum(scene.hand_frame * goal.frame) - 1) / 2, -1), 1))
    return _METRES_A_RADIAN * max(angle - goal.slack, 0)


def _ramp(value: float, start: float, end: float) -> float:
    """Return 0 up to `start`, 1 from `end`, and a straight line between."""
    return min(max((value - start) / (end - start), 0), 1)
