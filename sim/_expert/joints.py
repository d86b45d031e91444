"""Skills for drawers, doors and knobs."""

import math

import mujoco
import numpy as np

from vla_rl.sim._expert import motion
from vla_rl.sim._expert.motion import LEAD, NARROW, SHUT, WIDE, Goal, cross, hand_frame, leaning
from vla_rl.sim._expert.scene import UP, Box, Scene, Term

_PULLING_LEAN = math.radians(75)  # any steeper, and the palm meets the handle above
_PUSHING_LEAN = math.radians(40)
_LOWEST_PINCH = 0.09  # above the table: any lower, and the palm would have to go through it
_HOOK_HEIGHT = 0.018  # of the grip site, above the middle of the bar
_HOOK_DEPTH = 0.004  # and behind it
_DOOR_LEAN = 0.25
_GRIP_DEPTH = 0.02  # below the top of a door or a knob, which the palm then clears
_FINGERTIP = 0.011  # from the grip site to what a finger pushes
_PINCHED_WITHIN = 0.012
_EMPTY = 0.003  # fingers that have closed further than this missed the handle
_TURN_LEAD = 0.25  # how far the hand turns ahead of a hinged part


def operate(scene: Scene, term: Term) -> np.ndarray:
    """Return the next action toward a term about a drawer, a door or a knob."""
    joint, _ = _next_joint(scene, term)
    if term["kind"] in ("turnon", "turnoff"):
        skill = _turn_knob
    elif slides(scene, joint):
        skill = _pull_drawer if term["kind"] == "open" else _push_drawer
    else:
        skill = _pull_door if term["kind"] == "open" else _push_door
    return skill(scene, term, joint)


def travel_left(scene: Scene, term: Term) -> float:
    """Return how far the joint has to go, in its own unit. It is negative once the term holds."""
    _, gap = _next_joint(scene, term)
    return gap


def slides(scene: Scene, joint: int) -> bool:
    """Return whether the joint is a drawer's, not a hinge."""
    return scene.model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE


