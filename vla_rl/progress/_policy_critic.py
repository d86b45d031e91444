"""VLAC as one model: a policy's checkpoint, opened as the critic that it also is."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vla_rl._settings.models import PolicyCriticSettings
from vla_rl._support.errors import Unusable, UserError
from vla_rl.checkpoint import load_policy
from vla_rl.policies import Edited, Mini
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._pairwise.labels import shows_another_moment
from vla_rl.types import Clip


class PolicyCritic(BaseProgressModel):
    """Judges with a `mini` that was cloned with `policy.critic=true`.

    It loads a copy of its own, so training the policy does not move the policy's reward.
    """

    def __init__(
        self, source: str | os.PathLike = PolicyCriticSettings.source, device: str = PolicyCriticSettings.device
    ) -> None:
        if not source:
            raise UserError("Give model=policy:FOLDER, with the folder that `vla-rl sft policy.critic=true` wrote.")
        policy = load_policy(source, device)
        if isinstance(policy, Edited):
            policy = policy.base
        if not isinstance(policy, Mini) or policy.pair_head is None:
            raise UserError(f"{source} only acts. Clone a mini with policy.critic=true, or fit a progress model.")
        self._policy = policy
        self._head = policy.pair_head
        self.cameras = policy.cameras
        self.views = len(policy.cameras)
        self.image_size = policy.image_size
        self.instructions = policy.instructions
        self.trained_on = policy.trained_on

    def choose_cameras(self, offered: Sequence[str]) -> list[str]:
        """Return the policy's cameras, or else as many others, in order."""
        return list(self.cameras if set(self.cameras) <= set(offered) else offered[: self.views])

    @torch.no_grad()
    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: the share of the task by which each frame is ahead of the first."""
        vectors = self._vectors(clip, instruction)
        ahead = self._head.difference(vectors[0], vectors).cpu().double().numpy()
        return np.where(shows_another_moment(clip), ahead.clip(-1, 1), 0.0)

    @torch.no_grad()
    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return the probability that the last frame shows the task done."""
        return float(self._head.done(self._vectors(clip.take([-1]), instruction)).sigmoid())

    def _vectors(self, clip: Clip, instruction: str) -> Tensor:
        if len(clip.views) < self.views:
            raise Unusable(f"The policy judges from all its cameras ({', '.join(self.cameras)}), and it has fewer.")
        views = [clip.views[name] for name in self.choose_cameras(list(clip.views))]
        return self._policy.frame_vectors(dict(zip(self.cameras, views, strict=True)), [instruction] * len(clip))
