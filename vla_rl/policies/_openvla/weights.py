"""Between the tensors of a released checkpoint and those of the policy."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from vla_rl._support.files import write_json
from vla_rl.policies._openvla import files
from vla_rl.policies._openvla.network import LM_HEAD, Backbone
from vla_rl.policies._openvla.recipe import NOTE, Recipe
from vla_rl.policies._source import Shapes, Source

_TOKEN_HEAD = "action_head.weight"  # the action tokens' rows of `LM_HEAD`


class Weights:
    """Reads and writes a checkpoint's tensors. `side_shapes` has those of each module that is in a file of its own."""

    def __init__(self, source: Source, recipe: Recipe, backbone: Backbone, side_shapes: Mapping[str, Shapes]) -> None:
        self._source = source
        self._recipe = recipe
        self._side_shapes = side_shapes
        self._stored_shapes = backbone.stored_shapes
        self._used = set(backbone.state_dict())
        self._action_ids = backbone.action_ids
        self._has_token_head = recipe.variant != "oft"

    def read(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the policy's tensors under its own names. They are copies, which no longer depend on the files."""
        tensors = {name: tensor.to(device, dtype) for name, tensor in self.side_tensors().items()}
        for name, tensor in self._main_tensors(self._adapter()):
            if name in self._used:
                tensors[f"backbone.{name}"] = tensor.to(device, dtype, copy=True)
            elif name == LM_HEAD and self._has_token_head:
                tensors[_TOKEN_HEAD] = tensor[self._action_ids].to(device, dtype, copy=True)
        return tensors

    def side_tensors(self) -> dict[str, Tensor]:
        """Return the tensors of OFT's side files, once their names and shapes are checked."""
        tensors = {}
        for part, file in self._recipe.side_files.items():
            for name, tensor in files.read_side_file(self._source, file, self._side_shapes[part]).items():
                tensors[f"{part}.{name}"] = tensor
        return tensors

    def export(self, folder: Path, changed: Mapping[str, Tensor]) -> None:
        """Copy the checkpoint into `folder`, with the policy's `changed` tensors, and its own adapter folded in."""
        adapter = self._adapter()
        replaced = _under(changed, "backbone.")
        for name, tensor in self._main_tensors(adapter):
            if name == LM_HEAD and self._has_token_head:
                replaced[name] = tensor.clone()
                replaced[name][self._action_ids] = changed[_TOKEN_HEAD].to(tensor)
            elif adapter and name in adapter.touched:
                replaced.setdefault(name, tensor)
        side_files = self._recipe.side_files
        self._source.copy_to(folder, replaced, leave_out=(files.ADAPTER, *side_files.values()))
        for part, file in side_files.items():
            files.write_side_file(self._source, file, folder, _under(changed, f"{part}."))

        config = self._source.json("config.json")
        if config.get(NOTE, {}) != self._recipe.overrides:
            write_json(folder / "config.json", config | {NOTE: self._recipe.overrides})

    def _adapter(self) -> files.Adapter | None:
        return files.Adapter(self._source, self._stored_shapes) if self._recipe.adapter else None

    def _main_tensors(self, adapter: files.Adapter | None) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._source.tensors():
            yield name, adapter.fold(name, tensor) if adapter else tensor


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
