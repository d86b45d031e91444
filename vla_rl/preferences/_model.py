"""A reward that was learned from preferences, as a progress model."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn import storage
from vla_rl._settings.models import PreferenceModelSettings
from vla_rl._support.errors import UserError
from vla_rl.preferences._methods import METHODS
from vla_rl.progress import BaseProgressModel, FrameFeatures
from vla_rl.types import Clip

FORMAT = 2  # 1 read the coarser feature maps
FILE = "preferences.safetensors"
_MADE_BY = "`vla-rl preferences fit`"
_MAX_ACTION_SIZE = 1024


class PreferenceModel(BaseProgressModel):
    """What `vla-rl preferences fit` trains. Open one with `load`. It reads the main camera, and not the instruction."""

    image_size = FrameFeatures.image_size

    def __init__(self, method: str, action_size: int, device: str = "cpu", _format: int = FORMAT) -> None:
        self._header = {"format": _format, "preferences": method, "action_size": action_size}
        self.features = FrameFeatures(device, fine=_format > 1)
        self.method = METHODS[method](action_size).eval()
        self.span = 1.0  # of the values of the frames that it was fitted on
        self._network = nn.ModuleDict({"features": self.features, "method": self.method})

    @classmethod
    def load(cls, source: str | os.PathLike, device: str = PreferenceModelSettings.device) -> "PreferenceModel":
        """Return the model in the folder that `preferences fit` wrote, or under a hub id."""
        if not source:
            raise UserError(f"Give model=preferences:FOLDER, with the folder that {_MADE_BY} wrote.")
        path = storage.locate(str(source), FILE, _MADE_BY)
        header, tensors = storage.read(path, "preferences", FORMAT, _MADE_BY)
        if header["preferences"] not in list(METHODS) or header.get("action_size") not in range(_MAX_ACTION_SIZE):
            raise UserError(f"The header of {path} does not describe a preference model. Use another.")
        with torch.random.fork_rng([]):
            model = cls(header["preferences"], header["action_size"], device, header["format"])
        model._network.load_state_dict(tensors)
        model.span = float(header["span"])
        return model

    def save(self, folder: Path) -> None:
        """Write it into `folder`."""
        storage.write(folder / FILE, self._header | {"span": self.span}, self._network.state_dict())

    def clip_features(self, frames: np.ndarray) -> Tensor:
        """Return [C, L, F], for uint8 clips [C, L, h, w, 3]."""
        return self.features(frames.reshape(-1, *frames.shape[2:])).unflatten(0, frames.shape[:2])

    @torch.no_grad()
    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: how much more each frame is worth than the first. Preferences give no scale, so 1 is a guess."""
        values = self.method.values(self.features(clip.frames)).mean(0)
        return ((values - values[0]) / self.span).clamp(-1, 1).double().numpy()