def doorway(scene: Scene, joint: int, opening_sign: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the middle of the shut door's inner face, and the direction that leads in."""
    body = scene.model.jnt_bodyid[joint]
    hinge, frame = scene.pose(body)
    axis = scene.data.xaxis[joint]
    shut = motion.rotation(axis, -scene.data.qpos[scene.model.jnt_qposadr[joint]]) @ frame
    to_middle = shut[:, 0] * _panel(scene, body).centre[0]
    return hinge + to_middle, motion.unit(-opening_sign * cross(axis, to_middle))


def _next_joint(scene: Scene, term: Term) -> tuple[int, float]:
    """Return the joint to work on, and its gap. Opening asks for any one joint, and closing for all."""
    gaps = term["sign"] * (term["threshold"] - scene.data.qpos[scene.model.jnt_qposadr[term["joints"]]])
    index = gaps.argmin() if term["kind"] in ("open", "turnon") else gaps.argmax()
    return term["joints"][index], gaps[index]


def _pull_drawer(scene: Scene, term: Term, joint: int) -> np.ndarray:
    out = term["sign"] * scene.data.xaxis[joint]
    handle = _handle(scene, joint, out)
    if handle[2] - scene.pose(scene.body(term["target"])).position[2] < _LOWEST_PINCH:
        return _hook(scene, term, handle, out)
    frame = hand_frame(scene, UP, leaning(-out, _PULLING_LEAN))
    return _pinch(scene, term, Goal(handle, frame, entry=-out), LEAD * out, frame, NARROW)


def _hook(scene: Scene, term: Term, handle: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Rest the fingertips on the bar, bear down and draw back."""
    frame = hand_frame(scene, cross(UP, out), leaning(-out, _PUSHING_LEAN))
    goal = Goal(handle + _HOOK_HEIGHT * UP - _HOOK_DEPTH * out, frame, entry=-out)
    if scene.fingers_on(term["target"]) and motion.arrived(scene, goal, 2 * _PINCHED_WITHIN):
        return motion.command(scene, goal.position + LEAD * (out - UP / 3) - scene.hand, frame, SHUT)
    return motion.command(scene, motion.approach(scene, goal), frame, SHUT)


def _push_drawer(scene: Scene, term: Term, joint: int) -> np.ndarray:
    inward = term["sign"] * scene.data.xaxis[joint]
    frame = hand_frame(scene, cross(UP, inward), leaning(inward, _PUSHING_LEAN))
    contact = _handle(scene, joint, -inward) - 2 * _FINGERTIP * inward
    return motion.press(scene, Goal(contact, frame, entry=inward, standoff=0.03), NARROW)


def _pull_door(scene: Scene, term: Term, joint: int) -> np.ndarray:
    body = scene.model.jnt_bodyid[joint]
    axis = term["sign"] * scene.data.xaxis[joint]
    hinge, frame = scene.pose(body)
    out = cross(axis, frame[:, 0])
    handle = _handle(scene, joint, out)
    handle[2] = hinge[2] + _panel(scene, body).high[2] - _GRIP_DEPTH
    lean = _DOOR_LEAN * max(out @ motion.horizontal(handle - scene.base), 0)  # for reach, as the door swings away
    goal = Goal(handle, hand_frame(scene, frame[:, 0], leaning(out, lean)))
    ahead = LEAD * motion.unit(cross(axis, handle - hinge))
    return _pinch(scene, term, goal, ahead, motion.rotation(axis, _TURN_LEAD / 2) @ goal.frame, NARROW)


def _push_door(scene: Scene, term: Term, joint: int) -> np.ndarray:
    body = scene.model.jnt_bodyid[joint]
    hinge, frame = scene.pose(body)
    panel = _panel(scene, body)
    inward = cross(term["sign"] * scene.data.xaxis[joint], frame[:, 0])
    # Short of the handle, which is on the same face.
    point = hinge + frame @ np.array([0.6 * panel.high[0], panel.centre[1], panel.high[2] - _GRIP_DEPTH])
    contact = point - (panel.half[1] + _FINGERTIP) * inward
    return motion.press(scene, Goal(contact, motion.HOME, entry=inward, standoff=0.045, slack=0.5), NARROW)


def _turn_knob(scene: Scene, term: Term, joint: int) -> np.ndarray:
    body = scene.model.jnt_bodyid[joint]
    position, frame = scene.pose(body)
    ridge = scene.shape(body).crown
    point = position + (ridge.high[2] - _GRIP_DEPTH) * UP
    goal = Goal(point, hand_frame(scene, frame[:, ridge.half[:2].argmin()]), slack=0.3)
    turned = motion.rotation(term["sign"] * scene.data.xaxis[joint], 2 * _TURN_LEAD) @ goal.frame
    return _pinch(scene, term, goal, np.zeros(3), turned, WIDE)


def _pinch(scene: Scene, term: Term, goal: Goal, ahead: np.ndarray, turned: np.ndarray, opening: float) -> np.ndarray:
    """Take hold at `goal`, then lead the part by the offset `ahead` and toward the frame `turned`."""
    # Contacts come and go as the part moves, so fingers that are well on their way to shut count as well.
    pinching = scene.holds(term["target"]) or _EMPTY < scene.opening < 0.6 * opening
    if pinching and math.dist(goal.position, scene.hand) < 1.5 * _PINCHED_WITHIN:
        if turned[:, 0] @ scene.hand_frame[:, 0] < 0:  # too late to turn the hand around
            turned = motion.half_turned(turned)
        return motion.command(scene, goal.position + ahead - scene.hand, turned, SHUT)
    closing = motion.arrived(scene, goal, _PINCHED_WITHIN) and scene.opening > _EMPTY
    return motion.command(scene, motion.approach(scene, goal), goal.frame, SHUT if closing else opening)


def _handle(scene: Scene, joint: int, out: np.ndarray) -> np.ndarray:
    """Return the middle of the part that lies farthest along `out`."""
    body = scene.model.jnt_bodyid[joint]
    position, frame = scene.pose(body)
    local_out = out @ frame
    centres = [part.centre for part in scene.shape(body).parts]
    return position + frame @ max(centres, key=local_out.dot)


def _panel(scene: Scene, door: int) -> Box:
    """Return the door's largest part, in the door's frame, where x leads away from the hinge."""
    return max(scene.shape(door).parts, key=lambda part: part.half.prod())
