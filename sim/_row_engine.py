"""The `Engine` on CPUs: each row is stepped by itself, on whichever thread is free."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vla_rl.sim._bundle import Bundle
from vla_rl.sim._cpu_engine import CpuRow
from vla_rl.sim._engine import Reading, Renderer, Row, Start
from vla_rl.sim._starts import add_noise


class RowEngine:
    def __init__(
        self,
        rows: int,
        cameras: tuple[str, ...],
        size: int,
        noisy: bool,
        spread: Callable,
        official: bool,
        renderer: str,
    ) -> None:
        """`spread` is `map`, or a thread pool's."""
        self._cameras, self._noisy, self._spread = cameras, noisy, spread
        self._renderer = _make_renderer(renderer, cameras, size) if cameras and not official else None
        self.rows = [_official_row(cameras, size) if official else CpuRow(self._renderer) for _ in range(rows)]
        self._episodes: dict[int, tuple[Bundle, Start]] = {}
        self._elapsed: dict[int, int] = {}
        self._readings: dict[int, Reading] = {}

    def reset(self, episodes: dict[int, tuple[Bundle, Start]]) -> dict[int, Reading]:
        self._episodes |= episodes
        self._elapsed |= dict.fromkeys(episodes, 0)
        return self._run(lambda row: self.rows[row].reset(*episodes[row]), list(episodes))

    def step(self, chunks: np.ndarray, allowed: dict[int, int]) -> dict[int, Reading]:
        return self._run(lambda row: self.rows[row].step(chunks[row, : allowed[row]]), list(allowed))

    def observe(self) -> dict[str, np.ndarray]:
        readings = [self._readings[row] for row in range(len(self.rows))]
        images = {name: np.stack([row.frames[index] for row in readings]) for index, name in enumerate(self._cameras)}
        return images | {"state": np.array([row.state for row in readings])}

    def close(self) -> None:
        for row in self.rows:
            row.close()
        if self._renderer:
            self._renderer.close()

    def _run(self, work: Callable[[int], Reading], rows: list[int]) -> dict[int, Reading]:
        def run(row: int) -> None:
            reading = work(row)
            self._elapsed[row] += reading.steps
            if self._noisy:
                noisy = add_noise(reading.frames, self._episodes[row][1].noise_seed, self._elapsed[row])
                reading = replace(reading, frames=noisy)
            self._readings[row] = reading

        rows = sorted(rows, key=lambda row: self._episodes[row][0].task.name)  # its model and textures stay in cache
        list((self._spread if len(rows) > 1 else map)(run, rows))
        return {row: self._readings[row] for row in rows}


def _make_renderer(name: str, cameras: tuple[str, ...], size: int) -> Renderer:
    if name == "opengl":
        from vla_rl.sim._render.opengl import OpenGlRenderer

        return OpenGlRenderer(cameras, size)
    from vla_rl.sim._render.cpu import CpuRenderer

    return CpuRenderer(cameras, size)


def _official_row(cameras: tuple[str, ...], size: int) -> Row:
    from vla_rl.sim._official_engine import OfficialRow

    return OfficialRow(cameras, size)
