"""The `Engine` on CPUs: each row is stepped by itself, on whichever thread is free."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vla_rl.sim._cpu.row import CpuRow, Snapshot
from vla_rl.sim._engine import Batch, Reading, Renderer, Row
from vla_rl.sim._render.view import View
from vla_rl.sim._scenes.starts import Start, add_noise


class RowEngine:
    """A batch of the fast engine's rows, or of LIBERO's own if `official`."""

    def __init__(self, batch: Batch, official: bool, renderer: str) -> None:
        self._batch = batch
        self._renderer: Renderer | None = None
        self.rows: list[Row]
        if official:
            from vla_rl.sim._official.row import OfficialRow

            self.rows = [OfficialRow(batch.cameras, batch.image_size) for _ in range(batch.rows)]
        else:
            if batch.cameras:
                self._renderer = _make_renderer(renderer, batch.cameras, batch.image_size)
            self.rows = [CpuRow(self._renderer) for _ in range(batch.rows)]
        self._starts: dict[int, Start] = {}
        self._elapsed: dict[int, int] = {}  # steps, which seed the frames' noise
        self._readings: dict[int, Reading] = {}

    def reset(self, starts: dict[int, Start]) -> dict[int, Reading]:
        """Put each of these rows at its start, settled."""
        self._starts.update(starts)
        self._elapsed.update(dict.fromkeys(starts, 0))
        return self._run(lambda row: self.rows[row].reset(starts[row]), list(starts))

    def snapshot(self, row: int) -> tuple[Snapshot, int]:
        """Return a fast row's physics, and the steps that its episode has taken."""
        return self._fast(row).snapshot, self._elapsed[row]

    def view(self, row: int) -> View:
        """Return what a fast row's cameras see."""
        return self._fast(row).view()

    def restore(self, row: int, start: Start, physics: Snapshot, elapsed: int) -> Reading:
        """Put a fast row back to what `snapshot` returned, in an episode that began at `start`."""
        self._starts[row] = start
        self._elapsed[row] = elapsed
        return self._run(lambda row: self._fast(row).restore(start, replace(physics, steps=0)), [row])[row]

    def step(self, chunks: np.ndarray, allowed: dict[int, int]) -> dict[int, Reading]:
        """Run the first `allowed[row]` of each row's actions."""
        return self._run(lambda row: self.rows[row].step(chunks[row, : allowed[row]]), list(allowed))

    def observe(self) -> dict[str, np.ndarray]:
        """Return the observation of all rows, as NumPy arrays."""
        readings = [self._readings[row] for row in range(self._batch.rows)]
        observation = {}
        for index, camera in enumerate(self._batch.cameras):
            observation[camera] = np.stack([reading.frames[index] for reading in readings])
        observation["state"] = np.array([reading.state for reading in readings])
        return observation

    def close(self) -> None:
        """End the rows' processes, and free the renderer."""
        for row in self.rows:
            row.close()
        if self._renderer:
            self._renderer.close()

    def _fast(self, row: int) -> CpuRow:
        fast = self.rows[row]
        assert isinstance(fast, CpuRow)
        return fast

    def _corrupted(self, frames: np.ndarray, row: int, noise: int) -> np.ndarray:
        from vla_rl.sim._render.corruptions import corrupt  # SciPy is slow to import

        rng = np.random.default_rng([self._starts[row].noise_seed, self._elapsed[row]])
        index = self._batch.cameras.index("agentview")
        frames = frames.copy()
        frames[index] = corrupt(frames[index], noise, rng)
        return frames

    def _run(self, work: Callable[[int], Reading], rows: list[int]) -> dict[int, Reading]:
        def run(row: int) -> None:
            reading = work(row)
            self._elapsed[row] += reading.steps
            variant = self._starts[row].task.variant
            if variant and variant.noise and "agentview" in self._batch.cameras:
                reading = replace(reading, frames=self._corrupted(reading.frames, row, variant.noise))
            if self._batch.noisy:
                noisy = add_noise(reading.frames, self._starts[row].noise_seed, self._elapsed[row])
                reading = replace(reading, frames=noisy)
            self._readings[row] = reading

        # One task after another, so that its model and textures stay in the processor's cache.
        rows = sorted(rows, key=lambda row: self._starts[row].task.name)
        map_rows = self._batch.map_rows if len(rows) > 1 else map
        list(map_rows(run, rows))
        return {row: self._readings[row] for row in rows}


def _make_renderer(name: str, cameras: tuple[str, ...], size: int) -> Renderer:
    if name == "opengl":
        from vla_rl.sim._render.opengl import OpenGlRenderer

        return OpenGlRenderer(cameras, size)
    from vla_rl.sim._render.cpu import CpuRenderer

    return CpuRenderer(cameras, size)
