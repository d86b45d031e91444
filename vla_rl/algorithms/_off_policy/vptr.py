"""V-PTR (arXiv 2309.13041): the critics also read features that were learned from video without actions."""

from dataclasses import dataclass, replace

import torch

from vla_rl._settings.algorithms import VPTRSettings
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl.algorithms._off_policy.algorithm import OffPolicy
from vla_rl.algorithms._off_policy.learner import Learner
from vla_rl.algorithms._off_policy.replay import Rows
from vla_rl.algorithms._off_policy.td3 import TD3
from vla_rl.protocols import Actor
from vla_rl.types import Needs, RunInfo, ScoredEpisode


@dataclass(kw_only=True)
class VPTR(VPTRSettings, OffPolicy):
    """`OffPolicy`, with `VideoValues`' features of the main camera as the critics' hints. The editor needs none."""

    needs = Needs(log_probs=False, images=True)

    def setup(self, policy: Actor, run: RunInfo) -> None:
        """Learn the features from `videos`, which gives the same ones again when a run resumes."""
        if self.replay or ranks.size() > 1 or not policy.cameras:
            raise UserError("algorithm=v_ptr needs a camera, one rank and no algorithm.replay. Use off_policy.")
        from vla_rl.progress import VideoValues  # the other algorithms run without its libraries

        self._values = VideoValues(videos=self.videos, steps=self.video_steps, device="cpu")
        super().setup(policy, run)

    def _new_learner(self) -> Learner:
        return TD3(self.actor, self, hints=self._values.width)

    def _rows_of(self, scored: ScoredEpisode) -> Rows:
        frames = scored.episode.images[self.actor.cameras[0]][:-1]
        return replace(super()._rows_of(scored), hints=torch.from_numpy(self._values.features(frames)))
