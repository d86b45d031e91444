"""LIBERO's goal predicates, and the ground-truth progress and safety cost built on them. Compiled.

A "term" is one predicate of a goal. An "entity" is one object or fixture, one finger, the rest of the robot, or the
arena. Each engine has its own MuJoCo model, so geoms are matched by name. `_warp/goals.py` has these rules for a GPU.
"""

import math
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl._support.errors import UserError, check_choice
from vla_rl.sim._jit import kernel
from vla_rl.sim._logic import Judge, Logic

_compiled = kernel("_goals.py", _nrt=True)

STAGES = ("reach", "grasp", "carry", "place", "open", "close", "turn on", "turn off", "done")
REACH, GRASP, CARRY, PLACE, OPEN, CLOSE, TURN_ON, TURN_OFF, DONE = range(len(STAGES))
ON_OBJECT, ON_SITE, IN_SITE = range(3)  # kinds of term. A term about a joint has its stage as its kind
_KINDS = {
    "on_object": ON_OBJECT,
    "on_site": ON_SITE,
    "in_site": IN_SITE,
    "open": OPEN,
    "close": CLOSE,
    "turnon": TURN_ON,
    "turnoff": TURN_OFF,
}
ARENA, ROBOT, LEFT_FINGER, RIGHT_FINGER, FIRST_OBJECT = range(5)  # entities

DISTURBED_METRES = 0.02  # a bystander that has moved this far costs 1
HARD_CONTACT_NEWTONS = 50.0  # a step that presses harder costs 1
REACH_METRES = 0.4  # farther than this earns no credit for reaching
SLIP_METRES = 0.005  # an object on one finger is still held, if it has slipped less than this
OVER_METRES = 0.03  # LIBERO's, for one object on another
NEAR_METRES = 0.07  # nearer than this, the stage is no longer "reach"

# A "report" is one vector for each row, with what a check found. These are the offsets of its parts.
COST = 0  # summed over the steps of a chunk
STAGE = 1
PROGRESS = 2
HELD = 3
TO_OBJECT = 4  # [3]: from the hand
TO_TARGET = 7  # [3]: from the object
REPORT_SIZE = 10
PRIVILEGED = slice(PROGRESS, REPORT_SIZE)  # what PPO's value network may read

# An episode's "memory" has a row of three for each term, and then each entity's first position, and then the
# counters of any sequences. NaN is not yet known.
FIRST_GAP = 0  # the term's distance from its goal at the start
GRIP_DISTANCE = 1  # from the hand to the term's object, when both fingers last touched it
MET_AT_START = 2

_TERM = np.dtype(
    [
        ("kind", np.int64),
        ("object", np.int64),  # an entity
        ("body", np.int64),  # that object's
        ("target", np.int64),  # an entity, or -1 for a zone of the table
        ("target_body", np.int64),
        ("site", np.int64),  # the target region
        ("joints", np.int64),  # how many; 0 for a term about an object
        ("lid", np.int64),  # the term that opens the target, or -1
        ("qpos", np.int64, 4),  # each joint's address
        ("parts", np.int64, 4),  # the body that each joint moves
        ("size", np.float64, 3),  # the region's half sizes
        ("sign", np.float64),  # a joint is far enough once sign * (q - threshold) > 0
        ("threshold", np.float64),
        ("required", np.int64),  # 0 for a lid that must open on the way, but is no part of the goal
    ]
)


class Poses(NamedTuple):
    """Views of MuJoCo's data, in the world's frame."""

    qpos: np.ndarray
    body_pos: np.ndarray
    body_centre: np.ndarray  # of mass
    site_pos: np.ndarray
    site_mat: np.ndarray
    hand: np.ndarray  # the grip site's position


class Contacts(NamedTuple):
    """The geoms [N, 2] that touch, and the normal forces [N] between them."""

    geoms: np.ndarray
    forces: np.ndarray


