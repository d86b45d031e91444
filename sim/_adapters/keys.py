"""Reading nested observations and infos by keys such as `agent/qpos`. Values are NumPy's or torch's, and stay so."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError, unknown

WHOLE = "all"  # the key of an observation that is one array


def library(values: Any) -> Any:
    return sys.modules["torch"] if hasattr(values, "detach") else np


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | tuple):
        for name, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(branch, f"{prefix}/{name}" if prefix else str(name))
    else:
        yield prefix or WHOLE, tree


def vectors(obs: dict[str, Any], keys: Sequence[str], option: str) -> Any:
    """float32 [B, n]: all that lies at or under these keys, side by side."""
    parts = []
    for key in keys:
        found = [obs[name] for name in sorted(obs) if name == key or name.startswith(f"{key}/")]
        if not found:
            raise unknown(f"key in env.{option}", key, obs)
        parts += [library(part).asarray(part, dtype=library(part).float32).reshape(len(part), -1) for part in found]
    return library(parts[0]).concatenate(parts, 1)


def frames(obs: dict[str, Any], key: str) -> Any:
    """uint8 [B, h, w, 3], from channels first or last, with or without alpha."""
    if key not in obs:
        raise unknown("key in env.views", key, obs)
    values = obs[key]
    if values.ndim == 4 and values.shape[-1] not in (3, 4):
        values = library(values).moveaxis(values, 1, -1)
    if values.ndim != 4 or values.shape[-1] not in (3, 4) or values.dtype != library(values).uint8:
        found = f"{values.dtype} {list(obs[key].shape[1:])}"
        raise UserError(f"{key} is {found}, not a colour image of bytes. Turn off its normalising, or fix env.views.")
    return values[..., :3]


def resized(images: Any, size: int) -> Any:
    """A copy, in which each pixel is the mean of the area that it covers."""
    xp, (count, height, width, _) = library(images), images.shape
    if height == width == size:
        return xp.asarray(images, copy=True)
    down, across = (xp.asarray(_cover(side, size), device=images.device) for side in (height, width))
    rows = down @ xp.asarray(images, dtype=xp.float32).reshape(count, height, -1)
    return xp.asarray(across @ rows.reshape(count, size, width, 3) + 0.5, dtype=xp.uint8)


def _cover(side: int, size: int) -> np.ndarray:
    """[size, side]."""
    edges = np.linspace(0, side, size + 1)[:, None]
    return (np.diff((edges - np.arange(side)).clip(0, 1), axis=0) * size / side).astype(np.float32)
