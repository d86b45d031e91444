"""Frozen Hugging Face image and video encoders."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vla_rl._nn.devices import check_large_model, resolve_device, weights_must_fit
from vla_rl._support.errors import UserError
from vla_rl.progress._sampling import resampled_frames

_BATCH_SIZE = 32
_IMAGENET_MEAN = [0.485, 0.456, 0.406]
_IMAGENET_STD = [0.229, 0.224, 0.225]


class Encoder:
    """A pretrained encoder. Frames are stretched to a square of `size`; None takes the size that it was trained at."""

    def __init__(self, name: str, size: int | None, device: str) -> None:
        self.name = name
        self._device = resolve_device(device)
        model = _load(name)
        model = getattr(model, "vision_model", model)  # of CLIP, only the image half
        check_large_model(device, sum(weight.numel() for weight in model.parameters()), name)
        with weights_must_fit(name):
            self._model = model.eval().requires_grad_(False).to(self._device)
        self._arguments = inspect.signature(self._model.forward).parameters
        if "pixel_values" not in self._arguments and "pixel_values_videos" not in self._arguments:
            raise UserError(f"{name} reads no images. Give an image or video encoder, such as facebook/dinov2-small.")

        config = self._model.config
        if config.model_type == "resnet":  # its last stage is never read, and costs a quarter of the time
            self._model.encoder.stages[-1] = torch.nn.Identity()
            self._model.to(memory_format=torch.channels_last)
        # How many frames a video encoder reads at once. None for an image encoder.
        self.clip_frames: int | None = getattr(config, "frames_per_clip", None) or getattr(config, "num_frames", None)

        preprocessing = _preprocessing(name)
        self._mean = torch.tensor(preprocessing.get("image_mean", _IMAGENET_MEAN), device=self._device).view(-1, 1, 1)
        self._std = torch.tensor(preprocessing.get("image_std", _IMAGENET_STD), device=self._device).view(-1, 1, 1)
        self.size: int = size or _native_size(config, preprocessing)

    @torch.no_grad()
    def feature_maps(self, frames: np.ndarray, fine: bool = False) -> Tensor:
        """Return maps [n, C, g, g] for uint8 frames [n, h, w, 3], with a cell for about every 16 pixels.

        With `fine`, a convolutional network gives its map of a stage earlier, with a cell for every 8.
        """
        if self.clip_frames:
            raise UserError(f"{self.name} encodes whole videos. Give an image encoder, such as microsoft/resnet-18.")
        batches = [frames[first : first + _BATCH_SIZE] for first in range(0, len(frames), _BATCH_SIZE)]
        return torch.cat([self._feature_maps(batch, fine) for batch in batches])

    @torch.no_grad()
    def embed(self, frames: np.ndarray) -> np.ndarray:
        """Return one vector for a clip: the mean over its tokens."""
        if not self.clip_frames:
            return self.feature_maps(frames).mean((0, 2, 3)).cpu().numpy()
        pixels = self._pixels(frames[resampled_frames(len(frames), self.clip_frames)])
        options = {"skip_predictor": True} if "skip_predictor" in self._arguments else {}
        tokens = self._model(pixels[None], **options).last_hidden_state[0]
        return tokens.mean(0).cpu().numpy()

    def _feature_maps(self, frames: np.ndarray, fine: bool) -> Tensor:
        options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in self._arguments else {}
        output = self._model(self._pixels(frames), output_hidden_states=True, **options)
        last = output.last_hidden_state
        if last.ndim == 4:  # a convolutional network's last map is too coarse
            return output.hidden_states[-3 if fine else -2]
        side = int(last.shape[1] ** 0.5)
        patches = last[:, -side * side :]  # class and register tokens come first
        return patches.mT.unflatten(2, (side, side))

    def _pixels(self, frames: np.ndarray) -> Tensor:
        pixels = torch.tensor(frames, device=self._device).permute(0, 3, 1, 2) / 255
        if pixels.shape[2:] != (self.size, self.size):
            pixels = F.interpolate(pixels, (self.size, self.size), mode="bilinear", antialias=True)
        return (pixels - self._mean) / self._std


def _load(name: str) -> Any:
    from transformers import AutoModel, logging  # slow

    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    try:
        logging.set_verbosity_error()  # it would list the classifier that is left out
        with torch.random.fork_rng([]):
            model, report = AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, output_loading_info=True, dtype=torch.float32
            )
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The encoder {name} cannot be loaded ({cause}). Check the name and the network, or give a folder."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key and "num_batches" not in key)
    if missing:
        raise UserError(f"The encoder {name} lacks the tensor {missing[0]}. Download it again, or use another.")
    return model


def _preprocessing(name: str) -> dict[str, Any]:
    """The processor's stored settings alone: most processor classes would need torchvision."""
    from transformers.image_processing_base import ImageProcessingMixin

    try:
        return ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        return {}


def _native_size(config: Any, preprocessing: dict[str, Any]) -> int:
    crop = preprocessing.get("crop_size")
    if isinstance(crop, dict):
        return crop["height"]
    return getattr(config, "crop_size", None) or getattr(config, "image_size", 224)
