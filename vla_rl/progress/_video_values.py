"""V-PTR's values from video without actions: ICVF, on frozen features.

V(s, g, z) is the value of reaching frame g from frame s while heading for frame z. Each step costs 1.
"""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._settings.data import Data
from vla_rl._settings.fields import checked
from vla_rl._settings.models import VideoValuesSettings
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._clips import ClipReader
from vla_rl.progress._frame_features import FrameFeatures
from vla_rl.progress._sampling import even_frames
from vla_rl.types import Clip

_FRAMES = 24  # of each video
_MAX_VIDEOS = 1000
_WIDTH = 32
_BATCH = 256
_GAMMA = 0.95
_EXPECTILE = 0.9
_TARGET_RATE = 0.05
_GOAL_IS_NOW = 0.2
_GOAL_IS_LATER = 0.5  # the other goals are any frame of any video


class VideoValues(BaseProgressModel):
    """Learns from `videos` as it is made. Progress is the share of the way to the end of a successful one."""

    image_size = FrameFeatures.image_size
    width = _WIDTH

    @checked(VideoValuesSettings)
    def __init__(
        self,
        videos: Data | None = VideoValuesSettings.videos,
        steps: int = VideoValuesSettings.steps,
        device: str = VideoValuesSettings.device,
    ) -> None:
        if not videos:
            raise UserError("V-PTR learns from videos. Give their path as its `videos` key.")
        clips, succeeds = _read(videos)
        self._frame_features = FrameFeatures(device)
        pixels = np.concatenate(clips)
        self._frame_features.fit(pixels)
        frames = self._frame_features(pixels)
        lengths = torch.tensor([len(clip) for clip in clips])
        last_frames = lengths.cumsum(0) - 1
        self._goals = frames[last_frames[succeeds]]
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self._network = _ICVF()
            _train(self._network, frames, last_frames.repeat_interleave(lengths), steps)

    @torch.no_grad()
    def features(self, frames: np.ndarray) -> np.ndarray:
        """Return float32 [T, width]: what the values read of each frame."""
        return F.layer_norm(self._network.state(self._frame_features(frames)), [_WIDTH]).numpy()

    @torch.no_grad()
    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: the share of the first frame's cost to the goals that has been saved. The words play no part."""
        if not len(self._goals):
            raise Unusable("None of its videos succeeds, so it knows no goal.")
        values = self._network(self._frame_features(clip.frames)[:, None], self._goals, self._goals).mean(1)
        return ((values - values[0]) / values[0].abs().clamp(min=1)).clamp(-1, 1).double().numpy()


class _ICVF(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.state = _mlp(FrameFeatures.width)
        self.goal = _mlp(FrameFeatures.width)
        self.intent = _mlp(_WIDTH)
        self.left = nn.Linear(_WIDTH, _WIDTH)
        self.right = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, state: Tensor, goal: Tensor, heading: Tensor) -> Tensor:
        intent = self.intent(self.goal(heading))
        return (self.left(intent * self.state(state)) * self.right(intent * self.goal(goal))).sum(-1)


def _mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, _WIDTH))


def icvf_loss(values: Tensor, targets: Tensor, advantages: Tensor) -> Tensor:
    """Return the squared error, weighted by whether the step helped its heading, and not by the error's own sign."""
    return (torch.where(advantages >= 0, _EXPECTILE, 1 - _EXPECTILE) * (targets - values).square()).mean()


def _train(network: _ICVF, frames: Tensor, ends: Tensor, steps: int) -> None:
    """`ends` has, for each of the frames, the number of its video's last."""
    target = copy.deepcopy(network).requires_grad_(False)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)

    def goals_of(now: Tensor) -> Tensor:
        kind = torch.rand(_BATCH)
        later = now + (torch.rand(_BATCH) * (ends[now] - now)).ceil().long()
        other = torch.where(kind < _GOAL_IS_NOW + _GOAL_IS_LATER, later, torch.randint(len(frames), (_BATCH,)))
        return torch.where(kind < _GOAL_IS_NOW, now, other)

    def backed_up(now: Tensor, goal: Tensor, heading: Tensor) -> Tensor:
        following = frames[torch.minimum(now + 1, ends[now])]
        later = target(following, frames[goal], frames[heading]).clamp(-1 / (1 - _GAMMA), 0)
        return (now != goal) * (_GAMMA * later - 1)

    with progress("Learning from video", steps) as advance:
        for _ in range(steps):
            now = torch.randint(len(frames), (_BATCH,))
            heading = goals_of(now)
            goal = torch.where(torch.rand(_BATCH) < 0.5, heading, goals_of(now))
            advantages = backed_up(now, heading, heading) - target(frames[now], frames[heading], frames[heading])
            values = network(frames[now], frames[goal], frames[heading])
            optimizer.zero_grad()
            icvf_loss(values, backed_up(now, goal, heading), advantages).backward()
            optimizer.step()
            torch._foreach_lerp_(list(target.parameters()), [w.detach() for w in network.parameters()], _TARGET_RATE)
            advance()


def _read(videos: Data) -> tuple[list[np.ndarray], list[bool]]:
    reader = ClipReader(videos)
    if len(reader.recordings) > _MAX_VIDEOS:
        raise UserError(f"V-PTR takes up to {_MAX_VIDEOS} videos, not {len(reader.recordings)}. Give fewer.")
    clips = []
    succeeds = []
    for recording in reader.recordings:
        try:
            numbers = even_frames(recording.length, _FRAMES)
            clips.append(reader.read_cameras(recording, recording.cameras[:1], numbers, VideoValues.image_size).frames)
            succeeds.append(recording.success is not False)
        except Unusable as error:
            say(f"Warning: {error}")
    if not clips:
        raise UserError("None of the videos can be read. Give others.")
    return clips, succeeds
