"""Our simulator against the official one: the same starts and actions, then states, verdicts and pixels compared."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._support.console import progress, say
from vla_rl._support.files import read_json, write_json
from vla_rl.rollout import collect
from vla_rl.sim._bundle import load_bundles, usable_cores
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.tasks import OFFICIAL_STARTS, Task, resolve_tasks
from vla_rl.types import EpisodeSpec

EARLY_STEPS, EARLY_LIMIT, END_LIMIT, OUTCOME_SHARE = 10, 1e-6, 1e-4, 0.99
MEAN_PIXEL_LIMIT, FRAME_LIMIT = 2.0, 5.0  # of 255
_RANDOM_STEPS, _STEPS_A_FRAME = 100, 30
_TASKS_A_PROCESS = 5
_CAMERAS = ("agentview", "wrist")


def compare_episode(ours: LiberoEnv, official: LiberoEnv, spec: EpisodeSpec, actions: np.ndarray) -> dict[str, Any]:
    """Replay `actions` [T, 7] open loop in both one-row environments."""
    where = {"placement": spec.placement} if spec.start is None else {"start": spec.start, "draw": spec.draw}
    (own_obs, own), (their_obs, theirs) = (
        env.reset(seed=spec.scene_seed, options=where | {"task": spec.task}) for env in (ours, official)
    )
    positions = slice(1, 1 + ours._bundles[spec.task].model.nq)
    record: dict[str, Any] = where | {"seed": spec.scene_seed, "early": 0.0, "disputed": 0, "steps": 0}
    record |= {"pixels": [], "fixtures": float(np.abs(own["fixtures"][0] - theirs["fixtures"][0]).max(initial=0))}
    stride = _STEPS_A_FRAME if ours.cameras else 1  # without cameras, every one of the first steps is compared
    edges = [*range(0, EARLY_STEPS, stride), *range(EARLY_STEPS, len(actions), _STEPS_A_FRAME)]
    for chunk in np.split(actions, edges):
        if len(chunk):
            (own_obs, *_, own), (their_obs, *_, theirs) = (env.step(chunk[None]) for env in (ours, official))
            record["steps"] += int(theirs["steps"][0])
            record["disputed"] += int(official._readings[0].disputed) if theirs["steps"][0] else 0
        record["end"] = float(np.abs(own["sim_state"][0] - theirs["sim_state"][0])[positions].max())
        if record["steps"] <= EARLY_STEPS:
            record["early"] = max(record["early"], record["end"])
        # Pixels are compared only while both show the same scene; "end" reports any drift.
        if record["end"] < END_LIMIT:
            record["pixels"] += [
                float(np.abs(own_obs[name].astype(int) - their_obs[name]).mean()) for name in ours.cameras
            ]
    return record | {"ours": bool(own["success"][0]), "official": bool(theirs["success"][0])}


def compare_tasks(tasks: Sequence[Task], seed: int, filmed: Collection[Task] = ()) -> Iterator[list[dict[str, Any]]]:
    """For each task, random actions and the expert, from two starts; if `filmed`, a third episode with cameras."""
    with ExitStack() as stack:

        def pair(cameras: tuple[str, ...]) -> list[LiberoEnv]:
            envs = (LiberoEnv(1, [task.name for task in tasks], cameras, engine=name) for name in ("cpu", "official"))
            return [stack.enter_context(closing(env)) for env in envs]

        blind, seeing = pair(()), pair(_CAMERAS)
        for index, task in enumerate(tasks):
            rng = np.random.default_rng([seed, zlib.crc32(task.name.encode())])
            starts, other_seed = rng.permutation(OFFICIAL_STARTS).tolist(), int(rng.integers(1, 10_000))
            plan = [(seeing, "expert", 0, 0)] * (task in filmed)
            plan += [(blind, "random", other_seed, 0), (blind, "expert", other_seed, int(rng.integers(1, 3)))]
            records = []
            for (ours, official), kind, scene_seed, draw in plan:
                where = {"start": starts.pop(), "draw": draw} if task.suite else {"placement": starts.pop()}
                spec = EpisodeSpec(index, 0, scene_seed=scene_seed, **where)
                actions = (
                    random_actions(rng, _RANDOM_STEPS)
                    if kind == "random"
                    else collect(blind[0], ScriptedExpert(), [spec])[0].executed
                )
                records.append({"task": task.name, "actions": kind} | compare_episode(ours, official, spec, actions))
            yield records


def random_actions(rng: np.random.Generator, steps: int) -> np.ndarray:
    """Held for five steps and biased downward, so that the arm gets far enough to hit things."""
    held = rng.uniform(-1, 1, (steps // 5 + 1, 7)).repeat(5, 0)[:steps] * [0.8, 0.8, 0.8, 0.4, 0.4, 0.4, 1]
    return held + rng.uniform(-0.3, 0.3, (steps, 7)) + [0.1, 0, -0.25, 0, 0, 0, 0]


def parity(out: Path, tasks: Sequence[str], seed: int) -> dict[str, Any]:
    """Each task's records are saved as they come, so a stopped run goes on where it was."""
    resolved = resolve_tasks(tasks)
    # Tasks that show the same meshes and textures share a scene. One task of each scene is filmed.
    scenes = {
        frozenset((shape["mesh"], shape["texture"]) for shape in bundle.meta["visuals"]["shapes"]): bundle.task
        for bundle in reversed(load_bundles(resolved))
    }

    paths = {task: out / "tasks" / f"{task.name.strip('/').replace('/', '-')}.json" for task in resolved}
    todo = [task for task in resolved if not paths[task].exists()]

    def work(first: int) -> None:
        part = todo[first : first + _TASKS_A_PROCESS]
        for task, episodes in zip(part, compare_tasks(part, seed, set(scenes.values())), strict=True):
            write_json(paths[task], {"episodes": episodes})
            advance(task.name)

    with (
        progress("Comparing", len(resolved), len(resolved) - len(todo)) as advance,
        ThreadPoolExecutor(min(usable_cores(), 4)) as pool,
    ):
        list(pool.map(work, range(0, len(todo), _TASKS_A_PROCESS)))
    return _judge(
        out, resolved, [record for path in paths.values() for record in read_json(path, "Delete it.")["episodes"]], seed
    )


