"""What lies beside the weights: OFT's side files, a LoRA adapter, the tokenizer and the pixels' statistics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vla_rl._support.errors import UserError
from vla_rl.policies._source import DOWNLOAD_AGAIN, Shapes, Source, check_tensors

ADAPTER = "lora_adapter/"
_LORA_VARIATIONS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern")


def side_file(source: Source, part: str) -> str | None:
    """Return the name of the file in which OFT saved one of its added modules: PART--STEP_checkpoint.pt."""
    names = [name for name in source.files if name.startswith(f"{part}--") and name.endswith(".pt")]
    if len(names) > 1:
        raise UserError(f"{source.name} has both {names[0]} and {names[1]}. Keep the one that its weights belong to.")
    return names[0] if names else None


def read_side_file(source: Source, name: str, wanted: Shapes) -> dict[str, Tensor]:
    """Return a side file's tensors, which must be those of `wanted`."""
    stored = _load_tensors_only(source.path(name))
    tensors = {key.removeprefix("module."): tensor for key, tensor in stored.items()}
    check_tensors(_shapes(tensors), wanted, f"{source.name}/{name}")
    return tensors


def write_side_file(source: Source, name: str, folder: Path, changed: Mapping[str, Tensor]) -> None:
    """Write a side file with the `changed` tensors, under the source's keys and in its precision."""
    stored = _load_tensors_only(source.path(name))
    tensors = {key: changed.get(key.removeprefix("module."), old).to(old).clone() for key, old in stored.items()}
    torch.save(tensors, folder / name)


class Adapter:
    """peft's LoRA files, folded into the weights as those are read. `shapes` are the model's stored tensors'."""

    def __init__(self, source: Source, shapes: Mapping[str, tuple[int, ...]]) -> None:
        config = source.json(f"{ADAPTER}adapter_config.json")
        path = source.path(f"{ADAPTER}adapter_model.safetensors")
        rank = config.get("r")
        alpha = config.get("lora_alpha")
        is_variation = any(config.get(key) for key in _LORA_VARIATIONS)
        if is_variation or not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
            raise UserError(f"{path.parent} is no plain LoRA with one r and lora_alpha. Merge it with peft first.")
        try:
            stored = load_file(path)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged or incomplete ({error}). {DOWNLOAD_AGAIN}") from None
        self._factor = alpha / rank
        self._tensors = {
            key.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor for key, tensor in stored.items()
        }

        wanted = {key: shapes[key] for key in self._tensors if key in shapes}  # peft saves lm_head whole, as well
        self.touched = set(wanted)  # the model's tensors that `fold` changes
        for layer in {key.partition(".lora_")[0] for key in self._tensors if ".lora_" in key}:
            shape = shapes.get(f"{layer}.weight", ())
            if len(shape) > 1:  # a linear layer's [outputs, inputs], or a convolution's with its kernel after them
                outputs, inputs, *kernel = shape
                wanted[f"{layer}.lora_A.weight"] = (rank, inputs, *kernel)
                wanted[f"{layer}.lora_B.weight"] = (outputs, rank, *(1 for _ in kernel))
                self.touched.add(f"{layer}.weight")
        check_tensors(_shapes(self._tensors), wanted, str(path))

    def fold(self, name: str, tensor: Tensor) -> Tensor:
        """Return one of the model's tensors with the adapter applied."""
        tensor = self._tensors.get(name, tensor)
        layer = name.removesuffix(".weight")
        if f"{layer}.lora_B.weight" not in self._tensors:
            return tensor
        down = self._tensors[f"{layer}.lora_A.weight"].flatten(1).float()
        up = self._tensors[f"{layer}.lora_B.weight"].flatten(1).float()
        return tensor.float() + self._factor * (up @ down).view_as(tensor)


def read_tokenizer(source: Source, vocabulary: int) -> Any:
    """Return the checkpoint's tokenizer, which must have at most `vocabulary` tokens."""
    from tokenizers import Tokenizer

    path = source.path("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{path} is damaged ({error}). {DOWNLOAD_AGAIN}") from None
    if tokenizer.get_vocab_size() > vocabulary:
        raise UserError(f"{path} has more tokens than the model's {vocabulary}. {DOWNLOAD_AGAIN}")
    tokenizer.no_padding()  # a trainer may have saved its own
    tokenizer.no_truncation()
    return tokenizer


def read_pixel_statistics(source: Source) -> np.ndarray:
    """Return [tower, mean or deviation, 3]. Saved tvf_ values win, as upstream: they are those that training used."""
    config = source.json("preprocessor_config.json")
    try:
        towers = [(tower["mean"], tower["std"]) for tower in config.get("tvf_normalize_params", ())]
        if not towers:
            towers = list(zip(config["means"], config["stds"], strict=True))
        return np.array(towers, np.float32).reshape(2, 2, 3)
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"The preprocessor_config.json of {source.name} lacks two towers' means. {DOWNLOAD_AGAIN}"
        ) from None


def _load_tensors_only(path: Path) -> dict[str, Tensor]:
    try:
        stored = torch.load(path, "cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise anything
        stored = None
    if not isinstance(stored, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in stored.items()):
        raise UserError(f"{path} is damaged, or holds more than tensors. {DOWNLOAD_AGAIN}")
    return stored


def _shapes(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