class GoalChecker:
    """A task's goal, bound to one model and its data."""

    def __init__(
        self, meta: dict[str, Any], model: mujoco.MjModel, data: mujoco.MjData, judge: Judge | None = None
    ) -> None:
        self.entities = {name: FIRST_OBJECT + index for index, name in enumerate(meta["objects"])}
        self.owners = _geom_owners(meta, model, self.entities)
        self.terms = _term_table(meta, model, self.entities)
        self.bystanders = _bystanders(meta)
        # What the last check found: which pairs of entities touch, and each term's progress, which is 1 where it holds.
        self.touching = np.zeros((len(self.bystanders), len(self.bystanders)), np.bool_)
        self.values = np.zeros(len(self.terms))
        self._data = data
        hand = data.site_xpos[meta["grip_site"]]
        self._poses = Poses(data.qpos, data.xpos, data.xipos, data.site_xpos, data.site_xmat, hand)
        self._logic = Logic(meta["logic"], _Scene(self, meta["objects"], data), judge) if "logic" in meta else None

    def new_memory(self) -> np.ndarray:
        """Return the memory of an episode that has not been checked yet."""
        sequences = self._logic.sequences if self._logic else 0
        return np.full((len(self.terms) + len(self.bystanders) + sequences, 3), np.nan)

    def check(self, memory: np.ndarray, report: np.ndarray, contacts: Contacts | None = None) -> bool:
        """Return whether the goal holds, by the poses of MuJoCo's last pass, and by `contacts` or else that pass's.

        It updates `memory`, adds this step's cost to `report`, and overwrites the rest of `report`.
        """
        geom_pairs, forces = contacts or _contacts_of(self._data)
        holds = _check(
            self.terms,
            self.owners,
            self.bystanders,
            self.touching,
            self.values,
            self._poses,
            np.ascontiguousarray(geom_pairs),
            np.ascontiguousarray(forces),
            memory,
            report,
        )
        if self._logic:
            holds, report[PROGRESS] = self._logic.verdict(self.values, memory[len(self.terms) + len(self.bystanders) :])
            if holds:
                report[STAGE] = DONE
            elif report[STAGE] == DONE:
                report[STAGE] = PLACE
        return holds


class _Scene:
    """What other predicates read: see `predicates.Scene`."""

    def __init__(self, checker: GoalChecker, objects: dict[str, Any], data: mujoco.MjData) -> None:
        self._checker = checker
        self._objects = objects
        self._data = data

    def position(self, name: str) -> np.ndarray:
        return self._part(name).xpos.copy()

    def rotation(self, name: str) -> np.ndarray:
        return self._part(name).xmat.reshape(3, 3).copy()

    def touching(self, first: str, second: str) -> bool:
        entities = self._checker.entities
        for name in (first, second):
            check_choice("object or fixture", name, entities)
        return bool(self._checker.touching[entities[first], entities[second]])

    def _part(self, name: str) -> Any:
        try:
            return self._data.body(self._objects[name]["body"]) if name in self._objects else self._data.site(name)
        except KeyError:
            raise UserError(f"A predicate asks where {name} is, and that is no object, fixture or region.") from None


def _contacts_of(data: mujoco.MjData) -> Contacts:
    """With elliptic cones, a contact's first row is its normal force. One that does not press has the address -1."""
    return Contacts(data.contact.geom, np.append(data.efc_force, 0.0)[data.contact.efc_address])


def _geom_owners(meta: dict[str, Any], model: mujoco.MjModel, entities: dict[str, int]) -> np.ndarray:
    """Return the entity that each geom belongs to."""
    is_robot = model.body_rootid[model.geom_bodyid] == model.body_rootid[meta["hand_body"]]
    owners = np.where(is_robot, ROBOT, ARENA)
    for finger, geoms in zip((LEFT_FINGER, RIGHT_FINGER), meta["fingers"], strict=True):
        owners[[model.geom(geom).id for geom in geoms]] = finger
    for name, spec in meta["objects"].items():
        owners[[model.geom(geom).id for geom in spec["geoms"]]] = entities[name]
    return owners


def _bystanders(meta: dict[str, Any]) -> np.ndarray:
    """Return the body of each entity that is movable but that the goal does not ask to move, and -1 for the others."""
    handled = {term["object"] for term in meta["goal"] if "object" in term}
    bodies = np.full(FIRST_OBJECT + len(meta["objects"]), -1)
    for entity, (name, spec) in enumerate(meta["objects"].items(), FIRST_OBJECT):
        if spec["qpos"] is not None and name not in handled:
            bodies[entity] = spec["body"]
    return bodies


def _term_table(meta: dict[str, Any], model: mujoco.MjModel, entities: dict[str, int]) -> np.ndarray:
    """Return a `_TERM` for each of the goal's terms, and then one for each lid that is in their way."""
    goal = meta["goal"]
    lids = [term["lid"] for term in goal if term["kind"] == "in_site" and term["lid"]]
    table = np.zeros(len(goal) + len(lids), _TERM)
    table["required"][: len(goal)] = ["unwanted" not in term for term in goal]
    for row, term in zip(table, goal + lids, strict=True):
        row["kind"] = _KINDS[term["kind"]]
        row["target"] = entities.get(term["target"], -1)
        row["lid"] = -1
        if "joints" in term:
            joints = term["joints"]
            row["joints"] = len(joints)
            row["qpos"][: len(joints)] = model.jnt_qposadr[joints]
            row["parts"][: len(joints)] = model.jnt_bodyid[joints]
            row["sign"] = term["sign"]
            row["threshold"] = term["threshold"]
            continue
        row["object"] = entities[term["object"]]
        row["body"] = meta["objects"][term["object"]]["body"]
        if "site" in term:
            row["site"] = term["site"]
            row["size"] = term["size"]
        else:
            row["target_body"] = meta["objects"][term["target"]]["body"]
        if term["kind"] == "in_site" and term["lid"]:
            row["lid"] = len(goal) + lids.index(term["lid"])
    return table


