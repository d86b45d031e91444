"""The truth about a LIBERO scene in any state: where its landmarks are, and how far every possible goal has come.

It serves the training of `model=libero`, and is no part of the stable API. Positions are in metres, along the world's
axes, with heights above the table.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl.sim import _goals
from vla_rl.sim._render.camera import Camera, instances
from vla_rl.sim._render.view import Appearance, View, lit_lamps
from vla_rl.sim._scenes.bundle import load_bundles
from vla_rl.sim._scenes.physics import Simulator, simulator
from vla_rl.sim.tasks import resolve_tasks

HAND = "hand"
ZONE = "zone"  # a region of the table, which nothing marks
NO_SHIFT = np.zeros(2)

_SURFACES = ("top_side", "cook_region", "wine_rack_top_region")  # the other regions are containers
_SUPPORTS = ("plate", "akita_black_bowl", "white_bowl", "glazed_rim_porcelain_ramekin", "cookies")
_CONTAINERS = ("basket", "wooden_tray")  # movable, but no task moves them
# LIBERO's goals about each fixture's joints: each holds once sign * (q - threshold) > 0.
_DRAWER_GOALS = [("close", 1.0, 0.0), ("open", -1.0, -0.14)]
_JOINT_GOALS = {
    "wooden_cabinet": _DRAWER_GOALS,
    "white_cabinet": _DRAWER_GOALS,
    "microwave": [("close", 1.0, -0.005), ("open", -1.0, -1.3)],
    "flat_stove": [("turnon", 1.0, float(np.nextafter(0.5, 0))), ("turnoff", -1.0, 0.0)],
}
_ZONE_SIZE = (0.05, 0.05, 0.007)  # half sizes, as in LIBERO's goals
_MASK_SIZE = 96
_VISIBLE_PIXELS = 2
_REACH = ((0.38, -0.33), (0.82, 0.33))  # the corners of where objects are scattered, from the arm's base
_NUDGE_METRES = 0.06


class Landmark(NamedTuple):
    """The hand, an object, a fixture, a region, or the part that a joint moves."""

    kind: str  # LIBERO's name without its number, as in "wooden_cabinet_top_region"
    owner: str | None  # the object or fixture that it is part of
    body: int
    site: int  # or -1


class Goal(NamedTuple):
    """One predicate. Its subject and place are indices of landmarks, and the same one for a goal about a joint."""

    subject: int
    place: int
    term: dict[str, Any]  # see `_official/export.py`


class Truth(NamedTuple):
    """One state, for N landmarks and G goals."""

    positions: np.ndarray  # [N, 3]
    openings: np.ndarray  # [N]: the share of its travel that a drawer, door, knob or the gripper has opened
    held: np.ndarray  # bool [N]
    values: np.ndarray  # [G]: each goal's progress, which is 1 where it holds


class Survey:
    """One task's scene. Its methods are safe to call from many threads."""

    def __init__(self, task: str) -> None:
        (self.bundle,) = load_bundles(resolve_tasks(task))
        self._model = self.bundle.model
        self._objects = self.bundle.meta["objects"]
        self._table_height = next(rule["origin"][2] for rule in self.bundle.meta["placements"] if not rule["reference"])
        self.landmarks = self._find_landmarks()
        self.loose = [index for index, landmark in enumerate(self.landmarks) if self._is_loose(landmark)]
        joint_goals = self._joint_goals()
        self.goals = joint_goals + self._placing_goals(joint_goals)
        keys = [_key(goal.term) for goal in self.goals]
        self.own_goals = [keys.index(_key(term)) for term in self.bundle.meta["goal"]]
        self._checker = functools.cache(self._new_checker)

    def describe(self, goal: Goal) -> tuple[str, str]:
        """Return what is moved and where to, in words that are the same in every scene."""
        if goal.subject == goal.place:
            return goal.term["kind"], self.landmarks[goal.place].kind
        place = self.landmarks[goal.place]
        name = self._model.site(place.site).name if place.kind == ZONE else place.kind
        return self.landmarks[goal.subject].kind, name

    @contextmanager
    def simulator(self, zone_shift: np.ndarray) -> Iterator[Simulator]:
        """Borrow a simulator in which all zones lie `zone_shift` [2] from where LIBERO has them."""
        sites = [landmark.site for landmark in self.landmarks if landmark.kind == ZONE]
        with simulator(self.bundle) as sim:
            sim.model.site_pos[sites, :2] += zone_shift
            sim.model.site_sameframe[sites] = 0  # or MuJoCo leaves a zone at its body's origin there
            try:
                yield sim
            finally:
                sim.model.site_pos[sites] = self._model.site_pos[sites]

    def read(self, states: np.ndarray, fixtures: np.ndarray, zone_shift: np.ndarray = NO_SHIFT) -> Truth:
        """Return the truth of an episode's successive `qpos` [T, nq]. Each of its parts gains a first axis T."""
        truths = []
        with self.simulator(zone_shift) as sim:
            checker = self._checker(sim)
            memory = checker.new_memory()
            for qpos in states:
                pairs = _collide(sim, qpos, fixtures)
                checker.check(memory, np.zeros(_goals.REPORT_SIZE), _goals.Contacts(pairs, np.zeros(len(pairs))))
                values = checker.values[: len(self.goals)].copy()
                truths.append((self._positions(sim), self._openings(qpos), self._held(checker), values))
        return Truth(*map(np.array, zip(*truths, strict=True)))

    def draw(self, qpos: np.ndarray, fixtures: np.ndarray, size: int) -> np.ndarray:
        """Return the main camera's frame, uint8 [size, size, 3]."""
        return Camera("agentview", size, size).colours(self.bundle, self._view(qpos, fixtures))

    def visible(self, qpos: np.ndarray, fixtures: np.ndarray) -> np.ndarray:
        """Return bool [N]. Only a loose object counts as hidden: the others follow from their surroundings."""
        mask = Camera("agentview", _MASK_SIZE, _MASK_SIZE).segmentation(self.bundle, self._view(qpos, fixtures))
        names = instances(self.bundle)
        pixels = dict(zip(names, np.bincount(mask.ravel(), minlength=len(names) + 1)[1:], strict=True))
        visible = np.ones(len(self.landmarks), bool)
        visible[self.loose] = [pixels[str(self.landmarks[index].owner)] >= _VISIBLE_PIXELS for index in self.loose]
        return visible

    @functools.cached_property
    def projection(self) -> np.ndarray:
        """[3, 4]: from a position to (x, y, 1) times its depth, where x and y are shares of the frame's side."""
        camera = Camera("agentview", _MASK_SIZE, _MASK_SIZE)
        with simulator(self.bundle) as sim:
            fixtures = sim.unplaced_fixtures
        pose = camera.pose(self.bundle, self._view(self._model.qpos0, fixtures))
        pose[2, 3] -= self._table_height
        intrinsics = camera.intrinsics(self.bundle) / [[_MASK_SIZE], [_MASK_SIZE], [1]]
        return intrinsics @ np.linalg.inv(pose)[:3]

    @functools.cached_property
    def eye(self) -> np.ndarray:
        """[3]: where the main camera is."""
        return -np.linalg.solve(self.projection[:, :3], self.projection[:, 3])

    def random_spots(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return points [count, 2] of the table, that the hand can reach."""
        return self._model.body("robot0_base").pos[:2] + rng.uniform(*_REACH, (count, 2))

    def scatter(self, qpos: np.ndarray, fixtures: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        """Return `qpos` with about `share` of the objects that touch only the table moved and turned, into no other."""
        with simulator(self.bundle) as sim:
            crowded = self._crowded(sim, qpos, fixtures)
            on_table = set(self._model.body_rootid[self._model.geom_bodyid[sim.data.contact.geom]].ravel()) - crowded
            movable = [spec for spec in self._objects.values() if spec["qpos"] is not None and spec["body"] in on_table]
            moved = {
                spec["body"]: (spec["qpos"], _elsewhere(qpos[spec["qpos"] :][:7], spot, rng))
                for spec, spot in zip(movable, self.random_spots(len(movable), rng), strict=True)
                if rng.random() < share
            }
            while True:
                scattered = qpos.copy()
                for address, pose in moved.values():
                    scattered[address : address + 7] = pose
                colliding = moved.keys() & self._crowded(sim, scattered, fixtures) if moved else None
                if not colliding:
                    return scattered
                del moved[rng.choice(sorted(colliding))]

    def move_joints(self, qpos: np.ndarray, fixtures: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        """Return `qpos` with about `share` of the drawers, doors and knobs moved, unless one would touch anything."""
        moved = qpos.copy()
        bodies = []
        for joint in self._joints.values():
            if rng.random() < share:
                travel = max(self._model.jnt_range[joint], key=abs)
                moved[self._model.jnt_qposadr[joint]] = travel * rng.random() ** 2  # most goals are decided near 0
                bodies.append(self._model.jnt_bodyid[joint])
        if not bodies:
            return qpos
        with simulator(self.bundle) as sim:
            for state in (qpos, moved):
                touching = self._model.geom_bodyid[_collide(sim, state, fixtures)]
                roots = self._model.body_rootid[touching]
                if np.isin(touching[roots[:, 0] != roots[:, 1]], bodies).any():
                    return qpos
        return moved

    def _crowded(self, sim: Simulator, qpos: np.ndarray, fixtures: np.ndarray) -> set[int]:
        """Return the root bodies that touch anything but the room."""
        pairs = _collide(sim, qpos, fixtures)
        pairs = pairs[(self._checker(sim).owners[pairs] != _goals.ARENA).all(1)]
        return set(self._model.body_rootid[self._model.geom_bodyid[pairs]].ravel().tolist())

    def _find_landmarks(self) -> list[Landmark]:
        model = self._model
        owners = {spec["body"]: name for name, spec in self._objects.items()}
        grip_site = self.bundle.meta["grip_site"]
        landmarks = [Landmark(HAND, None, model.site_bodyid[grip_site], grip_site)]
        landmarks += [Landmark(_kind(name), name, body, -1) for body, name in owners.items()]
        for site, body in enumerate(model.site_bodyid):
            name = model.site(site).name
            owner = owners.get(model.body_rootid[body])
            if name.endswith(("_region", "_top_side")):
                landmarks.append(Landmark(_kind(name) if owner else ZONE, owner, body, site))
        for joint, body in enumerate(model.jnt_bodyid):
            owner = owners.get(model.body_rootid[body])
            if owner and model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_HINGE:  # a drawer has its region already
                landmarks.append(Landmark(_kind(model.joint(joint).name), owner, body, -1))
        return landmarks

    def _is_loose(self, landmark: Landmark) -> bool:
        is_free = self._model.body_dofnum[landmark.body] == 6
        return is_free and landmark.site < 0 and landmark.kind not in _CONTAINERS

    @functools.cached_property
    def _joints(self) -> dict[int, int]:
        """The joint of each landmark that is a drawer, a door or a knob."""
        parts = {index: landmark.body for index, landmark in enumerate(self.landmarks) if landmark.owner}
        dofs = self._model.body_dofnum
        return {index: int(self._model.body_jntadr[body]) for index, body in parts.items() if dofs[body] == 1}

    def _joint_goals(self) -> list[Goal]:
        goals = []
        for index, joint in self._joints.items():
            owner = str(self.landmarks[index].owner)
            for kind, sign, threshold in _JOINT_GOALS[_kind(owner)]:
                term = {"kind": kind, "target": owner, "joints": [joint], "sign": sign, "threshold": threshold}
                goals.append(Goal(index, index, term))
        return goals

    def _placing_goals(self, joint_goals: Sequence[Goal]) -> list[Goal]:
        lids = [goal for goal in joint_goals if goal.term["kind"] == "open"]
        places: dict[int, dict[str, Any]] = {}
        for index, (kind, owner, _, site) in enumerate(self.landmarks):
            if kind in _SUPPORTS:
                places[index] = {"kind": "on_object", "target": owner}
            elif kind == ZONE:
                places[index] = {"kind": "on_site", "target": None, "site": site, "size": _ZONE_SIZE}
            elif site >= 0 and owner:
                own_lids = [lid for lid in lids if lid.term["target"] == owner]
                lid = next((lid.term for lid in own_lids if lid.place == index or len(own_lids) == 1), None)
                region = {"target": owner, "site": site, "size": self._model.site_size[site].tolist(), "lid": lid}
                places[index] = region | {"kind": "on_site" if kind.endswith(_SURFACES) else "in_site"}
        return [
            Goal(subject, place, places[place] | {"object": self.landmarks[subject].owner})
            for subject, place in itertools.product(self.loose, places)
            if subject != place
        ]

    def _new_checker(self, sim: Simulator) -> _goals.GoalChecker:
        return _goals.GoalChecker(sim.meta | {"goal": [goal.term for goal in self.goals]}, sim.model, sim.data)

    def _positions(self, sim: Simulator) -> np.ndarray:
        bodies = [landmark.body for landmark in self.landmarks]
        sites = np.array([landmark.site for landmark in self.landmarks])
        positions = sim.data.xpos[bodies]
        parts = list(self._joints)
        positions[parts] = sim.data.xipos[bodies][parts]  # a door's own origin is its hinge
        positions[sites >= 0] = sim.data.site_xpos[sites[sites >= 0]]
        return positions - [0, 0, self._table_height]

    def _openings(self, qpos: np.ndarray) -> np.ndarray:
        openings = np.zeros(len(self.landmarks))
        openings[0] = qpos[7] / self._model.jnt_range[7, 1]
        for index, joint in self._joints.items():
            openings[index] = qpos[self._model.jnt_qposadr[joint]] / max(self._model.jnt_range[joint], key=abs)
        return openings

    def _held(self, checker: _goals.GoalChecker) -> np.ndarray:
        """One finger's contact may flicker, so one is enough for an object that rests on nothing."""
        held = np.zeros(len(self.landmarks), bool)
        for index in self.loose:
            touched = checker.touching[checker.entities[str(self.landmarks[index].owner)]]
            fingers = touched[_goals.LEFT_FINGER : _goals.FIRST_OBJECT].sum()
            rests = touched[_goals.ARENA] or touched[_goals.FIRST_OBJECT :].any()
            held[index] = fingers == 2 or (fingers == 1 and not rests)
        return held

    def _view(self, qpos: np.ndarray, fixtures: np.ndarray) -> View:
        return View(qpos, fixtures, lit_lamps(self.bundle.meta, qpos), Appearance())


@functools.cache
def survey_of(task: str) -> Survey:
    """Return the survey of one of LIBERO's tasks. A process holds one for each."""
    return Survey(task)


def _collide(sim: Simulator, qpos: np.ndarray, fixtures: np.ndarray) -> np.ndarray:
    """Pose the simulator, and return the geoms [n, 2] that touch."""
    sim.pose(qpos, fixtures)
    mujoco.mj_collision(sim.model, sim.data)
    return sim.data.contact.geom


def _elsewhere(pose: np.ndarray, spot: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a pose [7] at the same height: near by or at `spot`, and most often turned only a little."""
    moved = pose.astype(float)
    if rng.random() < 0.4:
        moved[:2] += rng.uniform(-_NUDGE_METRES, _NUDGE_METRES, 2)
    else:
        moved[:2] = spot
    yaw = rng.uniform(-np.pi, np.pi) if rng.random() < 0.15 else rng.normal(0, 0.2)
    mujoco.mju_mulQuat(moved[3:], np.array([np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]), moved[3:].copy())
    return moved


def _key(term: dict[str, Any]) -> tuple:
    return term["kind"], term.get("object"), term["target"], term.get("site"), term.get("joints")


def _kind(name: str) -> str:
    return re.sub(r"_\d+(?=_|$)", "", name)
