"""The episodes that both networks learn from, kept as the simulator's states: frames are drawn when they are needed."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from vla_rl._support.console import progress
from vla_rl._support.files import atomic
from vla_rl.sim.play import Play, demonstrate, play
from vla_rl.sim.survey import ZONE, survey_of

_DEMONSTRATIONS = 5  # of each task
_RARE = 80  # plays of one kind; a rarer kind is drawn no more often
_STORED = Play._fields[1:]


def record_plays(folder: Path, episodes: Mapping[str, int], left_out: Collection[str], seed: int) -> list[Play]:
    """Play so many episodes of each task's scene, unless `folder` has them. No goal of `left_out` is invented."""
    barred = {survey.describe(survey.goals[goal]) for survey in map(survey_of, left_out) for goal in survey.own_goals}
    batches: dict[Path, tuple[str, int, Callable[..., Play], int]] = {}
    for task, count in episodes.items():
        stem = task.replace("/", "-")
        batches[folder / f"{stem}.npz"] = (task, count, partial(play, barred=barred), seed)
        batches[folder / f"{stem}-expert.npz"] = (task, _DEMONSTRATIONS, demonstrate, seed + 1)
    missing = [file for file in batches if not file.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool, progress("Playing", len(missing)) as advance:
        for job in [pool.submit(_record, file, *batches[file]) for file in missing]:
            job.result()
            advance()
    return [episode for file, (task, *_) in batches.items() for episode in _read(file, task)]


def chances(plays: Sequence[Play]) -> np.ndarray:
    """Return how often to draw each play: more often where its kind of goal is rare, as a rack is beside baskets."""
    kinds = []
    for each in plays:
        survey = survey_of(each.task)
        goal = survey.goals[each.goals[0]]
        place = survey.landmarks[goal.place].kind
        kinds.append((survey.landmarks[goal.subject].kind if place == ZONE else goal.term["kind"], place))
    counts = Counter(kinds)
    weights = np.array([max(counts[kind], _RARE) for kind in kinds]) ** -0.5
    return weights / weights.sum()


def _record(file: Path, task: str, episodes: int, player: Callable[..., Play], seed: int) -> None:
    rng = np.random.default_rng([seed, zlib.crc32(task.encode())])
    arrays: dict = {}
    for number in range(episodes):
        episode = player(survey_of(task), rng)
        arrays |= {f"{name}{number}": getattr(episode, name) for name in _STORED}
    with atomic(file) as scratch, scratch.open("wb") as stream:
        np.savez(stream, **arrays)


def _read(file: Path, task: str) -> list[Play]:
    with np.load(file, allow_pickle=False) as arrays:
        stored = [[arrays[f"{name}{number}"] for name in _STORED] for number in range(len(arrays) // len(_STORED))]
    return [Play(task, goals.tolist(), *rest) for goals, *rest in stored]
