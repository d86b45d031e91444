"""Training by VLAC's recipe: pairs of frames in both orders, mismatched instructions, and done labels."""

import difflib
import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vla_rl._nn.snapshots import TrainingState
from vla_rl._support.draws import Draws
from vla_rl._support.errors import UserError
from vla_rl.progress._pairwise.labels import done_labels
from vla_rl.progress._pairwise.model import PairwiseCritic
from vla_rl.progress._pairwise.network import GridReader, PreparedViews
from vla_rl.types import Clip

_CLIP_FRAMES = 16
_MISMATCH_RATE = 0.1
_SIMILAR_INSTRUCTIONS = 10  # among many, a random one is of another scene, and teaches nothing about the words
_SIMILAR_SHARE = 0.7
_ALIKE_FRAMES = 2  # those just before a success look the same as it
_CAMERA_DROPOUT = 0.2
_FAILURE_LABELLED_FROM = 0.8  # of a failure, only the frames after this share are labelled: as no better than the start
_MAX_CROP = 0.12  # of each side
_MAX_SHAKE = 0.015
_MAX_TINT = 0.15


@dataclass(frozen=True)
class TrainingClip:
    """Some augmented frames of one episode, the first of them its start, with their labels."""

    views: PreparedViews
    instruction: str
    progress: np.ndarray  # [T], NaN where unknown
    done: np.ndarray  # [T], NaN where unknown
    weight: float = 1.0  # how often it is drawn

    @property
    def nbytes(self) -> int:
        """Return the memory that its frames take."""
        return sum(frames.nbytes for frames in self.views.values())


class PairwiseTrainer:
    """Trains a `PairwiseCritic` for `steps` steps in all. `instructions` are those of the whole data set.

    With `true_labels`, the episodes are the simulator's: failures are labelled all through, and frames are degraded as
    the videos of an evaluation are.
    """

    def __init__(
        self,
        model: PairwiseCritic,
        instructions: Sequence[str],
        steps: int,
        rng: np.random.Generator,
        true_labels: bool = False,
    ) -> None:
        self._true_labels = true_labels
        self._model = model
        self._instructions = instructions
        self._rng = rng
        self._parameters = [parameter for parameter in model.network.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, model.reader.learning_rate, weight_decay=0.05, fused=True)

        def warm_up_and_decay(step: int) -> float:
            return min((step + 1) / (0.1 * steps + 1), 1 - step / steps)

        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, warm_up_and_decay)

    @property
    def state(self) -> TrainingState:
        """Return all that a step changes."""
        return TrainingState(self._model.learned_tensors, [self._optimizer], [self._schedule], self._rng)

    def make_clip(
        self, episode: Clip, instruction: str, labels: np.ndarray, success: bool, weight: float
    ) -> TrainingClip:
        """Return an episode's first and last frames and a random one from each stretch between, augmented."""
        last = len(labels) - 1
        edges = np.linspace(1, last, _CLIP_FRAMES - 1)
        between = self._rng.uniform(edges[:-1], edges[1:]).astype(int)
        frames = np.unique(np.r_[0, between, last])
        if self._true_labels:
            progress = labels[frames]
            done = np.where(
                frames == last, float(success), np.where(success & (frames >= last - _ALIKE_FRAMES), np.nan, 0.0)
            )
        elif success:
            progress = labels[frames]
            done = done_labels(progress)
        else:
            labelled = (frames == 0) | (labels[frames] > _FAILURE_LABELLED_FROM)
            progress = np.where(labelled, 0.0, np.nan)
            done = np.zeros(len(frames))
        views = {}
        for camera, pixels in self._model.numbered_views(episode).items():
            pixels = _degrade(pixels[frames], self._rng) if self._true_labels else _augment(pixels[frames], self._rng)
            views[camera] = self._model.reader.prepare(pixels)
        return TrainingClip(views, instruction, progress, done, weight)

    def train(self, clips: Sequence[TrainingClip], steps: int) -> Iterator[float]:
        """Take `steps` of the optimiser's steps on batches drawn from `clips`, and yield the loss of each."""
        reader = self._model.reader
        if isinstance(reader, GridReader) and self._schedule.last_epoch == 0:
            reader.calibrate([clip.views for clip in clips])
        self._model.network.train()
        draws = Draws([clip.weight for clip in clips])
        for _ in range(steps):
            drawn = draws.rows(self._rng, reader.clips_per_step)
            loss = self._loss([self._subsample(clips[index]) for index in drawn])
            self._optimizer.zero_grad()
            loss.backward()
            gradient_norm = torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
            if not gradient_norm.isfinite():
                raise UserError("The progress model's gradient is not finite. Try another encoder or vlm.")
            self._optimizer.step()
            self._schedule.step()
            yield loss.item()
        self._model.network.eval()

    def _subsample(self, clip: TrainingClip) -> TrainingClip:
        """A few frames of some of the cameras. Now and then it gets another task's instruction, and so no progress."""
        rng = self._rng
        count = len(clip.progress)
        neighbour = rng.integers(count - 1)
        more = rng.integers(count, size=self._model.reader.frames_per_clip - 4)
        frames = np.r_[0, neighbour, neighbour + 1, count - 1, more]

        cameras = [camera for camera in clip.views if rng.random() > _CAMERA_DROPOUT]
        views = {camera: clip.views[camera][frames] for camera in cameras or clip.views}

        others = self._instructions
        if len(others) > _SIMILAR_INSTRUCTIONS and rng.random() < _SIMILAR_SHARE:
            others = _most_similar(clip.instruction, tuple(others))
        other_instruction = others[int(rng.integers(len(others)))]
        if rng.random() < _MISMATCH_RATE and other_instruction != clip.instruction:
            return TrainingClip(views, other_instruction, np.zeros(len(frames)), np.zeros(len(frames)))
        return TrainingClip(views, clip.instruction, clip.progress[frames], clip.done[frames])

    def _loss(self, batch: Sequence[TrainingClip]) -> Tensor:
        vectors = self._model.reader([clip.views for clip in batch], [clip.instruction for clip in batch])  # [B, T, W]
        progress = vectors.new_tensor(np.array([clip.progress for clip in batch]))  # [B, T]
        done = vectors.new_tensor(np.array([clip.done for clip in batch]))  # [B, T]
        return self._model.head.loss(vectors, progress, done)


