"""A pi0 or pi0.5 checkpoint as openpi's PyTorch code saves it, and as RLinf publishes it.

openpi keeps a model's conventions in its own source, under the name of a training config. Those here are the ones of
`pi0_libero` and `pi05_libero`, which RLinf shares. lerobot's pi models have the same tensors, and hold the weights.
"""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl._support.errors import UserError, require
from vla_rl._support.files import read_json
from vla_rl.policies._lerobot import models
from vla_rl.policies._lerobot.layout import Layout, Processors, Prompt
from vla_rl.policies._lerobot.libero import ACTION, STATE, STATE_SIZE, typical_value
from vla_rl.policies._lerobot.resize import resize_bilinear
from vla_rl.policies._lerobot.tokenizer import check_vocabulary, load_tokenizer
from vla_rl.policies._source import Source
from vla_rl.types import LIBERO_ACTIONS

_CHUNK = {"pi0": 50, "pi05": 10}
_MAX_TOKENS = {"pi0": 48, "pi05": 200}
_REPLAN_STEPS = 5  # of openpi's LIBERO client
_FRAME_SIDE = 256  # what that client draws, and then shrinks to the model's side
_MODEL_SIDE = 224
_PADDED_SIZE = 32
_EPSILON = 1e-6
_STATE_BINS = 256
_POSE = slice(6)  # of a state or an action: all but the gripper

_STATISTICS_FILE = "norm_stats.json"
_USUAL_STATISTICS = f"assets/physical-intelligence/libero/{_STATISTICS_FILE}"
_STATISTICS_REMEDY = "Give the norm_stats.json that it was trained with as policy.norm_stats=."
_TOKENIZER = "google/paligemma-3b-pt-224"
_TOKENIZER_REMEDY = "Give openpi's paligemma_tokenizer.model, or a tokenizer's folder or hub id, as policy.tokenizer=."


class OpenpiLayout(Layout):
    """model.safetensors, a norm_stats.json in some folder, and perhaps the converter's small config.json."""

    ignored_tensors = ("value_head.", "noise_head.")  # what RLinf's training adds

    def __init__(
        self, source: Source, model: str, chunk_size: int | None, norm_stats: str | None, state_in_prompt: bool
    ) -> None:
        if state_in_prompt and model != "pi05":
            raise UserError("pi0 reads the state as numbers, not as text. Leave out policy.state_in_prompt.")
        self._source = source
        self._norm_stats = norm_stats
        self._state_in_prompt = state_in_prompt

        saved = source.config()
        padded_size = saved.get("action_dim", _PADDED_SIZE)
        image = {"type": "VISUAL", "shape": [3, _FRAME_SIDE, _FRAME_SIDE]}
        fields = {
            "type": model,
            "input_features": {"observation.images.base_0_rgb": image, "observation.images.left_wrist_0_rgb": image},
            "output_features": {ACTION: {"type": "ACTION", "shape": [LIBERO_ACTIONS.size]}},
            "paligemma_variant": saved.get("paligemma_variant", "gemma_2b"),
            "action_expert_variant": saved.get("action_expert_variant", "gemma_300m"),
            "chunk_size": chunk_size or saved.get("action_horizon", _CHUNK[model]),
            "n_action_steps": 1,
            "max_state_dim": padded_size,
            "max_action_dim": padded_size,
        }
        self.config = models.decode_config(source, fields)
        self.config.n_action_steps = min(_REPLAN_STEPS, self.config.chunk_size)
        self.config.dtype = torch.bfloat16  # openpi and RLinf both act in it, whatever the file holds

    def read_processors(self) -> Processors:
        """Return openpi's LIBERO transforms, with the checkpoint's statistics."""
        return OpenpiProcessors(self._statistics_path(), self.config.type, self._state_in_prompt)

    def settings(self) -> dict[str, Any]:
        """Return what the files do not say, or may not."""
        return {
            "chunk_size": self.config.chunk_size,
            "norm_stats": self._norm_stats,
            "state_in_prompt": self._state_in_prompt,
        }

    def export(self, folder: Path, replaced: Mapping[str, Tensor], horizon: int, flow_steps: int) -> None:
        """Fill `folder` with a checkpoint for openpi or RLinf, whose own configs hold the horizon and steps."""
        self._source.copy_to(folder, replaced, leave_out=("optimizer.pt",))
        if self._norm_stats and not (folder / _USUAL_STATISTICS).exists():
            (folder / _USUAL_STATISTICS).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._statistics_path(), folder / _USUAL_STATISTICS)

    def _statistics_path(self) -> Path:
        """openpi files statistics under assets/, and RLinf at the top, each in a folder named after the dataset."""
        if self._norm_stats and self._norm_stats in self._source.files:
            return self._source.path(self._norm_stats)
        if self._norm_stats:
            path = Path(self._norm_stats)
            return path / _STATISTICS_FILE if path.is_dir() else path

        found = [file for file in self._source.files if Path(file).name == _STATISTICS_FILE]
        found = [file for file in found if "libero" in file.lower()] or found
        if not found:
            raise UserError(f"{self._source.name} has no {_STATISTICS_FILE}. {_STATISTICS_REMEDY}")
        if len({self._source.path(file).read_bytes() for file in found}) > 1:
            raise UserError(f"{self._source.name} has several statistics: {', '.join(found)}. {_STATISTICS_REMEDY}")
        return self._source.path(found[0])


