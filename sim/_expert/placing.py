"""Skills for `On` and `In`: pick and place, and pushing."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vla_rl.sim._expert import grasps, joints, motion
from vla_rl.sim._expert.motion import FULL_SPEED, SHUT, WIDE, Goal
from vla_rl.sim._expert.scene import UP, Scene, Term

_GRASPED_WITHIN = 0.015
_PLACED_WITHIN = 0.015
_SINK = 0.01  # aiming this far below a surface makes sure of touching it
_PUSHING_LEAN = math.radians(25)
_DROP_DEPTH = 0.005  # the hand lets go this far below a basket's rim
_DROP_RADIUS = 0.02  # and this near to its middle
_UPRIGHT_REACH = 0.76  # farther from the base, the hand must lean outward
_LEAN_A_METRE = 5.0
_MAX_LEAN = 0.6
_SPREAD = 0.1  # between objects that share a surface
_DOORWAY_HEIGHT = 0.02  # above the bottom of a region behind a door, to clear the sill
_RING = np.array([[math.cos(angle), math.sin(angle), 0] for angle in np.arange(12) * math.pi / 6])


class _Spot(NamedTuple):
    """Where an object belongs."""

    position: np.ndarray  # of the middle of the object's underside
    entry: np.ndarray | None = None  # see Goal


def place(scene: Scene, term: Term) -> np.ndarray:
    """Return the next action toward a term that puts an object on or in something."""
    name = term["object"]
    spot = _spot(scene, term)
    if "plate" in name:  # too flat to get a finger under
        return _push(scene, name, spot.position)
    if not scene.holds(name):
        return _pick(scene, name, spot)
    if _into_basket(scene, term):
        if grasps.is_can(name):
            return _lower_can(scene, term)
        deep = scene.hand[2] < scene.box(term["target"]).high[2] - _DROP_DEPTH
        if deep and math.dist(scene.hand[:2], spot.position[:2]) < _DROP_RADIUS:  # the palm is wider than the basket
            return motion.let_go(scene)
    return _carry(scene, term, spot)


def delivered(scene: Scene, term: Term) -> bool:
    """Return whether the hand may let go. LIBERO's predicate alone can hold in mid-air, or half way in a door."""
    name = term["object"]
    spot = _spot(scene, term)
    if not scene.met(term):
        return False
    if spot.entry is not None:
        return (spot.position - _underside(scene, name)) @ spot.entry < _PLACED_WITHIN / 2
    return _into_basket(scene, term) or scene.rests(name)


def _pick(scene: Scene, name: str, spot: _Spot) -> np.ndarray:
    if spot.entry is None:
        grasp = grasps.from_above(scene, name, spot.position)
        action = motion.withdraw(scene, grasp.goal)
        if action is not None:
            return action
    else:
        grasp = grasps.from_the_side(scene, name, spot.entry)
    closing = motion.arrived(scene, grasp.goal, _GRASPED_WITHIN) and scene.opening > grasp.missed
    move = motion.approach(scene, grasp.goal, name)
    return motion.command(scene, move, grasp.goal.frame, SHUT if closing else grasp.opening)


def _carry(scene: Scene, term: Term, spot: _Spot) -> np.ndarray:
    name = term["object"]
    box = scene.box(name)
    underside = _underside(scene, name)
    frame = _carrying_frame(scene, term, spot) if spot.entry is None else grasps.side_frame(scene, spot.entry)
    held_at = frame @ scene.hand_frame.T @ (scene.hand - underside)  # once the hand has turned
    goal = Goal(spot.position + held_at, frame)
    if spot.entry is not None:
        goal = replace(goal, entry=spot.entry, standoff=2 * box.half[:2].max() + 0.04)
    load = box.centre + np.vstack([_RING, np.zeros(3)]) * box.half - box.half[2] * UP
    return motion.command(scene, motion.approach(scene, goal, name, load), frame, SHUT)


def _carrying_frame(scene: Scene, term: Term, spot: _Spot) -> np.ndarray:
    """Return a frame that points down where that reaches, turned only to fit a narrow region or miss a neighbour."""
    if term["kind"] == "in_site":
        half = _region_half(scene, term)[:2]
        half_length = scene.shape(scene.body(term["object"])).whole.half[:2].max()
        if half.min() < half_length < half.max() + 0.02:  # it fits only lengthwise
            return motion.hand_frame(scene, np.eye(3)[half.argmin()])
    lean = np.clip(_LEAN_A_METRE * (math.dist(spot.position[:2], scene.base[:2]) - _UPRIGHT_REACH), 0, _MAX_LEAN)
    pointing = motion.leaning(motion.horizontal(spot.position - scene.base), lean)
    frame = motion.hand_frame(scene, scene.hand_frame[:, 0], pointing)
    if term["kind"] == "on_site":
        goal = Goal(spot.position + scene.hand - _underside(scene, term["object"]), frame)
        turned = [replace(goal, frame=motion.hand_frame(scene, axis)) for axis in np.eye(3)[:2]]
        frame = _roomiest(scene, [goal, *turned], term["object"]).frame
    return frame


