"""One 20 Hz control step, compiled, without the GIL.

MuJoCo works out poses, inertias and smooth forces, finds the contacts of each pair of geoms, and integrates. Three
things make it fast, and none changes the motion. robosuite runs MuJoCo's forward pass three times a substep; the
controller reads only positions and velocities, so one pass, split around it, is enough. A tree that has come to rest,
to within rounding, is left alone until something touches it. And `collisions` and `constraints` do only the work that
the moving trees need.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numba import typeof, types

from vla_rl.sim._cpu import collisions, constraints, controller
from vla_rl.sim._cpu.controller import STALE
from vla_rl.sim._cpu.kernels import compiled, no_alloc
from vla_rl.sim._tier import tier

SUBSTEPS = 25
# robosuite's sensor clock is two ticks ahead after reset() and set_init_state(), so it reads one substep early.
OBSERVED_SUBSTEP = 23
DIVERGED_ABOVE = 1e10  # MuJoCo's own bound on positions, velocities and accelerations
DIVERGED = -1
# In m or rad, a second and a second squared. Together they mean 1e-10 from equilibrium.
_REST_SPEED = 1e-9
_REST_ACCELERATION = 1e-6
# robosuite solves each substep's contacts three times over, which converges far past the model's own tolerance.
_SOLVED_TO = 1e-8  # likewise an acceleration
_ROBOT = 0  # the first tree

_STAGE = types.void(types.uintp, types.uintp)  # takes the addresses of a model and its data
_mj_kinematics: Any = types.ExternalFunction("mj_kinematics", _STAGE)
_mj_centres: Any = types.ExternalFunction("mj_comPos", _STAGE)
_mj_cameras: Any = types.ExternalFunction("mj_camlight", _STAGE)
_mj_inertia: Any = types.ExternalFunction("mj_crb", _STAGE)
_mj_transmission: Any = types.ExternalFunction("mj_transmission", _STAGE)
_mj_velocities: Any = types.ExternalFunction("mj_comVel", _STAGE)
_mj_passive: Any = types.ExternalFunction("mj_passive", _STAGE)
_mj_bias: Any = types.ExternalFunction("mj_rne", types.void(types.uintp, types.uintp, types.intc, types.uintp))
_mj_actuation: Any = types.ExternalFunction("mj_fwdActuation", _STAGE)
_mj_integrate: Any = types.ExternalFunction("mj_Euler", _STAGE)
_mj_jacobian: Any = types.ExternalFunction("mj_jacSite", types.void(*[types.uintp] * 4, types.intc))


class Physics(NamedTuple):
    """What `control_step` needs of one model and its data. The arrays are views, valid as long as those two live."""

    model: int  # addresses
    data: int
    collisions: collisions.Collisions
    constraints: constraints.Constraints
    awake: np.ndarray  # for each tree, and then for the fixed bodies
    qacc: np.ndarray
    ctrl: np.ndarray
    diagonal_first: bool  # the order within a row of the inertia, which differs between the tiers
    bias: np.ndarray
    passive_force: np.ndarray
    actuator_force: np.ndarray
    grip_site: int
    grip_pos: np.ndarray
    grip_mat: np.ndarray


def bind(model: mujoco.MjModel, data: mujoco.MjData, grip_site: int, movers: list[dict[str, Any]]) -> Physics:
    """Return the first argument of `control_step`. `movers` are as in a bundle's `meta`."""
    return Physics(
        model=model._address,
        data=data._address,
        collisions=collisions.bind(model, data),
        constraints=constraints.bind(model, data, _SOLVED_TO, movers),
        awake=np.zeros(model.ntree + 1, bool),
        qacc=data.qacc,
        ctrl=data.ctrl,
        diagonal_first=tier() == "exact",
        bias=data.qfrc_bias,
        passive_force=data.qfrc_passive,
        actuator_force=data.qfrc_actuator,
        grip_site=grip_site,
        grip_pos=data.site_xpos[grip_site],
        grip_mat=data.site_xmat[grip_site],
    )


def stepper(physics: Physics) -> Callable[..., int]:
    """Return `control_step` for `physics`. It checks no types, which is slow, so arrays must be contiguous float64."""
    vector = types.float64[::1]
    step = control_step.compile((typeof(physics), vector, vector, types.int64, vector, types.float64[:, ::1]))
    return functools.partial(step, physics)