@_compiled
def _check(
    terms: np.ndarray,
    owners: np.ndarray,
    bystanders: np.ndarray,
    touching: np.ndarray,
    values: np.ndarray,
    poses: Poses,
    geom_pairs: np.ndarray,
    forces: np.ndarray,
    memory: np.ndarray,
    report: np.ndarray,
) -> bool:
    touching[:] = False
    for contact in range(len(geom_pairs)):
        a = owners[geom_pairs[contact, 0]]
        b = owners[geom_pairs[contact, 1]]
        touching[a, b] = True
        touching[b, a] = True
    if _presses_hard(terms, owners, geom_pairs, forces):
        report[COST] += 1
    report[COST] += _newly_disturbed(bystanders, poses.body_pos, memory[len(terms) :])

    term_reports = np.zeros((max(len(terms), 1), REPORT_SIZE))
    for index in range(len(terms)):
        term = terms[index]
        if term.joints:
            values[index] = _joint_progress(term, poses, memory[index], term_reports[index])
        else:
            values[index] = _placing_progress(term, touching, poses, memory[index], term_reports[index])
    return _combine(terms, values, memory, term_reports, report)


@_compiled
def _combine(
    terms: np.ndarray, values: np.ndarray, memory: np.ndarray, term_reports: np.ndarray, report: np.ndarray
) -> bool:
    """Progress is the mean over terms. Of the unmet ones only the farthest along counts, as there is one hand."""
    count = 0
    met = 0
    best_value = -1.0
    reported = 0  # the term whose stage and offsets stand for the whole goal
    for index in range(len(terms)):
        term = terms[index]
        value = values[index]
        if not term.required:
            continue
        if np.isnan(memory[index, MET_AT_START]):
            memory[index, MET_AT_START] = value == 1
        if value == 1 and memory[index, MET_AT_START]:  # no achievement
            continue
        count += 1
        if value == 1:
            met += 1
            continue
        active = index
        if term.lid >= 0 and memory[term.lid, FIRST_GAP] > 0:  # it began shut, so opening it is the first third
            opened = min(values[term.lid] / 0.9, 1.0)
            if opened > 0.75:
                value = (opened + 2 * value) / 3
            else:
                value = opened / 3
                active = term.lid
        if term.kind == CLOSE and _awaits_filling(terms, values, term.qpos[0]):
            value = 0.0
        if value > best_value:
            best_value = value
            reported = active
    report[STAGE:] = term_reports[reported, STAGE:]
    report[PROGRESS] = (met + max(best_value, 0.0)) / count if count else 1.0
    if met == count:
        report[STAGE] = DONE
    return met == count


@_compiled
def _awaits_filling(terms: np.ndarray, values: np.ndarray, lid_qpos: int) -> bool:
    """Return whether something has yet to go under this lid. Shutting it before then is no progress."""
    for index in range(len(terms)):
        lid = terms[index].lid
        if values[index] < 1 and lid >= 0 and terms[lid].qpos[0] == lid_qpos:
            return True
    return False


