"""`sim/_cpu/controller.py` as a kernel. The arm is joints 0 to 6; the fingers are 7 and 8."""

from typing import Any

import warp as wp

from vla_rl.sim._cpu import controller as cpu
from vla_rl.sim._warp.record import CONTROLLER, matrix_of, put_vector, vector_at

wp.set_module_options({"enable_backward": False, "max_unroll": 3})
_GOAL_POS = CONTROLLER + cpu.GOAL_POS
_GOAL_ORI = CONTROLLER + cpu.GOAL_ORI
_GRIPPER = CONTROLLER + cpu.GRIPPER
_HOME = CONTROLLER + cpu.HOME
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
    """Write each world's arm torques and finger targets for one substep. `root` is the robot's first body."""
    world = wp.tid()
    record = records[world]
    action = actions[rows[world]]
    grip_pos = site_pos[world, site]
    grip_mat = matrix_of(site_quat[world, site])
    if first_substep:
        _set_goal(record, action, grip_pos, grip_mat)

    mass = _Matrix()
    jacobian = _Matrix()
    speed = _Vector()
    posture = _Vector()
    for i in range(7):
        for j in range(i + 1):
            mass[i, j] = inertia[world, i * (i + 1) // 2 + j]
            mass[j, i] = mass[i, j]
        angular = wp.spatial_top(axes[world, i])
        linear = wp.spatial_bottom(axes[world, i]) + wp.cross(angular, grip_pos - centres[world, root])
        for k in range(3):
            jacobian[k, i] = linear[k]
            jacobian[3 + k, i] = angular[k]
        speed[i] = qvel[world, i]
        posture[i] = cpu.POSTURE_KP * (record[_HOME + i] - qpos[world, i]) - 2.0 * wp.sqrt(cpu.POSTURE_KP) * speed[i]
    factor = _cholesky(mass, 0, 7)
    mobility = _Matrix()
    for i in range(6):
        mobility[i] = jacobian * _solve(factor, jacobian[i], 0, 7)

    offset = vector_at(record, _GOAL_POS) - grip_pos
    turn_error = wp.vec3()
    for k in range(3):
        wanted = wp.vec3(record[_GOAL_ORI + k], record[_GOAL_ORI + 3 + k], record[_GOAL_ORI + 6 + k])
        turn_error += 0.5 * wp.cross(wp.transpose(grip_mat)[k], wanted)
    error = _Vector(offset[0], offset[1], offset[2], turn_error[0], turn_error[1], turn_error[2], 0.0)
    wrench = cpu.KP * error - 2.0 * wp.sqrt(cpu.KP) * (jacobian * speed)
    wrench = _solve(_cholesky(mobility, 0, 3), wrench, 0, 3)
    wrench = _solve(_cholesky(mobility, 3, 6), wrench, 3, 6)
    posture_wrench = _solve(_cholesky(mobility, 0, 6), jacobian * posture, 0, 6)
    torque = mass * posture + wp.transpose(jacobian) * (wrench - posture_wrench)
    for i in range(7):
        ctrl[world, i] = bias[world, i] + torque[i]

    if action[6] != 0.0:  # Warp's sign of zero is 1
        record[_GRIPPER] = wp.clamp(record[_GRIPPER] + cpu.GRIPPER_SPEED * wp.sign(action[6]), -1.0, 1.0)
    ctrl[world, 7] = 0.5 * cpu.FINGER_TRAVEL * (1.0 - record[_GRIPPER])
    ctrl[world, 8] = -ctrl[world, 7]


@wp.func
def _set_goal(record: wp.array[float], action: wp.array[float], grip_pos: wp.vec3, grip_mat: wp.mat33) -> None:
    put_vector(record, _GOAL_POS, grip_pos + cpu.METRES * vector_at(action, 0))
    turn = cpu.RADIANS * vector_at(action, 3)
    if wp.length_sq(turn) > 0.0:  # without a rotation command, the old goal stands
        goal = wp.quat_to_matrix(wp.quat_from_axis_angle(wp.normalize(turn), wp.length(turn))) * grip_mat
        for i in range(3):
            put_vector(record, _GOAL_ORI + 3 * i, goal[i])


@wp.func
def _cholesky(matrix: _Matrix, first: int, end: int) -> _Matrix:
    """Return the factor of the diagonal block [first, end)."""
    factor = _Matrix()
    for i in range(first, end):
        for j in range(first, i):
            factor[i, j] = (matrix[i, j] - wp.dot(factor[i], factor[j])) / factor[j, j]
        factor[i, i] = wp.sqrt(wp.max(matrix[i, i] - wp.dot(factor[i], factor[i]), 1e-6 * matrix[i, i]))
    return factor


@wp.func
def _solve(factor: _Matrix, vector: _Vector, first: int, end: int) -> _Vector:
    """Return `vector` times the inverse of the factored block. Numbers outside the block are passed on."""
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
