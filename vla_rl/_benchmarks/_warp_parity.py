"""MuJoCo Warp against the exact engine, which runs in its own Python: motion, goal verdicts, pixels and success."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._support.console import progress, say
from vla_rl._support.files import read_json, write_json
from vla_rl._support.stats import tally
from vla_rl.rollout import collect
from vla_rl.sim import _goals
from vla_rl.sim._cpu_engine import Snapshot
from vla_rl.sim._physics import simulator
from vla_rl.sim._worker import Worker
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.tasks import resolve_tasks
from vla_rl.types import EpisodeSpec

STEPS, QPOS_LIMIT, PIXEL_LIMIT = 20, 1e-3, 4.0
_PLAYED_EVERY = 10  # tasks: a whole episode takes a minute without a GPU


class Reference:
    """Runs in the exact tier."""

    def play(self, task: str, start: int, size: int) -> dict[str, Any]:
        """An episode of the expert: its actions, some moments with their frames, and more with their verdicts."""
        with closing(LiberoEnv(1, [task], ())) as env:
            (episode,) = collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, start=start)])
            env.reset(options={"start": start})
            row = env._engine.rows[0]  # type: ignore[attr-defined]
            moments = [row._now]
            for action in episode.executed:
                env.step(action[None])
                moments.append(row._now)
        with closing(LiberoEnv(1, [task], image_size=size)) as env:
            env.reset(options={"start": start})
            row, frames = env._engine.rows[0], []  # type: ignore[attr-defined]
            for row._now in moments[0], moments[len(moments) // 2], moments[-1]:
                frames.append((row._now, row._read().frames))
        with simulator(env._bundles[0]) as sim:
            judge, verdicts = _goals.Judge(sim.meta, sim.model, sim.data), []
            sim.model.body_conaffinity[:] = sim.model.body_contype  # nothing rests
            for now in moments[:-8:8] + moments[-8:]:
                sim.load(now.qpos, now.fixtures)
                mujoco.mj_forward(sim.model, sim.data)
                report = np.zeros(_goals.REPORT_SIZE)
                verdicts.append((now, judge(now.goal_memory.copy(), report), report[_goals.PROGRESS]))
        early = episode.executed[:STEPS]
        return {"actions": early, "qpos": moments[len(early)].qpos, "frames": frames, "verdicts": verdicts}


def compare_task(reference: Worker, task: str, start: int, size: int, play: bool) -> dict[str, Any]:
    exact = reference.call("play", task, start, size)
    with closing(LiberoEnv(1, [task], (), engine="warp")) as env:
        env.reset(options={"start": start})
        qpos = env.step(exact["actions"][None])[4]["sim_state"][0][1 : 1 + len(exact["qpos"])]
        record: dict[str, Any] = {"task": task, "qpos": float(np.abs(qpos - exact["qpos"]).max())}
        if play:
            record["success"] = collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, start=start)])[0].success
    with closing(LiberoEnv(1, [task], image_size=size, engine="warp")) as env:
        env.reset(options={"start": start})
        record["pixels"] = [
            float(np.abs(ours.astype(int) - theirs).mean())
            for now, frames in exact["frames"]
            for ours, theirs in zip(_frames(env, now), frames, strict=True)
        ]
        judged = [(*_verdict(env, now), success, value) for now, success, value in exact["verdicts"]]
    record["verdicts"] = [[ours, bool(theirs)] for ours, _, theirs, _ in judged]
    return record | {"progress": [float(abs(ours - theirs)) for _, ours, _, theirs in judged]}


def _frames(env: LiberoEnv, now: Snapshot) -> list[np.ndarray]:
    engine: Any = env._engine
    engine.load({0: now})
    return [frames[0].cpu().numpy() for name, frames in engine.observe().items() if name in env.cameras]


def _verdict(env: LiberoEnv, now: Snapshot) -> tuple[bool, float]:
    import mujoco_warp
    import warp

    from vla_rl.sim._warp import record

    engine: Any = env._engine
    (worlds,) = engine._worlds.values()
    with warp.ScopedDevice(engine._device):
        engine._records.assign(record.pack(now, engine._records.shape[1])[None])
        worlds.pose(record.QPOS)
        mujoco_warp.forward(worlds.model, worlds.data)
        worlds.judge(worlds.own)
    reading = record.unpack(worlds.own.numpy()[0], worlds.layout)
    return reading.success, reading.report[_goals.PROGRESS]


def parity(out: Path, tasks: Sequence[str], seed: int) -> dict[str, Any]:
    """Each task's record is saved as it comes, so a stopped run goes on where it was."""
    names, records = [task.name for task in resolve_tasks(tasks)], []
    with closing(Worker(f"{__name__}:Reference")) as reference, progress("Comparing", len(names)) as advance:
        for index, name in enumerate(names):
            if not (path := out / "tasks" / f"{name.strip('/').replace('/', '-')}.json").exists():
                write_json(path, compare_task(reference, name, (seed + index) % 50, 256, index % _PLAYED_EVERY == 0))
            records.append(read_json(path, "Delete it."))
            advance(name)
    qpos = [record["qpos"] for record in records]
    pixels, verdicts, gaps = (
        np.concatenate([record[key] for record in records]) for key in ("pixels", "verdicts", "progress")
    )
    figures = {
        f"median over tasks of the largest qpos difference after {STEPS} steps": float(np.median(qpos)),
        "largest of those": max(qpos),
        "states judged": len(verdicts),
        "states in which the goal holds": int(verdicts[:, 1].sum()),
        "states with another verdict": (disputed := int((verdicts[:, 0] != verdicts[:, 1]).sum())),
        "states whose progress differs by 0.01 or more": int((gaps >= 0.01).sum()),
        "mean pixel error": float(pixels.mean()),
        "pixel error of the worst frame": float(pixels.max()),
    }
    arms = {"expert": tally([record["success"] for record in records if "success" in record])}
    holds = bool(np.median(qpos) <= QPOS_LIMIT and not disputed and pixels.mean() <= PIXEL_LIMIT)
    rows = [[name, f"{value:.4g}"] for name, value in figures.items()]
    rows.append(["episodes that the expert solves", "{successes} of {episodes}".format(**arms["expert"])])
    say("\n".join("{:70} {}".format(*row) for row in rows) + f"\nThe limits {'hold' if holds else 'are MISSED'}.")
    report = Report("MuJoCo Warp against the exact engine")
    report.table(["", "Measured"], rows)
    report.write(out)
    return write_result(out, "warp", {"arms": arms, "holds": holds, "seed": seed, "figures": figures})
