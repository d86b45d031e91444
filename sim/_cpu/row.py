"""One row of the fast engine. It is only a `Snapshot`, and borrows a simulator whenever it moves."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import mujoco
import numpy as np

from vla_rl.sim import _goals
from vla_rl.sim._arrays import arm_state
from vla_rl.sim._cpu import controller, movers, stepping
from vla_rl.sim._engine import IDLE, SETTLE_STEPS, Reading, Renderer
from vla_rl.sim._official import fork
from vla_rl.sim._render.view import View, lit_lamps
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.physics import Simulator, fixture_bodies, fixture_poses, simulator
from vla_rl.sim._scenes.starts import Start
from vla_rl.sim._tier import tier
from vla_rl.sim._worker import Worker

_NO_FRAMES = np.empty((0, 0, 0, 3), np.uint8)


@dataclass(frozen=True)
class Snapshot:
    """Everything that the next step depends on. It is never changed, so rows may share one."""

    time: float
    qpos: np.ndarray
    qvel: np.ndarray
    warm_start: np.ndarray  # the solver's
    fixtures: np.ndarray  # [F, 7]
    controller: np.ndarray  # its memory
    goal_memory: np.ndarray
    sensed: np.ndarray  # [nq + 2], see `stepping.control_step`
    previous_qpos: np.ndarray  # before the last step: LIBERO lights a burner one step late
    report: np.ndarray
    movers: np.ndarray
    steps: int = 0  # in the last call
    success: bool = False
    diverged: bool = False


class CpuRow:
    """A `Row`. Without a renderer, it has no frames."""

    snapshot: Snapshot

    def __init__(self, renderer: Renderer | None) -> None:
        self._renderer = renderer

    def reset(self, start: Start) -> Reading:
        """Go to `start`, settled unless it has a `sim_state`."""
        return self.restore(start, settled(start) if start.sim_state is None else unsettled(start))

    def restore(self, start: Start, snapshot: Snapshot) -> Reading:
        """Go to a moment of an episode that began at `start`."""
        self._start = start
        self.snapshot = snapshot
        return self.read()

    def step(self, actions: np.ndarray) -> Reading:
        """Run actions [H, 7]. Success or divergence stops it."""
        with simulator(self._start.bundle) as sim:
            self.snapshot = advance(sim, self.snapshot, actions, check_goal=True)
        return self.read()

    def read(self) -> Reading:
        """Return what the sensors and cameras make of the present snapshot."""
        now = self.snapshot
        bundle = self._start.bundle
        sensed_qpos = now.sensed[:-2]
        with simulator(bundle) as sim:
            sim.pose(sensed_qpos, now.fixtures)
            position = sim.data.site_xpos[bundle.meta["grip_site"]]
            quat = sim.data.xquat[bundle.meta["hand_body"]]
            state = arm_state(position, quat, fingers=now.sensed[-2:])
        frames = _NO_FRAMES
        if self._renderer:
            frames = self._renderer.draw(bundle, self.view())
        sim_state = np.concatenate([[now.time], now.qpos, now.qvel])
        return Reading(state, frames, sim_state, now.fixtures, now.report, now.steps, now.success, now.diverged)

    def view(self) -> View:
        """Return what the cameras see of the present snapshot."""
        now = self.snapshot
        lamps = lit_lamps(self._start.bundle.meta, now.previous_qpos)
        return View(now.sensed[:-2], now.fixtures, lamps, self._start.appearance)

    def close(self) -> None:
        """Do nothing: a row only borrows simulators."""


def settled(start: Start) -> Snapshot:
    """Return the scene after LIBERO's idle steps. Recent ones are remembered."""
    settle = _settled_official if start.official else _settled_placement
    return settle(start.bundle, start.layout.qpos.tobytes(), start.layout.fixtures.tobytes())


def _settle(bundle: Bundle, qpos_bytes: bytes, fixture_bytes: bytes) -> Snapshot:
    """The arrays come as bytes, so that they can be the key of a cache."""
    if tier() != "exact":  # later versions of MuJoCo let objects come to rest elsewhere
        return _settle_in_exact_tier(bundle, qpos_bytes, fixture_bytes)
    qpos = np.frombuffer(qpos_bytes)
    fixtures = np.frombuffer(fixture_bytes).reshape(-1, 7)
    with simulator(bundle) as sim:
        falling = advance(sim, placed(sim, qpos, fixtures), np.tile(IDLE, (SETTLE_STEPS - 1, 1)), check_goal=False)
        rested = falling if falling.diverged else advance(sim, falling, np.array([IDLE]), check_goal=True)
    rested.report[_goals.COST] = 0
    return replace(rested, steps=0, success=False)


def unsettled(start: Start) -> Snapshot:
    """Return the scene before any step: in the start's `sim_state`, or else at rest."""
    with simulator(start.bundle) as sim:
        snapshot = placed(sim, start.layout.qpos, start.layout.fixtures)
        if start.sim_state is None:
            return snapshot
        snapshot = replace(snapshot, time=float(start.sim_state[0]), qvel=start.sim_state[1 + sim.model.nq :].copy())
        sim.load(snapshot.qpos, snapshot.fixtures)
        sim.data.qvel[:] = snapshot.qvel
        mujoco.mj_forward(sim.model, sim.data)  # the goal check reads contacts
        checker_of(sim).check(snapshot.goal_memory, snapshot.report)
    snapshot.report[_goals.COST] = 0
    return snapshot