def _judge(out: Path, resolved: list[Task], records: list[dict[str, Any]], seed: int) -> dict[str, Any]:
    scenes = {
        task.name: [error for record in records if record["task"] == task.name for error in record["pixels"]]
        for task in resolved
    }
    frames = [error for errors in scenes.values() for error in errors]
    figures = {  # each with its limit
        "largest qpos difference over the first ten steps": (max(record["early"] for record in records), EARLY_LIMIT),
        "median qpos difference at the end": (float(np.median([record["end"] for record in records])), END_LIMIT),
        "share of episodes with another outcome": (
            float(np.mean([r["ours"] != r["official"] for r in records])),
            1 - OUTCOME_SHARE,
        ),
        "steps in which the goal checks disagree": (sum(record["disputed"] for record in records), 0),
        "mean pixel error": (float(np.mean(frames)), MEAN_PIXEL_LIMIT),
        "mean pixel error of the worst scene": (
            max(float(np.mean(errors)) for errors in scenes.values() if errors),
            MEAN_PIXEL_LIMIT,
        ),
        "pixel error of the worst frame": (max(frames), FRAME_LIMIT),
    }
    exceptions = [
        record
        for record in records
        if record["early"] > EARLY_LIMIT
        or record["ours"] != record["official"]
        or record["disputed"]
        or max(record["pixels"], default=0) > FRAME_LIMIT
    ]
    rows = [
        [name, f"{value:.3g}", f"{limit:.3g}", "holds" if value <= limit else "MISSED"]
        for name, (value, limit) in figures.items()
    ]
    say("\n".join("{:52} {:>9}  limit {:>6}  {}".format(*row) for row in rows))
    counts = {
        "tasks": len(resolved),
        "episodes": len(records),
        "steps": sum(record["steps"] for record in records),
        "scenes": sum(map(bool, scenes.values())),
        "frames": len(frames),
    }
    report = Report("Parity with the official simulator")
    report.paragraph(", ".join(f"{count} {name}" for name, count in counts.items()))
    report.table(["", "Measured", "Limit", ""], rows)
    report.details(f"{len(exceptions)} exceptions", exceptions)
    report.write(out)
    arms = {
        side: {"successes": sum(record[side] for record in records), "episodes": len(records)}
        for side in ("ours", "official")
    }
    holds = all(value <= limit for value, limit in figures.values())
    measured = {name: value for name, (value, _) in figures.items()}
    return write_result(
        out,
        "parity",
        {"arms": arms, "holds": holds, "seed": seed, **counts, "figures": measured, "exceptions": exceptions},
    )
