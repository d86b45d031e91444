"""What a deployment leaves behind: its episodes as a data set, its result, and its report."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import exclusive, read_json, write_json
from vla_rl._support.framing import Framing
from vla_rl._support.stats import describe, tally
from vla_rl.data import LeRobotWriter, Recording, read_episodes
from vla_rl.deploy._under_way import UnderWay
from vla_rl.real import ArmEpisode, ArmObservation, ArmStep
from vla_rl.types import ActionSpec

_EPISODES = "episodes.json"
_FORMAT = 1
_WINDOW = 20  # episodes in the report's moving mean
_PANELS: dict[str, Sequence[str]] = {
    "Return": ("return",),
    "Size of the update": ("kl", "clipped"),
    "Value network": ("explained_variance",),
    "Critic and editor": ("q", "edit_size"),
}


def resumable(out: Path) -> bool:
    """Return whether a folder holds a deployment that can go on."""
    return (out / _EPISODES).is_file()


@dataclass(frozen=True)
class _Outcome:
    """One episode's row in the result."""

    arm: int
    success: bool
    stopped: str | None
    steps: int
    human_steps: int
    late_ticks: int
    recorded: bool  # one with no step is not in the data set

    def describe(self) -> str:
        """Return the verdict and the length, in words."""
        verdict = "success" if self.success else "failure"
        if self.stopped:
            verdict = f"stopped: {self.stopped}"
        helped = f", {self.human_steps} of them the operator's" if self.human_steps else ""
        return f"{verdict}, after {self.steps} steps{helped}"


@dataclass(frozen=True)
class RecordedEpisode:
    """An episode in the run's data set."""

    recording: Recording
    stopped: str | None
    human_steps: int

    def read_steps(self) -> list[ArmStep]:
        """Return its steps, with their frames."""
        recording = self.recording
        states = self._column("state")
        actions = self._column("action")
        human = self._column("human").ravel()
        times = self._column("time").ravel()
        images = {camera: recording.frames(camera, range(len(actions))) for camera in recording.cameras}
        steps = []
        for index, action in enumerate(actions):
            observation = ArmObservation({camera: frames[index] for camera, frames in images.items()}, states[index])
            steps.append(ArmStep(observation, action, bool(human[index]), float(times[index])))
        return steps

    def _column(self, name: str) -> np.ndarray:
        values = self.recording.column(name)
        if values is None:
            raise UserError(f"The run's data set has lost its column {name}. Give a new folder as out=.")
        return values


