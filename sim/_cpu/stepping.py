"""One 20 Hz control step, compiled, without the GIL.

Two things make it fast, and neither changes the motion. robosuite runs MuJoCo's forward pass three times a substep;
the controller reads only positions and velocities, so one pass, split around it, is enough. And an object that has
come to rest, to within rounding, is left out of the contact problem until something pushes on it.

The current tier leaves resting bodies to MuJoCo's own sleeping, which is quicker, and does change the motion a little.
"""

from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding
import mujoco
import numpy as np
from numba import types

from vla_rl.sim._cpu import controller
from vla_rl.sim._cpu.controller import STALE, compiled, no_alloc
from vla_rl.sim._tier import tier

SUBSTEPS = 25
# robosuite's sensor clock is two ticks ahead after reset() and set_init_state(), so it reads one substep early.
OBSERVED_SUBSTEP = 23
DIVERGED_ABOVE = 1e10  # MuJoCo's own bound on positions, velocities and accelerations
# In m or rad, a second and a second squared. Together they mean 1e-10 from equilibrium.
_REST_SPEED = 1e-9
_REST_ACCELERATION = 1e-6
_AWAKE = -3  # MuJoCo counts the still substeps that are left before a body sleeps, as a negative number


def _load_mujoco_symbols() -> None:
    """Kernels call MuJoCo by symbol. Unlike calls through ctypes pointers, those can be cached."""
    folder = Path(mujoco.__file__).parent
    library = next(path for path in folder.iterdir() if path.name.startswith(("libmujoco.", "mujoco.dll")))
    llvmlite.binding.load_library_permanently(str(library))


_load_mujoco_symbols()
_STAGE = types.void(types.uintp, types.uintp)  # takes the addresses of a model and its data
_mj_position: Any = types.ExternalFunction("mj_fwdPosition", _STAGE)
_mj_velocity: Any = types.ExternalFunction("mj_fwdVelocity", _STAGE)
_mj_actuation: Any = types.ExternalFunction("mj_fwdActuation", _STAGE)
_mj_acceleration: Any = types.ExternalFunction("mj_fwdAcceleration", _STAGE)
_mj_constraint: Any = types.ExternalFunction("mj_fwdConstraint", _STAGE)
_mj_integrate: Any = types.ExternalFunction("mj_Euler", _STAGE)
_mj_jacobian: Any = types.ExternalFunction("mj_jacSite", types.void(*[types.uintp] * 4, types.intc))


class Physics(NamedTuple):
    """What `control_step` needs of one model and its data. The arrays are views, valid as long as those two live."""

    model: int  # addresses
    data: int
    qpos: np.ndarray
    qvel: np.ndarray
    qacc: np.ndarray
    warm_start: np.ndarray  # the last substep's accelerations
    free_acceleration: np.ndarray  # without contacts
    free_force: np.ndarray
    contact_force: np.ndarray
    ctrl: np.ndarray
    inertia: np.ndarray
    diagonal_first: bool  # the order within a row of `inertia`, which differs between the tiers
    bias: np.ndarray
    grip_site: int
    grip_pos: np.ndarray
    grip_mat: np.ndarray
    objects: np.ndarray  # [N, 3], see `_prepare_resting`; none in the current tier
    body_type: np.ndarray
    body_affinity: np.ndarray
    sleep: np.ndarray  # MuJoCo's counter for each kinematic tree; none in the exact tier


def bind(model: mujoco.MjModel, data: mujoco.MjData, grip_site: int) -> Physics:
    """Return the first argument of `control_step`. In the exact tier, this changes the model's contact filters."""
    exact = tier() == "exact"
    objects = _prepare_resting(model) if exact else []
    return Physics(
        model=model._address,
        data=data._address,
        qpos=data.qpos,
        qvel=data.qvel,
        qacc=data.qacc,
        warm_start=data.qacc_warmstart,
        free_acceleration=data.qacc_smooth,
        free_force=data.qfrc_smooth,
        contact_force=data.qfrc_constraint,
        ctrl=data.ctrl,
        inertia=data.qM if exact else data.M,
        diagonal_first=exact,
        bias=data.qfrc_bias,
        grip_site=grip_site,
        grip_pos=data.site_xpos[grip_site],
        grip_mat=data.site_xmat[grip_site],
        objects=np.array(objects, np.int64).reshape(-1, 3),
        body_type=model.body_contype,
        body_affinity=model.body_conaffinity,
        sleep=np.empty(0, np.int32) if exact else data.tree_asleep,
    )


_FIRST_DOF, _FIRST_BODY, _END_BODY = range(3)  # the columns of `Physics.objects`


def _prepare_resting(model: mujoco.MjModel) -> list[tuple[int, int, int]]:
    """Return each rigid free object's first degree of freedom, its first body, and the end of its bodies.

    MuJoCo tests two bodies for contact only if one's affinity matches the other's type. Fixed bodies get no affinity
    here, so a resting object that gives up its own meets nothing but moving bodies.
    """
    solid = (model.body_contype | model.body_conaffinity) != 0
    model.body_contype[:] = solid
    model.body_conaffinity[:] = solid & (model.body_weldid != 0)
    objects = []
    for root in model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]:
        bodies = np.flatnonzero(model.body_rootid == root)
        if model.body_dofnum[bodies].sum() == 6:
            objects.append((model.body_dofadr[root], root, bodies[-1] + 1))
    return objects