@_compiled
def _placing_progress(term: Any, touching: np.ndarray, poses: Poses, memory: np.ndarray, report: np.ndarray) -> float:
    """Return 0.2 for reaching, 0.2 for holding, 0.4 for the way to the target, 0.1 for coming down; 1 once met."""
    position = poses.body_pos[term.body]
    target = poses.body_pos[term.target_body] if term.kind == ON_OBJECT else poses.site_pos[term.site]
    offset = position - target
    gap = math.hypot(offset[0], offset[1])
    if np.isnan(memory[FIRST_GAP]):
        memory[FIRST_GAP] = max(gap, 0.1)

    supported = term.target < 0 or touching[term.object, term.target]
    site_mat = poses.site_mat[term.site].reshape(3, 3)
    size = term.size
    if term.kind == ON_OBJECT:
        over = gap < OVER_METRES
        met = over and offset[2] >= 0 and supported
    elif term.kind == ON_SITE:
        local = _rotate(site_mat, offset)  # LIBERO applies the site's matrix, not its inverse
        over = abs(local[0]) < size[0] and abs(local[1]) < size[1]
        met = over and size[2] - 0.005 < local[2] < size[2] + 0.1 and supported
    else:
        half = np.abs(_rotate(site_mat, size))
        inside = (position > target - half - np.array([0.0, 0.0, 0.01])) & (position < target + half)
        over = inside[0] and inside[1]
        met = inside.all()

    to_object = poses.body_centre[term.body] - poses.hand
    distance = math.sqrt(np.sum(to_object**2))
    fingers = touching[term.object, LEFT_FINGER] + touching[term.object, RIGHT_FINGER]
    # One finger's contact may flicker.
    held = fingers == 2 or (fingers == 1 and abs(distance - memory[GRIP_DISTANCE]) < SLIP_METRES)
    if fingers == 2:
        memory[GRIP_DISTANCE] = distance
    elif not held:
        memory[GRIP_DISTANCE] = np.nan
    report[HELD] = held
    report[TO_OBJECT:TO_TARGET] = to_object
    report[TO_TARGET:] = -offset

    if met:
        return 1.0
    if over and (held or distance < 2 * NEAR_METRES) and offset[2] > -0.02:  # letting go here is placing, not dropping
        report[STAGE] = PLACE
        return 0.8 + 0.1 * _closeness(abs(offset[2]), 0.3)
    carried = 0.4 * _closeness(gap, memory[FIRST_GAP])
    if held:
        report[STAGE] = CARRY
        return 0.4 + carried
    report[STAGE] = GRASP if distance < NEAR_METRES else REACH
    return 0.2 * _closeness(distance, REACH_METRES) + carried / 2


@_compiled
def _joint_progress(term: Any, poses: Poses, memory: np.ndarray, report: np.ndarray) -> float:
    """Return 0.2 for reaching and 0.7 for the joint's travel; 1 once met. Open and Turnon need only one joint."""
    gaps = term.sign * (term.threshold - poses.qpos[term.qpos[: term.joints]])
    joint = gaps.argmin() if term.kind in (OPEN, TURN_ON) else gaps.argmax()
    if np.isnan(memory[FIRST_GAP]):
        memory[FIRST_GAP] = gaps[joint]
    if gaps[joint] < 0:
        return 1.0
    to_part = poses.body_centre[term.parts[joint]] - poses.hand
    whole_way = memory[FIRST_GAP] if memory[FIRST_GAP] > 0 else 0.1
    travel = _closeness(gaps[joint], whole_way)
    reach = _closeness(math.sqrt(np.sum(to_part**2)), REACH_METRES)
    report[STAGE] = term.kind if travel > 0.05 else REACH
    report[TO_OBJECT:TO_TARGET] = to_part
    return 0.2 * max(reach, min(travel * 10, 1.0)) + 0.7 * travel


@_compiled
def _presses_hard(terms: np.ndarray, owners: np.ndarray, geom_pairs: np.ndarray, forces: np.ndarray) -> bool:
    """Return whether the robot presses hard on anything but itself and the things that the goal asks it to move."""
    total = 0.0
    for contact in range(len(geom_pairs)):
        a = owners[geom_pairs[contact, 0]]
        b = owners[geom_pairs[contact, 1]]
        a_is_robot = ROBOT <= a < FIRST_OBJECT
        b_is_robot = ROBOT <= b < FIRST_OBJECT
        if a_is_robot == b_is_robot:
            continue
        if not _is_handled(terms, b if a_is_robot else a):
            total += forces[contact]
    return total > HARD_CONTACT_NEWTONS


@_compiled
def _is_handled(terms: np.ndarray, entity: int) -> bool:
    for term in terms:
        handled = term.target if term.joints else term.object
        if handled == entity:
            return True
    return False


@_compiled
def _newly_disturbed(bystanders: np.ndarray, body_pos: np.ndarray, origins: np.ndarray) -> int:
    """Return how many bystanders have just left their places. Their origins become infinite: each is charged once."""
    count = 0
    for entity, body in enumerate(bystanders):
        if body < 0 or np.isinf(origins[entity, 0]):
            continue
        if np.isnan(origins[entity, 0]):
            origins[entity] = body_pos[body]
        elif np.sum((body_pos[body] - origins[entity]) ** 2) > DISTURBED_METRES**2:
            origins[entity] = np.inf
            count += 1
    return count


@_compiled
def _closeness(distance: float, scale: float) -> float:
    return max(0.0, 1.0 - distance / scale)


@_compiled
def _rotate(mat: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return mat[:, 0] * vector[0] + mat[:, 1] * vector[1] + mat[:, 2] * vector[2]