class ArmLog:
    """Each episode is on disk, in a data set that opens, before the next begins. It goes on from any in `out`."""

    def __init__(self, out: Path, action_spec: ActionSpec, framing: Framing, instruction: str, planned: int) -> None:
        self._out = out
        self._instruction = instruction
        self._planned = planned
        self._rate_hz = action_spec.rate_hz
        self._films: dict[bool, np.ndarray] = {}  # the last success and the last failure
        self._last_kept: dict[int, ArmEpisode] = {}  # for each arm
        self._under_way = UnderWay(out / "under-way")
        self._lock = threading.Lock()
        with ExitStack() as stack:
            stack.enter_context(exclusive(out / _EPISODES, wait=False))
            self._writer = LeRobotWriter(
                out / "dataset", action_spec, {}, episodes_a_file=1, robot=None, append=True, framing=framing
            )
            self._outcomes = self._read_outcomes() if resumable(out) else []
            for arm in self._under_way.arms() if resumable(out) else ():
                self.keep(arm, self._under_way.recover(arm, self.played(arm)))
                self._under_way.forget(arm)
            self._held = stack.pop_all()

    def close(self) -> None:
        """Let other processes have the run's folder."""
        self._held.close()

    def played(self, arm: int | None = None) -> int:
        """Return how many episodes this arm has played, or all arms together."""
        return sum(arm in (None, outcome.arm) for outcome in self._outcomes)

    def earlier_episodes(self) -> Iterator[RecordedEpisode]:
        """Yield the episodes that are recorded so far, newest first."""
        outcomes = [outcome for outcome in self._outcomes if outcome.recorded]
        if not outcomes:
            return
        for outcome, recording in zip(outcomes[::-1], read_episodes(self._out / "dataset")[::-1], strict=True):
            yield RecordedEpisode(recording, outcome.stopped, outcome.human_steps)

    def keep(self, arm: int, episode: ArmEpisode) -> None:
        """Write an episode, unless it is empty or has been written. Any thread may call this."""
        with self._lock:
            if self._last_kept.get(arm) is episode or not (episode.steps or episode.helped):
                return
            self._last_kept[arm] = episode
            outcome = _Outcome(
                arm=arm,
                success=episode.success,
                stopped=episode.stopped,
                steps=len(episode.steps),
                human_steps=sum(step.human for step in episode.steps),
                late_ticks=episode.late_ticks,
                recorded=bool(episode.steps),
            )
            self._outcomes.append(outcome)
            say(f"{len(self._outcomes)}/{self._planned}: {outcome.describe()}{self._recent_success()}")
            (self._out / "result.json").unlink(missing_ok=True)  # a run that goes on is no longer finished
            self._write_list()
            if episode.steps:
                self._record(arm, episode)
            self._under_way.forget(arm)

    def keep_so_far(self, arm: int, episode: ArmEpisode) -> None:
        """Write the newest steps of an episode, unless all of it has been written. Any thread may call this."""
        with self._lock:
            if self._last_kept.get(arm) is episode or not episode.steps:
                return
            if not resumable(self._out):
                self._write_list()
            self._under_way.save(arm, self.played(arm), episode)

    def finish(self, more: dict[str, Any], updates: Sequence[dict[str, float]]) -> dict[str, Any]:
        """Write the report and the result, with `more` in it, and return it. With no episode, nothing is written.

        An episode that was stopped counts as a failure.
        """
        outcomes = self._outcomes
        if not outcomes:
            return {}
        unaided = [outcome.success for outcome in outcomes if not outcome.human_steps]
        result = {
            **tally([outcome.success for outcome in outcomes]),
            "unaided": tally(unaided) if unaided else None,
            "instruction": self._instruction,
            "stopped": sum(bool(outcome.stopped) for outcome in outcomes),
            "finished": len(outcomes) >= self._planned,
        }
        summary = f"Success: {describe(result)}."
        if 0 < len(unaided) < len(outcomes):
            summary += f" With no help: {describe(result['unaided'])}."
        say(summary)
        self._write_report(summary, unaided, updates)
        return write_result(self._out, "deploy", {**result, **more, **self._rows()})

    def _write_list(self) -> None:
        write_json(self._out / _EPISODES, {"format": _FORMAT, "instruction": self._instruction, **self._rows()})

    def _recent_success(self) -> str:
        unaided = [outcome.success for outcome in self._outcomes if not outcome.human_steps][-_WINDOW:]
        return f". With no help, {sum(unaided)} of the last {len(unaided)} succeeded" if len(unaided) > 1 else ""

    def _rows(self) -> dict[str, list[dict[str, Any]]]:
        return {"takes": [asdict(outcome) for outcome in self._outcomes]}

    def _read_outcomes(self) -> list[_Outcome]:
        path = self._out / _EPISODES
        remedy = "Give a new folder as out=."
        stored = read_json(path, remedy)
        try:
            outcomes = [_Outcome(**row) for row in stored["takes"]]
        except (KeyError, TypeError):
            raise UserError(f"{path} is damaged, or from another release. {remedy}") from None
        if stored.get("instruction") != self._instruction:
            raise UserError(f"{self._out} was run with instruction={stored.get('instruction')!r}. Keep it. {remedy}")
        listed = sum(bool(outcome.recorded) for outcome in outcomes)
        if listed == self._writer.episodes + 1 and outcomes[-1].recorded:  # killed while its frames were written
            return outcomes[:-1]
        if listed != self._writer.episodes:
            raise UserError(f"{path} lists {listed} recordings, but the data set has {self._writer.episodes}. {remedy}")
        return outcomes

    def _record(self, arm: int, episode: ArmEpisode) -> None:
        steps = episode.steps
        cameras = steps[0].observation.frames
        images = {camera: np.array([step.observation.frames[camera] for step in steps]) for camera in cameras}
        is_last = np.arange(len(steps)) == len(steps) - 1
        columns = {
            "observation.state": np.array([step.observation.state for step in steps]),
            "action": np.array([step.action for step in steps]),
            "human": np.array([step.human for step in steps], bool),
            "arm": np.full(len(steps), arm),
            "time": np.array([step.time for step in steps]),
            "next.done": is_last,
            "next.reward": (is_last & episode.success).astype(np.float32),
        }
        self._writer.add(self._instruction, columns, images)
        self._writer.close()
        self._films[episode.success] = np.concatenate(list(images.values()), axis=2)  # the cameras side by side

    def _write_report(self, summary: str, unaided: list[bool], updates: Sequence[dict[str, float]]) -> None:
        report = Report(f"On the arm: {self._instruction}")
        report.paragraph(summary)
        for success, frames in self._films.items():
            report.video(frames, round(self._rate_hz), f"The last {'success' if success else 'failure'}")
        means = [
            {"episodes": end, "success": float(np.mean(unaided[:end][-_WINDOW:]))} for end in range(1, len(unaided) + 1)
        ]
        report.curves(means, {f"Success with no help, over the last {_WINDOW}": ("success",)}, x="episodes")
        report.curves(updates, _PANELS, x="episodes")
        rows = [asdict(outcome) for outcome in self._outcomes]
        report.table(["Episode", *rows[0]], [[number, *row.values()] for number, row in enumerate(rows, 1)])
        report.write(self._out)
