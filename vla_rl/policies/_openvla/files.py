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
from vla_rl.policies._source import Shapes, Source, check_tensors

ADAPTER = "lora_adapter/"
_AGAIN = "Download the checkpoint again."


def side_file(source: Source, part: str) -> str | None:
    """OFT saves each added module as PART--STEP_checkpoint.pt."""
    names = [name for name in source.files if name.startswith(f"{part}--") and name.endswith(".pt")]
    if len(names) > 1:
        raise UserError(f"{source.name} has both {names[0]} and {names[1]}. Keep the one that its weights belong to.")
    return names[0] if names else None


def read_side_file(source: Source, name: str, wanted: Shapes) -> dict[str, Tensor]:
    tensors = {key.removeprefix("module."): tensor for key, tensor in _unpickle(source.path(name)).items()}
    check_tensors({key: tuple(tensor.shape) for key, tensor in tensors.items()}, wanted, f"{source.name}/{name}")
    return tensors


def write_side_file(source: Source, name: str, folder: Path, changed: Mapping[str, Tensor]) -> None:
    """With the source's keys and precision."""
    stored = _unpickle(source.path(name))
    tensors = {key: changed.get(key.removeprefix("module."), old).to(old).clone() for key, old in stored.items()}
    torch.save(tensors, folder / name)


class Adapter:
    """peft's LoRA files, folded into the weights as those are read."""

    def __init__(self, source: Source, shapes: Mapping[str, tuple[int, ...]]) -> None:
        config, path = source.json(f"{ADAPTER}adapter_config.json"), source.path(f"{ADAPTER}adapter_model.safetensors")
        rank, alpha = config.get("r"), config.get("lora_alpha")
        fancy = any(config.get(key) for key in ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern"))
        if fancy or not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
            raise UserError(f"{path.parent} is no plain LoRA with one r and lora_alpha. Merge it with peft first.")
        try:
            stored = load_file(path)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged or incomplete ({error}). {_AGAIN}") from None
        self._factor = alpha / rank
        self._tensors = {
            key.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor for key, tensor in stored.items()
        }
        layers = {key.partition(".lora_")[0] for key in self._tensors if ".lora_" in key}
        wanted = {key: shapes[key] for key in self._tensors if key in shapes}  # peft saves lm_head whole, as well
        self.touched = set(wanted)
        for layer in layers:
            if len(shape := shapes.get(f"{layer}.weight", ())) > 1:
                wanted[f"{layer}.lora_A.weight"] = (rank, *shape[1:])
                wanted[f"{layer}.lora_B.weight"] = (shape[0], rank, *(1 for _ in shape[2:]))
                self.touched.add(f"{layer}.weight")
        check_tensors({key: tuple(tensor.shape) for key, tensor in self._tensors.items()}, wanted, str(path))

    def fold(self, name: str, tensor: Tensor) -> Tensor:
        tensor = self._tensors.get(name, tensor).to(tensor.device)
        keys = [name.removesuffix("weight") + f"lora_{side}.weight" for side in "BA"]
        if keys[0] not in self._tensors:
            return tensor
        up, down = (self._tensors[key].to(tensor.device).flatten(1).float() for key in keys)
        return tensor.float() + self._factor * (up @ down).view_as(tensor)


def read_tokenizer(source: Source, vocabulary: int) -> Any:
    from tokenizers import Tokenizer

    path = source.path("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{path} is damaged ({error}). {_AGAIN}") from None
    if tokenizer.get_vocab_size() > vocabulary:
        raise UserError(f"{path} has more tokens than the model's {vocabulary}. {_AGAIN}")
    tokenizer.no_padding()  # a trainer may have saved its own
    tokenizer.no_truncation()
    return tokenizer


def read_pixel_statistics(source: Source) -> np.ndarray:
    """[tower, mean or deviation, 3]. Saved tvf_ values win, as upstream: they are those that training used."""
    config = source.json("preprocessor_config.json")
    try:
        saved = [(tower["mean"], tower["std"]) for tower in config.get("tvf_normalize_params", ())]
        return np.array(saved or list(zip(config["means"], config["stds"], strict=True)), np.float32).reshape(2, 2, 3)
    except (KeyError, TypeError, ValueError):
        raise UserError(f"The preprocessor_config.json of {source.name} lacks two towers' means. {_AGAIN}") from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        stored = torch.load(path, "cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise anything
        stored = None
    if not isinstance(stored, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in stored.items()):
        raise UserError(f"{path} is damaged, or holds more than tensors. {_AGAIN}")
    return stored
