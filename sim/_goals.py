"""LIBERO's goal predicates, and the ground-truth progress and safety cost built on them. Compiled.

Each engine has its own MuJoCo model, so geoms are matched by name. An "entity" is one object or fixture, one finger,
the rest of the robot, or the arena. `_warp/goals.py` has the same rules for a device.
"""

import math
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim._jit import kernel

_compiled = kernel("_goals.py", _nrt=True)

STAGES = ("reach", "grasp", "carry", "place", "open", "close", "turn on", "turn off", "done")
REACH, GRASP, CARRY, PLACE, OPEN, CLOSE, TURN_ON, TURN_OFF, DONE = range(len(STAGES))
ON_OBJECT, ON_SITE, IN_SITE = range(3)  # kinds of term; the joint kinds are their stages
_KINDS = {"on_object": ON_OBJECT, "on_site": ON_SITE, "in_site": IN_SITE}
_KINDS |= {"open": OPEN, "close": CLOSE, "turnon": TURN_ON, "turnoff": TURN_OFF}
ARENA, ROBOT, LEFT_FINGER, RIGHT_FINGER, FIRST_OBJECT = range(5)

DISTURBED_METRES = 0.02
HARD_CONTACT_NEWTONS = 50.0
REACH_METRES = 0.4  # farther than this earns no credit for reaching
SLIP_METRES = 0.005
OVER_METRES = 0.03  # LIBERO's, for one object on another
NEAR_METRES = 0.07  # nearer than this, the stage is no longer "reach"

_TERM = np.dtype(
    [
        *((name, np.int64) for name in ("kind", "object", "body", "target", "target_body", "site", "joints", "lid")),
        ("qpos", np.int64, 4),
        ("parts", np.int64, 4),  # the body that each joint moves
        ("size", np.float64, 3),
        ("sign", np.float64),
        ("threshold", np.float64),
        ("required", np.int64),  # 0 for a lid that must open on the way, but is no part of the goal
    ]
)
# The report, one vector a row. PRIVILEGED, for critics, is progress, held, hand to object, and object to target.
COST, STAGE, PROGRESS, HELD, TO_OBJECT, TO_TARGET, REPORT_SIZE = 0, 1, 2, 3, 4, 7, 10
PRIVILEGED = slice(PROGRESS, REPORT_SIZE)


class Judge:
    """A task's goal, bound to one model and its data."""

    def __init__(self, meta: dict[str, Any], model: mujoco.MjModel, data: mujoco.MjData) -> None:
        objects = meta["objects"]
        entity = {name: FIRST_OBJECT + index for index, name in enumerate(objects)}
        self.owners = np.where(
            model.body_rootid[model.geom_bodyid] == model.body_rootid[meta["hand_body"]], ROBOT, ARENA
        )
        owned = [(LEFT_FINGER + side, geoms) for side, geoms in enumerate(meta["fingers"])]
        for owner, geoms in owned + [(entity[name], spec["geoms"]) for name, spec in objects.items()]:
            self.owners[[model.geom(geom).id for geom in geoms]] = owner
        self.terms = _table(meta, model, entity)
        handled = {term["object"] for term in meta["goal"] if "object" in term}
        # The body of each movable object that the goal does not ask to move; -1 for every other entity.
        bystanders = [-1 if spec["qpos"] is None or name in handled else spec["body"] for name, spec in objects.items()]
        self.bystanders = np.array([-1] * FIRST_OBJECT + bystanders)
        self._data = data
        self.touching = np.zeros((len(self.bystanders),) * 2, np.bool_)
        self.values = np.zeros(len(self.terms))  # each term's progress; 1 where it holds
        poses = (data.qpos, data.xpos, data.xipos, data.site_xpos, data.site_xmat, data.site_xpos[meta["grip_site"]])
        self._fixed = (self.terms, self.owners, self.bystanders, self.touching, self.values, *poses)

    def new_memory(self) -> np.ndarray:
        """NaN until it is known. A row for each term: its first gap, how far from the hand its object was last gripped,
        and whether it held at first. Then a row for each entity: where it began.
        """
        return np.full((len(self.terms) + len(self.bystanders), 3), np.nan)

    def __call__(self, memory: np.ndarray, report: np.ndarray) -> bool:
        """Whether the goal holds, by the contacts and poses of MuJoCo's last pass. Adds the step's cost to `report`."""
        contact = self._data.contact
        return _judge(*self._fixed, contact.geom, contact.efc_address, self._data.efc_force, memory, report)


