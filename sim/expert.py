"""`policy=scripted`: an expert that reads the simulator's state.

It keeps no memory: each action follows from the present state alone. So it recovers from any disturbance, and a
policy that sees the same scene can learn what it does.
"""

from contextlib import AbstractContextManager

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._expert import plan
from vla_rl.sim._expert.mistakes import MISTAKES as MISTAKES
from vla_rl.sim._expert.mistakes import Mistake
from vla_rl.sim._expert.scene import scene_of
from vla_rl.sim._scenes.bundle import Bundle, load_bundles
from vla_rl.sim._scenes.physics import Simulator, simulator
from vla_rl.sim.tasks import OTHER_SIMULATORS, resolve_tasks
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample

__all__ = ["ScriptedExpert"]


class ScriptedExpert:
    """Picks and places, pushes, and works drawers, doors and knobs, as the task's goal asks."""

    needs_simulator = True
    action_spec = LIBERO_ACTIONS
    cameras: tuple[str, ...] = ()

    def __init__(self) -> None:
        self._bundles: dict[str, Bundle] = {}

    def sample(self, obs: Observation, greedy: bool = True) -> Sample:
        """Return one action for each row, from the simulator's state in `obs.info`. It is never random."""
        rows = zip(obs.info["task"], obs.info["sim_state"], obs.info["fixtures"], strict=True)
        chunks = [[self._act(task, state, fixtures)] for task, state, fixtures in rows]
        return Sample(np.array(chunks, np.float32))

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse the tasks of other simulators."""
        if any(task.partition("/")[0] in OTHER_SIMULATORS for task in tasks):
            raise UserError("The scripted expert knows only LIBERO's tasks. Give another policy=.")

    def _act(self, task: str, state: np.ndarray, fixtures: np.ndarray) -> np.ndarray:
        with self._simulator(task) as sim:
            scene = scene_of(sim)
            scene.load(state, fixtures)
            return plan.act(scene)

    def _simulator(self, task: str) -> AbstractContextManager[Simulator]:
        if task not in self._bundles:
            (bundle,) = load_bundles(resolve_tasks(task))
            if "logic" in bundle.meta:
                raise UserError(f"The scripted expert knows only goals like LIBERO's, and {task} has another kind.")
            self._bundles[task] = bundle
        return simulator(self._bundles[task])


class MistakenExpert(ScriptedExpert):
    """The expert, made to go wrong in one of the ways that policies do. Progress models are audited on its episodes.

    | `mistake` | What happens |
    |---|---|
    | `stall` | It stops for good |
    | `drop` | It lets go, and travels on with an empty hand |
    | `retry` | It lets go, and tries again |
    | `wrong_object` | It does the task with a bystander. With no bystander, or nothing to carry, it drops instead |
    """

    def __init__(self, mistake: str) -> None:
        super().__init__()
        self._kind = mistake
        self._episodes: dict[int, Mistake] = {}  # by the episode's seed

    def sample(self, obs: Observation, greedy: bool = True) -> Sample:
        """Return one action for each row, and end each episode some steps after its mistake."""
        actions = []
        done = []
        for row, (seed, step) in enumerate(obs.keys.tolist()):
            if step == 0:
                self._episodes[seed] = Mistake(self._kind, seed)
            with self._simulator(obs.info["task"][row]) as sim:
                decision = self._episodes[seed].decide(sim, obs.info, row, step)
            actions.append([decision.action])
            done.append(decision.done)
        return Sample(np.array(actions, np.float32), done=np.array(done))
