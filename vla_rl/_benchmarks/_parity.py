"""Our simulator against the official one: the same starts and actions, then states, verdicts and pixels compared."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._settings.envs import CAMERAS
from vla_rl._support.console import progress, say
from vla_rl._support.files import read_json, write_json
from vla_rl.rollout import collect
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.probes import ProbedEnv, one_task_of_each_scene
from vla_rl.sim.runtime import usable_cores
from vla_rl.sim.tasks import OFFICIAL_STARTS, Task, resolve_tasks
from vla_rl.types import EpisodeSpec

EARLY_STEPS = 10
EARLY_LIMIT = 1e-6  # on any difference in qpos, over those steps
END_LIMIT = 1e-4  # on the median of that at the episodes' ends
OUTCOME_SHARE = 0.99  # of episodes must end alike
MEAN_PIXEL_LIMIT = 2.0  # of 255
FRAME_LIMIT = 5.0  # on the mean error in any one frame
_RANDOM_STEPS = 100
_STEPS_A_FRAME = 30
_TASKS_A_PROCESS = 5

Record = dict[str, Any]  # of one episode; see `compare_episode`


class _Trial(NamedTuple):
    """One episode to compare."""

    actions: str  # "expert" or "random"
    cameras: tuple[str, ...]
    scene_seed: int
    draw: int


class _Figure(NamedTuple):
    value: float
    limit: float

    @property
    def holds(self) -> bool:
        """Whether the value is within its limit."""
        return self.value <= self.limit


def parity(out: Path, tasks: Sequence[str], seed: int) -> dict[str, Any]:
    """Compare the tasks, write the report, and return the result.

    Each task's records are saved as they come, so a stopped run goes on where it was.
    """
    resolved = resolve_tasks(tasks)
    filmed = one_task_of_each_scene(resolved)
    remaining = [task for task in resolved if not record_path(out, task).exists()]
    parts = [remaining[first : first + _TASKS_A_PROCESS] for first in range(0, len(remaining), _TASKS_A_PROCESS)]

    def work(part: list[Task]) -> None:
        for task, episodes in zip(part, compare_tasks(part, seed, filmed), strict=True):
            write_json(record_path(out, task), {"episodes": episodes})
            advance(task.name)

    with (
        progress("Comparing", len(resolved), len(resolved) - len(remaining)) as advance,
        ThreadPoolExecutor(min(usable_cores(), 4)) as pool,
    ):
        list(pool.map(work, parts))
    records = [record for task in resolved for record in read_json(record_path(out, task), "Delete it.")["episodes"]]
    return _write_report(out, len(resolved), records, seed)


def record_path(out: Path, task: Task) -> Path:
    """Return where a run in `out` keeps what it found for one task."""
    return out / "tasks" / f"{task.name.strip('/').replace('/', '-')}.json"


def compare_tasks(tasks: Sequence[Task], seed: int, filmed: Collection[Task] = ()) -> Iterator[list[Record]]:
    """Yield each task's records: of random actions and of the expert's, and first, if `filmed`, one with cameras."""
    names = [task.name for task in tasks]
    with ExitStack() as stack:
        envs: dict[tuple[str, tuple[str, ...]], ProbedEnv] = {
            (engine, cameras): stack.enter_context(closing(ProbedEnv(1, names, cameras, engine=engine)))
            for cameras in ((), CAMERAS)
            for engine in ("cpu", "official")
        }
        for index, task in enumerate(tasks):
            rng = np.random.default_rng([seed, zlib.crc32(task.name.encode())])
            starts = rng.permutation(OFFICIAL_STARTS).tolist()
            scene_seed = int(rng.integers(1, 10_000))
            trials = [_Trial("random", (), scene_seed, 0), _Trial("expert", (), scene_seed, int(rng.integers(1, 3)))]
            if task in filmed:
                trials.insert(0, _Trial("expert", CAMERAS, scene_seed=0, draw=0))
            records = []
            for trial in trials:
                if task.suite:
                    spec = EpisodeSpec(index, 0, start=starts.pop(), draw=trial.draw, scene_seed=trial.scene_seed)
                else:
                    spec = EpisodeSpec(index, 0, placement=starts.pop(), scene_seed=trial.scene_seed)
                if trial.actions == "random":
                    actions = random_actions(rng, _RANDOM_STEPS)
                else:
                    actions = collect(envs["cpu", ()], ScriptedExpert(), [spec])[0].executed
                record = compare_episode(envs["cpu", trial.cameras], envs["official", trial.cameras], spec, actions)
                records.append({"task": task.name, "actions": trial.actions, **record})
            yield records


def compare_episode(ours: ProbedEnv, official: ProbedEnv, spec: EpisodeSpec, actions: np.ndarray) -> Record:
    """Replay `actions` [T, 7] open loop in both one-row environments, and return how they differed.

    `early` and `end` are the largest differences in qpos, over the first steps and at the end. `pixels` has each
    compared frame's mean error. `ours` and `official` say whether each succeeded.
    """
    start = {"placement": spec.placement} if spec.start is None else {"start": spec.start, "draw": spec.draw}
    options = {**start, "task": spec.task}
    our_obs, our_info = ours.reset(seed=spec.scene_seed, options=options)
    their_obs, their_info = official.reset(seed=spec.scene_seed, options=options)
    record: Record = {
        **start,
        "seed": spec.scene_seed,
        "early": 0.0,
        "disputed": 0,
        "steps": 0,
        "pixels": [],
        "fixtures": float(np.abs(our_info["fixtures"][0] - their_info["fixtures"][0]).max(initial=0)),
    }
    early_stride = _STEPS_A_FRAME if ours.cameras else 1  # without cameras, every one of the first steps is compared
    edges = [*range(0, EARLY_STEPS, early_stride), *range(EARLY_STEPS, len(actions), _STEPS_A_FRAME)]
    for chunk in np.split(actions, edges):  # the first is empty, so that the start is compared too
        if len(chunk):
            our_obs, *_, our_info = ours.step(chunk[None])
            their_obs, *_, their_info = official.step(chunk[None])
            if their_info["steps"][0]:
                record["steps"] += int(their_info["steps"][0])
                record["disputed"] += official.disputed_steps(0)
        record["end"] = float(np.abs(ours.qpos(0) - official.qpos(0)).max())
        if record["steps"] <= EARLY_STEPS:
            record["early"] = max(record["early"], record["end"])
        if record["end"] < END_LIMIT:  # pixels are compared only while both show the same scene
            record["pixels"] += [pixel_error(our_obs[camera], their_obs[camera]) for camera in ours.cameras]
    record["ours"] = bool(our_info["success"][0])
    record["official"] = bool(their_info["success"][0])
    return record


def pixel_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the mean absolute difference of two uint8 frames."""
    return float(np.abs(ours.astype(int) - theirs).mean())


