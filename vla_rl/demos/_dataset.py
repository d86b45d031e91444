"""The data set while it is being recorded, kept so that a stopped run can go on with it.

A video file is worthless until it is closed. So the journal holds the frames of the episodes in the open files, and a
resumed run writes those files again, to the same bytes.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from vla_rl._adapters.env import EnvAdapter
from vla_rl._output.journal import Journal
from vla_rl._support.files import atomic
from vla_rl._support.framing import Framing
from vla_rl.data import LeRobotWriter
from vla_rl.types import Episode

_EPISODES_A_FILE = 100
_MAX_OPEN_BYTES = 1e9  # of frames in the journal; beyond that, the files are closed early
_CLOSED = "closed"


class Dataset:
    """Writes episodes, each under a key of its own, into the journal's folder. `publish` moves them to `out`."""

    def __init__(self, env: EnvAdapter, framing: Framing | None, journal: Journal) -> None:
        self._journal = journal
        self._root = journal.folder / "dataset"
        self.published = journal.out / "dataset"
        self._closed: set[str] = set(journal.load(_CLOSED) if _CLOSED in journal else ())  # in finished files
        self._open: list[str] = []
        self._open_bytes = 0
        if self.published.exists():  # the run was stopped at its very end
            self.published.rename(self._root)
        shutil.rmtree(self._root / "meta", ignore_errors=True)  # it is several files, so it may be half renewed
        if self._closed:
            shutil.copytree(self._meta_copy(), self._root / "meta")
        self.writer = LeRobotWriter(
            self._root, env.action_spec, env.scene, _EPISODES_A_FILE, append=True, framing=framing
        )

    def keep_frames(self, key: str, episode: Episode) -> None:
        """Save the frames of an episode that will be added."""
        self._journal.save(f"frames-{key}", episode.images)

    def add(self, key: str, episode: Episode) -> None:
        """Write an episode, unless it is in a finished file. One with no frames gets those that were kept."""
        if key in self._closed:
            return
        if not episode.images:
            episode = replace(episode, images=self._journal.load(f"frames-{key}"))
        self._write(episode)
        self._open.append(key)
        self._open_bytes += sum(frames.nbytes for frames in episode.images.values())
        if len(self._open) == _EPISODES_A_FILE or self._open_bytes > _MAX_OPEN_BYTES:
            self.close_files()

    def close_files(self) -> None:
        """Finish the open files, and then let their frames go from the journal."""
        if not self._open:
            return
        self.writer.close()
        earlier_copy = self._meta_copy()
        self._closed.update(self._open)
        shutil.rmtree(self._meta_copy(), ignore_errors=True)
        with atomic(self._meta_copy()) as scratch:
            shutil.copytree(self._root / "meta", scratch)
        self._journal.save(_CLOSED, sorted(self._closed))
        shutil.rmtree(earlier_copy, ignore_errors=True)
        for key in self._open:
            self._journal.forget(f"frames-{key}")
        self._open.clear()
        self._open_bytes = 0

    def publish(self) -> None:
        """Move the data set, whose files are closed, to its place."""
        self._root.rename(self.published)

    def _meta_copy(self) -> Path:
        return self._journal.folder / f"meta-{len(self._closed)}"

    def _write(self, episode: Episode) -> None:
        """The last moment is left out, since no action follows it."""
        is_last = np.arange(len(episode.steps)) == len(episode.steps) - 1
        columns = {
            "observation.state": episode.state[:-1],
            "action": episode.trace["wanted"],
            "executed_action": episode.executed,
            "disturbed": episode.trace["disturbed"],
            "next.done": is_last,
            "next.reward": (is_last & episode.success).astype(np.float32),
            "progress": episode.progress[:-1].astype(np.float32),
        }
        columns |= {name: values for name, values in episode.trace.items() if name.startswith("sim_")}
        images = {camera: frames[:-1] for camera, frames in sorted(episode.images.items())}
        self.writer.add(episode.instruction, columns, images)
