"""A data set's episodes as the user describes them: chosen columns and cameras, conventions, and a weight."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from vla_rl._settings.data import DataSource
from vla_rl._support.errors import Unusable, UserError, unknown
from vla_rl.data._names import clean, order_cameras
from vla_rl.data._outcomes import is_binary
from vla_rl.data._recording import Conventions, Recording
from vla_rl.types import ActionSpec

# How the stored frames look, and the step through rows and through columns that puts that right.
_STEPS = {"upright": (1, 1), "mirrored": (1, -1), "upside_down": (-1, 1), "rotated": (-1, -1)}


def describe(episodes: Sequence[Recording], source: DataSource, prefix: str) -> list[Recording]:
    """Return the episodes as `source` says, with `prefix` before their names. What they lack is refused."""
    for name in filter(None, (*(source.action_columns or ()), *(source.state_columns or ()), source.success_column)):
        _check_has_column(episodes, name, source)
    cameras = _chosen_cameras(episodes, source)
    declared = None if source.actions is None else ActionSpec.declared(source.actions)
    recorded = next((episode.conventions for episode in episodes if episode.conventions), None)
    if declared and not recorded and source.orientation is None:
        raise UserError(f"{source.path} does not record which way up its frames are. Give orientation beside actions.")
    if declared and recorded and not source.action_columns and declared != recorded.action_spec:
        raise UserError(f"actions differs from the conventions that {source.path} records. Leave it out.")
    return [_Described(episode, source, prefix, cameras, declared) for episode in episodes]


def by_data_set(episodes: Sequence[Recording]) -> list[list[Recording]]:
    """Return the episodes of each data set that was named."""
    return [list(group) for _, group in itertools.groupby(episodes, lambda episode: id(episode.source))]


def check_orientation(episodes: Sequence[Recording], orientation: str | None) -> None:
    """Refuse a command's own `orientation` if it would also turn frames that are known to be upright."""
    if orientation in (None, "upright"):
        return
    has_own = any(episode.source and episode.source.orientation for episode in episodes)
    are_recorded = {any(episode.conventions for episode in group) for group in by_data_set(episodes)}
    if has_own or len(are_recorded) > 1:
        raise UserError(
            f"orientation={orientation} would turn frames that are upright already. Leave it out, and give "
            "an orientation to each data set that needs one, as docs/data.md shows."
        )


class _Described(Recording):
    """`cameras` has the stored name of each camera by its new one, or is None to keep them all."""

    source: DataSource

    def __init__(
        self,
        stored: Recording,
        source: DataSource,
        prefix: str,
        cameras: dict[str, str] | None,
        declared: ActionSpec | None,
    ) -> None:
        self._stored = stored
        self.source = source
        self.name = prefix + stored.name
        self.keyframes = stored.keyframes
        self._stored_names = cameras or {camera: camera for camera in stored.cameras}
        self.cameras = order_cameras(name for name, old in self._stored_names.items() if old in stored.cameras)

        conventions = stored.conventions
        if declared:
            conventions = replace(conventions, action_spec=declared) if conventions else Conventions(declared)
        elif source.action_columns:  # what was recorded is about the usual column
            conventions = None
        if conventions and cameras:
            framing = conventions.framing.renamed(cameras) if conventions.framing else None
            conventions = replace(conventions, cameras=order_cameras(cameras), framing=framing)
        self.conventions = conventions

    # These three may need the episode's files, so they are read only when asked for.
    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        return self._stored.instruction or clean(self.source.instruction)

    @cached_property
    def success(self) -> bool | None:  # type: ignore[override]
        if not self.source.success_column:
            return self._stored.success
        with suppress(Unusable):
            flags = self._stored.column(self.source.success_column)
            if is_binary(flags):
                return bool(flags.any())
        return None

    @property
    def fps(self) -> float | None:  # type: ignore[override]
        return self._stored.fps

    def _count(self) -> int:
        return self._stored.length

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        row_step, column_step = _STEPS[self.source.orientation or "upright"]
        colour_step = -1 if self.source.colours == "bgr" else 1
        for pixels in self._stored._read(self._stored_names[camera], indices, size):
            yield pixels[::row_step, ::column_step, ::colour_step]

    def _why_no_camera(self, camera: str) -> str:
        if self.cameras and camera not in self._stored_names:
            return super()._why_no_camera(camera)
        return self._stored._why_no_camera(self._stored_names.get(camera, camera))

    def _simulation(self) -> tuple[Any, np.ndarray]:
        return self._stored._simulation()

    def _column_names(self) -> Sequence[str]:
        return self._stored.columns

    def _column(self, name: str) -> np.ndarray | None:
        if name == "action" and self.source.action_columns:
            return self._joined(self.source.action_columns)
        if name == "state" and self.source.state_columns:
            return self._joined(self.source.state_columns)
        if name == "executed_action" and self.source.action_columns:  # it goes with the usual column
            return None
        return self._stored.column(name)

    def _joined(self, names: Sequence[str]) -> np.ndarray:
        parts = []
        for name in names:
            values = self._stored.column(name)
            if values is None:
                raise Unusable(f"{self.name} has no column {name}.")
            parts.append(values.reshape(self.length, -1))
        return np.hstack(parts)

    def _instructions(self) -> np.ndarray:
        return np.array([text or self.instruction for text in self._stored._instructions()], object)


def _check_has_column(episodes: Sequence[Recording], name: str, source: DataSource) -> None:
    known: dict[str, None] = {}
    for episode in episodes:
        if name in episode.columns:
            return
        known |= dict.fromkeys(episode.columns)
    raise UserError(f"{source.path} has no column {name!r}. It has: {', '.join(known) or 'none that can be read'}.")


def _chosen_cameras(episodes: Sequence[Recording], source: DataSource) -> dict[str, str] | None:
    asked = source.cameras
    if not asked:
        return None
    chosen = dict(asked) if isinstance(asked, Mapping) else {name: name for name in asked}
    if not all(isinstance(name, str) for name in (*chosen, *chosen.values())):
        raise UserError(f"cameras must be names, as in [image] or {{agentview: image}}, not {asked!r}.")
    known = dict.fromkeys(camera for episode in episodes for camera in episode.cameras)
    for name in chosen.values():
        if name not in known:
            raise UserError(f"In {source.path}: {unknown('camera', name, known)}")
    return chosen