def random_actions(rng: np.random.Generator, steps: int) -> np.ndarray:
    """Return [steps, 7], held for five steps and biased downward, so that the arm gets far enough to hit things."""
    held = rng.uniform(-1, 1, (steps // 5 + 1, 7)).repeat(5, 0)[:steps] * [0.8, 0.8, 0.8, 0.4, 0.4, 0.4, 1]
    return held + rng.uniform(-0.3, 0.3, (steps, 7)) + [0.1, 0, -0.25, 0, 0, 0, 0]


def _write_report(out: Path, task_count: int, records: list[Record], seed: int) -> dict[str, Any]:
    scene_errors: dict[str, list[float]] = {}  # of each filmed task's frames
    for record in records:
        if record["pixels"]:
            scene_errors.setdefault(record["task"], []).extend(record["pixels"])
    figures = _figures(records, list(scene_errors.values()))
    exceptions = [record for record in records if _is_exception(record)]
    counts = {
        "tasks": task_count,
        "episodes": len(records),
        "steps": sum(record["steps"] for record in records),
        "scenes": len(scene_errors),
        "frames": sum(len(errors) for errors in scene_errors.values()),
    }
    rows = [
        [name, f"{figure.value:.3g}", f"{figure.limit:.3g}", "holds" if figure.holds else "MISSED"]
        for name, figure in figures.items()
    ]
    say("\n".join("{:52} {:>9}  limit {:>6}  {}".format(*row) for row in rows))
    report = Report("Parity with the official simulator")
    report.paragraph(", ".join(f"{count} {name}" for name, count in counts.items()))
    report.table(["", "Measured", "Limit", ""], rows)
    report.details(f"{len(exceptions)} exceptions", exceptions)
    report.write(out)
    result = {
        "arms": {
            side: {"successes": sum(record[side] for record in records), "episodes": len(records)}
            for side in ("ours", "official")
        },
        "holds": all(figure.holds for figure in figures.values()),
        "seed": seed,
        **counts,
        "figures": {name: figure.value for name, figure in figures.items()},
        "exceptions": exceptions,
    }
    return write_result(out, "parity", result)


def _figures(records: list[Record], scene_errors: list[list[float]]) -> dict[str, _Figure]:
    early = max(record["early"] for record in records)
    end = float(np.median([record["end"] for record in records]))
    other_outcomes = float(np.mean([record["ours"] != record["official"] for record in records]))
    disputed = sum(record["disputed"] for record in records)
    frame_errors = [error for errors in scene_errors for error in errors]
    worst_scene = max(float(np.mean(errors)) for errors in scene_errors)
    return {
        "largest qpos difference over the first ten steps": _Figure(early, EARLY_LIMIT),
        "median qpos difference at the end": _Figure(end, END_LIMIT),
        "share of episodes with another outcome": _Figure(other_outcomes, 1 - OUTCOME_SHARE),
        "steps in which the goal checks disagree": _Figure(disputed, 0),
        "mean pixel error": _Figure(float(np.mean(frame_errors)), MEAN_PIXEL_LIMIT),
        "mean pixel error of the worst scene": _Figure(worst_scene, MEAN_PIXEL_LIMIT),
        "pixel error of the worst frame": _Figure(max(frame_errors), FRAME_LIMIT),
    }


def _is_exception(record: Record) -> bool:
    return (
        record["early"] > EARLY_LIMIT
        or record["ours"] != record["official"]
        or record["disputed"] > 0
        or max(record["pixels"], default=0) > FRAME_LIMIT
    )
