"""Episodes in which the expert pursues any goal that a scene allows, as unevenly and as wrongly as policies do.

They serve the training of `model=libero`, and are no part of the stable API.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vla_rl.sim._cpu.row import Snapshot, advance, settled
from vla_rl.sim._expert import plan
from vla_rl.sim._expert.scene import Scene, scene_of
from vla_rl.sim._render.view import Appearance
from vla_rl.sim._scenes.physics import fixture_bodies, simulator
from vla_rl.sim._scenes.placement import fresh_layout
from vla_rl.sim._scenes.starts import Start
from vla_rl.sim.survey import NO_SHIFT, ZONE, Goal, Survey
from vla_rl.types import RESERVED_PLACEMENTS

_REPEATS = 2  # steps for each decision: the expert costs more than the physics
_DECISIONS_A_GOAL = 110
_DEMONSTRATION_STEPS = 360
_STUCK_DECISIONS = 14
_STUCK_METRES = 0.012
_FUMBLE_DECISIONS = 5
_NOISE_MEMORY = 0.85
_FREE_METRES = 0.1  # around the spot of an errand
_SPOTS_TRIED = 50
_PUSH_METRES = 0.32
_HIGHEST_LIFT = 0.35  # m
_DESCENT_METRES = 0.06  # from the place
_KINDS = {"own": 0.33, "invented": 0.42, "errand": 0.25}
_OPEN = -1.0
_MISTAKES = {
    "none": 0.5,
    "stall": 0.06,
    "fumble": 0.08,  # it lets go, and tries again
    "empty_hand": 0.1,  # it goes on to the place without the object
    "wander": 0.08,
    "misplace": 0.18,  # it takes the place to be some centimetres from where it is
}


class Play(NamedTuple):
    """One episode. Its goals are indices into its survey's."""

    task: str
    goals: list[int]
    states: np.ndarray  # float32 [T, nq]
    fixtures: np.ndarray  # [F, 7]
    zone_shift: np.ndarray = NO_SHIFT  # see `Survey.simulator`


def play(survey: Survey, rng: np.random.Generator, barred: Collection[tuple[str, str]] = ()) -> Play:
    """Play the task's own goal or an invented one. No goal that `Survey.describe` gives as `barred` is invented."""
    now = _start(survey, rng)
    kind = rng.choice(list(_KINDS), p=list(_KINDS.values()))
    goals: list[int] = []
    zone_shift = NO_SHIFT
    if kind == "invented":
        goals = _invent(survey, now, rng, barred)
    elif kind == "errand":
        goals, zone_shift = _invent_errand(survey, now, rng, barred)
    goals = goals or survey.own_goals
    (positions,) = survey.read(now.qpos[None], now.fixtures, zone_shift).positions
    states = []
    with survey.simulator(zone_shift) as sim:
        scene = Scene(sim, sim.meta | {"goal": [survey.goals[goal].term for goal in goals]})
        player = _Player(scene, survey.goals[goals[-1]], positions, rng)
        while not player.has_finished and not now.diverged:
            states.append(now.qpos)
            now = advance(sim, now, np.tile(player.act(now), (_REPEATS, 1)), check_goal=False)
    return Play(survey.bundle.task.name, goals, np.array(states, np.float32), now.fixtures, zone_shift)


def demonstrate(survey: Survey, rng: np.random.Generator) -> Play:
    """Play the task's own goal as the expert does. In narrow places, `play` is too rough to succeed."""
    now = _start(survey, rng)
    states = []
    with simulator(survey.bundle) as sim:
        scene = scene_of(sim)
        for _ in range(_DEMONSTRATION_STEPS):
            states.append(now.qpos)
            scene.load(np.r_[now.time, now.qpos, now.qvel], now.fixtures)
            if all(map(scene.met, scene.meta["goal"])) or now.diverged:
                break
            now = advance(sim, now, plan.act(scene)[None], check_goal=False)
    kept = states[(len(states) - 1) % _REPEATS :: _REPEATS]
    return Play(survey.bundle.task.name, survey.own_goals, np.array(kept, np.float32), now.fixtures)


