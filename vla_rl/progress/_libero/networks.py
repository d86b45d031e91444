"""The two networks of `model=libero`, and their file."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from vla_rl._nn import storage
from vla_rl._support.errors import UserError
from vla_rl.progress._libero.detector import Detector
from vla_rl.progress._libero.landmarks import CLASSES
from vla_rl.progress._libero.reader import Reader

FORMAT = 2
FILE = "libero.safetensors"
_KIND = "libero_progress"
_MADE_BY = "`scripts/reproduce libero-progress`"


class Networks(NamedTuple):
    """The detector, the reader, and the instructions of the tasks that they were fitted on."""

    detector: Detector
    reader: Reader
    instructions: tuple[str, ...] = ()

    @classmethod
    def new(cls, seed: int) -> "Networks":
        """Return untrained networks."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)  # the CPU's alone, which is all that the fork restores
            detector = Detector().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            return cls(detector, Reader())

    @classmethod
    def load(cls, source: str | Path) -> "Networks":
        """Return those that `save` wrote into a folder, on the CPU."""
        header, tensors = storage.read(storage.locate(str(source), FILE, _MADE_BY), _KIND, FORMAT, _MADE_BY)
        if header["format"] < FORMAT:
            raise UserError(
                f"{source} holds an earlier design of model=libero. Leave out model.folder, or fit it again."
            )
        networks = cls.new(0)._replace(instructions=tuple(header["instructions"]))
        networks._together().eval().load_state_dict(tensors)
        return networks

    def save(self, folder: Path) -> None:
        """Write them, with their large weights in half precision."""
        state = self._together().state_dict()
        tensors = {name: tensor.half() if tensor.numel() > 1000 else tensor for name, tensor in state.items()}
        storage.write(folder / FILE, {"format": FORMAT, _KIND: CLASSES, "instructions": self.instructions}, tensors)

    def _together(self) -> nn.Module:
        return nn.ModuleDict({"detector": self.detector, "reader": self.reader})
