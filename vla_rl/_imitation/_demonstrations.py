"""Demonstrations beside RL: a loss that keeps the policy near what an expert or an operator did."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.imitation import imitator
from vla_rl._imitation._loss import ImitationLoss
from vla_rl._settings.data import Data, data_in_words
from vla_rl._support.errors import UserError
from vla_rl.data import Frames, decoded, find_layout, read_episodes
from vla_rl.protocols import Policy

_BATCH_SIZE = 64

Losses = Callable[[np.random.Generator], Iterator[Tensor]]
"""Draws a batch of demonstrated frames, and yields the parts of the loss on it."""
Microbatch = int | Callable[[], int | None] | None
"""The most frames in one pass, or a function that returns the present limit. None is a whole batch."""


@contextmanager
def demonstrations(source: Data, policy: Policy, microbatch: Microbatch, scratch: Path) -> Iterator[Losses]:
    """Decode the episodes of `source` that did not fail into the folder `scratch`, and yield the loss on them."""
    student = imitator(policy)
    episodes = [episode for episode in read_episodes(source) if episode.success is not False]
    if not episodes:
        raise UserError(f"{data_in_words(source)} holds only failures. Give demonstrations that succeed.")
    traits = actor_traits(policy)
    framing = traits.framing.to_json() if traits.framing else None
    layout = find_layout(episodes, policy.cameras, traits.image_size, framing=framing)
    policy.action_spec.check(layout.action_spec, theirs="data's", remedy="Give data of the same robot.")
    with decoded(episodes, layout, {}, scratch) as frames:
        ImitationLoss(student, frames, during_rl=True).try_once()
        yield imitation_losses(policy, frames, microbatch)


def imitation_losses(policy: Policy, frames: Frames, microbatch: Microbatch) -> Losses:
    """Return the loss of `policy` on random batches of `frames`."""
    loss = ImitationLoss(imitator(policy), frames, during_rl=True)

    def losses(rng: np.random.Generator) -> Iterator[Tensor]:
        rows = frames.draws.rows(rng, _BATCH_SIZE)
        return loss.parts(rows, microbatch() if callable(microbatch) else microbatch)

    return losses