def placed(sim: Simulator, qpos: np.ndarray, fixtures: np.ndarray) -> Snapshot:
    """Return the scene at rest, with the controller as a reset leaves it."""
    home = np.array(sim.meta["home"])
    site = sim.meta["grip_site"]
    sim.pose(np.r_[home, qpos[9:]], fixtures)
    return Snapshot(
        time=0.0,
        qpos=qpos,
        qvel=np.zeros(sim.model.nv),
        warm_start=np.zeros(sim.model.nv),
        fixtures=fixtures,
        controller=controller.initial_memory(home, sim.data.site_xpos[site], sim.data.site_xmat[site]),
        goal_memory=checker_of(sim).new_memory(),
        sensed=np.r_[qpos, qpos[7:9]],
        previous_qpos=qpos,
        report=np.zeros(_goals.REPORT_SIZE),
        movers=movers.at_start(sim, qpos),
    )


# About 6 kB each. Official starts come back in every evaluation; most placements only within one group.
_settled_official = functools.lru_cache(130 * 50)(_settle)
_settled_placement = functools.lru_cache(256)(_settle)


class Settler:
    """Runs in the exact tier's Python, for the current tier."""

    def settle(self, bundle: Bundle, qpos_bytes: bytes, fixture_bytes: bytes) -> Snapshot:
        """Return the scene after LIBERO's idle steps."""
        return _settle(bundle, qpos_bytes, fixture_bytes)


_idle_settlers: list[Worker] = []  # as many as threads ever asked at once. They end with this process


def _settle_in_exact_tier(bundle: Bundle, qpos_bytes: bytes, fixture_bytes: bytes) -> Snapshot:
    try:
        worker = _idle_settlers.pop()
    except IndexError:
        worker = Worker(f"{__name__}:Settler")
    snapshot = worker.call("settle", bundle, qpos_bytes, fixture_bytes)
    _idle_settlers.append(worker)
    return snapshot


@functools.cache
def _physics_of(sim: Simulator) -> stepping.Physics:
    return stepping.bind(sim.model, sim.data, sim.meta["grip_site"], sim.meta.get("movers", []))


@functools.cache
def _stepper_of(sim: Simulator) -> Callable[..., int]:
    return stepping.stepper(_physics_of(sim))


def _contacts(physics: stepping.Physics, count: int) -> _goals.Contacts:
    contacts = physics.collisions.contacts[:count]
    return _goals.Contacts(contacts["geoms"], contacts["force"])


@functools.cache
def checker_of(sim: Simulator) -> _goals.GoalChecker:
    """Return the goal, bound to this instance."""

    def ask_the_fork(predicates: list[list[str]]) -> list[bool]:
        bodies = fixture_bodies(sim.meta)
        return fork.judge(sim.task, sim.data.qpos, bodies, fixture_poses(sim.model, bodies), predicates)

    return _goals.GoalChecker(sim.meta, sim.model, sim.data, ask_the_fork if sim.task.fork else None)


def advance(
    sim: Simulator,
    before: Snapshot,
    actions: np.ndarray,
    check_goal: bool,
    observed: int = stepping.OBSERVED_SUBSTEP,
    joints: np.ndarray | None = None,
) -> Snapshot:
    """Return the snapshot after `actions`. If they diverge, it keeps the state from before the first of them.

    `observed` and `joints` are as in `stepping.control_step`.
    """
    joints = np.empty((2, 9)) if joints is None else joints
    actions = np.ascontiguousarray(actions, np.float64)
    physics = _physics_of(sim)
    control_step = _stepper_of(sim)
    checker = checker_of(sim)
    data = sim.data
    controller_memory = before.controller.astype(np.float64)
    data.ctrl[:] = 0  # for an idle first step, in which the controller sees no error
    if controller_memory[controller.STALE] and actions[0, :6].any():
        sim.load(np.r_[sim.meta["home"], before.qpos[9:]], before.fixtures)
        data.qvel[:] = 0
        stepping.stale_control(physics, controller_memory, actions[0])
    data.time = before.time
    data.qvel[:] = before.qvel
    data.qacc_warmstart[:] = before.warm_start
    goal_memory = before.goal_memory.copy()
    sensed = before.sensed.astype(np.float64)
    moving = before.movers.copy()
    report = np.zeros(_goals.REPORT_SIZE)
    steps = 0
    success = False
    sim.load(before.qpos, before.fixtures)
    for action in actions:
        previous_qpos = data.qpos.copy()
        steps += 1
        if len(moving):
            movers.lead(sim, moving, physics.constraints.welds)
        count = control_step(controller_memory, action, observed, sensed, joints)
        if count == stepping.DIVERGED:
            mujoco.mj_resetData(sim.model, data)
            report[_goals.STAGE :] = before.report[_goals.STAGE :]
            return replace(before, report=report, steps=steps, success=False, diverged=True)
        success = check_goal and checker.check(goal_memory, report, _contacts(physics, count))
        if check_goal and len(moving):
            movers.stop_touched(sim, moving, checker)
        if success:
            break
    return Snapshot(
        time=data.time,
        qpos=data.qpos.copy(),
        qvel=data.qvel.copy(),
        warm_start=data.qacc_warmstart.copy(),
        fixtures=before.fixtures,
        controller=controller_memory,
        goal_memory=goal_memory,
        sensed=sensed,
        previous_qpos=previous_qpos,
        report=report,
        movers=moving,
        steps=steps,
        success=success,
    )