def _roomiest(scene: Scene, goals: list[Goal], name: str) -> Goal:
    """Return the first of the goals at which the palm meets the fewest tall things."""
    palms = np.array([goal.position + motion.PALM @ goal.frame.T for goal in goals])
    blocked = sum(scene.heights(palms, margin, name) > palms[..., 2] + 0.04 for margin in (0.005, 0.02))
    return goals[np.sum(blocked, axis=1).argmin()]


def _lower_can(scene: Scene, term: Term) -> np.ndarray:
    """A basket leaves a can so much room that one smooth arc will do."""
    box = scene.box(term["object"])
    rim = scene.box(term["target"]).high[2]
    move = scene.data.site_xpos[term["site"]] - box.centre
    away = max(math.hypot(*move[:2]), 1e-9)
    move[2] = rim + 0.04 - 3 * np.clip(0.06 - away, 0, 0.04) - box.low[2]  # 4 cm over the rim, then 8 cm below it
    move[:2] *= np.clip(1 - move[2] / 0.12, 0, 1) * min(1, FULL_SPEED / away)  # up before across
    return motion.command(scene, move, motion.HOME, SHUT)


def _push(scene: Scene, name: str, destination: np.ndarray) -> np.ndarray:
    """From behind, with the fingers apart: between two points of contact a round thing cannot slew away."""
    box = scene.box(name)
    heading = motion.horizontal(destination - box.centre)
    behind = math.sqrt(max(box.half[0] ** 2 - WIDE**2, 0)) + 0.006
    goals = []
    # Where furniture stands close behind, the palm needs the least room square to it.
    square = np.sign(heading) * np.eye(3)[np.abs(heading).argmax()]
    for facing in (heading, square):
        frame = motion.hand_frame(scene, motion.cross(UP, facing), motion.leaning(-facing, _PUSHING_LEAN))
        goals.append(Goal(box.centre - behind * facing + 0.003 * UP, frame, entry=heading, standoff=0.028))
    return motion.press(scene, _roomiest(scene, goals, name), WIDE, name)


def _spot(scene: Scene, term: Term) -> _Spot:
    if term["kind"] == "on_object":
        return _Spot(scene.pose(scene.body(term["target"])).position - _SINK * UP)
    centre = scene.data.site_xpos[term["site"]]
    half = _region_half(scene, term)
    if term["kind"] == "on_site":
        return _Spot(centre + _offset_on_surface(scene, term, half) - _SINK * UP)
    floor = centre - half[2] * UP
    if not term["lid"]:
        return _Spot(floor - _SINK * UP)
    joint = term["lid"]["joints"][0]
    if joints.slides(scene, joint):  # the front of a drawer is the part that comes out
        out = term["lid"]["sign"] * scene.data.xaxis[joint]
        reach = np.abs(out) @ scene.box(term["object"]).half
        return _Spot(floor + max(term["size"][1] - reach, 0) * out - _SINK * UP)
    middle, inward = joints.doorway(scene, joint, term["lid"]["sign"])
    depth = np.abs(inward) @ scene.box(term["object"]).half + 0.01  # just enough for the door to shut
    return _Spot(np.array([*(middle + depth * inward)[:2], floor[2] + _DOORWAY_HEIGHT]), inward)


def _offset_on_surface(scene: Scene, term: Term, half: np.ndarray) -> np.ndarray:
    """Return where to put the object, from the region's middle."""
    sharing = [other for other in scene.meta["goal"] if other.get("site") == term["site"]]
    if len(sharing) > 1:
        return np.array([_SPREAD * (sharing.index(term) - (len(sharing) - 1) / 2), 0, 0])
    # The middle of a cabinet's top is at the limit of the arm's reach, so use what room there is.
    room = np.maximum(half - 0.075, 0) * [1, 1, 0]
    return np.clip(scene.base - scene.data.site_xpos[term["site"]], -room, room)


def _region_half(scene: Scene, term: Term) -> np.ndarray:
    """Return the half sizes of the term's region, along the axes of the world."""
    return np.abs(scene.data.site_xmat[term["site"]].reshape(3, 3)) @ term["size"]


def _underside(scene: Scene, name: str) -> np.ndarray:
    """Return the middle of the object's underside."""
    box = scene.box(name)
    # LIBERO judges by the body's origin, which a long handle leaves far from the middle.
    middle = scene.pose(scene.body(name)).position if "frypan" in name or "moka" in name else box.centre
    return np.array([*middle[:2], box.low[2]])


def _into_basket(scene: Scene, term: Term) -> bool:
    """Baskets and trays are the containers that are not fixtures."""
    return term["kind"] == "in_site" and term["target"] is not None and scene.is_movable(term["target"])