@dataclass(frozen=True)
class _Scaling:
    """Maps `centre` to 0, and a change of `spread` to 1."""

    centre: np.ndarray
    spread: np.ndarray

    def scale(self, values: np.ndarray) -> np.ndarray:
        """Return values in the model's units."""
        return (values - self.centre) / self.spread

    def unscale(self, values: np.ndarray) -> np.ndarray:
        """Return values in the robot's units."""
        return values * self.spread + self.centre


class OpenpiProcessors(Processors):
    """pi0 scales by mean and deviation. pi0.5 maps the 1st and 99th percentiles to -1 and 1."""

    def __init__(self, path: Path, model: str, state_in_prompt: bool) -> None:
        self._use_quantiles = model == "pi05"
        self._max_tokens = _MAX_TOKENS[model]
        self._state_in_prompt = state_in_prompt
        self.renamed = {}

        stored = read_json(path, _STATISTICS_REMEDY).get("norm_stats")
        needed = ("q01", "q99") if self._use_quantiles else ("mean", "std")
        self.statistics = {
            STATE: _read_statistics(path, stored, "state", STATE_SIZE, needed),
            ACTION: _read_statistics(path, stored, "actions", LIBERO_ACTIONS.size, needed),
        }
        self._state_scaling = self._scaling(self.statistics[STATE])
        self._action_scaling = self._scaling(self.statistics[ACTION])

        # With `extra_delta_transform`, as in pi0_libero, openpi subtracts the hand's pose from LIBERO's actions, though
        # they are deltas already. The statistics show it: actions lie in [-1, 1], and the hand is turned by pi about x.
        typical = typical_value(self.statistics[ACTION])
        self._subtracts_pose = typical is not None and bool((typical[3:4] < -1.5).any())

    def load_tokenizer(self, name: str | None, backbone: str | None, vocabulary: int) -> Any:
        """Return the tokenizer in a SentencePiece file, such as openpi's own, or else in a folder or on the hub."""
        name = name or _TOKENIZER
        if Path(name).is_file():
            self._tokenizer: Any = _load_sentencepiece(name, vocabulary)
            self._bos = self._tokenizer.bos_id()
            self._encode_options = {}
        else:
            self._tokenizer = load_tokenizer(name, vocabulary, _TOKENIZER_REMEDY)
            self._bos = self._tokenizer.bos_token_id
            self._encode_options = {"add_special_tokens": False}
        if self._bos is None or self._bos < 0:
            raise UserError(f"The tokenizer {name} has no token to begin a prompt with. {_TOKENIZER_REMEDY}")
        return self._tokenizer

    def images(self, frames: Mapping[str, Tensor]) -> Tensor:
        """Return the frames in [0, 1], with the longer side resized to the model's as openpi's client does it."""
        pixels = torch.stack(list(frames.values()), 1)
        height, width = pixels.shape[-2:]
        ratio = max(height, width) / _MODEL_SIDE
        return resize_bilinear(pixels, int(height / ratio), int(width / ratio)).float() / 255

    def prompt(self, state: np.ndarray, instructions: list[str]) -> Prompt:
        """Return the scaled state and the tokens."""
        scaled = self._state_scaling.scale(state)
        tokens = np.zeros((len(state), self._max_tokens), np.int64)
        mask = np.zeros(tokens.shape, bool)
        for row, instruction in enumerate(instructions):
            encoded = self._tokenize(instruction, scaled[row])[: self._max_tokens]
            tokens[row, : len(encoded)] = encoded
            mask[row, : len(encoded)] = True
        return Prompt(scaled.astype(np.float32), tokens, mask)

    def scale(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return actions [B, H, A] in the model's units."""
        relative = actions - self._action_offset(state)[:, None]
        return self._action_scaling.scale(relative).astype(np.float32)

    def unscale(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return actions [B, count, H, A] in the environment's units."""
        absolute = self._action_scaling.unscale(actions) + self._action_offset(state)[:, None, None]
        return absolute.astype(np.float32)

    def describe(self) -> dict[str, Any]:
        """Return the scaling, what the actions are relative to, and the tokenizer."""
        scaling = "quantiles" if self._use_quantiles else "mean_std"
        return {
            "layout": "openpi",
            "scaling": {"state": scaling, "action": scaling},
            "subtracts_pose_from_actions": self._subtracts_pose,
            "tokenizer": _TOKENIZER,
        }

    def _scaling(self, statistics: Mapping[str, Tensor]) -> _Scaling:
        if not self._use_quantiles:
            return _Scaling(statistics["mean"].numpy(), statistics["std"].numpy() + _EPSILON)
        low = statistics["q01"].numpy()
        half_range = (statistics["q99"].numpy() - low + _EPSILON) / 2
        return _Scaling(low + half_range, half_range)

    def _action_offset(self, scaled_state: np.ndarray) -> np.ndarray:
        """What the model's actions are relative to, [B, A]."""
        offset = np.zeros((len(scaled_state), LIBERO_ACTIONS.size))
        if self._subtracts_pose:
            offset[:, _POSE] = self._state_scaling.unscale(scaled_state)[:, _POSE]
        return offset

    def _tokenize(self, instruction: str, scaled_state: np.ndarray) -> list[int]:
        text = instruction.strip().replace("_", " ").replace("\n", " ")
        if not self._state_in_prompt:
            return [self._bos, *self._encode(text), *self._encode("\n")]
        bins = np.digitize(scaled_state, np.linspace(-1, 1, _STATE_BINS + 1)[:-1]) - 1
        return [self._bos, *self._encode(f"Task: {text}, State: {' '.join(map(str, bins))};\nAction: ")]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, **self._encode_options)


def _read_statistics(path: Path, stored: Any, feature: str, size: int, needed: tuple[str, ...]) -> dict[str, Tensor]:
    """One feature's statistics, in float64. Older files pad them with zeros to the model's width."""
    try:
        lists = {key: stored[feature].get(key) for key in ("mean", "std", "q01", "q99")}
        found = {key: np.array(values, np.float64) for key, values in lists.items() if values is not None}
        if any(values.ndim != 1 for values in found.values()) or len({len(values) for values in found.values()}) > 1:
            raise ValueError("they are not lists of one length")
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise UserError(f"{path} has no usable norm_stats.{feature}. {_STATISTICS_REMEDY}") from None
    found = {key: values for key, values in found.items() if np.isfinite(values).all()}
    for key in needed:
        if key not in found:
            raise UserError(f"{path} has no finite {key} for {feature}. {_STATISTICS_REMEDY}")
    if not any(values[size:].any() for values in found.values()):
        found = {key: values[:size] for key, values in found.items()}
    return {key: torch.from_numpy(values) for key, values in found.items()}


def _load_sentencepiece(file: str, vocabulary: int) -> Any:
    require("sentencepiece", "vlm")
    from sentencepiece import SentencePieceProcessor

    try:
        tokenizer = SentencePieceProcessor(model_file=file)
    except (OSError, RuntimeError):
        raise UserError(f"{file} is not a SentencePiece model. {_TOKENIZER_REMEDY}") from None
    check_vocabulary(file, tokenizer.get_piece_size(), vocabulary, _TOKENIZER_REMEDY)
    return tokenizer
