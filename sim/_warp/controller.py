"""`sim/_controller.py` as a kernel. The arm is joints 0 to 6; the fingers are 7 and 8."""

from typing import Any

import warp as wp

from vla_rl.sim import _controller as cpu
from vla_rl.sim._warp.record import CONTROLLER, matrix_of, put_vector, vector_at

wp.set_module_options({"enable_backward": False, "max_unroll": 3})
_GOAL_POS, _GOAL_ORI, _GRIPPER, _HOME = (CONTROLLER + at for at in (cpu.GOAL_POS, cpu.GOAL_ORI, cpu.GRIPPER, cpu.HOME))
_Vector: Any = wp.types.vector(7, float)  # a wrench uses six of its numbers
_Matrix: Any = wp.types.matrix((7, 7), float)


@wp.kernel
def control(
    first_substep: bool,
    site: int,
    root: int,
    rows: wp.array[int],
    actions: wp.array2d[float],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    inertia: wp.array2d[float],
    bias: wp.array2d[float],
    axes: wp.array2d[wp.spatial_vector],
    centres: wp.array2d[wp.vec3],
    site_pos: wp.array2d[wp.vec3],
    site_quat: wp.array2d[wp.quat],
    records: wp.array2d[float],
    ctrl: wp.array2d[float],
) -> None:
    world = wp.tid()
    record, action = records[world], actions[rows[world]]
    grip, turn = site_pos[world, site], matrix_of(site_quat[world, site])
    if first_substep:
        _set_goal(record, action, grip, turn)

    mass, jacobian, speed, posture = _Matrix(), _Matrix(), _Vector(), _Vector()
    for i in range(7):
        for j in range(i + 1):
            mass[i, j] = inertia[world, i * (i + 1) // 2 + j]
            mass[j, i] = mass[i, j]
        angular = wp.spatial_top(axes[world, i])
        linear = wp.spatial_bottom(axes[world, i]) + wp.cross(angular, grip - centres[world, root])
        for k in range(3):
            jacobian[k, i] = linear[k]
            jacobian[3 + k, i] = angular[k]
        speed[i] = qvel[world, i]
        posture[i] = cpu.POSTURE_KP * (record[_HOME + i] - qpos[world, i]) - 2.0 * wp.sqrt(cpu.POSTURE_KP) * speed[i]
    factor, mobility = _cholesky(mass, 0, 7), _Matrix()
    for i in range(6):
        mobility[i] = jacobian * _solve(factor, jacobian[i], 0, 7)

    offset, twist = vector_at(record, _GOAL_POS) - grip, wp.vec3()
    for k in range(3):
        wanted = wp.vec3(record[_GOAL_ORI + k], record[_GOAL_ORI + 3 + k], record[_GOAL_ORI + 6 + k])
        twist += 0.5 * wp.cross(wp.transpose(turn)[k], wanted)
    error = _Vector(offset[0], offset[1], offset[2], twist[0], twist[1], twist[2], 0.0)
    wrench = cpu.KP * error - 2.0 * wp.sqrt(cpu.KP) * (jacobian * speed)
    wrench = _solve(_cholesky(mobility, 3, 6), _solve(_cholesky(mobility, 0, 3), wrench, 0, 3), 3, 6)
    leak = _solve(_cholesky(mobility, 0, 6), jacobian * posture, 0, 6)
    torque = mass * posture + wp.transpose(jacobian) * (wrench - leak)
    for i in range(7):
        ctrl[world, i] = bias[world, i] + torque[i]

    if action[6] != 0.0:  # Warp's sign of zero is 1
        record[_GRIPPER] = wp.clamp(record[_GRIPPER] + cpu.GRIPPER_SPEED * wp.sign(action[6]), -1.0, 1.0)
    ctrl[world, 7] = 0.5 * cpu.FINGER_TRAVEL * (1.0 - record[_GRIPPER])
    ctrl[world, 8] = -ctrl[world, 7]


@wp.func
def _set_goal(record: wp.array[float], action: wp.array[float], grip: wp.vec3, turn: wp.mat33) -> None:
    put_vector(record, _GOAL_POS, grip + cpu.METRES * vector_at(action, 0))
    vector = cpu.RADIANS * vector_at(action, 3)
    if wp.length_sq(vector) > 0.0:  # without a rotation command, the old goal stands
        goal = wp.quat_to_matrix(wp.quat_from_axis_angle(wp.normalize(vector), wp.length(vector))) * turn
        for i in range(3):
            put_vector(record, _GOAL_ORI + 3 * i, goal[i])


@wp.func
def _cholesky(matrix: _Matrix, first: int, end: int) -> _Matrix:
    """Of the diagonal block [first, end)."""
    factor = _Matrix()
    for i in range(first, end):
        for j in range(first, i):
            factor[i, j] = (matrix[i, j] - wp.dot(factor[i], factor[j])) / factor[j, j]
        factor[i, i] = wp.sqrt(wp.max(matrix[i, i] - wp.dot(factor[i], factor[i]), 1e-6 * matrix[i, i]))
    return factor


@wp.func
def _solve(factor: _Matrix, vector: _Vector, first: int, end: int) -> _Vector:
    """Numbers outside the block are passed on."""
    solved = _Vector(vector)
    for i in range(first, end):
        for k in range(first, i):
            solved[i] = solved[i] - factor[i, k] * solved[k]
        solved[i] = solved[i] / factor[i, i]
    for i in range(end - 1, first - 1, -1):
        for k in range(i + 1, end):
            solved[i] = solved[i] - factor[k, i] * solved[k]
        solved[i] = solved[i] / factor[i, i]
    return solved
