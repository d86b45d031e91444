"""Rewards from a plan that a VLM writes once for each task, into a file that a person can read and change."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from vla_rl._settings.rewards import PlannedRewardSettings
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import exclusive, write_text
from vla_rl.progress import Helper
from vla_rl.rewards._expressions import Values, evaluate
from vla_rl.rewards._outcome import at_the_end
from vla_rl.types import Episode

_HEADER = "# vla-rl plan, format 1"
_MAX_BYTES = 2**20
_MAX_LINES = 12  # in a task's plan
_ANSWER_TOKENS = 400
_CENTIMETRE = 0.01
_WAYPOINT_SLOPE = 0.1  # KAGI's, which are in pixels of about a centimetre
_WAYPOINT_OFFSET = 15.0
_WAYPOINT_REACHED = 6.0


@dataclass(kw_only=True)
class PlannedReward(PlannedRewardSettings):
    """Success, plus each new best of the progress through a plan. It reads the simulator's object poses."""

    needs_images = True
    reads_true_progress = True
    _prompt: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.plan:
            raise UserError("Give reward.plan=FILE. If it has no plan for a task, the VLM writes one into it.")
        self._path = Path(self.plan).expanduser()
        self._plans = _read_plans(self._path)
        self._helper: Helper | None = None

    def judge(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Return each episode with the progress that its task's plan gives it."""
        return [replace(episode, progress=self._progress_of(episode)) for episode in episodes]

    def __call__(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return rewards [T] for each episode. Paid at every step, progress would reward hovering."""
        return [
            at_the_end(episode, episode.success) + self.weight * np.diff(np.maximum.accumulate(episode.progress))
            for episode in episodes
        ]

    def progress(self, lines: list[list[str]], values: Values) -> np.ndarray:
        """Return [T], from 0 to 1, for a plan's lines split at their bars. Raise `ValueError` for a faulty plan."""
        raise NotImplementedError

    def _progress_of(self, episode: Episode) -> np.ndarray:
        if not episode.objects:
            raise UserError("This reward reads the objects' poses, which this environment does not give.")
        values = {"hand": episode.state[:, :3], **{name: poses[:, :3] for name, poses in episode.objects.items()}}
        task = " ".join(episode.instruction.split())
        if task not in self._plans:
            self._add_plan(task, episode, values)
        try:
            return self.progress(_split(self._plans[task]), values)
        except ValueError as error:
            raise UserError(f"In {self._path}, the plan for {task!r} is faulty. {error}") from None

    def _add_plan(self, task: str, episode: Episode, values: Values) -> None:
        def read(answer: str) -> str:
            plan = "\n".join(line.strip(" `-*") for line in answer.splitlines() if "|" in line)
            self.progress(_split(plan), values)
            return plan

        with exclusive(self._path):  # of several ranks, the first asks
            self._plans = _read_plans(self._path)
            if task in self._plans:
                return
            self._helper = self._helper or Helper.of(self)
            first_frame = [frames[0] for frames in episode.images.values()][:1] or [np.zeros((32, 32, 3), np.uint8)]
            places = "; ".join(f"{name} at {positions[0].round(2).tolist()}" for name, positions in values.items())
            plan = self._helper.ask(self._prompt, read, first_frame, _ANSWER_TOKENS, task=task, places=places)
            if plan is None:
                raise UserError(
                    f"{self.vlm} wrote no usable plan in {self._helper.usage['unparsed']} tries "
                    f"({self._helper.complaint}). Give another reward.vlm, or write one into {self._path}."
                )
            earlier = self._path.read_text(encoding="utf-8-sig") if self._path.exists() else _HEADER
            write_text(self._path, f"{earlier.rstrip()}\n\ntask: {task}\n{plan}\n")
            self._plans = _read_plans(self._path)
        say(f"A plan for {task!r} is now in {self._path}. Read it: nothing has checked that it is right.")


class StagedReward(PlannedReward):
    """Text2Reward (arXiv 2309.11489). A line is a stage: `name | how near it is, 0 to 1 | whether it is done`."""

    _prompt = "text2reward"

    def progress(self, lines: list[list[str]], values: Values) -> np.ndarray:
        """Return the share of the stages that are behind, with the nearness of the one that is under way."""
        _check_shape(lines, "name | nearness | done")
        nearness = np.array([evaluate(near, values).clip(0, 1) for _, near, _ in lines])
        return _through(nearness, np.array([evaluate(done, values) != 0 for _, _, done in lines]))


class WaypointReward(PlannedReward):
    """KAGI-style (arXiv 2407.10341). A line is a waypoint for the hand: `object | metres above where it began`."""

    _prompt = "kagi"

    def progress(self, lines: list[list[str]], values: Values) -> np.ndarray:
        """Return the share of the waypoints that are behind, with the nearness of the next."""
        _check_shape(lines, "object | height")
        distances = []
        for name, height in lines:
            if name not in values:
                raise ValueError(f"There is no {name}. The names are: {', '.join(values)}.")
            waypoint = values[name][0] + evaluate(height, values)[0] * np.array([0, 0, 1])
            distances.append(np.linalg.norm(values["hand"] - waypoint, axis=1) / _CENTIMETRE)
        return _through(waypoint_reward(np.array(distances)), np.less(distances, _WAYPOINT_REACHED))


def waypoint_reward(distance: np.ndarray) -> np.ndarray:
    """Return KAGI's reward, which falls from about 1 at the waypoint to 0 far from it."""
    return (1 - np.tanh(_WAYPOINT_SLOPE * (distance - _WAYPOINT_OFFSET))) / 2


def _through(nearness: np.ndarray, done: np.ndarray) -> np.ndarray:
    """Progress [T], from each stage's nearness and completion [stages, T]. Stages are passed in order, and for good."""
    stages, moments = done.shape
    progress = np.ones(moments)
    stage = 0
    for moment in range(moments):
        while stage < stages and done[stage, moment]:
            stage += 1
        if stage < stages:
            progress[moment] = (stage + nearness[stage, moment]) / stages
    return progress


def _split(plan: str) -> list[list[str]]:
    return [[part.strip() for part in line.split("|")] for line in plan.splitlines()]


def _check_shape(lines: list[list[str]], shape: str) -> None:
    if not 0 < len(lines) <= _MAX_LINES or any(len(line) != shape.count("|") + 1 for line in lines):
        raise ValueError(f"A plan is 1 to {_MAX_LINES} lines, each of them: {shape}")


def _read_plans(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is larger than a file of plans may be, 1 MiB. Give another reward.plan.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as that, or give another reward.plan.") from None
    if re.match(r"# vla-rl plan, format (?!1\b)", text):
        raise UserError(f"{path} has a later format than this vla-rl reads. Upgrade vla-rl.")
    plans: dict[str, list[str]] = {}
    task = None
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line.lower().startswith("task:"):
            task = " ".join(line.partition(":")[2].split())
            if task in plans:
                raise UserError(f"Line {number} of {path} begins a second plan for {task!r}. Keep one.")
            plans[task] = []
        elif line and not line.startswith("#"):
            if task is None:
                raise UserError(f"Line {number} of {path} belongs to no task. Put `task: INSTRUCTION` above it.")
            plans[task].append(line)
    return {task: "\n".join(lines) for task, lines in plans.items()}
