"""Where a reset puts things: LIBERO's samplers, draw for draw, from the rules in a bundle.

LIBERO draws from NumPy's legacy generator, so the order and number of calls here is part of the contract.
"""

import functools
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.physics import fixture_bodies, fixture_poses, simulator

MAX_DRAW = 999  # each earlier reset must be drawn again
_TRIES = 5000  # for one object, as in LIBERO
_RESTARTS = 20  # for the whole scene; LIBERO would go on for ever
_FRESH_STREAM = 0x564C41  # begins the seed of every fresh placement
_ARM_NOISE = 0.02  # rad; the spread of the arm's joints over the official starts


@dataclass(frozen=True)
class Layout:
    """Where everything stands."""

    qpos: np.ndarray  # [nq]
    fixtures: np.ndarray  # [F, 7]: position and wxyz quaternion. MuJoCo keeps these in the model, not in the state


class Resets:
    """The layouts that successive `reset()` calls of a newly made official environment draw after `seed(s)`.

    With no seed they come from NumPy's global generator. With `loads=0`, the first is its constructor's.
    """

    def __init__(self, bundle: Bundle, seed: int | list[int] | None, loads: int = 1) -> None:
        self._bundle = bundle
        self._rng: Any = np.random if seed is None else np.random.RandomState(seed)
        self._loads = loads  # every time LIBERO loads its model, it appends its joint samplers once more

    def draw(self, arm_noise: float = 0.0) -> Layout:
        """Return the next reset's layout. `arm_noise` is the deviation of the arm's joints from home, in radians."""
        for _ in range(_RESTARTS):
            self._loads += 1
            qpos = self._bundle.model.qpos0.copy()
            qpos[:9] = self._bundle.meta["home"]
            qpos[:7] += arm_noise * self._rng.randn(7)
            for joint in self._bundle.meta["joint_draws"] * self._loads:
                qpos[joint["qpos"]] = self._rng.uniform(*joint["range"])
            poses: dict[str, np.ndarray] = {}
            for rule in self._bundle.meta["placements"]:
                if not self._place(rule, qpos, poses):
                    break
            else:
                return self._layout(qpos, poses)
        raise UserError(f"{self._bundle.task.name}: there is no room for {rule['object']}. Widen its region.")

    def _layout(self, qpos: np.ndarray, poses: dict[str, np.ndarray]) -> Layout:
        model = self._bundle.model
        fixtures: list[np.ndarray] = []
        for name, spec in self._bundle.meta["objects"].items():
            is_fixture = spec["qpos"] is None
            if is_fixture and name in poses:
                fixtures.append(poses[name])
            elif is_fixture:
                fixtures.append(fixture_poses(model, np.array([spec["body"]]))[0])
            elif name in poses:
                qpos[spec["qpos"] : spec["qpos"] + 7] = poses[name]
        return Layout(qpos, np.reshape(fixtures, (-1, 7)))

    def _place(self, rule: dict[str, Any], qpos: np.ndarray, poses: dict[str, np.ndarray]) -> bool:
        """Draw a pose for the rule's object, and add it to `poses`. Return False if there is no room for it."""
        objects = self._bundle.meta["objects"]
        spec = objects[rule["object"]]
        base = self._base(rule, qpos, poses)
        margin = spec["radius"] if rule["keep_in_range"] and not rule["inside"] else 0.0
        z = rule["lift"] + base[2] - spec["bottom"]
        obstacles = [
            (pose[0], pose[1], objects[name]["radius"] + spec["radius"])
            for name, pose in poses.items()
            if rule["keep_apart"] and z - pose[2] <= objects[name]["top"] - spec["bottom"]
        ]
        for _ in range(_TRIES):
            (x_low, x_high), (y_low, y_high) = rule["ranges"][self._rng.randint(len(rule["ranges"]))]
            x = self._rng.uniform(x_low + margin, x_high - margin) + base[0]
            y = self._rng.uniform(y_low + margin, y_high - margin) + base[1]
            if all((x - other_x) ** 2 + (y - other_y) ** 2 > gap**2 for other_x, other_y, gap in obstacles):
                poses[rule["object"]] = np.array([x, y, z, *self._orientation(rule)])
                return True
        return False

    def _base(self, rule: dict[str, Any], qpos: np.ndarray, poses: dict[str, np.ndarray]) -> np.ndarray:
        """Return the point that the rule's ranges are relative to: on the table, or on or in another object."""
        base = np.array(rule["origin"])
        reference = rule["reference"]
        if reference:
            height = 0 if rule["inside"] else self._bundle.meta["objects"][reference]["top"]
            base = np.add(poses[reference][:3], [0, 0, height])
        if rule["site"] is not None:
            offset = np.empty(3)
            mujoco.mju_rotVecQuat(offset, self._unplaced_site(rule["site"], qpos), _unit(poses[reference][3:]))
            base = base + offset
        return base

    def _unplaced_site(self, site: int, qpos: np.ndarray) -> np.ndarray:
        """Return a site's position while its fixture is still at the origin, with drawers as they were drawn."""
        with simulator(self._bundle) as sim:
            sim.pose(qpos, sim.unplaced_fixtures)
            return sim.data.site_xpos[site].copy()

    def _orientation(self, rule: dict[str, Any]) -> np.ndarray:
        quat = np.array([1.0, 0, 0, 0])
        for axis, span in rule["turns"]:
            span = (0, 2 * np.pi) if span is None else span
            angle = span if isinstance(span, float | int) else self._rng.uniform(min(span), max(span))
            turn = np.array([np.cos(angle / 2), 0, 0, 0])
            turn[1 + "xyz".index(axis)] = np.sin(angle / 2)
            mujoco.mju_mulQuat(quat, turn, quat.copy())
        # LIBERO's object samplers return xyzw, which it then stores where MuJoCo reads wxyz.
        return quat if rule["scalar_first"] else np.roll(quat, -1)