def _table(meta: dict[str, Any], model: mujoco.MjModel, entity: dict[str, int]) -> np.ndarray:
    goal = meta["goal"]
    terms = goal + [term["lid"] for term in goal if term["kind"] == "in_site" and term["lid"]]
    table = np.zeros(len(terms), _TERM)
    for index, (row, term) in enumerate(zip(table, terms, strict=True)):
        row["kind"], row["required"] = _KINDS[term["kind"]], index < len(goal)
        row["target"], row["lid"] = entity.get(term["target"], -1), -1
        if "joints" in term:
            count = row["joints"] = len(term["joints"])
            row["qpos"][:count], row["parts"][:count] = (
                model.jnt_qposadr[term["joints"]],
                model.jnt_bodyid[term["joints"]],
            )
            row["sign"], row["threshold"] = term["sign"], term["threshold"]
            continue
        row["object"], row["body"] = entity[term["object"]], meta["objects"][term["object"]]["body"]
        if "site" in term:
            row["site"], row["size"] = term["site"], term["size"]
            if term["kind"] == "in_site" and term["lid"]:
                row["lid"] = terms.index(term["lid"], len(goal))
        else:
            row["target_body"] = meta["objects"][term["target"]]["body"]
    return table


@_compiled
def _judge(
    terms: np.ndarray,
    owners: np.ndarray,
    bystanders: np.ndarray,
    touching: np.ndarray,
    values: np.ndarray,
    qpos: np.ndarray,
    body_pos: np.ndarray,
    body_centre: np.ndarray,
    site_pos: np.ndarray,
    site_mat: np.ndarray,
    hand: np.ndarray,
    pairs: np.ndarray,
    force_index: np.ndarray,
    forces: np.ndarray,
    memory: np.ndarray,
    report: np.ndarray,
) -> bool:
    touching[:] = False
    for index in range(len(pairs)):
        a, b = owners[pairs[index, 0]], owners[pairs[index, 1]]
        touching[a, b] = touching[b, a] = True
    report[COST] += _hard_contact(terms, owners, pairs, force_index, forces)
    report[COST] += _newly_disturbed(bystanders, body_pos, memory[len(terms) :])

    details = np.zeros((len(terms), REPORT_SIZE))
    for index in range(len(terms)):
        term = terms[index]
        if term.joints:
            values[index] = _joint_progress(term, qpos, body_centre, hand, memory[index], details[index])
        else:
            poses = (body_pos, body_centre, site_pos, site_mat)
            values[index] = _placing_progress(term, touching, poses, hand, memory[index], details[index])
    return _combine(terms, values, memory, details, report)


@_compiled
def _combine(
    terms: np.ndarray, values: np.ndarray, memory: np.ndarray, details: np.ndarray, report: np.ndarray
) -> bool:
    """Progress is the mean over terms. Of the unmet ones only the farthest along counts, as there is one hand."""
    count, met, best, focus = 0, 0, -1.0, 0
    for index in range(len(terms)):
        term, value, shown = terms[index], values[index], index
        if not term.required:
            continue
        if np.isnan(memory[index, 2]):
            memory[index, 2] = value == 1
        if value == 1 and memory[index, 2]:  # it held from the start, so it is no achievement
            continue
        count += 1
        if value == 1:
            met += 1
            continue
        if term.lid >= 0 and memory[term.lid, 0] > 0:  # it began shut, so opening it is the first third
            lid = min(values[term.lid] / 0.9, 1.0)
            value = (lid + 2 * value * (lid > 0.75)) / 3
            shown = index if lid > 0.75 else term.lid
        for other in range(len(terms)):  # shutting a container before filling it is no progress
            if term.kind == CLOSE and values[other] < 1 and terms[other].lid >= 0:
                value *= terms[terms[other].lid].qpos[0] != term.qpos[0]
        if value > best:
            best, focus = value, shown
    report[STAGE:] = details[focus, STAGE:]
    report[PROGRESS] = (met + max(best, 0.0)) / count if count else 1.0
    if met == count:
        report[STAGE] = DONE
    return met == count


