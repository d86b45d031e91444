"""Frozen Hugging Face image and video encoders."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vla_rl._support.errors import UserError
from vla_rl.progress._sampling import spread

_BATCH = 32
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


class Encoder:
    """Frames are stretched to `size`; None takes the size that the model was trained at."""

    def __init__(self, name: str, size: int | None, device: torch.device) -> None:
        from transformers import AutoModel, logging

        logging.disable_progress_bar()
        self.name, self._device = name, device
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
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key and "num_batches" not in key):
            raise UserError(f"The encoder {name} lacks the tensor {missing[0]}. Download it again, or use another.")
        self._model = getattr(model, "vision_model", model).eval().requires_grad_(False).to(device)  # CLIP's image half
        config, self._inputs = self._model.config, inspect.signature(self._model.forward).parameters
        if config.model_type == "resnet":  # its last stage is never read, and costs a quarter of the time
            self._model.encoder.stages[-1] = torch.nn.Identity()
            self._model.to(memory_format=torch.channels_last)
        if not {"pixel_values", "pixel_values_videos"} & self._inputs.keys():
            raise UserError(f"{name} reads no images. Give an image or video encoder, such as facebook/dinov2-small.")
        # How many frames it reads at once, if it is a video encoder.
        self.clip_frames: int | None = getattr(config, "frames_per_clip", None) or getattr(config, "num_frames", None)
        settings = _IMAGENET | _preprocessing(name)
        self._mean, self._deviation = (torch.tensor(settings[key], device=device).view(-1, 1, 1) for key in _IMAGENET)
        crop = settings.get("crop_size")
        native = getattr(config, "crop_size", None) or getattr(config, "image_size", 224)
        self.size: int = size or (crop["height"] if isinstance(crop, dict) else native)

    @torch.no_grad()
    def grids(self, frames: np.ndarray) -> Tensor:
        """[n, h, w, 3], from 0 to 255, to feature maps [n, C, g, g] with a cell for about every 16 pixels."""
        if self.clip_frames:
            raise UserError(f"{self.name} encodes whole videos. Give an image encoder, such as microsoft/resnet-18.")
        return torch.cat([self._grids(frames[first : first + _BATCH]) for first in range(0, len(frames), _BATCH)])

    @torch.no_grad()
    def embed(self, frames: np.ndarray) -> np.ndarray:
        """One vector for a clip: the mean over its tokens."""
        if not self.clip_frames:
            return self.grids(frames).mean((0, 2, 3)).cpu().numpy()
        pixels = self._pixels(frames[spread(len(frames), self.clip_frames)])
        options = {"skip_predictor": True} if "skip_predictor" in self._inputs else {}
        return self._model(pixels[None], **options).last_hidden_state[0].mean(0).cpu().numpy()

    def _grids(self, frames: np.ndarray) -> Tensor:
        options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in self._inputs else {}
        output = self._model(self._pixels(frames), output_hidden_states=True, **options)
        if (last := output.last_hidden_state).ndim == 4:  # a convolutional network's last map is too coarse
            return output.hidden_states[-2]
        side = int(last.shape[1] ** 0.5)  # class and register tokens come first
        return last[:, -side * side :].mT.unflatten(2, (side, side))

    def _pixels(self, frames: np.ndarray) -> Tensor:
        pixels = torch.tensor(frames, device=self._device).permute(0, 3, 1, 2) / 255
        if pixels.shape[2:] != (self.size, self.size):
            pixels = F.interpolate(pixels, (self.size, self.size), mode="bilinear", antialias=True)
        return (pixels - self._mean) / self._deviation


def _preprocessing(name: str) -> dict[str, Any]:
    """The stored settings alone: most processor classes would need torchvision."""
    from transformers.image_processing_base import ImageProcessingMixin

    try:
        return ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        return {}