def fresh_layout(bundle: Bundle, placement: int, attempt: int = 0) -> Layout:
    """Return a layout drawn as the official starts were, from a stream that no whole-number seed reaches.

    LIBERO's samplers can put one object into another, which then tumbles away. The official starts were pruned of
    the worst such cases, so a layout with a deeper overlap than any of theirs is drawn again. Each `attempt` gives
    another layout for the same placement.
    """
    seed = [_FRESH_STREAM, placement >> 32, placement & 0xFFFFFFFF]
    resets = Resets(bundle, [*seed, attempt] if attempt else seed)
    for _ in range(_RESTARTS):
        layout = resets.draw(_ARM_NOISE)
        if _overlap(bundle, layout) <= _official_overlap(bundle):
            break
    return layout


def _overlap(bundle: Bundle, layout: Layout) -> float:
    """Return how deep, in metres, any two movable objects reach into each other."""
    roots, distances = contacts(bundle, layout)
    both_movable = (bundle.model.body_dofnum[roots] == 6).all(1)
    return -distances[both_movable].min(initial=0)


def contacts(bundle: Bundle, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return the root bodies [N, 2] that touch before anything has moved, and their distances [N]."""
    with simulator(bundle) as sim:
        sim.pose(layout.qpos, layout.fixtures)
        mujoco.mj_collision(sim.model, sim.data)
        return sim.model.body_rootid[sim.model.geom_bodyid[sim.data.contact.geom]], sim.data.contact.dist.copy()


@functools.cache
def _official_overlap(bundle: Bundle) -> float:
    fixtures = fixture_poses(bundle.model, fixture_bodies(bundle.meta))
    layouts = [Layout(state[1 : 1 + bundle.model.nq], fixtures) for state in bundle.starts]
    return max((_overlap(bundle, layout) for layout in layouts), default=np.inf)


def official_layout(bundle: Bundle, start: int, seed: int, draw: int) -> Layout:
    """Return official start number `start`, with the fixtures of reset number `draw` after `seed(seed)`."""
    qpos = bundle.starts[start, 1 : 1 + bundle.model.nq].copy()
    return Layout(qpos, official_fixtures(bundle, seed, draw))


def official_fixtures(bundle: Bundle, seed: int, draw: int) -> np.ndarray:
    """Return the fixtures' poses [F, 7] of reset number `draw` after `seed(seed)`."""
    if all(spec["qpos"] is not None for spec in bundle.meta["objects"].values()):
        return np.empty((0, 7))
    resets = Resets(bundle, seed)
    for _ in range(draw):
        resets.draw()
    return resets.draw().fixtures


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
