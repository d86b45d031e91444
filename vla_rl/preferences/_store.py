"""A folder of clips, the pairs of them to compare, and the labels so far.

Shapes: C clips of L frames each, A numbers in an action.
"""

import json
import os
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic, write_text

FORMAT = 1
CLIPS = "clips.npz"
LABELS = "labels.jsonl"


class Segment(NamedTuple):
    """One clip, as a labeller sees it."""

    frames: np.ndarray  # uint8 [L, h, w, 3]
    hand: np.ndarray  # [L, 3], metres
    truth: np.ndarray  # [L]: the simulator's progress; NaN if it is not known


class Label(NamedTuple):
    """An answer about one pair."""

    first: int  # clips' numbers
    second: int
    preference: float | None  # the chance that the first is better; None if the labeller could not say
    source: str
    confidence: float = 1.0
    comment: str = ""  # how the better clip differs


class Clips(NamedTuple):
    """All of a store's clips, and what is to be asked about them."""

    frames: np.ndarray  # uint8 [C, L, h, w, 3]
    hand: np.ndarray  # [C, L, 3]; zeros for video alone
    truth: np.ndarray  # [C, L]
    actions: np.ndarray  # [C, L - 1, A]: the mean between two frames. A is 0 for video alone
    instructions: np.ndarray  # text [C]
    starts: np.ndarray  # [C]: the step of its episode at which it begins
    is_goal: np.ndarray  # bool [C]: it is the end of a successful episode
    pairs: np.ndarray  # [pairs, 2]

    def segment(self, number: int) -> Segment:
        """Return one clip."""
        return Segment(self.frames[number], self.hand[number], self.truth[number])


class Store:
    """Each label is on disk before the next is asked for."""

    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder).expanduser()
        try:
            with np.load(self.folder / CLIPS, allow_pickle=False) as arrays:
                version = int(arrays["format"])
                if version <= FORMAT:
                    self.clips = Clips(*(arrays[name] for name in Clips._fields))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise UserError(f"{folder} has no readable {CLIPS}. Give what `vla-rl preferences label` wrote.") from None
        if version > FORMAT:
            raise UserError(f"{folder} has format {version}, and this vla-rl reads up to {FORMAT}. Upgrade vla-rl.")
        self.labels = self._read_labels()

    @staticmethod
    def create(folder: Path, clips: Clips) -> None:
        """Write the clips."""
        with atomic(folder / CLIPS) as scratch, scratch.open("wb") as file:
            np.savez(file, format=FORMAT, **clips._asdict())

    @property
    def answered(self) -> list[Label]:
        """The labels that state a preference."""
        return [label for label in self.labels if label.preference is not None]

    def add(self, label: Label) -> None:
        """Keep a label."""
        self.labels.append(label)
        write_text(self.folder / LABELS, "".join(json.dumps(each._asdict()) + "\n" for each in self.labels))

    def _read_labels(self) -> list[Label]:
        path = self.folder / LABELS
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.exists() else []
        labels = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                labels.append(self._checked(Label(**json.loads(line))))
            except (ValueError, TypeError, RecursionError):
                raise UserError(f"Line {number} of {path} is not a label of these clips. Mend or delete it.") from None
        return labels

    def _checked(self, label: Label) -> Label:
        has_clips = all(type(clip) is int and 0 <= clip < len(self.clips.frames) for clip in label[:2])
        has_shares = 0 <= (label.preference or 0) <= 1 and 0 <= label.confidence <= 1
        if not (has_clips and has_shares and isinstance(label.comment, str)):
            raise ValueError
        return label
