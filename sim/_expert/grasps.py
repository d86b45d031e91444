"""Where to take hold of each kind of object."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vla_rl.sim._expert.motion import HOME, NARROW, PALM, WIDE, Goal, cross, hand_frame, horizontal, leaning, rotation
from vla_rl.sim._expert.scene import UP, Scene

_FINGER_DEPTH = 0.03  # as deep as the palm allows
_WIDEST = 0.07  # that fits between the fingers, with room to aim
_SKEWS = (0, -0.4, 0.4, -0.7, 0.7)  # to miss a neighbour; the closing fingers then turn a box square
_RIM_DEPTH = 0.02  # below the rim's top
_RIM_INSET = 0.007  # from its outer edge to the middle of the wall
_RIM_ANGLES = np.arange(16) * math.pi / 8
_PAN_GAP = 0.02  # from the pan's rim
_PAN_DEPTH = 0.027  # below its handle's tip
_OFF_CENTRE = 0.006  # a handle moves the middle of a mug's bounds by more than this
_KNOB_DEPTH = 0.008
_HANDLE_LEAN = math.radians(55)  # keeps the palm under a microwave's roof and off its floor
_FINGER_THICKNESS = 0.016
_SWEEP = np.array([0.4, 0.7, 1.0])  # points along the way that a closing finger takes
_CLUTTER_COSTS = {0.005: 3.0, 0.012: 0.7, 0.022: 0.3}  # for each point of the hand, by its distance from clutter
_EASY_REACH = 0.72  # from the robot's base


@dataclass(frozen=True)
class Grasp:
    """One way to take hold of an object."""

    goal: Goal
    opening: float = WIDE  # on the way in
    missed: float = 0.004  # fingers that have closed further than this hold nothing
    cost: float = 0.0  # of choosing it where there is room for any


def is_can(name: str) -> bool:
    """Return whether the object is grasped as a can is."""
    return _kind(name) is _can


def from_above(scene: Scene, name: str, destination: np.ndarray) -> Grasp:
    """Return the grasp that leaves the hand most room, both here and with the object's underside at `destination`."""
    grasps = _kind(name)(scene, name)
    if len(grasps) == 1:
        return grasps[0]
    positions = np.array([grasp.goal.position for grasp in grasps])
    frames = np.array([grasp.goal.frame for grasp in grasps])
    openings = np.array([grasp.opening for grasp in grasps])

    # One unit of cost is about 10 cm of detour. First the wrist's turn from home, and a stretch of the arm.
    cost = np.array([grasp.cost for grasp in grasps]) - 0.5 * np.abs(frames[:, :, 0] @ HOME[:, 0])
    cost += 40 * np.maximum(np.linalg.norm((positions - scene.base)[:, :2], axis=1) - _EASY_REACH, 0)

    # Then the points of the fingers and the palm that would be in the clutter.
    tips = ((openings[:, None] + _FINGER_THICKNESS) * _SWEEP)[..., None] * frames[:, None, :, 0]
    outlines = positions[:, None] + np.concatenate([tips, -tips, PALM @ frames.transpose(0, 2, 1)], axis=1)
    box = scene.box(name)
    underside = box.centre - box.half[2] * UP
    here_and_there = np.array([outlines, outlines + destination - underside])
    for margin, price in _CLUTTER_COSTS.items():
        here, there = (scene.heights(here_and_there, margin, name) > here_and_there[..., 2]).sum(2)
        cost += price * (here + there / 5)  # the destination counts less: the goal often holds before the hand is down

    # Favouring the grasp that the hand is nearest to makes the choice stick.
    distances = np.linalg.norm(positions - scene.hand, axis=1)
    alignments = np.abs(frames[:, :, 0] @ scene.hand_frame[:, 0])
    under_way = (distances < 0.06) & (alignments > math.cos(_RIM_ANGLES[1] / 2))
    cost += 10 * distances - 0.3 * alignments - np.where(under_way, 5, 0)
    return grasps[cost.argmin()]


def from_the_side(scene: Scene, name: str, entry: np.ndarray) -> Grasp:
    """Return a grasp for putting the object under a roof, along `entry`: a mug's handle, or else its middle."""
    position, frame = scene.pose(scene.body(name))
    shape = scene.shape(scene.body(name))
    point = scene.box(name).centre
    if "mug" in name:
        handle = max(shape.parts, key=lambda part: math.dist(part.centre[:2], shape.crown.centre[:2]))
        point = position + frame @ (handle.centre + handle.half[2] / 3 * UP)
        entry = horizontal(position + frame @ shape.crown.centre - point)
        point += 0.004 * entry  # so that the pads, not their edges, meet the handle
    return Grasp(Goal(point, side_frame(scene, entry), entry, standoff=0.04))


