"""The pairwise progress model: scoring, saving and loading."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn import storage
from vla_rl._nn.devices import resolve_device
from vla_rl._nn.model_card import write_card
from vla_rl._nn.pair_head import PairHead
from vla_rl._nn.text import DEFAULT_ENCODER
from vla_rl._settings.models import PairwiseSettings
from vla_rl._support.errors import UserError
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._encoders import Encoder
from vla_rl.progress._fitted import FittedEpisodes
from vla_rl.progress._metrics import pair_score
from vla_rl.progress._pairwise import alignment
from vla_rl.progress._pairwise.labels import shows_another_moment
from vla_rl.progress._pairwise.network import GridReader
from vla_rl.progress._pairwise.vlm_reader import VLMReader
from vla_rl.types import Clip

FORMAT = 3  # 2 has no examples to align with, and 1 no record of its episodes either
FILE = "progress.safetensors"
_MADE_BY = "`vla-rl progress fit`"
_CARD_INSTRUCTIONS = 20
_ALIGNMENT = "alignment."


class PairwiseCritic(BaseProgressModel):
    """The progress model that `vla-rl progress fit` trains. Open one with `load`.

    Progress is each frame compared with the first. So errors do not add up, and a loop ends where it began.
    After a few real videos of one task, each frame is aligned with those instead.
    """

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
        device: str = PairwiseSettings.device,
        _text_vectors: Tensor | None = None,
    ) -> None:
        self.cameras = tuple(cameras)
        self.views = len(cameras)
        self.image_size = image_size
        self.trained_on: dict[str, Any] = {}  # the simulator's scene, if the data came from it
        self.instructions = tuple(instructions)
        self.fitted_episodes: FittedEpisodes | None = None
        self._alignment: alignment.Alignment | None = None
        self._device = device
        self._config: dict[str, Any] = {
            "cameras": list(cameras),
            "instructions": list(instructions),
            "image_size": image_size,
            "encoder": encoder,
            "vlm": vlm,
            "few_shot": few_shot,
        }
        self.reader: GridReader | VLMReader
        if vlm:
            self.reader = VLMReader(vlm, device)
        else:
            frozen = Encoder(str(encoder), image_size, device)
            self.reader = GridReader(frozen, len(cameras), instructions, DEFAULT_ENCODER, _text_vectors)
        self.head = PairHead(few_shot)
        self.network = nn.ModuleDict({"reader": self.reader, "head": self.head}).to(resolve_device(device)).eval()

    @classmethod
    def load(
        cls, source: str | os.PathLike, device: str = PairwiseSettings.device, align: bool = True
    ) -> "PairwiseCritic":
        """Return the model in the folder that `progress fit` wrote, in its checkpoint, or under a hub id.

        Without `align`, it uses its network alone, even if it has examples to align with.
        """
        path = storage.locate(str(source), FILE, _MADE_BY)
        header, tensors = storage.read(path, "progress", FORMAT, _MADE_BY)
        config = header["config"]
        fitted = [tensors.pop(f"fitted.{name}").numpy() for name in FittedEpisodes._fields if header["format"] > 1]
        aligned = [name for name in tensors if name.startswith(_ALIGNMENT)]
        examples = {name.removeprefix(_ALIGNMENT): tensors.pop(name) for name in aligned}
        with torch.random.fork_rng([]):
            model = cls(**config, device=device, _text_vectors=tensors.get("reader.text_vectors"))
        if _shapes(model.learned_tensors()) != _shapes(tensors):
            base = config["vlm"] or config["encoder"]
            raise UserError(f"{base} is not the model that {path} was fitted on. Restore it, or fit again.")
        model.network.load_state_dict(tensors, strict=False)
        model.trained_on = header["trained_on"]
        model.fitted_episodes = FittedEpisodes(*fitted) if fitted else None
        if examples and align:
            model.start_aligning(examples)
        return model

    def start_aligning(self, examples: dict[str, Tensor] | None = None) -> alignment.Alignment:
        """From now on, judge progress by alignment with examples from the first camera. Return their store."""
        self._alignment = alignment.Alignment(self._device, examples)
        self.image_size = alignment.IMAGE_SIZE
        self.max_frames = alignment.MOMENTS
        return self._alignment

    def save(self, folder: Path, partial: str | None = None) -> None:
        """Write what was learned and a model card into `folder`. The pretrained model is named, and not copied.

        `partial` says how far a stopped run had come, as in "20 of 600 steps".
        """
        header = {"format": 1, "progress": "pairwise", "config": self._config, "trained_on": self.trained_on}
        tensors = self.learned_tensors()
        if self.fitted_episodes:
            header["format"] = 2
            tensors |= {f"fitted.{name}": torch.tensor(part) for name, part in self.fitted_episodes._asdict().items()}
        if self._alignment:
            header["format"] = FORMAT
            tensors |= {_ALIGNMENT + name: tensor for name, tensor in self._alignment.tensors.items()}
        if partial:
            header["partial"] = partial
        storage.write(folder / FILE, header, tensors)
        base = self._config["vlm"] or self._config["encoder"]
        facts = {
            "Partly trained": partial,
            "Instructions": self._config["instructions"][:_CARD_INSTRUCTIONS],
            "Cameras": self.cameras,
            "Frames": f"{self.image_size} x {self.image_size} pixels",
            "Pretrained model": base,
            "Aligns with its examples through": self._alignment and alignment.ENCODER,
        }
        write_card(
            folder,
            "A pairwise progress model",
            "It judges from video how far a robot has come with the tasks that it was fitted on.",
            facts,
            "vla-rl progress score model=OWNER/NAME data=VIDEO",
            base_model=None if os.path.isabs(base) else base,
        )

    @torch.no_grad()
    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: the share of the task by which each frame is ahead of the first."""
        views = self.numbered_views(clip)
        if self._alignment and 0 in views:
            ahead = self._alignment.progress(views[0])
        else:
            vectors = self._vectors(clip, instruction)
            ahead = self.head.difference(vectors[0], vectors).cpu().double().numpy()
        return np.where(shows_another_moment(clip), ahead.clip(-1, 1), 0.0)

    @torch.no_grad()
    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return the probability that the last frame shows the task done."""
        last_frame = self._vectors(clip.take([-1]), instruction)
        return float(self.head.done(last_frame).sigmoid())

    def pair_scores(self, clip: Clip, pairs: np.ndarray, instruction: str) -> np.ndarray:
        """Return scores [n] on VLAC's scale, for frame numbers [n, 2] (before, after)."""
        before, after = self.progress(clip, instruction)[np.asarray(pairs).T]
        return pair_score(before, after)

    def numbered_views(self, clip: Clip) -> dict[int, np.ndarray]:
        """Return the clip's frames by the number of the fitted camera: matched by name, or else by order."""
        by_name = {self.cameras.index(name): frames for name, frames in clip.views.items() if name in self.cameras}
        return by_name or dict(zip(range(self.views), clip.views.values(), strict=False))

    def learned_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors of everything but a VLM's own weights."""
        trained = {name for name, parameter in self.network.named_parameters() if parameter.requires_grad}
        state = self.network.state_dict()
        return {name: tensor for name, tensor in state.items() if name in trained or not name.startswith("reader.vlm.")}

    def _vectors(self, clip: Clip, instruction: str) -> Tensor:
        """[T, WIDTH]."""
        views = self.numbered_views(clip)
        parts = []
        for first in range(0, len(clip), self.reader.frames_per_pass):
            part = slice(first, first + self.reader.frames_per_pass)
            prepared = {camera: self.reader.prepare(frames[part]) for camera, frames in views.items()}
            parts.append(self.reader([prepared], [instruction])[0])
        return torch.cat(parts)


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