@functools.cache
def _most_similar(instruction: str, instructions: tuple[str, ...]) -> list[str]:
    def likeness(other: str) -> float:
        return difflib.SequenceMatcher(None, instruction.split(), other.split()).ratio()

    return sorted(instructions, key=likeness, reverse=True)[:_SIMILAR_INSTRUCTIONS]


def _degrade(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One size and quality of compression for the clip. A simulator's camera never moves, so nothing is cropped."""
    height, width = frames.shape[1:3]
    scale = rng.uniform(0.6, 2)
    quality = int(rng.integers(30, 100))
    degraded = np.empty_like(frames)
    for index, frame in enumerate(frames):
        file = io.BytesIO()
        resized = Image.fromarray(frame).resize((round(scale * width), round(scale * height)), Image.Resampling.BICUBIC)
        resized.save(file, "JPEG", quality=quality)
        degraded[index] = Image.open(file).resize((width, height), Image.Resampling.BILINEAR)
    return degraded


def _augment(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One crop and tint for the clip, as another day's camera and light would give, and a shake for each frame."""
    height, width = frames.shape[1:3]
    margins = rng.uniform(0, _MAX_CROP, 4) * rng.random()
    tint = 1 + _MAX_TINT * (rng.uniform(-1, 1) + rng.uniform(-0.4, 0.4, 3))
    augmented = np.empty_like(frames)
    for index, frame in enumerate(frames):
        left, top, right, bottom = (margins + rng.uniform(-_MAX_SHAKE, _MAX_SHAKE, 4)).clip(0)
        box = (left * width, top * height, (1 - right) * width, (1 - bottom) * height)
        cropped = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR, box))
        flicker = 1 + rng.uniform(-1, 1) * _MAX_TINT / 2
        augmented[index] = (cropped * tint * flicker).clip(0, 255)
    return augmented
