"""What the rewards that read progress share: how a model judges an episode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from vla_rl._settings.rewards import ProgressRewardSettings
from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress import ClipReader, Judge, Truth, even_frames
from vla_rl.types import Clip, Episode, Example


@dataclass(kw_only=True)
class ProgressReward(ProgressRewardSettings):
    """A subclass turns `Episode.progress` into rewards."""

    audit_checks: ClassVar[tuple[str, ...]] = ("usable_answers", "voc", "truth_correlation", "ranking_auroc")
    _shows_examples: ClassVar[bool] = True  # to a model that takes some

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.model, Truth):  # episodes hold the truth already
            self.model = None
        self._judge = None if self.model is None else Judge(self.model)
        takes_examples = bool(self._judge and self._judge.shots and self._shows_examples)
        if takes_examples and not self.examples:
            raise UserError("This reward's model takes example episodes. Give reward.examples=PATH.")
        if self.examples and not takes_examples:
            raise UserError("This reward's model takes no example episodes. Leave out reward.examples.")
        self._example_reader = ClipReader(self.examples) if self.examples else None
        self._examples: dict[str, tuple[Example, ...]] = {}  # by instruction

    @property
    def needs_images(self) -> bool:
        """Whether there is a model to show them to."""
        return self.model is not None

    @property
    def reads_true_progress(self) -> bool:
        """Whether it has no model, and so needs a simulator."""
        return self.model is None

    def judge(self, episodes: Sequence[Episode]) -> list[Episode | None]:
        """Return each episode with the model's progress, or None if the model could not score it.

        A frame with no value takes one from its neighbours. An episode in which half have none is left out, and not
        given a reward of 0.
        """
        if self._judge is None:
            return list(episodes)

        def judged_or_none(episode: Episode) -> Episode | None:
            try:
                return self._judged(episode)
            except Unusable:
                return None

        return list(self._judge.map(judged_or_none, episodes))

    def _judged(self, episode: Episode) -> Episode:
        assert self._judge
        images = episode.images
        if episode.first_images:
            images = {camera: np.concatenate([episode.first_images[camera], images[camera]]) for camera in images}
        clip = self._clip(images, episode.instruction, episode.spec.seed)
        frames = even_frames(len(clip), self._judge.max_frames)
        curve = self._judge.progress(clip.take(frames), episode.instruction)
        known = ~np.isnan(curve)
        if known.sum() <= len(curve) / 2:
            raise Unusable("Half of the frames or more have no value.")
        progress = np.interp(np.arange(len(clip)), frames[known], curve[known])
        return replace(episode, progress=progress[1:] if episode.first_images else progress)

    def _clip(self, images: dict[str, np.ndarray], instruction: str, seed: int) -> Clip:
        assert self._judge
        if self._example_reader and instruction not in self._examples:
            self._examples[instruction] = self._example_reader.examples(instruction, self._judge, 0)
        views = {camera: images[camera] for camera in self._judge.choose_cameras(list(images))}
        return Clip(views, self._examples.get(instruction, ()), seed % 2**32)
