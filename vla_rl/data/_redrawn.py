"""Episodes whose frames are drawn again, from the simulator's states that were recorded with them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._recording import Recording

if TYPE_CHECKING:
    from vla_rl.sim.replay import RecordedScene


class Redrawn(Recording):
    """`stored`, as any of its scene's `cameras` would have seen it at `size` pixels."""

    def __init__(self, stored: Recording, cameras: Sequence[str], size: int) -> None:
        self._stored = stored
        self._size = size
        self.name = stored.name
        self.instruction = stored.instruction
        self.success = stored.success
        self.fps = stored.fps
        self.cameras = tuple(cameras)
        self.conventions = stored.conventions and replace(stored.conventions, cameras=self.cameras, framing=None)

    @cached_property
    def _recorded(self) -> tuple["RecordedScene", np.ndarray]:
        try:
            return self._stored._simulation()
        except UserError as error:
            raise Unusable(f"{self.name} cannot be drawn again. {error}") from None

    def _count(self) -> int:
        return self._stored.length

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        scene, states = self._recorded
        scene.check_camera(camera)
        return (scene.draw(states[index], camera, size or self._size) for index in indices)

    def _column(self, name: str) -> np.ndarray | None:
        return self._stored.column(name)

    def _column_names(self) -> Sequence[str]:
        return self._stored.columns

    def _instructions(self) -> np.ndarray:
        return self._stored._instructions()
