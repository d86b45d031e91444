"""One 20 Hz control step, compiled, without the GIL.

Two things make it fast, and neither changes the motion. robosuite runs MuJoCo's forward pass three times a substep;
the controller reads only positions and velocities, so one pass, split around it, is enough. And an object that has
come to rest, to within rounding, is left out of the contact problem until something pushes on it.

The current tier leaves resting bodies to MuJoCo's own sleeping, which is quicker, and does change the motion a little.
"""

from pathlib import Path
from typing import Any

import llvmlite.binding
import mujoco
import numpy as np
from numba import types

from vla_rl.sim import _controller
from vla_rl.sim._controller import STALE, compiled, lean
from vla_rl.sim._tier import tier

SUBSTEPS = 25
# robosuite's sensor clock is two ticks ahead after reset() and set_init_state(), so it reads one substep early.
OBSERVED_SUBSTEP = 23
_LIMIT = 1e10  # MuJoCo's own bound for a diverged state
_REST_SPEED, _REST_ACCELERATION = 1e-9, 1e-6  # m or rad, a second and a second squared: 1e-10 from equilibrium
_DROWSY = -3  # MuJoCo's count of still substeps to go before a body sleeps

_names = ("libmujoco.", "mujoco.dll")
_library = next(path for path in Path(mujoco.__file__).parent.iterdir() if path.name.startswith(_names))
llvmlite.binding.load_library_permanently(str(_library))  # calls by symbol, unlike ctypes pointers, can be cached
_STAGE = types.void(types.uintp, types.uintp)
_mj_position: Any = types.ExternalFunction("mj_fwdPosition", _STAGE)
_mj_velocity: Any = types.ExternalFunction("mj_fwdVelocity", _STAGE)
_mj_actuation: Any = types.ExternalFunction("mj_fwdActuation", _STAGE)
_mj_acceleration: Any = types.ExternalFunction("mj_fwdAcceleration", _STAGE)
_mj_constraint: Any = types.ExternalFunction("mj_fwdConstraint", _STAGE)
_mj_integrate: Any = types.ExternalFunction("mj_Euler", _STAGE)
_mj_jacobian: Any = types.ExternalFunction("mj_jacSite", types.void(*[types.uintp] * 4, types.intc))


def bind(model: mujoco.MjModel, data: mujoco.MjData, site: int) -> tuple:
    """The leading arguments of `control_step`: addresses and views, valid as long as `model` and `data` live."""
    exact = tier() == "exact"
    objects = np.array(_restable(model) if exact else [], np.int64).reshape(-1, 3)
    contact = (
        objects,
        model.body_contype,
        model.body_conaffinity,
        np.empty(0, np.int32) if exact else data.tree_asleep,
    )
    forces = (data.qacc, data.qacc_warmstart, data.qacc_smooth, data.qfrc_smooth, data.qfrc_constraint)
    arm = (data.ctrl, data.qM if exact else data.M, exact, data.qfrc_bias, data.site_xpos[site], data.site_xmat[site])
    return model._address, data._address, site, data.qpos, data.qvel, contact, forces, arm


def _restable(model: mujoco.MjModel) -> list[tuple[int, int, int]]:
    """Each rigid free object's first degree of freedom, first body, and the end of its bodies.

    MuJoCo tests two bodies for contact only if one's affinity matches the other's type. Fixed bodies get no affinity
    here, so a resting object that gives up its own meets nothing but moving bodies.
    """
    solid = (model.body_contype | model.body_conaffinity) != 0
    model.body_contype[:], model.body_conaffinity[:] = solid, solid & (model.body_weldid != 0)
    objects = []
    for root in model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]:
        bodies = np.flatnonzero(model.body_rootid == root)
        if model.body_dofnum[bodies].sum() == 6:
            objects.append((model.body_dofadr[root], root, bodies[-1] + 1))
    return objects


