"""The pairwise critic that `vla-rl progress fit` trains."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn import storage
from vla_rl._nn.text import DEFAULT_ENCODER
from vla_rl._support.errors import UserError
from vla_rl.progress._base import Model
from vla_rl.progress._encoders import Encoder
from vla_rl.progress._labels import changed
from vla_rl.progress._metrics import pair_score
from vla_rl.progress._pairwise_net import GridReader, PairHead
from vla_rl.progress._pairwise_vlm import VlmReader
from vla_rl.types import Clip

FORMAT = 1
FILE = "progress.safetensors"
_MAKERS = "`vla-rl progress fit`"
_STILL = 0.001  # a frame that differs from another in fewer of its pixels shows the same moment


class PairwiseCritic(Model):
    """Progress is each frame compared with the first. So errors do not add up, and a loop ends where it began."""

    max_frames = 100

    def __init__(
        self,
        cameras: Sequence[str],
        instructions: Sequence[str],
        *,
        image_size: int,
        encoder: str | None,
        vlm: str | None,
        few_shot: bool = False,
        device: str = "auto",
        _text_vectors: Tensor | None = None,
    ) -> None:
        self.cameras, self.views, self.image_size = tuple(cameras), len(cameras), image_size
        self.trained_on: dict[str, Any] = {}  # the simulator's tasks, if the data came from it
        self._config: dict[str, Any] = {
            "cameras": list(cameras),
            "instructions": list(instructions),
            "image_size": image_size,
        }
        self._config |= {"encoder": encoder, "vlm": vlm, "few_shot": few_shot}
        target = storage.resolve_device(device)
        self._reader: GridReader | VlmReader = (
            VlmReader(vlm, target)
            if vlm
            else GridReader(
                Encoder(str(encoder), image_size, target), len(cameras), instructions, DEFAULT_ENCODER, _text_vectors
            )
        )
        self._head = PairHead(few_shot)
        self._network = nn.ModuleDict({"reader": self._reader, "head": self._head}).to(target).eval()

    @classmethod
    def load(cls, source: str | os.PathLike, device: str = "auto") -> "PairwiseCritic":
        """From the folder that `progress fit` wrote, its checkpoint, or a hub id."""
        path = storage.locate(str(source), FILE, _MAKERS)
        header, tensors = storage.read(path, "progress", FORMAT, _MAKERS)
        with torch.random.fork_rng([]):
            critic = cls(**header["config"], device=device, _text_vectors=tensors.get("reader.text_vectors"))
        if {name: own.shape for name, own in critic._learned().items()} != {n: t.shape for n, t in tensors.items()}:
            base = header["config"]["vlm"] or header["config"]["encoder"]
            raise UserError(f"{base} is not the model that {path} was fitted on. Restore it, or fit again.")
        critic._network.load_state_dict(tensors, strict=False)
        critic.trained_on = header["trained_on"]
        return critic

    @torch.no_grad()
    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        vectors = self._vectors(clip, instruction)
        gains = self._head.gain(vectors[0], vectors).double().cpu().numpy()
        moved = np.max([changed(frames, frames[0]) for frames in clip.views.values()], 0) >= _STILL
        return gains.clip(-1, 1) * moved + 0.0

    @torch.no_grad()
    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        return float(self._head.done(self._vectors(clip.take([-1]), instruction)).sigmoid())

    def pair_scores(self, clip: Clip, pairs: np.ndarray, instruction: str) -> np.ndarray:
        """[n], for [n, 2] frame numbers."""
        before, after = self.progress(clip, instruction)[np.asarray(pairs).T]
        return pair_score(before, after)

    def _save(self, folder: Path) -> None:
        header = {"format": FORMAT, "progress": "pairwise", "config": self._config, "trained_on": self.trained_on}
        storage.write(folder / FILE, header, self._learned())

    def _learned(self) -> dict[str, Tensor]:
        """A pretrained model's own weights stay where they came from."""
        trained = {name for name, parameter in self._network.named_parameters() if parameter.requires_grad}
        state = self._network.state_dict()
        return {name: tensor for name, tensor in state.items() if name in trained or not name.startswith("reader.vlm.")}

    def _numbered(self, clip: Clip) -> dict[int, np.ndarray]:
        """Cameras are matched by name, or else by order."""
        named = {self.cameras.index(name): frames for name, frames in clip.views.items() if name in self.cameras}
        return named or dict(zip(range(self.views), clip.views.values(), strict=False))

    def _vectors(self, clip: Clip, instruction: str) -> Tensor:
        """[T, WIDTH]."""
        views, size = self._numbered(clip), self._reader.frames_a_pass
        parts = (
            {camera: self._reader.prepare(frames[first : first + size]) for camera, frames in views.items()}
            for first in range(0, len(clip), size)
        )
        return torch.cat([self._reader([part], [instruction])[0] for part in parts])
