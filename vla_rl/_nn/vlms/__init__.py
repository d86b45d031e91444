"""Hugging Face VLMs, as progress models and policies both need them."""

from collections.abc import Sequence

import numpy as np

Prompt = Sequence[str | np.ndarray]  # text and uint8 [h, w, 3] images, in reading order
