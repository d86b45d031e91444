"""Feedback laws that bring the hand to a pose: over the clutter, then down a funnel, then in along one direction."""

import math
from dataclasses import dataclass

import numpy as np

from vla_rl.sim._expert.scene import UP, Scene

WIDE, NARROW, SHUT = 0.04, 0.02, 0.0  # openings of one finger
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
_THROAT, _MOUTH = 0.01, 0.04  # the funnel's radii
_HOVER = 0.09  # its least height
_CLEARANCE = 0.03  # above the clutter
_MARGIN = 0.012  # beside it
_PRESSING_WITHIN = 0.025
_PATH = np.linspace(0, 1, 20)[:, None, None]
_BENT_ELBOW, _STRAIGHT_ELBOW = -0.9, -0.5  # an elbow that passes straight locks against its limit
_METRES_A_RADIAN = 0.1  # what a turn still to make counts for in the funnel


@dataclass(frozen=True)
class Goal:
    position: np.ndarray
    frame: np.ndarray
    entry: np.ndarray | None = None  # the horizontal unit vector of the last stretch; None comes straight down
    standoff: float = 0.06  # the length of that stretch
    slack: float = 0.1  # radians that the hand may be off, and still go in


def command(scene: Scene, move: np.ndarray, frame: np.ndarray, opening: float) -> np.ndarray:
    """The action that heads for an offset, an orientation and an opening."""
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
    """The offset to head for. `subject` is no obstacle; `load` [N, 3] outlines the underside of what the hand holds."""
    move, twist = goal.position - scene.hand, _twist(scene, goal)
    away = math.hypot(*move[:2])
    if goal.entry is not None:  # stay back until in line; the funnel is then a trough along the last stretch
        ahead = move @ goal.entry
        side = math.hypot(*(move - ahead * goal.entry)[:2])
        wait = goal.standoff * _ramp(math.hypot(side, move[2]) + twist, 1.5 * _THROAT, _MOUTH)
        move -= wait * goal.entry
        away = math.hypot(side, max(wait - ahead, ahead - goal.standoff - _MOUTH, 0))
    away += twist

    outline = scene.hand + np.vstack([FINGERTIPS, PALM]) @ scene.hand_frame.T
    if load is not None:
        outline = np.vstack([outline, load])
    depths = scene.heights(outline + _PATH * move, _MARGIN, subject) - outline[:, 2]
    rise = depths.max() + _CLEARANCE  # to pass over all that is on the way
    move[2] += max(_HOVER, rise - move[2]) * _ramp(away, _THROAT, _MOUTH)
    if away > _MOUTH:
        move[:2] *= 1 - _ramp(rise, _CLEARANCE / 3, _CLEARANCE)
        if load is not None and (covered := depths[0, -len(load) :] > scene.hand[2] - load[0, 2] + _CLEARANCE).any():
            return FULL_SPEED * horizontal(load.mean(0) - load[covered].mean(0)) + _THROAT * UP  # out from under it
    if load is not None:  # in a straight line, since that is the one that was checked
        move[:2] *= FULL_SPEED / max(math.hypot(*move[:2]), FULL_SPEED)
    return move


def press(scene: Scene, goal: Goal, opening: float, subject: str | None = None) -> np.ndarray:
    """The action that gets behind a point of contact, then pushes on through it."""
    assert goal.entry is not None
    if arrived(scene, goal, _PRESSING_WITHIN):
        return command(scene, goal.position + LEAD * goal.entry - scene.hand, goal.frame, opening)
    if (action := withdraw(scene, goal)) is not None:
        return action
    return command(scene, approach(scene, goal, subject), goal.frame, opening)


def let_go(scene: Scene) -> np.ndarray:
    return command(scene, np.zeros(3), scene.hand_frame, WIDE)


def withdraw(scene: Scene, goal: Goal) -> np.ndarray | None:
    """The action that backs a leaning hand out from under a handle or a roof, if it has business elsewhere."""
    pointing = scene.hand_frame[:, 2]
    if -pointing[2] > math.cos(math.radians(45)) or math.dist(goal.position, scene.hand) < _MOUTH:
        return None
    if scene.heights(scene.hand, 2 * _MARGIN) < scene.hand[2]:
        return None
    if scene.opening < RELEASED:
        return let_go(scene)
    return command(scene, -FULL_SPEED * horizontal(pointing), scene.hand_frame, WIDE)


def arrived(scene: Scene, goal: Goal, within: float) -> bool:
    move = goal.position - scene.hand
    return math.hypot(*move[:2]) + _twist(scene, goal) < within and abs(move[2]) < within


def hand_frame(scene: Scene, across: np.ndarray, pointing: np.ndarray = -UP) -> np.ndarray:
    """Fingers that close along `across`. Of the two such frames, the one that the wrist reaches more easily."""
    normal = unit(cross(pointing, across))
    frame = np.array([cross(normal, pointing), normal, pointing]).T
    return frame if np.sum(frame[:, :2] * (scene.hand_frame + _MID_WRIST)[:, :2]) > 0 else frame * [-1, -1, 1]


def leaning(heading: np.ndarray, angle: float) -> np.ndarray:
    """The direction `angle` from straight down, toward the horizontal `heading`."""
    return math.sin(angle) * heading - math.cos(angle) * UP


def rotation(axis: np.ndarray, angle: float) -> np.ndarray:
    skew = cross(axis, np.eye(3))
    return np.eye(3) + math.sin(angle) * skew + (1 - math.cos(angle)) * skew @ skew


def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Over the first axis. Many times quicker than `np.cross` on so few numbers."""
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(math.hypot(*vector), 1e-9)


def horizontal(vector: np.ndarray) -> np.ndarray:
    return unit(vector * [1, 1, 0])


def _twist(scene: Scene, goal: Goal) -> float:
    angle = math.acos(min(max((np.sum(scene.hand_frame * goal.frame) - 1) / 2, -1), 1))
    return _METRES_A_RADIAN * max(angle - goal.slack, 0)


def _ramp(value: float, start: float, end: float) -> float:
    return min(max((value - start) / (end - start), 0), 1)
