"""The steps of episodes that are under way, on disk within a second, so that a kill loses no more than that."""

import zipfile
from pathlib import Path

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.files import atomic
from vla_rl.real import ArmEpisode, ArmObservation, ArmStep

_CAMERA = "camera."


class UnderWay:
    """A file in `folder` for each few steps. An episode is known by its arm, and its `number` among that arm's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saved: dict[tuple[int, int], int] = {}  # steps, by arm and number

    def save(self, arm: int, number: int, episode: ArmEpisode) -> None:
        """Write the steps that are new since the last call."""
        first = self._saved.get((arm, number), 0)
        steps = episode.steps[first:]
        if not steps:
            return
        cameras = steps[0].observation.frames
        frames = {_CAMERA + camera: [step.observation.frames[camera] for step in steps] for camera in cameras}
        columns: dict[str, list] = {
            "state": [step.observation.state for step in steps],
            "action": [step.action for step in steps],
            "human": [step.human for step in steps],
            "time": [step.time for step in steps],
        }
        with atomic(self._folder / f"{arm}-{number}-{first:06d}.npz") as scratch:
            np.savez(scratch, allow_pickle=False, **columns, **frames)
        self._saved[arm, number] = first + len(steps)

    def arms(self) -> list[int]:
        """Return the arms of which steps are saved."""
        return sorted({int(path.name.partition("-")[0]) for path in self._folder.glob("[0-9]*-*.npz")})

    def recover(self, arm: int, number: int) -> ArmEpisode:
        """Return what was saved of an episode, up to any file that is damaged."""
        episode = ArmEpisode(ended=True, stopped="the process was killed")
        for path in sorted(self._folder.glob(f"{arm}-{number}-*.npz")):
            try:
                episode.steps += _read(path)
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                say(f"Warning: {path} is damaged, so its episode ends there.")
                break
        return episode

    def forget(self, arm: int) -> None:
        """Delete an arm's steps, once they are in the data set."""
        for path in self._folder.glob(f"{arm}-*.npz"):
            path.unlink()


def _read(path: Path) -> list[ArmStep]:
    with np.load(path, allow_pickle=False) as file:
        columns = dict(file)
    frames = {name.removeprefix(_CAMERA): values for name, values in columns.items() if name.startswith(_CAMERA)}
    return [
        ArmStep(
            ArmObservation({camera: values[index] for camera, values in frames.items()}, columns["state"][index]),
            action,
            bool(columns["human"][index]),
            float(columns["time"][index]),
        )
        for index, action in enumerate(columns["action"])
    ]