@compiled
def control_step(
    model: int,
    data: int,
    site: int,
    qpos: np.ndarray,
    qvel: np.ndarray,
    contact: tuple,
    forces: tuple,
    arm: tuple,
    memory: np.ndarray,
    action: np.ndarray,
    seen: np.ndarray,
) -> bool:
    """Advance by one action. False if the simulation diverged.

    `seen` [nq + 2] receives what robosuite's sensors would: qpos as the observed substep began, then the two finger
    positions as it ended.
    """
    ctrl, inertia, order, bias, grip_pos, grip_mat = arm
    jacobian, work = np.empty((6, len(qvel))), np.empty((5, 7, 7))
    resting = np.zeros(len(contact[0]), np.bool_)
    for index, (dof, _, _) in enumerate(contact[0]):
        still = _below(qvel[dof : dof + 6], _REST_SPEED) and _below(forces[1][dof : dof + 6], _REST_ACCELERATION)
        resting[index] = still and not memory[STALE]  # at first, objects hang still in mid-air
    sound = _below(qpos, _LIMIT) and _below(qvel, _LIMIT)
    sleep = contact[3]
    sleep[:] = _DROWSY  # all are awake between steps, so that a row has no sleep to remember
    for substep in range(SUBSTEPS):
        if not sound or substep == SUBSTEPS - 1:
            resting[:] = False  # the goal check needs every contact, and the next step true accelerations
            if len(sleep):
                _wake(sleep, qvel)
        _set_affinities(contact, resting)
        if not sound:
            break
        _mj_position(model, data)
        _mj_velocity(model, data)
        if memory[STALE]:
            # On its stale home readings the controller sees no error. This step is always an idle one.
            memory[STALE] = 0.0
            ctrl[:7] = bias[:7]
        else:
            if substep == 0:
                _controller.set_goal(memory, action, grip_pos, grip_mat)
            _mj_jacobian(model, data, jacobian[:3].ctypes.data, jacobian[3:].ctypes.data, site)
            _controller.arm_torques(ctrl, memory, jacobian, inertia, order, bias, qpos, qvel, grip_pos, grip_mat, work)
        _controller.finger_targets(ctrl, memory, action[6])
        while _solve(model, data, qvel, contact[0], forces, resting):
            _set_affinities(contact, resting)
            _mj_position(model, data)
            _mj_velocity(model, data)
        if substep == OBSERVED_SUBSTEP:
            seen[:-2] = qpos
        sound = _below(forces[0], _LIMIT)
        if sound:
            _mj_integrate(model, data)
            sound = _below(qpos, _LIMIT) and _below(qvel, _LIMIT)
        if substep == OBSERVED_SUBSTEP:
            seen[-2:] = qpos[7:9]
    return sound


@lean
def _solve(model: int, data: int, qvel: np.ndarray, objects: np.ndarray, forces: tuple, resting: np.ndarray) -> bool:
    """Find accelerations with the resting objects held still. If one is pushed it wakes, and this must be redone."""
    _, warm_start, free_acceleration, free_force, contact_force = forces
    _mj_actuation(model, data)  # MuJoCo clips torques to the same limits as robosuite
    _mj_acceleration(model, data)
    for index in range(len(objects)):
        for dof in range(objects[index, 0], objects[index, 0] + 6 * resting[index]):
            qvel[dof] = warm_start[dof] = free_acceleration[dof] = free_force[dof] = 0.0
    _mj_constraint(model, data)
    woke = False
    for index in range(len(objects)):
        for dof in range(objects[index, 0], objects[index, 0] + 6 * resting[index]):
            if contact_force[dof] != 0:
                resting[index], woke = False, True
    return woke


@lean
def _wake(sleep: np.ndarray, qvel: np.ndarray) -> None:
    """MuJoCo wakes a body whose velocity is set, even to minus zero. Those awake must not drop off now."""
    for dof in range(len(qvel)):
        qvel[dof] = -0.0 if qvel[dof] == 0 else qvel[dof]
    for tree in range(len(sleep)):
        sleep[tree] = _DROWSY if sleep[tree] < 0 else sleep[tree]


@lean
def _set_affinities(contact: tuple, resting: np.ndarray) -> None:
    objects, solid, affinity, _ = contact
    for index in range(len(objects)):
        for body in range(objects[index, 1], objects[index, 2]):
            affinity[body] = 0 if resting[index] else solid[body]


@lean
def _below(values: np.ndarray, bound: float) -> bool:
    """False for NaN too."""
    below = True
    for value in values:
        below &= abs(value) < bound
    return below
