"""SRPO's measure: how near an episode's embedding lies to those of episodes that succeed."""

import hashlib

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from vla_rl._nn.storage import resolve_device
from vla_rl._support.errors import Unusable, check_count
from vla_rl.progress._base import Model
from vla_rl.progress._encoders import Encoder
from vla_rl.progress._sampling import spread
from vla_rl.types import Clip

_RADIUS = 0.5  # DBSCAN's, on standardised embeddings
_REMEMBERED = 10_000


def success_centres(embeddings: np.ndarray) -> np.ndarray:
    """[n, D] to [clusters, D], or their mean if none forms. DBSCAN from two points up is a graph's components."""
    standard = (embeddings - embeddings.mean(0)) / np.where(embeddings.std(0) > 0, embeddings.std(0), 1)
    count, labels = connected_components(cdist(standard, standard) <= _RADIUS)
    clusters = [embeddings[labels == label] for label in range(count) if np.sum(labels == label) > 1]
    return np.array([cluster.mean(0) for cluster in clusters or [embeddings]])


class LatentDistance(Model):
    """Progress is the share of the first frame's distance that the episode so far has closed."""

    max_frames = example_frames = 16

    def __init__(
        self,
        encoder: str = "facebook/dinov2-small",
        image_size: int | None = None,
        shots: int = 4,
        device: str = "auto",
    ) -> None:
        check_count("model.shots", shots, 1, 256)
        if image_size is not None:
            check_count("model.image_size", image_size, 32, 1024)
        self._encoder = Encoder(encoder, image_size, resolve_device(device))
        self.image_size, self.shots = self._encoder.size, shots
        self._examples: dict[bytes, np.ndarray] = {}

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        if not clip.examples:
            raise Unusable("There is no other successful episode of this task to compare with. Give examples=PATH.")
        centres = success_centres(np.array([self._example(example.clip.frames) for example in clip.examples]))
        if self._encoder.clip_frames:
            prefixes = np.array([self._encoder.embed(clip.frames[: end + 1]) for end in range(len(clip))])
        else:
            each = self._encoder.grids(clip.frames).mean((2, 3)).double().cpu().numpy()
            prefixes = each.cumsum(0) / np.arange(1, len(clip) + 1)[:, None]
        distances = cdist(prefixes, centres).min(1)
        return (1 - (distances + 1e-9) / (distances[0] + 1e-9)).round(5).clip(-1, 1) + 0.0

    def embed(self, clip: Clip) -> np.ndarray:
        """One vector for the whole clip."""
        frames = self._encoder.clip_frames or self.max_frames
        return self._encoder.embed(clip.frames[spread(len(clip), frames)])

    def _example(self, frames: np.ndarray) -> np.ndarray:
        key = hashlib.sha256(frames.tobytes()).digest()
        if key not in self._examples:
            if len(self._examples) >= _REMEMBERED:
                self._examples.clear()
            self._examples[key] = self._encoder.embed(frames)
        return self._examples[key]