@compiled
def control_step(
    physics: Physics, memory: np.ndarray, action: np.ndarray, observed: int, sensed: np.ndarray, joints: np.ndarray
) -> int:
    """Advance by one action, and return how many contacts the last substep had, or `DIVERGED`.

    `memory` is the controller's. `sensed` [nq + 2] receives what robosuite's sensors would: qpos as the `observed`
    substep began, then the two finger positions as it ended. `joints` [2, 9] receives the positions and velocities of
    arm and fingers as it ended.
    """
    qpos = physics.constraints.qpos
    qvel = physics.constraints.qvel
    jacobian = np.empty((6, len(qvel)))
    scratch = np.empty((5, 7, 7))
    _find_awake(physics, memory[STALE] != 0)  # at first, objects hang still in mid-air
    if not (_below(qpos, DIVERGED_ABOVE) and _below(qvel, DIVERGED_ABOVE)):
        return DIVERGED

    contacts = 0
    for substep in range(SUBSTEPS):
        _look(physics)
        contacts = collisions.find_contacts(physics.collisions, physics.awake)
        if memory[STALE]:
            memory[STALE] = 0.0
            physics.ctrl[:7] += physics.bias[:7]  # to what `stale_control` left
        else:
            if substep == 0:
                controller.set_goal(memory, action, physics.grip_pos, physics.grip_mat)
            _control_arm(physics, memory, jacobian, scratch)
        controller.finger_targets(physics.ctrl, memory, action[6])
        if substep == observed:
            sensed[:-2] = qpos
        if contacts == collisions.MAX_CONTACTS or not _move(physics, contacts):
            return DIVERGED
        if substep == observed:
            sensed[-2:] = qpos[7:9]
            joints[0] = qpos[:9]
            joints[1] = qvel[:9]
    _mj_cameras(physics.model, physics.data)
    return collisions.add_resting_contacts(physics.collisions, physics.awake, contacts)


@compiled
def stale_control(physics: Physics, memory: np.ndarray, action: np.ndarray) -> None:
    """Set the goal and the torques of an episode's first substep, less the bias. The arm must be still, and at home.

    robosuite's controller works from its readings of that pose, wherever the arm has been put since.
    """
    _look(physics)
    controller.set_goal(memory, action, physics.grip_pos, physics.grip_mat)
    _control_arm(physics, memory, np.empty((6, len(physics.bias))), np.empty((5, 7, 7)))
    physics.ctrl[:7] -= physics.bias[:7]


@no_alloc
def _control_arm(physics: Physics, memory: np.ndarray, jacobian: np.ndarray, scratch: np.ndarray) -> None:
    _mj_jacobian(physics.model, physics.data, jacobian[:3].ctypes.data, jacobian[3:].ctypes.data, physics.grip_site)
    controller.arm_torques(
        physics.ctrl,
        memory,
        jacobian,
        physics.constraints.inertia,
        physics.diagonal_first,
        physics.bias,
        physics.constraints.qpos,
        physics.constraints.qvel,
        physics.grip_pos,
        physics.grip_mat,
        scratch,
    )


@no_alloc
def _find_awake(physics: Physics, wakes_all: bool) -> None:
    scene = physics.constraints
    for index, tree in enumerate(scene.trees):
        is_still = _below(scene.qvel[tree.first : tree.end], _REST_SPEED)
        rests = is_still and _below(scene.acceleration[tree.first : tree.end], _REST_ACCELERATION)
        physics.awake[index] = wakes_all or index == _ROBOT or not rests
    for weld in scene.welds:
        physics.awake[weld.tree] = True


@no_alloc
def _look(physics: Physics) -> None:
    """Work out all that the controller and the collisions read."""
    _mj_kinematics(physics.model, physics.data)
    _mj_centres(physics.model, physics.data)
    _mj_inertia(physics.model, physics.data)
    _mj_velocities(physics.model, physics.data)
    _mj_bias(physics.model, physics.data, 0, physics.bias.ctypes.data)


@no_alloc
def _move(physics: Physics, contacts: int) -> bool:
    """Add up the forces, and integrate over a substep. Return False if that diverges."""
    scene = physics.constraints
    _mj_passive(physics.model, physics.data)
    _mj_transmission(physics.model, physics.data)
    _mj_actuation(physics.model, physics.data)  # MuJoCo clips torques to the same limits as robosuite
    for dof in range(len(physics.bias)):
        scene.smooth_force[dof] = physics.passive_force[dof] - physics.bias[dof] + physics.actuator_force[dof]
    constraints.accelerate(scene, physics.collisions.contacts[:contacts], physics.awake)
    if not _below(scene.acceleration, DIVERGED_ABOVE):
        return False
    for dof in range(len(physics.qacc)):
        physics.qacc[dof] = scene.acceleration[dof]
    _mj_integrate(physics.model, physics.data)
    return _below(scene.qpos, DIVERGED_ABOVE) and _below(scene.qvel, DIVERGED_ABOVE)


@no_alloc
def _below(values: np.ndarray, bound: float) -> bool:
    """Return whether every magnitude is below `bound`. NaN is not."""
    below = True
    for value in values:
        below &= abs(value) < bound
    return below