def side_frame(scene: Scene, entry: np.ndarray) -> np.ndarray:
    """Return the frame of a hand that reaches in along `entry`, leaning."""
    return hand_frame(scene, cross(UP, entry), leaning(entry, _HANDLE_LEAN))


def _kind(name: str) -> Callable[[Scene, str], list[Grasp]]:
    """Return the function that lists the grasps of this kind of object."""
    return next((grasps for word, grasps in _KINDS.items() if word in name), _block)


def _near_the_top(scene: Scene, name: str) -> np.ndarray:
    box = scene.box(name)
    return np.array([*box.centre[:2], max(box.high[2] - _FINGER_DEPTH, box.centre[2])])


def _can(scene: Scene, name: str) -> list[Grasp]:
    """Any turn of the wrist fits a can, so the wrist stays as it is unless a finger would land on a neighbour."""
    point = _near_the_top(scene, name)
    fingers = point + np.outer([-1, 1], (WIDE + _FINGER_THICKNESS) * HOME[:, 0])
    if (scene.heights(fingers, 0.012, name) < point[2] + 0.01).all():
        return [Grasp(Goal(point, HOME, slack=math.pi))]
    return [Grasp(Goal(point, hand_frame(scene, rotation(UP, turn) @ HOME[:, 0]))) for turn in _RIM_ANGLES[:8]]


def _block(scene: Scene, name: str) -> list[Grasp]:
    """Boxes, books and bottles: across any level axis that fits, or else the thinnest."""
    frame = scene.pose(scene.body(name)).frame
    sizes = 2 * scene.shape(scene.body(name)).whole.half
    level = np.argsort(np.abs(frame[2]))[:2]
    axes = [axis for axis in level if sizes[axis] <= max(_WIDEST, sizes[level].min())]
    point = _near_the_top(scene, name)
    return [
        Grasp(Goal(point, hand_frame(scene, rotation(UP, skew) @ frame[:, axis])), missed=0.002, cost=4 * abs(skew))
        for axis in axes
        for skew in _SKEWS
    ]


def _rim(scene: Scene, name: str) -> list[Grasp]:
    """Bowls and mugs: one finger inside and one outside, anywhere but over a handle."""
    position, frame = scene.pose(scene.body(name))
    shape = scene.shape(scene.body(name))
    middle = np.array([*shape.crown.centre[:2], shape.crown.high[2] - _RIM_DEPTH])
    radius = shape.crown.half[:2].min() - _RIM_INSET
    to_handle = (shape.whole.centre - middle) * [1, 1, 0]
    grasps = []
    for angle in _RIM_ANGLES:
        outward = np.array([math.cos(angle), math.sin(angle), 0])
        if outward @ to_handle < _OFF_CENTRE:
            goal = Goal(position + frame @ (middle + radius * outward), hand_frame(scene, frame @ outward))
            grasps.append(Grasp(goal, WIDE, missed=0.0008))
            grasps.append(Grasp(goal, NARROW, missed=0.0008, cost=0.3))
    return grasps


def _lid_knob(scene: Scene, name: str) -> list[Grasp]:
    """A moka pot is as wide as the open hand, but hangs well from its knob."""
    position, frame = scene.pose(scene.body(name))
    knob = scene.shape(scene.body(name)).crown
    point = position + frame @ np.array([*knob.centre[:2], knob.high[2] - _KNOB_DEPTH])
    return [Grasp(Goal(point, hand_frame(scene, frame[:, axis])), missed=0.002) for axis in (0, 1)]


def _pan_handle(scene: Scene, name: str) -> list[Grasp]:
    """Close to the pan, where its weight has the least leverage."""
    position, frame = scene.pose(scene.body(name))
    whole = scene.shape(scene.body(name)).whole
    along = horizontal(whole.centre)
    point = position + frame @ ((whole.half[:2].min() + _PAN_GAP) * along + (whole.high[2] - _PAN_DEPTH) * UP)
    return [Grasp(Goal(point, hand_frame(scene, frame @ cross(UP, along))), missed=0.002)]


_KINDS = {  # by a word in the object's name
    "alphabet_soup": _can,
    "tomato_sauce": _can,
    "bowl": _rim,
    "mug": _rim,
    "ramekin": _rim,
    "moka_pot": _lid_knob,
    "frypan": _pan_handle,
}
