"""Reading nested observations and infos by keys such as `agent/qpos`. Values are NumPy's or torch's, and stay so."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vla_rl._settings.envs import WHOLE_OBSERVATION
from vla_rl._support.errors import UserError, unknown
from vla_rl._support.pixels import area_weights
from vla_rl.types import on_host

_FINAL = "final_info/"  # where gymnasium keeps the info of an episode that it has already replaced


def library(values: Any) -> Any:
    """Return the module `torch` for a tensor, and `numpy` for anything else."""
    return sys.modules["torch"] if hasattr(values, "detach") else np


def copied(values: Any) -> Any:
    """Return a copy of an array or a tensor."""
    return library(values).asarray(values, copy=True)


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the key and value of everything in nested mappings and tuples."""
    if not isinstance(tree, Mapping | tuple):
        yield prefix or WHOLE_OBSERVATION, tree
        return
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    for name, branch in branches:
        yield from leaves(branch, f"{prefix}/{name}" if prefix else str(name))


def stacked(observations: np.ndarray, present: np.ndarray) -> dict[str, np.ndarray]:
    """Return gymnasium's final observations as one batch. They come one for each row, or None where not `present`."""
    filler = observations[present.argmax()]
    rows = [dict(leaves(obs if is_present else filler)) for obs, is_present in zip(observations, present, strict=True)]
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def vectors(obs: dict[str, Any], keys: Sequence[str], option: str) -> Any:
    """Return float32 [B, n]: all that lies at or under `keys`, side by side. They are the setting `env.<option>`."""
    parts = []
    for key in keys:
        found = [obs[name] for name in sorted(obs) if name == key or name.startswith(f"{key}/")]
        if not found:
            raise unknown(f"key in env.{option}", key, obs)
        if any(values.ndim > 3 for values in found):
            raise UserError(
                f"{key} in env.{option} holds an image. Name only the keys of numbers, from: {', '.join(obs)}."
            )
        for values in found:
            xp = library(values)
            parts.append(xp.asarray(values, dtype=xp.float32).reshape(len(values), -1))
    return library(parts[0]).concatenate(parts, 1)


def frames(obs: dict[str, Any], key: str) -> Any:
    """Return uint8 [B, h, w, 3], from images with their channels first or last, with or without alpha."""
    if key not in obs:
        raise unknown("key in env.views", key, obs)
    values = obs[key]
    xp = library(values)
    if values.ndim == 4 and values.shape[-1] not in (3, 4):
        values = xp.moveaxis(values, 1, -1)
    if values.ndim != 4 or values.shape[-1] not in (3, 4) or values.dtype != xp.uint8:
        found = f"{values.dtype} {list(obs[key].shape[1:])}"
        raise UserError(f"{key} is {found}, not a colour image of bytes. Turn off its normalising, or fix env.views.")
    return values[..., :3]


def resized(images: Any, size: int) -> Any:
    """Return a copy [B, size, size, 3], in which each pixel is the mean of the area that it covers."""
    count, height, width, _ = images.shape
    if height == width == size:
        return copied(images)
    xp = library(images)
    row_weights = xp.asarray(area_weights(height, size), device=images.device)
    column_weights = xp.asarray(area_weights(width, size), device=images.device)
    rows = row_weights @ xp.asarray(images, dtype=xp.float32).reshape(count, height, -1)
    return xp.asarray(column_weights @ rows.reshape(count, size, width, 3) + 0.5, dtype=xp.uint8)


class Signal:
    """One number for each row in a step's info, at the key that the setting `env.<option>` gives. None means zeros."""

    def __init__(self, option: str, key: str | None) -> None:
        self._option = option
        self._key = key
        self._ever_found = False

    def read(self, info: dict[str, Any], restarted: np.ndarray, required: bool) -> np.ndarray:
        """Return [B], from an info's `leaves`. Rows that have `restarted` take the value of the episode that ended.

        gymnasium leaves a key out of a step in which no row gives it. So its absence is an error only when it is
        `required`, and has never been there.
        """
        if self._key is None:
            return np.zeros(len(restarted))
        final = dict(info)
        if restarted.any():
            final.update({key.removeprefix(_FINAL): values for key, values in info.items() if key.startswith(_FINAL)})
        if self._key in final:
            self._ever_found = True
        elif required and not self._ever_found:
            offered = ", ".join(name for name in final if "/" not in name and not name.startswith("_"))
            raise UserError(
                f"An episode ended, and its info has no {self._key}. "
                f"Set env.{self._option} to null or one of: {offered}."
            )
        return np.where(restarted, _floats(final.get(self._key, 0.0)), _floats(info.get(self._key, 0.0)))


def _floats(values: Any) -> np.ndarray:
    return on_host(values).astype(float).reshape(-1)