def _start(survey: Survey, rng: np.random.Generator) -> Snapshot:
    layout = fresh_layout(survey.bundle, int(rng.integers(RESERVED_PLACEMENTS)))
    start = settled(Start(survey.bundle, layout, Appearance(), instruction="", noise_seed=0, id=()))
    return replace(start, qpos=survey.scatter(start.qpos, start.fixtures, rng.choice([0, 0.3, 0.8]), rng))


def _invent(survey: Survey, now: Snapshot, rng: np.random.Generator, barred: Collection[tuple[str, str]]) -> list[int]:
    """Return one or two goals that do not hold yet. Every place but a zone is as likely."""
    (values,) = survey.read(now.qpos[None], now.fixtures).values
    by_place: dict[int, list[int]] = {}
    for index, goal in enumerate(survey.goals):
        is_zone = survey.landmarks[goal.place].kind == ZONE
        is_plate = survey.landmarks[goal.subject].kind == "plate"  # which can only be pushed
        if values[index] < 1 and not is_zone and not is_plate and survey.describe(goal) not in barred:
            by_place.setdefault(goal.place, []).append(index)
    if not by_place:
        return []
    first, second = (int(rng.choice(by_place[rng.choice(list(by_place))])) for _ in range(2))
    a, b = survey.goals[first], survey.goals[second]
    conflict = a.subject in (b.subject, b.place) or b.subject == a.place
    return [first] if conflict or rng.random() < 0.8 else [first, second]


def _invent_errand(
    survey: Survey, now: Snapshot, rng: np.random.Generator, barred: Collection[tuple[str, str]]
) -> tuple[list[int], np.ndarray]:
    """Return the goal of taking any object to any free spot, and the shift that brings the goal's zone there.

    A detector that has seen an object only on the way to its usual places misjudges its height everywhere else.
    """
    positions = survey.read(now.qpos[None], now.fixtures).positions[0, :, :2]
    subject = rng.choice(survey.loose)
    to_zones = [goal for goal in survey.goals if goal.subject == subject and survey.landmarks[goal.place].kind == ZONE]
    taken = [index for index, landmark in enumerate(survey.landmarks) if landmark.owner]
    taken += [goal.place for goal in to_zones if survey.describe(goal) in barred]
    farthest = _PUSH_METRES if survey.landmarks[subject].kind == "plate" else np.inf
    for spot in survey.random_spots(_SPOTS_TRIED, rng):
        distances = np.linalg.norm(positions - spot, axis=1)
        if distances[taken].min() > _FREE_METRES and distances[subject] < farthest:
            goal = to_zones[0]
            return [survey.goals.index(goal)], spot - positions[goal.place]
    return [], NO_SHIFT


