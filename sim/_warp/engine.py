"""The `Engine` on a device. Each scene has worlds of its own, which are lent to whichever rows play it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import warp as wp

from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.ranks import local_rank
from vla_rl.sim import _goals
from vla_rl.sim._bundle import Bundle
from vla_rl.sim._cpu_engine import Snapshot, settled
from vla_rl.sim._engine import Reading, Start
from vla_rl.sim._warp import record
from vla_rl.sim._warp.cameras import Cameras
from vla_rl.sim._warp.worlds import Worlds

wp.set_module_options({"enable_backward": False})
_MOST_WORLDS = 3  # for each row, over all scenes
BYTES_A_CONTACT = _MOST_WORLDS * 6e3  # of a row's room for contacts, with its constraints and scratch space


@cache
def device() -> Any:
    wp.init()
    if gpus := wp.get_cuda_devices():
        return gpus[local_rank() % len(gpus)]
    say("Warning: no GPU was found, so engine=warp runs on one core. engine=cpu is far quicker there.")
    return wp.get_device("cpu")


class WarpEngine:
    def __init__(
        self,
        rows: int,
        cameras: tuple[str, ...],
        size: int,
        noisy: bool,
        spread: Callable,
        bundles: list[Bundle],
        max_contacts: int,
    ) -> None:
        self._device, self._max_contacts, self._noisy, self._spread = device(), max_contacts, noisy, spread
        self._layouts = {bundle: record.layout_of(bundle) for bundle in bundles}
        with wp.ScopedDevice(self._device):
            self._records = wp.zeros((rows, max(layout.end for layout in self._layouts.values())))
            self._actions, self._state = wp.zeros((rows, 7)), wp.zeros((rows, 8))
            self._cameras = Cameras(bundles, rows, cameras, size) if cameras else None
        self._host = np.zeros(self._records.shape, np.float32)
        self._episodes: dict[int, tuple[Bundle, Start]] = {}
        self._worlds: dict[Bundle, Worlds] = {}

    def reset(self, episodes: dict[int, tuple[Bundle, Start]]) -> dict[int, Reading]:
        starts = dict(zip(episodes, self._spread(lambda both: settled(*both), [*episodes.values()]), strict=True))
        self._episodes |= episodes
        for row, (bundle, start) in episodes.items():
            if self._cameras:
                self._cameras.aim(row, bundle, start.look)
        return self.load(starts)

    def load(self, moments: dict[int, Snapshot]) -> dict[int, Reading]:
        for row, now in moments.items():
            self._host[row] = record.pack(now, self._host.shape[1])
        return self._run(list(moments), np.empty((0, 0, 7)))

    def step(self, chunks: np.ndarray, allowed: dict[int, int]) -> dict[int, Reading]:
        self._host[:, [record.ALLOWED, record.STEPS, record.REPORT + _goals.COST]] = 0
        self._host[list(allowed), record.ALLOWED] = list(allowed.values())
        return self._run(list(allowed), chunks.swapaxes(0, 1)[: max(allowed.values(), default=0)].clip(-1, 1))

    def observe(self) -> dict[str, Any]:
        """Torch tensors on the device. They are copies, as the next call draws over ours."""
        arrays = (self._cameras.frames if self._cameras else {}) | {"state": self._state}
        copies = {name: wp.clone(array) for name, array in arrays.items()}
        wp.synchronize_device(self._device)
        return {name: wp.to_torch(array) for name, array in copies.items()}

    def close(self) -> None:
        self._worlds.clear()

    def _run(self, rows: list[int], actions: np.ndarray) -> dict[int, Reading]:
        """`actions` is [H, rows, 7]. The host waits for the device only when a scene has run them all."""
        with wp.ScopedDevice(self._device):
            self._records.assign(self._host)
            steps = wp.array(np.ascontiguousarray(actions, np.float32), float)
            for worlds, count in self._lend(rows):
                for index in range(len(actions)):
                    wp.copy(self._actions, steps[index])
                    worlds.step()
                worlds.check()
                self._look(worlds, count)
            self._host = self._records.numpy().copy()
        records = self._host.astype(np.float64)
        return {row: record.unpack(records[row], self._layouts[self._episodes[row][0]]) for row in rows}

    def _look(self, worlds: Worlds, count: int) -> None:
        meta, data = worlds.bundle.meta, worlds.data
        worlds.pose(worlds.layout.seen)
        hand = [meta["grip_site"], meta["hand_body"], worlds.layout.knobs - 2]
        wp.launch(_arm_state, count, [*hand, worlds.rows, worlds.own, data.site_xpos, data.xquat, self._state])
        if self._cameras:
            self._cameras.draw(worlds, count, self._records, self._noise_seeds())

    def _noise_seeds(self) -> np.ndarray:
        if not self._noisy:
            return np.full(len(self._host), -1)
        steps = np.rint(20 * self._records.numpy()[:, record.TIME]).astype(np.int64)
        return (np.array([self._episodes[row][1].noise_seed for row in range(len(steps))]) + 7919 * steps) % 2**31

    def _lend(self, rows: list[int]) -> Iterator[tuple[Worlds, int]]:
        by_scene = defaultdict(list)
        for row in rows:
            by_scene[self._episodes[row][0]].append(row)
        for bundle, own in by_scene.items():
            worlds = self._worlds.pop(bundle, None)
            if not worlds or worlds.count < len(own):
                worlds = None  # freed first
                worlds = self._new_worlds(bundle, min(1 << (len(own) - 1).bit_length(), len(self._host)))
            self._worlds[bundle] = worlds
            worlds.assign(own)
            yield worlds, len(own)

    def _new_worlds(self, bundle: Bundle, count: int) -> Worlds:
        """A graph has a fixed size and takes seconds to capture, so sizes are powers of two, and are kept."""
        while count + sum(worlds.count for worlds in self._worlds.values()) > _MOST_WORLDS * len(self._host):
            del self._worlds[max(self._worlds, key=lambda scene: self._worlds[scene].count)]
        try:
            return Worlds(bundle, count, self._max_contacts, self._records, self._actions)
        except RuntimeError as error:
            if "allocate" not in str(error):
                raise
            raise UserError(f"{self._device} has no memory for {count} more worlds. Lower env.num_envs.") from None


@wp.kernel
def _arm_state(
    site: int,
    hand: int,
    fingers: int,
    rows: wp.array[int],
    records: wp.array2d[float],
    site_pos: wp.array2d[wp.vec3],
    body_quat: wp.array2d[wp.quat],
    states: wp.array2d[float],
) -> None:
    """As `_engine.arm_state`."""
    world = wp.tid()
    state, quat = states[rows[world]], body_quat[world, hand]
    axis = wp.vec3(quat[1], quat[2], quat[3])
    record.put_vector(state, 0, site_pos[world, site])
    record.put_vector(state, 3, 2.0 * wp.atan2(wp.length(axis), quat[0]) * wp.normalize(axis))
    state[6] = records[world, fingers]
    state[7] = records[world, fingers + 1]
