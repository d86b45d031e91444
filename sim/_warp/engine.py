"""The `Engine` on a device. Each scene has worlds of its own, which are lent to whichever rows play it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import warp as wp

from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.ranks import local_rank
from vla_rl.sim import _goals
from vla_rl.sim._arrays import STATE_SIZE
from vla_rl.sim._cpu.row import Snapshot, settled
from vla_rl.sim._engine import Batch, Reading
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.starts import Start
from vla_rl.sim._warp import record
from vla_rl.sim._warp.cameras import Cameras
from vla_rl.sim._warp.worlds import Worlds
from vla_rl.types import LIBERO_ACTIONS

wp.set_module_options({"enable_backward": False})
_MOST_WORLDS = 3  # for each row, over all scenes
BYTES_A_CONTACT = _MOST_WORLDS * 6e3  # of a row's room for contacts, with its constraints and scratch space


@cache
def device() -> Any:
    """Return this rank's GPU, or the CPU if there is none."""
    wp.init()
    gpus = wp.get_cuda_devices()
    if gpus:
        return gpus[local_rank() % len(gpus)]
    say("Warning: no GPU was found, so engine=warp runs on one core. engine=cpu is far quicker there.")
    return wp.get_device("cpu")


class WarpEngine:
    """A batch on one device. Between calls, the host's copy of the records is the one that counts."""

    def __init__(self, batch: Batch, bundles: list[Bundle], max_contacts: int) -> None:
        self._batch = batch
        self._device = device()
        self._max_contacts = max_contacts
        self._offsets = {bundle: record.offsets_of(bundle) for bundle in bundles}
        self._width = max(offsets.end for offsets in self._offsets.values())
        with wp.ScopedDevice(self._device):
            self._records = wp.zeros((batch.rows, self._width))
            self._actions = wp.zeros((batch.rows, LIBERO_ACTIONS.size))
            self._state = wp.zeros((batch.rows, STATE_SIZE))
            self._cameras = Cameras(bundles, batch.rows, batch.cameras, batch.image_size) if batch.cameras else None
        self._host_records = np.zeros((batch.rows, self._width), np.float32)
        self._starts: dict[int, Start] = {}
        self._worlds: dict[Bundle, Worlds] = {}

    def reset(self, starts: dict[int, Start]) -> dict[int, Reading]:
        """Put each of these rows at its start, which the exact tier settles on the CPU."""
        snapshots = dict(zip(starts, self._batch.map_rows(settled, starts.values()), strict=True))
        self._starts.update(starts)
        if self._cameras:
            for row, start in starts.items():
                self._cameras.aim(row, start.bundle, start.appearance)
        return self.load(snapshots)

    def load(self, snapshots: dict[int, Snapshot]) -> dict[int, Reading]:
        """Put these rows into the CPU engine's states. Each must be of the scene that its row plays."""
        for row, snapshot in snapshots.items():
            self._host_records[row] = record.pack(snapshot, self._width)
        return self._run(list(snapshots), actions=np.empty((0, 0, LIBERO_ACTIONS.size)))

    def step(self, chunks: np.ndarray, allowed: dict[int, int]) -> dict[int, Reading]:
        """Run the first `allowed[row]` of each row's actions."""
        self._host_records[:, [record.ALLOWED, record.STEPS, record.REPORT + _goals.COST]] = 0
        self._host_records[list(allowed), record.ALLOWED] = list(allowed.values())
        longest = max(allowed.values(), default=0)
        return self._run(list(allowed), chunks.swapaxes(0, 1)[:longest].clip(-1, 1))

    def check_goal(self, row: int, snapshot: Snapshot) -> Reading:
        """Put a row into one of the CPU engine's states, and return what the device's goal check makes of it."""
        self._host_records[row] = record.pack(snapshot, self._width)
        with wp.ScopedDevice(self._device):
            self._records.assign(self._host_records)
            ((worlds, _),) = self._lend([row])
            worlds.check_goals_in_place()
        return record.unpack(worlds.records.numpy()[0], worlds.offsets)

    def observe(self) -> dict[str, Any]:
        """Return torch tensors on the device. They are copies, as the next call draws over ours."""
        frames = self._cameras.frames if self._cameras else {}
        copies = {camera: wp.clone(array) for camera, array in frames.items()}
        copies["state"] = wp.clone(self._state)
        wp.synchronize_device(self._device)
        return {name: wp.to_torch(array) for name, array in copies.items()}

    def close(self) -> None:
        """Free the worlds."""
        self._worlds.clear()

    def _run(self, rows: list[int], actions: np.ndarray) -> dict[int, Reading]:
        """`actions` is [H, B, 7]. The host waits for the device only when a scene has run them all."""
        with wp.ScopedDevice(self._device):
            self._records.assign(self._host_records)
            device_actions = wp.array(np.ascontiguousarray(actions, np.float32), float)
            for worlds, count in self._lend(rows):
                for index in range(len(actions)):
                    wp.copy(self._actions, device_actions[index])
                    worlds.step()
                worlds.check_room()
                self._sense(worlds, count)
            self._host_records = self._records.numpy().copy()
        records = self._host_records.astype(np.float64)
        return {row: record.unpack(records[row], self._offsets[self._starts[row].bundle]) for row in rows}

    def _sense(self, worlds: Worlds, count: int) -> None:
        """Write the arm's state and the frames of the rows that the first `count` worlds play."""
        meta = worlds.bundle.meta
        worlds.pose(worlds.offsets.sensed_qpos)
        hand = [meta["grip_site"], meta["hand_body"], worlds.offsets.sensed_fingers]
        poses = [worlds.data.site_xpos, worlds.data.xquat]
        wp.launch(_arm_state, count, [*hand, worlds.rows, worlds.records, *poses, self._state])
        if self._cameras:
            self._cameras.draw(worlds, count, self._records, self._noise_seeds())

    def _noise_seeds(self) -> np.ndarray:
        """Return a seed for each row's frames, which changes with every step; -1 for no noise."""
        if not self._batch.noisy:
            return np.full(self._batch.rows, -1)
        steps = np.rint(LIBERO_ACTIONS.rate_hz * self._records.numpy()[:, record.TIME]).astype(np.int64)
        episode_seeds = np.array([self._starts[row].noise_seed for row in range(self._batch.rows)])
        return (episode_seeds + 7919 * steps) % 2**31

    def _lend(self, rows: list[int]) -> Iterator[tuple[Worlds, int]]:
        """Yield, for one scene after another, its worlds and how many of them play one of `rows`."""
        by_scene = defaultdict(list)
        for row in rows:
            by_scene[self._starts[row].bundle].append(row)
        for bundle, scene_rows in by_scene.items():
            worlds = self._worlds.pop(bundle, None)
            if not worlds or worlds.count < len(scene_rows):
                worlds = None  # freed first
                worlds = self._new_worlds(bundle, len(scene_rows))
            self._worlds[bundle] = worlds
            worlds.assign(scene_rows)
            yield worlds, len(scene_rows)

    def _new_worlds(self, bundle: Bundle, needed: int) -> Worlds:
        """A graph has a fixed size and takes seconds to capture, so sizes are powers of two, and are kept."""
        count = min(1 << (needed - 1).bit_length(), self._batch.rows)
        while count + sum(worlds.count for worlds in self._worlds.values()) > _MOST_WORLDS * self._batch.rows:
            largest = max(self._worlds, key=lambda scene: self._worlds[scene].count)
            del self._worlds[largest]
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
    """As `_arrays.arm_state`."""
    world = wp.tid()
    state = states[rows[world]]
    quat = body_quat[world, hand]
    axis = wp.vec3(quat[1], quat[2], quat[3])
    record.put_vector(state, 0, site_pos[world, site])
    record.put_vector(state, 3, 2.0 * wp.atan2(wp.length(axis), quat[0]) * wp.normalize(axis))
    state[6] = records[world, fingers]
    state[7] = records[world, fingers + 1]
