"""One scene that lives as robosuite's does: its state may be set at any time, and success does not end it."""

import weakref
from contextlib import ExitStack
from dataclasses import replace

import mujoco
import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim import _goals
from vla_rl.sim._cpu import row, stepping
from vla_rl.sim._render.view import Appearance, View, lit_lamps
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.physics import simulator
from vla_rl.sim._scenes.placement import Resets
from vla_rl.sim._snapshots import checked_state

_NOT_AT_REST = 1.0  # any acceleration; the solver only starts from it


class World:
    """It keeps one simulator to itself, whose `data` hold the state between calls. A script may write to those."""

    sensed_view: View  # what the cameras and the pose sensors read last
    sensed_joints: np.ndarray  # [2, 9]: see `stepping.control_step`
    controller_rotation: np.ndarray  # [3, 3]: the hand's, as the controller read it last

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        borrowed = ExitStack()
        self.sim = borrowed.enter_context(simulator(bundle))
        self.release = weakref.finalize(self, borrowed.close)
        self._resets = Resets(bundle, seed=None, loads=0)
        self.reset()  # LIBERO's constructor draws a scene too

    def reset(self) -> None:
        """Draw a layout from NumPy's global generator, as LIBERO does."""
        layout = self._resets.draw()
        mujoco.mj_resetData(self.sim.model, self.sim.data)
        self._snapshot = row.placed(self.sim, layout.qpos, layout.fixtures)
        self.controller_rotation = self._hand_rotation()
        self.sim.load(layout.qpos, layout.fixtures)
        self._lamps = np.zeros(len(self.bundle.meta["visuals"]["lamps"]), bool)
        self._forced_readings = 0
        self._report = np.zeros(_goals.REPORT_SIZE)
        self.forward()
        self.read_sensors()

    def set_state(self, state: np.ndarray) -> None:
        """Load a flat state, and compute nothing."""
        state = checked_state(state, self.bundle)
        data = self.sim.data
        data.time = state[0]
        data.qpos[:], data.qvel[:] = np.split(state[1:], [self.sim.model.nq])

    def state(self) -> np.ndarray:
        """Return the time, qpos and qvel."""
        data = self.sim.data
        return np.concatenate([[data.time], data.qpos, data.qvel])

    def forward(self) -> None:
        """Compute poses and contacts from the state."""
        mujoco.mj_forward(self.sim.model, self.sim.data)
        self._verdict: bool | None = None  # a step's, until the contacts are computed anew

    def light_lamps(self) -> None:
        """Make each stove's burner glow if its knob is turned."""
        self._lamps = lit_lamps(self.bundle.meta, self.sim.data.qpos)

    def view(self) -> View:
        """Return the scene as it now stands."""
        return View(self.sim.data.qpos.copy(), self._snapshot.fixtures, self._lamps, Appearance())

    def read_sensors(self) -> None:
        """Each forced reading also moves robosuite's sensor clock, so that later ones come a substep earlier."""
        self._forced_readings += 1
        self.sensed_view = self.view()
        self.sensed_joints = np.array([self.sim.data.qpos[:9], self.sim.data.qvel[:9]])

    def step(self, action: np.ndarray) -> bool:
        """Run one action [7], and return whether the goal holds."""
        data = self.sim.data
        now = {"qpos": data.qpos.copy(), "qvel": data.qvel.copy(), "warm_start": data.qacc_warmstart.copy()}
        if not np.array_equal(data.qpos, self._snapshot.qpos):  # a script has moved something, which may now fall
            now["warm_start"][:] = _NOT_AT_REST
        before = replace(self._snapshot, time=data.time, **now)
        joints = np.empty((2, 9))
        substep = -self._forced_readings % stepping.SUBSTEPS
        self._snapshot = row.advance(self.sim, before, action[None], True, substep, joints)
        if self._snapshot.diverged:
            raise UserError("The simulation diverged. Call reset(), and check the state that was set.")
        self.sensed_view = View(self._snapshot.sensed[:-2], before.fixtures, self._lamps, Appearance())
        self.sensed_joints = joints
        self.controller_rotation = self._hand_rotation()
        self.light_lamps()
        self._verdict = self._snapshot.success
        return self._snapshot.success

    def goal_holds(self) -> bool:
        """Return the verdict on the poses and contacts that were computed last."""
        if self._verdict is not None:
            return self._verdict
        return bool(row.checker_of(self.sim).check(self._snapshot.goal_memory.copy(), self._report))

    def _hand_rotation(self) -> np.ndarray:
        return self.sim.data.site_xmat[self.bundle.meta["grip_site"]].reshape(3, 3).copy()
