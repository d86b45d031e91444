"""A steered policy's frames, at the size that a critic's own policy reads."""

from dataclasses import replace

import numpy as np
from PIL import Image

from vla_rl._adapters.actor import actor_traits
from vla_rl._support.framing import Framing
from vla_rl._support.pixels import all_framed
from vla_rl.protocols import Actor
from vla_rl.types import Observation


def resized_for(policy: Actor, obs: Observation) -> Observation:
    """Return `obs` as `policy` reads it. Its frames are cropped and turned already, so only their size may differ."""
    traits = actor_traits(policy)
    size = traits.image_size

    def resized(frames: np.ndarray) -> np.ndarray:
        if not size or frames.shape[1:3] == (size, size):
            return frames
        if traits.framing:
            return all_framed(frames, Framing(size, filter=traits.framing.filter), camera="")
        return np.array([Image.fromarray(frame).resize((size, size), Image.Resampling.BOX) for frame in frames])

    return replace(obs, images={camera: resized(obs.images[camera]) for camera in policy.cameras})
