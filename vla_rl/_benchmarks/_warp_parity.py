"""MuJoCo Warp against the exact engine, which runs in its own Python: motion, goal verdicts, pixels and success."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vla_rl._benchmarks._parity import pixel_error, record_path
from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._support.console import progress, say
from vla_rl._support.files import read_json, write_json
from vla_rl._support.stats import tally
from vla_rl.rollout import collect
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.probes import ProbedEnv, Snapshot, Verdict, Worker
from vla_rl.sim.tasks import OFFICIAL_STARTS, resolve_tasks
from vla_rl.types import EpisodeSpec

STEPS = 20  # of the expert's actions, after which motion is compared
QPOS_LIMIT = 1e-3
PIXEL_LIMIT = 4.0  # of 255
_PLAYED_EVERY = 10  # tasks: a whole episode takes a minute without a GPU


class ExactEpisode(NamedTuple):
    """What the exact tier made of one episode of the expert."""

    actions: np.ndarray  # the first `STEPS`
    qpos: np.ndarray  # after those
    frames: list[tuple[Snapshot, np.ndarray]]  # at the start, in the middle and at the end
    verdicts: list[tuple[Snapshot, Verdict]]  # at every eighth step, and at each of the last eight


class Reference:
    """Runs in the exact tier's Python."""

    def play(self, task: str, start: int, size: int) -> ExactEpisode:
        """Return the expert's episode from an official start, with frames of `size` pixels."""
        with closing(ProbedEnv(1, [task], ())) as env:
            (episode,) = collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, start=start)])
            env.reset(options={"start": start})
            snapshots = [env.physics(0)]
            for action in episode.executed:
                env.step(action[None])
                snapshots.append(env.physics(0))
            verdicts = [(snapshot, env.check_goal(0, snapshot)) for snapshot in snapshots[:-8:8] + snapshots[-8:]]
        with closing(ProbedEnv(1, [task], image_size=size)) as env:
            env.reset(options={"start": start})
            drawn = (snapshots[0], snapshots[len(snapshots) // 2], snapshots[-1])
            frames = [(snapshot, env.draw(0, snapshot)) for snapshot in drawn]
        actions = episode.executed[:STEPS]
        return ExactEpisode(actions, snapshots[len(actions)].qpos, frames, verdicts)


def compare_task(reference: Worker, task: str, start: int, size: int, play: bool) -> dict[str, Any]:
    """Return how Warp differs from `reference` on one start. With `play`, the expert also runs a whole episode on it.

    `verdicts` has a pair for each state: whether the goal holds on Warp, and in the exact tier.
    """
    exact: ExactEpisode = reference.call("play", task, start, size)
    record: dict[str, Any] = {"task": task}
    with closing(ProbedEnv(1, [task], (), engine="warp")) as env:
        env.reset(options={"start": start})
        env.step(exact.actions[None])
        record["qpos"] = float(np.abs(env.qpos(0) - exact.qpos).max())
        if play:
            record["success"] = collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, start=start)])[0].success
    with closing(ProbedEnv(1, [task], image_size=size, engine="warp")) as env:
        env.reset(options={"start": start})
        record["pixels"] = [
            pixel_error(ours, theirs)
            for snapshot, frames in exact.frames
            for ours, theirs in zip(env.draw(0, snapshot), frames, strict=True)
        ]
        pairs = [(env.check_goal(0, snapshot), theirs) for snapshot, theirs in exact.verdicts]
    record["verdicts"] = [[ours.success, theirs.success] for ours, theirs in pairs]
    record["progress"] = [abs(ours.progress - theirs.progress) for ours, theirs in pairs]
    return record


def parity(out: Path, tasks: Sequence[str], seed: int) -> dict[str, Any]:
    """Compare the tasks, write the report, and return the result.

    Each task's record is saved as it comes, so a stopped run goes on where it was.
    """
    resolved = resolve_tasks(tasks)
    records = []
    with closing(Worker(f"{__name__}:Reference")) as reference, progress("Comparing", len(resolved)) as advance:
        for index, task in enumerate(resolved):
            path = record_path(out, task)
            if not path.exists():
                start = (seed + index) % OFFICIAL_STARTS
                write_json(path, compare_task(reference, task.name, start, size=256, play=index % _PLAYED_EVERY == 0))
            records.append(read_json(path, "Delete it."))
            advance(task.name)
    return _write_report(out, records, seed)


def _write_report(out: Path, records: list[dict[str, Any]], seed: int) -> dict[str, Any]:
    qpos = [record["qpos"] for record in records]
    pixels = np.concatenate([record["pixels"] for record in records])
    progress_gaps = np.concatenate([record["progress"] for record in records])
    ours, exact = np.concatenate([record["verdicts"] for record in records]).T
    disputed = int((ours != exact).sum())
    figures = {
        f"median over tasks of the largest qpos difference after {STEPS} steps": float(np.median(qpos)),
        "largest of those": max(qpos),
        "states judged": len(exact),
        "states in which the goal holds": int(exact.sum()),
        "states with another verdict": disputed,
        "states whose progress differs by 0.01 or more": int((progress_gaps >= 0.01).sum()),
        "mean pixel error": float(pixels.mean()),
        "pixel error of the worst frame": float(pixels.max()),
    }
    expert = tally([record["success"] for record in records if "success" in record])
    holds = bool(np.median(qpos) <= QPOS_LIMIT and not disputed and pixels.mean() <= PIXEL_LIMIT)

    rows = [[name, f"{value:.4g}"] for name, value in figures.items()]
    rows.append(["episodes that the expert solves", f"{expert['successes']} of {expert['episodes']}"])
    say("\n".join(f"{name:70} {text}" for name, text in rows))
    say("The limits hold." if holds else "The limits are MISSED.")
    report = Report("MuJoCo Warp against the exact engine")
    report.table(["", "Measured"], rows)
    report.write(out)
    return write_result(out, "warp", {"arms": {"expert": expert}, "holds": holds, "seed": seed, "figures": figures})
