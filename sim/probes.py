"""What the speed and parity benchmarks need of the engines' insides. It is no part of the stable API."""

from typing import TYPE_CHECKING, NamedTuple, cast

import mujoco
import numpy as np

from vla_rl.sim import _goals
from vla_rl.sim._cpu.row import CpuRow
from vla_rl.sim._cpu.row import Snapshot as Snapshot
from vla_rl.sim._memory import check_memory as check_memory
from vla_rl.sim._row_engine import RowEngine
from vla_rl.sim._scenes.assets import ensure_assets
from vla_rl.sim._scenes.bundle import load_bundles
from vla_rl.sim._scenes.physics import Simulator
from vla_rl.sim._scenes.starts import Start
from vla_rl.sim._worker import Worker as Worker
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.tasks import Task
from vla_rl.types import on_host

if TYPE_CHECKING:
    from vla_rl.sim._warp.engine import WarpEngine


class Verdict(NamedTuple):
    """What a goal check made of one state."""

    success: bool
    progress: float


class ProbedEnv(LiberoEnv):
    """A `LiberoEnv` that lets its rows be looked into."""

    def start_of(self, row: int) -> Start:
        """Return how the row's episode began, in the form that `OfficialTimer` takes."""
        return self._starts[row]

    def qpos(self, row: int) -> np.ndarray:
        """Return the row's joint positions, the objects' poses among them."""
        return self._readings[row].sim_state[1 : 1 + self._starts[row].bundle.model.nq]

    def disputed_steps(self, row: int) -> int:
        """Return in how many steps of the row's last chunk LIBERO and our check disagreed. Official engine only."""
        return int(self._readings[row].disputed)

    def physics(self, row: int) -> Snapshot:
        """Return the row's whole state. CPU engine only."""
        return self._cpu_row(row).snapshot

    def draw(self, row: int, snapshot: Snapshot) -> np.ndarray:
        """Put the row into this state of its episode, and return its frames [cameras, size, size, 3]."""
        if isinstance(self._engine, RowEngine):
            self._cpu_row(row).snapshot = snapshot
            return self._cpu_row(row).read().frames
        cast("WarpEngine", self._engine).load({row: snapshot})
        observation = self._engine.observe()
        return np.array([on_host(observation[camera][row]) for camera in self.cameras])

    def check_goal(self, row: int, snapshot: Snapshot) -> Verdict:
        """Return what this engine's goal check makes of a state of the row's episode, with its contacts found anew."""
        if not isinstance(self._engine, RowEngine):
            reading = cast("WarpEngine", self._engine).check_goal(row, snapshot)
            return Verdict(reading.success, float(reading.report[_goals.PROGRESS]))
        sim = Simulator(self._starts[row].bundle)
        sim.load(snapshot.qpos, snapshot.fixtures)
        mujoco.mj_forward(sim.model, sim.data)
        report = np.zeros(_goals.REPORT_SIZE)
        success = _goals.GoalChecker(sim.meta, sim.model, sim.data).check(snapshot.goal_memory.copy(), report)
        return Verdict(success, float(report[_goals.PROGRESS]))

    def _cpu_row(self, row: int) -> CpuRow:
        return cast(CpuRow, cast(RowEngine, self._engine).rows[row])


class OfficialTimer:
    """LIBERO in a process of its own. Each method but `opengl_device` returns that process's CPU seconds."""

    def __init__(self, cameras: tuple[str, ...], size: int) -> None:
        self._worker = Worker("vla_rl.sim._official.timing:TimedOfficial", ensure_assets(), cameras, size)

    def reset(self, start: Start) -> float:
        """Go to a start, and let it settle."""
        return self._worker.call("time_reset", start)

    def step(self, actions: np.ndarray, draw_every_step: bool = False) -> float:
        """Run actions [H, 7]. The last step always draws."""
        return self._worker.call("time_steps", actions, draw_every_step)

    def draw(self) -> float:
        """Draw one frame from each camera."""
        return self._worker.call("time_frames")

    def opengl_device(self) -> str:
        """Return the name of what draws the frames."""
        return self._worker.call("opengl_device")

    def close(self) -> None:
        """End the process."""
        self._worker.close()


def one_task_of_each_scene(tasks: list[Task]) -> set[Task]:
    """Return the first task of each scene. Tasks share a scene if they show the same meshes and textures."""
    firsts: dict[frozenset, Task] = {}
    for bundle in load_bundles(tasks):
        scene = frozenset((shape["mesh"], shape["texture"]) for shape in bundle.meta["visuals"]["shapes"])
        firsts.setdefault(scene, bundle.task)
    return set(firsts.values())


def warp_device() -> tuple[str, bool]:
    """Return the name of the device that `engine=warp` runs on, and whether it is a GPU."""
    from vla_rl.sim._warp.engine import device

    return device().name, device().is_cuda