class _Player:
    """The expert, at a speed and with a tremor of its own, and perhaps with one mistake."""

    def __init__(self, scene: Scene, last: Goal, positions: np.ndarray, rng: np.random.Generator) -> None:
        self.has_finished = False
        self._scene = scene
        self._rng = rng
        self._terms = scene.meta["goal"]
        self._limit = _DECISIONS_A_GOAL * len(self._terms)
        self._mistake = rng.choice(list(_MISTAKES), p=list(_MISTAKES.values()))
        self._onset = int(rng.integers(4, 55 * len(self._terms)))
        self._ending = int(rng.integers(8, 30))  # decisions from a lasting mistake, or from leaving, to the end
        self._stays_on = rng.random() < 0.3  # most videos end with the first success
        self._speed = rng.uniform(0.65, 1)
        self._tremor = rng.choice([0, 0.03, 0.08]) * np.array([1, 1, 1, 0.5, 0.5, 0.5])
        self._wrong_grip = rng.choice([-1.0, 1.0])
        angle = rng.uniform(0, 2 * np.pi)
        self._misjudged = rng.uniform(0.025, 0.1) * np.array([np.cos(angle), np.sin(angle)])
        self._place_owner = last.term["target"]
        self._place = positions[last.place]
        self._start_height = positions[0, 2]
        self._lift = rng.uniform(0, _HIGHEST_LIFT) if "object" in last.term and not self._place_owner else 0.0
        self._noise = np.zeros(6)
        self._grip = _OPEN
        self._path: list[np.ndarray] = []
        self._left_at: int | None = None

    def act(self, now: Snapshot) -> np.ndarray:
        """Return the next action [7], and set `has_finished` if `now` is the episode's last state."""
        decision = len(self._path)
        self._noise = _NOISE_MEMORY * self._noise + np.sqrt(1 - _NOISE_MEMORY**2) * self._rng.standard_normal(6)
        self._scene.load(np.r_[now.time, now.qpos, now.qvel], now.fixtures)
        self._path.append(self._scene.hand.copy())
        succeeded = all(map(self._scene.met, self._terms))
        if self._left_at is None and (succeeded or self._is_stuck()):
            self._left_at = decision
        elapsed = decision - self._onset

        if self._left_at is not None:
            since = decision - self._left_at
            self.has_finished = since >= self._ending or (succeeded and since == 0 and not self._stays_on)
            return np.r_[0.15 * self._noise[:2], 0.5, 0, 0, 0, _OPEN] if since >= 4 else np.r_[np.zeros(6), _OPEN]
        if elapsed >= 0 and self._mistake in ("stall", "empty_hand", "wander"):
            self.has_finished = elapsed >= self._ending
            return self._astray(elapsed)
        self.has_finished = decision >= self._limit
        if self._mistake == "misplace" and self._place_owner:
            self._load_misjudged(now)
        action = plan.act(self._scene)
        self._grip = action[6]
        if self._carries_too_low():
            action[2] = 1
        if self._mistake == "fumble" and 0 <= elapsed < _FUMBLE_DECISIONS:
            action[6] = _OPEN
        return np.r_[self._speed * action[:6] + self._tremor * self._noise, action[6]].clip(-1, 1)

    def _carries_too_low(self) -> bool:
        """The expert lifts no higher than it must. On the way to a zone, the player has a height of its own."""
        hand = self._scene.hand
        height = hand[2] - self._path[0][2] + self._start_height
        is_on_the_way = np.linalg.norm((hand - self._place)[:2]) > _DESCENT_METRES
        return bool(height < self._lift and is_on_the_way and self._scene.holds(self._terms[-1]["object"]))

    def _is_stuck(self) -> bool:
        recent = self._path[-_STUCK_DECISIONS:]
        is_still = len(recent) == _STUCK_DECISIONS and np.ptp(recent, axis=0).max() < _STUCK_METRES
        turns_a_knob = any(term["kind"].startswith("turn") and not self._scene.met(term) for term in self._terms)
        return is_still and not turns_a_knob and self._mistake != "stall"

    def _astray(self, elapsed: int) -> np.ndarray:
        action = np.r_[np.zeros(6), self._grip]
        if self._mistake == "wander":
            action[:6] = self._noise * [0.5, 0.5, 0.4, 0.4, 0.4, 0.4]
            action[6] = self._grip if elapsed < 10 else self._wrong_grip
        elif self._mistake == "empty_hand":
            action[6] = _OPEN if elapsed < _FUMBLE_DECISIONS else self._wrong_grip
            if elapsed >= _FUMBLE_DECISIONS:
                action[:2] = 10 * (self._place - self._scene.hand)[:2]
            if elapsed >= 3:
                action[2] = 0.6 if elapsed < 8 else -0.3 * (np.abs(action[:2]).max() < 0.4)
        return action.clip(-1, 1)

    def _load_misjudged(self, now: Snapshot) -> None:
        qpos = now.qpos.copy()
        fixtures = now.fixtures.copy()
        spec = self._scene.meta["objects"][self._place_owner]
        if spec["qpos"] is None:
            fixtures[fixture_bodies(self._scene.meta) == spec["body"], :2] += self._misjudged
        else:
            qpos[spec["qpos"] : spec["qpos"] + 2] += self._misjudged
        self._scene.load(np.r_[now.time, qpos, now.qvel], fixtures)
