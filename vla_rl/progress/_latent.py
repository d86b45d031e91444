"""SRPO's measure: how near an episode's embedding lies to those of episodes that succeed."""

import hashlib

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from vla_rl._settings.fields import checked
from vla_rl._settings.models import LatentDistanceSettings
from vla_rl._support.errors import Unusable
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._encoders import Encoder
from vla_rl.progress._sampling import resampled_frames
from vla_rl.types import Clip

_DBSCAN_RADIUS = 0.5  # on standardised embeddings
_MAX_CACHED_EXAMPLES = 10_000


def success_centres(embeddings: np.ndarray) -> np.ndarray:
    """Return the centres [clusters, D] of DBSCAN's clusters of embeddings [n, D], or their mean if none forms."""
    std = embeddings.std(0)
    standardised = (embeddings - embeddings.mean(0)) / np.where(std > 0, std, 1)
    # Where two points make a cluster, DBSCAN's clusters are the components of the graph of neighbours.
    count, labels = connected_components(cdist(standardised, standardised) <= _DBSCAN_RADIUS)
    components = [embeddings[labels == label] for label in range(count)]
    clusters = [component for component in components if len(component) > 1]
    return np.array([cluster.mean(0) for cluster in clusters or [embeddings]])


class LatentDistance(BaseProgressModel):
    """Judges progress by the distance to successful episodes, in the embedding of a frozen image or video encoder."""

    max_frames = 16
    example_frames = 16

    @checked(LatentDistanceSettings)
    def __init__(
        self,
        encoder: str = LatentDistanceSettings.encoder,
        image_size: int | None = LatentDistanceSettings.image_size,
        shots: int = LatentDistanceSettings.shots,
        device: str = LatentDistanceSettings.device,
    ) -> None:
        self._encoder = Encoder(encoder, image_size, device)
        self.image_size = self._encoder.size
        self.shots = shots
        self._example_cache: dict[bytes, np.ndarray] = {}

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return, for each frame, the share of the first frame's distance that the episode so far has closed."""
        if not clip.examples:
            raise Unusable("There is no other successful episode of this task to compare with. Give examples=PATH.")
        examples = np.array([self._embed_example(example.clip.frames) for example in clip.examples])
        distances = cdist(self._embed_prefixes(clip.frames), success_centres(examples)).min(1)
        closed = 1 - (distances + 1e-9) / (distances[0] + 1e-9)
        return closed.round(5).clip(-1, 1) + 0.0  # adding 0 turns -0 into 0

    def embed(self, clip: Clip) -> np.ndarray:
        """Return one vector for the whole clip."""
        frames = resampled_frames(len(clip), self._encoder.clip_frames or self.max_frames)
        return self._encoder.embed(clip.frames[frames])

    def _embed_prefixes(self, frames: np.ndarray) -> np.ndarray:
        """[T, D]: row t embeds the frames up to t."""
        if self._encoder.clip_frames:
            return np.array([self._encoder.embed(frames[: end + 1]) for end in range(len(frames))])
        each_frame = self._encoder.feature_maps(frames).mean((2, 3)).cpu().double().numpy()
        return each_frame.cumsum(0) / np.arange(1, len(frames) + 1)[:, None]

    def _embed_example(self, frames: np.ndarray) -> np.ndarray:
        key = hashlib.sha256(frames.tobytes()).digest()
        if key not in self._example_cache:
            if len(self._example_cache) >= _MAX_CACHED_EXAMPLES:
                self._example_cache.clear()
            self._example_cache[key] = self._encoder.embed(frames)
        return self._example_cache[key]
