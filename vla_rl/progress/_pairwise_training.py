"""VLAC's recipe: pairs of frames in both orders, mismatched instructions, and done labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vla_rl._support.errors import UserError
from vla_rl.progress._labels import done_labels
from vla_rl.progress._pairwise import PairwiseCritic
from vla_rl.progress._pairwise_net import GridReader

CLIP_FRAMES = 16
_MISMATCHED = 0.1
_CAMERA_DROPOUT = 0.2
_FAILED_END = 0.8  # of a failure, only the frames after this share are labelled: as no better than the start
_CROP, _SHAKE, _COLOUR = 0.12, 0.015, 0.15


@dataclass(frozen=True)
class Lesson:
    """Some frames of one episode, the first of them its start, as one imagined camera saw them."""

    views: dict[int, Tensor]  # prepared frames, by the camera's number
    instruction: str
    progress: np.ndarray  # NaN where unknown
    done: np.ndarray  # likewise

    @property
    def nbytes(self) -> int:
        return sum(frames.nbytes for frames in self.views.values())


def make_lesson(
    views: dict[int, np.ndarray],
    instruction: str,
    progress: np.ndarray,
    success: bool,
    prepare: Callable[[np.ndarray], Tensor],
    rng: np.random.Generator,
) -> Lesson:
    """The first and last frames, and one from each stretch between."""
    edges = np.linspace(1, len(progress) - 1, CLIP_FRAMES - 1)
    frames = np.unique(np.r_[0, rng.uniform(edges[:-1], edges[1:]).astype(int), len(progress) - 1])
    progress, done = progress[frames], done_labels(progress[frames])
    if not success:
        progress, done = np.where((frames == 0) | (progress > _FAILED_END), 0.0, np.nan), np.zeros(len(frames))
    prepared = {camera: prepare(_augment(pixels[frames], rng)) for camera, pixels in views.items()}
    return Lesson(prepared, instruction, progress, done)


class Trainer:
    def __init__(
        self, critic: PairwiseCritic, instructions: Sequence[str], steps: int, rng: np.random.Generator
    ) -> None:
        self._network, self._reader, self._head = critic._network, critic._reader, critic._head
        self._instructions, self._rng = instructions, rng
        self._parameters = [parameter for parameter in self._network.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, self._reader.learning_rate, weight_decay=0.05, fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min((step + 1) / (0.1 * steps + 1), 1 - step / steps)
        )

    def train(self, lessons: Sequence[Lesson], steps: int) -> Iterator[float]:
        if isinstance(self._reader, GridReader) and not self._schedule.last_epoch:
            self._reader.calibrate([lesson.views for lesson in lessons])
        self._network.train()
        for _ in range(steps):
            drawn = self._rng.integers(len(lessons), size=self._reader.lessons_a_step)
            loss = self._loss([lessons[index] for index in drawn])
            self._optimizer.zero_grad()
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(self._parameters, 1.0).isfinite():
                raise UserError("The critic's gradient is not finite. Try another encoder or vlm.")
            self._optimizer.step()
            self._schedule.step()
            yield loss.item()
        self._network.eval()

    def _loss(self, lessons: Sequence[Lesson]) -> Tensor:
        """Draw a few frames of each lesson, and compare every one with every other, in both orders."""
        rng, clips, texts, progress, done = self._rng, [], [], [], []
        for lesson in lessons:
            count = len(lesson.progress)
            first = rng.integers(count - 1)  # the start, two neighbours, the end, and any others
            chosen = np.r_[0, first, first + 1, count - 1, rng.integers(count, size=self._reader.frames_a_lesson - 4)]
            kept = [camera for camera in lesson.views if rng.random() > _CAMERA_DROPOUT] or list(lesson.views)
            clips.append({camera: lesson.views[camera][chosen] for camera in kept})
            other = self._instructions[int(rng.integers(len(self._instructions)))]
            texts.append(other if rng.random() < _MISMATCHED else lesson.instruction)
            matches = texts[-1] == lesson.instruction
            progress.append(lesson.progress[chosen] if matches else np.zeros(len(chosen)))
            done.append(lesson.done[chosen] if matches else np.zeros(len(chosen)))
        vectors = self._reader(clips, texts)
        levels, finished = (vectors.new_tensor(np.array(labels)) for labels in (progress, done))
        gains, predicted = levels[:, None] - levels[:, :, None], self._head.gain(vectors[:, :, None], vectors[:, None])
        pairs, judged = gains.isfinite(), finished.isfinite()
        level_loss = self._head.level_loss(vectors[levels.isfinite()], levels[levels.isfinite()])
        done_loss = F.binary_cross_entropy_with_logits(self._head.done(vectors)[..., 0][judged], finished[judged])
        return F.smooth_l1_loss(predicted[pairs], gains[pairs], beta=0.1) + 0.2 * done_loss + 0.1 * level_loss


def _augment(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One crop and tint for the clip, as another day's camera and light would give, and a shake for each frame."""
    height, width = frames.shape[1:3]
    margins = rng.uniform(0, _CROP, 4) * rng.random()
    tint = 1 + _COLOUR * (rng.uniform(-1, 1) + rng.uniform(-0.4, 0.4, 3))
    result = np.empty_like(frames)
    for index, frame in enumerate(frames):
        left, top, right, bottom = (margins + rng.uniform(-_SHAKE, _SHAKE, 4)).clip(0)
        box = (left * width, top * height, (1 - right) * width, (1 - bottom) * height)
        cropped = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR, box))
        result[index] = (cropped * tint * (1 + rng.uniform(-1, 1) * _COLOUR / 2)).clip(0, 255)
    return result