@compiled
def control_step(
    physics: Physics, memory: np.ndarray, action: np.ndarray, observed: int, sensed: np.ndarray, joints: np.ndarray
) -> bool:
    """Advance by one action, and return False if the simulation diverged. `memory` is the controller's.

    `sensed` [nq + 2] receives what robosuite's sensors would: qpos as the `observed` substep began, then the two finger
    positions as it ended. `joints` [2, 9] receives the positions and velocities of arm and fingers as it ended.
    """
    jacobian = np.empty((6, len(physics.qvel)))
    scratch = np.empty((5, 7, 7))
    resting = np.zeros(len(physics.objects), np.bool_)
    if not memory[STALE]:  # at first, objects hang still in mid-air
        _find_resting(physics, resting)
    physics.sleep[:] = _AWAKE  # all are awake between steps, so that a row has no sleep to remember
    stable = _below(physics.qpos, DIVERGED_ABOVE) and _below(physics.qvel, DIVERGED_ABOVE)

    for substep in range(SUBSTEPS):
        if not stable or substep == SUBSTEPS - 1:
            resting[:] = False  # the goal check needs every contact, and the next step true accelerations
            if len(physics.sleep):
                _wake_sleepers(physics)
        _set_affinities(physics, resting)
        if not stable:
            break
        _mj_position(physics.model, physics.data)
        _mj_velocity(physics.model, physics.data)

        if memory[STALE]:
            memory[STALE] = 0.0
            physics.ctrl[:7] += physics.bias[:7]  # to what `stale_control` left
        else:
            if substep == 0:
                controller.set_goal(memory, action, physics.grip_pos, physics.grip_mat)
            _control_arm(physics, memory, jacobian, scratch)
        controller.finger_targets(physics.ctrl, memory, action[6])

        while _accelerate(physics, resting):
            _set_affinities(physics, resting)
            _mj_position(physics.model, physics.data)
            _mj_velocity(physics.model, physics.data)

        if substep == observed:
            sensed[:-2] = physics.qpos
        stable = _below(physics.qacc, DIVERGED_ABOVE)
        if stable:
            _mj_integrate(physics.model, physics.data)
            stable = _below(physics.qpos, DIVERGED_ABOVE) and _below(physics.qvel, DIVERGED_ABOVE)
        if substep == observed:
            sensed[-2:] = physics.qpos[7:9]
            joints[0] = physics.qpos[:9]
            joints[1] = physics.qvel[:9]
    return stable


@compiled
def stale_control(physics: Physics, memory: np.ndarray, action: np.ndarray) -> None:
    """Set the goal and the torques of an episode's first substep, less the bias. The arm must be still, and at home.

    robosuite's controller works from its readings of that pose, wherever the arm has been put since.
    """
    physics.sleep[:] = _AWAKE
    _mj_position(physics.model, physics.data)
    _mj_velocity(physics.model, physics.data)
    controller.set_goal(memory, action, physics.grip_pos, physics.grip_mat)
    _control_arm(physics, memory, np.empty((6, len(physics.qvel))), np.empty((5, 7, 7)))
    physics.ctrl[:7] -= physics.bias[:7]


@no_alloc
def _control_arm(physics: Physics, memory: np.ndarray, jacobian: np.ndarray, scratch: np.ndarray) -> None:
    _mj_jacobian(physics.model, physics.data, jacobian[:3].ctypes.data, jacobian[3:].ctypes.data, physics.grip_site)
    controller.arm_torques(
        physics.ctrl,
        memory,
        jacobian,
        physics.inertia,
        physics.diagonal_first,
        physics.bias,
        physics.qpos,
        physics.qvel,
        physics.grip_pos,
        physics.grip_mat,
        scratch,
    )


@no_alloc
def _find_resting(physics: Physics, resting: np.ndarray) -> None:
    for index in range(len(resting)):
        first = physics.objects[index, _FIRST_DOF]
        is_still = _below(physics.qvel[first : first + 6], _REST_SPEED)
        resting[index] = is_still and _below(physics.warm_start[first : first + 6], _REST_ACCELERATION)


@no_alloc
def _accelerate(physics: Physics, resting: np.ndarray) -> bool:
    """Find accelerations with the resting objects held still. Return whether one was pushed, which voids them."""
    _mj_actuation(physics.model, physics.data)  # MuJoCo clips torques to the same limits as robosuite
    _mj_acceleration(physics.model, physics.data)
    for index in range(len(resting)):
        if resting[index]:
            first = physics.objects[index, _FIRST_DOF]
            for dof in range(first, first + 6):
                physics.qvel[dof] = 0.0
                physics.warm_start[dof] = 0.0
                physics.free_acceleration[dof] = 0.0
                physics.free_force[dof] = 0.0
    _mj_constraint(physics.model, physics.data)
    pushed = False
    for index in range(len(resting)):
        if resting[index]:
            first = physics.objects[index, _FIRST_DOF]
            for dof in range(first, first + 6):
                if physics.contact_force[dof] != 0:
                    resting[index] = False
                    pushed = True
    return pushed


@no_alloc
def _wake_sleepers(physics: Physics) -> None:
    """MuJoCo wakes a body whose velocity is set, even to minus zero. Those that are awake must not fall asleep now."""
    for dof in range(len(physics.qvel)):
        if physics.qvel[dof] == 0:
            physics.qvel[dof] = -0.0
    for tree in range(len(physics.sleep)):
        if physics.sleep[tree] < 0:
            physics.sleep[tree] = _AWAKE


@no_alloc
def _set_affinities(physics: Physics, resting: np.ndarray) -> None:
    for index in range(len(resting)):
        for body in range(physics.objects[index, _FIRST_BODY], physics.objects[index, _END_BODY]):
            physics.body_affinity[body] = 0 if resting[index] else physics.body_type[body]


@no_alloc
def _below(values: np.ndarray, bound: float) -> bool:
    """Return whether every magnitude is below `bound`. NaN is not."""
    below = True
    for value in values:
        below &= abs(value) < bound
    return below
