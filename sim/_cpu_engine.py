"""The fast engine: LIBERO's own physics model under a compiled controller."""

import functools
from dataclasses import dataclass, replace

import mujoco
import numpy as np

from vla_rl.sim import _controller, _goals, _stepping
from vla_rl.sim._bundle import Bundle, load_bundles
from vla_rl.sim._engine import IDLE, SETTLE_STEPS, Reading, Renderer, Start, arm_state
from vla_rl.sim._physics import Simulator, simulator
from vla_rl.sim._render.view import View
from vla_rl.sim._tier import tier
from vla_rl.sim._worker import Worker
from vla_rl.sim.tasks import Task

_NO_FRAMES = np.empty((0, 0, 0, 3), np.uint8)


@dataclass(frozen=True)
class Snapshot:
    """Everything that the next step depends on. Never changed, so rows may share one."""

    time: float
    qpos: np.ndarray
    qvel: np.ndarray
    warm_start: np.ndarray
    fixtures: np.ndarray
    controller: np.ndarray
    goal_memory: np.ndarray
    seen: np.ndarray  # see _stepping.control_step
    knobs: np.ndarray  # qpos before the last step: LIBERO lights a burner one step late
    report: np.ndarray
    steps: int = 0
    success: bool = False
    diverged: bool = False


class CpuRow:
    def __init__(self, renderer: Renderer | None) -> None:
        self._renderer = renderer

    def reset(self, bundle: Bundle, start: Start) -> Reading:
        self._bundle, self._look, self._now = bundle, start.look, settled(bundle, start)
        return self._read()

    def step(self, actions: np.ndarray) -> Reading:
        with simulator(self._bundle) as sim:
            self._now = _advance(sim, self._now, actions, judged=True)
        return self._read()

    def close(self) -> None:
        """Nothing to free: a row only borrows simulators."""

    def _read(self) -> Reading:
        now, meta = self._now, self._bundle.meta
        with simulator(self._bundle) as sim:
            sim.pose(now.seen[:-2], now.fixtures)
            state = arm_state(sim.data.site_xpos[meta["grip_site"]], sim.data.xquat[meta["hand_body"]], now.seen[-2:])
        frames = _NO_FRAMES
        if self._renderer:
            lamps = np.array([now.knobs[lamp["qpos"]] >= lamp["threshold"] for lamp in meta["visuals"]["lamps"]], bool)
            frames = self._renderer.draw(self._bundle, View(now.seen[:-2], now.fixtures, lamps, self._look))
        sim_state = np.concatenate([[now.time], now.qpos, now.qvel])
        return Reading(state, frames, sim_state, now.fixtures, now.report, now.steps, now.success, now.diverged)


def settled(bundle: Bundle, start: Start) -> Snapshot:
    """Always by the exact tier: later versions of MuJoCo let objects come to rest elsewhere."""
    settle = _settled_official if start.official else _settled_placement
    return settle(bundle, start.layout.qpos.tobytes(), start.layout.fixtures.tobytes())


class Settler:
    """Runs in the exact tier's Python, for the current tier."""

    def settle(self, task: Task, qpos_bytes: bytes, fixture_bytes: bytes) -> Snapshot:
        return _settle(load_bundles([task])[0], qpos_bytes, fixture_bytes)


_settlers: list[Worker] = []  # idle ones: there are as many as threads ever asked at once, and they end with us


def _settle(bundle: Bundle, qpos_bytes: bytes, fixture_bytes: bytes) -> Snapshot:
    if tier() != "exact":
        try:
            worker = _settlers.pop()
        except IndexError:
            worker = Worker(f"{__name__}:Settler")
        snapshot = worker.call("settle", bundle.task, qpos_bytes, fixture_bytes)
        _settlers.append(worker)
        return snapshot
    qpos, fixtures = np.frombuffer(qpos_bytes), np.frombuffer(fixture_bytes).reshape(-1, 7)
    home, site, still = np.array(bundle.meta["home"]), bundle.meta["grip_site"], np.zeros(bundle.model.nv)
    with simulator(bundle) as sim:
        sim.pose(np.r_[home, qpos[9:]], fixtures)
        controller = _controller.initial_memory(home, sim.data.site_xpos[site], sim.data.site_xmat[site])
        judge = _bound(sim)[1]
        report, seen = np.zeros(_goals.REPORT_SIZE), np.r_[qpos, qpos[7:9]]
        placed = Snapshot(0.0, qpos, still, still, fixtures, controller, judge.new_memory(), seen, qpos, report)
        rested = _advance(sim, placed, np.tile(IDLE, (SETTLE_STEPS, 1)), judged=False)
        if not rested.diverged:
            judge(rested.goal_memory, rested.report)
            rested.report[_goals.COST] = 0
    return replace(rested, steps=0)


# About 6 kB each. Official starts come back in every evaluation; most placements only within one group.
_settled_official = functools.lru_cache(130 * 50)(_settle)
_settled_placement = functools.lru_cache(256)(_settle)


@functools.cache
def _bound(sim: Simulator) -> tuple[tuple, _goals.Judge]:
    return _stepping.bind(sim.model, sim.data, sim.meta["grip_site"]), _goals.Judge(sim.meta, sim.model, sim.data)


def _advance(sim: Simulator, before: Snapshot, actions: np.ndarray, judged: bool) -> Snapshot:
    data, (arguments, judge) = sim.data, _bound(sim)
    data.time, data.qvel[:], data.qacc_warmstart[:] = before.time, before.qvel, before.warm_start
    controller, memory, seen = before.controller.copy(), before.goal_memory.copy(), before.seen.copy()
    report, steps, success = np.zeros(_goals.REPORT_SIZE), 0, False
    with sim.stepping(before.qpos, before.fixtures):
        for action in actions:
            knobs = data.qpos.copy()
            steps += 1
            if not _stepping.control_step(*arguments, controller, action, seen):
                mujoco.mj_resetData(sim.model, data)
                report[_goals.STAGE :] = before.report[_goals.STAGE :]
                return replace(before, report=report, steps=steps, success=False, diverged=True)  # the last sound state
            if judged and (success := judge(memory, report)):
                break
    motion = (data.time, data.qpos.copy(), data.qvel.copy(), data.qacc_warmstart.copy())
    return Snapshot(*motion, before.fixtures, controller, memory, seen, knobs, report, steps, success)