@_compiled
def _placing_progress(
    term: Any, touching: np.ndarray, poses: tuple, hand: np.ndarray, memory: np.ndarray, detail: np.ndarray
) -> float:
    """0.2 for reaching, 0.2 for holding, 0.4 for the way to the target, 0.1 for coming down on it; 1 once met."""
    body_pos, body_centre, site_pos, site_mat = poses
    position = body_pos[term.body]
    target = body_pos[term.target_body] if term.kind == ON_OBJECT else site_pos[term.site]
    offset = position - target
    gap = math.hypot(offset[0], offset[1])
    if np.isnan(memory[0]):
        memory[0] = max(gap, 0.1)
    supported = term.target < 0 or touching[term.object, term.target]
    mat, size = site_mat[term.site].reshape(3, 3), term.size
    if term.kind == ON_OBJECT:
        over = gap < OVER_METRES
        met = over and offset[2] >= 0 and supported
    elif term.kind == ON_SITE:
        local = _rotate(mat, offset)  # LIBERO applies the site's matrix, not its inverse
        over = abs(local[0]) < size[0] and abs(local[1]) < size[1]
        met = over and size[2] - 0.005 < local[2] < size[2] + 0.1 and supported
    else:
        half = np.abs(_rotate(mat, size))
        inside = (position > target - half - np.array([0.0, 0.0, 0.01])) & (position < target + half)
        over, met = inside[0] and inside[1], inside.all()

    to_object = body_centre[term.body] - hand
    distance = math.sqrt(np.sum(to_object**2))
    fingers = touching[term.object, LEFT_FINGER] + touching[term.object, RIGHT_FINGER]
    held = fingers == 2 or (fingers == 1 and abs(distance - memory[1]) < SLIP_METRES)  # one contact may flicker
    memory[1] = distance if fingers == 2 else memory[1] if held else np.nan
    detail[HELD], detail[TO_OBJECT:TO_TARGET], detail[TO_TARGET:] = held, to_object, -offset
    if met:
        return 1.0
    if over and (held or distance < 2 * NEAR_METRES) and offset[2] > -0.02:  # letting go here is placing, not dropping
        detail[STAGE] = PLACE
        return 0.8 + 0.1 * _closeness(abs(offset[2]), 0.3)
    carried = 0.4 * _closeness(gap, memory[0])
    if held:
        detail[STAGE] = CARRY
        return 0.4 + carried
    detail[STAGE] = GRASP if distance < NEAR_METRES else REACH
    return 0.2 * _closeness(distance, REACH_METRES) + carried / 2


@_compiled
def _joint_progress(
    term: Any, qpos: np.ndarray, body_centre: np.ndarray, hand: np.ndarray, memory: np.ndarray, detail: np.ndarray
) -> float:
    """0.2 for reaching, 0.7 for the joint's travel; 1 once met. Open and Turnon need any joint, the rest all."""
    gaps = term.sign * (term.threshold - qpos[term.qpos[: term.joints]])
    joint = gaps.argmin() if term.kind in (OPEN, TURN_ON) else gaps.argmax()
    if np.isnan(memory[0]):
        memory[0] = gaps[joint]
    if gaps[joint] < 0:
        return 1.0
    to_part = body_centre[term.parts[joint]] - hand
    travel = _closeness(gaps[joint], memory[0] if memory[0] > 0 else 0.1)
    reach = _closeness(math.sqrt(np.sum(to_part**2)), REACH_METRES)
    detail[STAGE], detail[TO_OBJECT:TO_TARGET] = term.kind if travel > 0.05 else REACH, to_part
    return 0.2 * max(reach, min(travel * 10, 1.0)) + 0.7 * travel


@_compiled
def _hard_contact(
    terms: np.ndarray, owners: np.ndarray, pairs: np.ndarray, force_index: np.ndarray, forces: np.ndarray
) -> bool:
    """Whether the robot presses hard on anything but itself and the things that the goal asks it to move."""
    total = 0.0
    for index in range(len(pairs)):
        a, b = owners[pairs[index, 0]], owners[pairs[index, 1]]
        a_is_robot, b_is_robot = ROBOT <= a < FIRST_OBJECT, ROBOT <= b < FIRST_OBJECT
        counts = a_is_robot != b_is_robot and force_index[index] >= 0
        for term in terms:
            counts &= (term.target if term.joints else term.object) != (b if a_is_robot else a)
        if counts:
            total += forces[force_index[index]]  # with elliptic cones, a contact's first row is its normal force
    return total > HARD_CONTACT_NEWTONS


@_compiled
def _newly_disturbed(bystanders: np.ndarray, body_pos: np.ndarray, origins: np.ndarray) -> int:
    count = 0
    for entity, body in enumerate(bystanders):
        if body < 0 or np.isinf(origins[entity, 0]):
            continue
        if np.isnan(origins[entity, 0]):
            origins[entity] = body_pos[body]
        elif np.sum((body_pos[body] - origins[entity]) ** 2) > DISTURBED_METRES**2:
            origins[entity] = np.inf  # each bystander is charged once
            count += 1
    return count


@_compiled
def _closeness(distance: float, scale: float) -> float:
    return max(0.0, 1.0 - distance / scale)


@_compiled
def _rotate(mat: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return mat[:, 0] * vector[0] + mat[:, 1] * vector[1] + mat[:, 2] * vector[2]
