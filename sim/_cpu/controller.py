"""robosuite's OSC_POSE controller and Panda gripper, compiled. The arm is joints 0 to 6; the fingers are 7 and 8.

Rotation matrices are flat, row by row, as MuJoCo stores them. Positions are in the world's frame.
"""

import math

import numpy as np

from vla_rl.sim._cpu.kernels import compiled, no_alloc

METRES = 0.05  # how far a full-scale action moves the goal
RADIANS = 0.5  # how far it turns the goal
KP = 150.0  # the hand's stiffness; critically damped
POSTURE_KP = 10.0  # the pull toward the home pose; critically damped
GRIPPER_SPEED = 0.01  # of the range from -1 to 1, in each substep
FINGER_TRAVEL = 0.04  # m

# The controller's memory is one vector for each row. These are the offsets of its parts.
GOAL_POS = 0  # [3]
GOAL_ORI = 3  # [9]
GRIPPER = 12  # the fingers' set point, from -1 (open) to 1 (closed)
HOME = 13  # [7]: joint angles
STALE = 20  # 1 until the first substep, in which robosuite still holds its readings of the home pose
MEMORY_SIZE = 21


def initial_memory(home: np.ndarray, grip_pos: np.ndarray, grip_mat: np.ndarray) -> np.ndarray:
    """Return the memory of a controller that was made at the home pose.

    The official one is made there, and `set_init_state` does not tell it that the arm moved.
    """
    return np.concatenate([grip_pos, grip_mat, [0.0], home[:7], [1.0]])


@no_alloc
def finger_targets(ctrl: np.ndarray, memory: np.ndarray, command: float) -> None:
    """Move the gripper's set point one substep in the direction of `command`, and write the fingers' controls."""
    memory[GRIPPER] = min(max(memory[GRIPPER] + GRIPPER_SPEED * np.sign(command), -1.0), 1.0)
    ctrl[7] = FINGER_TRAVEL / 2 - FINGER_TRAVEL / 2 * memory[GRIPPER]
    ctrl[8] = -ctrl[7]


@compiled
def set_goal(memory: np.ndarray, action: np.ndarray, grip_pos: np.ndarray, grip_mat: np.ndarray) -> None:
    """Set the goal pose to the hand's present pose, moved and turned by `action`."""
    clipped = np.minimum(np.maximum(action[:6], -1.0), 1.0)
    memory[GOAL_POS : GOAL_POS + 3] = grip_pos + clipped[:3] * METRES
    turn = clipped[3:] * RADIANS
    if not turn.any():  # without a rotation command, the old goal stands
        return
    angle = math.sqrt(np.sum(turn * turn))
    quat = np.zeros(4, np.float32)  # robosuite rounds to single precision here; parity needs the same rounding
    quat[0] = math.cos(angle / 2)
    if angle > 0:
        quat[1:] = turn / angle * math.sin(angle / 2)
    quat *= math.sqrt(2.0 / np.dot(quat, quat))
    w, x, y, z = quat
    rotation = (
        (1.0 - y * y - z * z, np.float64(x * y - z * w), np.float64(x * z + y * w)),
        (np.float64(x * y + z * w), 1.0 - x * x - z * z, np.float64(y * z - x * w)),
        (np.float64(x * z - y * w), np.float64(y * z + x * w), 1.0 - x * x - y * y),
    )
    for i in range(3):
        row = rotation[i]
        for j in range(3):
            memory[GOAL_ORI + 3 * i + j] = row[0] * grip_mat[j] + row[1] * grip_mat[3 + j] + row[2] * grip_mat[6 + j]


@no_alloc
def arm_torques(
    ctrl: np.ndarray,
    memory: np.ndarray,
    jacobian: np.ndarray,
    inertia: np.ndarray,
    diagonal_first: bool,
    bias: np.ndarray,
    qpos: np.ndarray,
    qvel: np.ndarray,
    grip_pos: np.ndarray,
    grip_mat: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Write the operational-space torques into `ctrl`. `jacobian` is [6, nv], and `scratch` [5, 7, 7].

    tau = J' [L_pos f; L_ori t] + (M a - J' L J a) + bias, where L = (J M^-1 J')^-1 and a pulls toward home.
    """
    mass = scratch[0]  # M
    factor = scratch[1]  # the Cholesky factor last computed
    mobility = scratch[2]  # J M^-1 J', its lower triangle
    solved = scratch[3]  # J M^-1
    wrench = scratch[4, 0]  # [f; t], and later [L_pos f; L_ori t]
    posture = scratch[4, 1]  # a
    posture_wrench = scratch[4, 2]  # J a, and later L J a

    for i in range(7):
        row_start = i * (i + 1) // 2  # MuJoCo stores a chain's row i as i + 1 entries
        for j in range(i + 1):
            column = i - j if diagonal_first else j
            mass[i, j] = mass[j, i] = inertia[row_start + column]
        posture[i] = POSTURE_KP * (memory[HOME + i] - qpos[i]) - 2 * math.sqrt(POSTURE_KP) * qvel[i]

    _cholesky(mass, factor, 0, 7)
    for i in range(6):
        for k in range(7):
            solved[i, k] = jacobian[i, k]
        _solve(factor, solved[i], 0, 7)
        for j in range(i + 1):
            mobility[i, j] = _dot(solved[i], jacobian[j])

    for i in range(3):
        j = (i + 1) % 3
        k = (i + 2) % 3
        turn_error = 0.0  # component i of the cross products of the hand's axes with the goal's, summed
        for axis in range(3):
            turn_error += grip_mat[3 * j + axis] * memory[GOAL_ORI + 3 * k + axis]
            turn_error -= grip_mat[3 * k + axis] * memory[GOAL_ORI + 3 * j + axis]
        wrench[i] = KP * (memory[GOAL_POS + i] - grip_pos[i])
        wrench[3 + i] = KP * turn_error / 2
    for i in range(6):
        wrench[i] -= 2 * math.sqrt(KP) * _dot(jacobian[i], qvel)
        posture_wrench[i] = _dot(jacobian[i], posture)

    for first in (0, 3):  # robosuite decouples force from torque
        _cholesky(mobility, factor, first, first + 3)
        _solve(factor, wrench, first, first + 3)
    _cholesky(mobility, factor, 0, 6)
    _solve(factor, posture_wrench, 0, 6)

    for i in range(7):
        ctrl[i] = bias[i] + _dot(mass[i], posture)
        for k in range(6):
            ctrl[i] += jacobian[k, i] * (wrench[k] - posture_wrench[k])


@no_alloc
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return the dot product over the arm's seven joints."""
    total = 0.0
    for i in range(7):
        total += a[i] * b[i]
    return total


@no_alloc
def _cholesky(matrix: np.ndarray, factor: np.ndarray, first: int, end: int) -> None:
    """Factor the diagonal block [first, end), reading only its lower triangle."""
    for i in range(first, end):
        for j in range(first, i + 1):
            rest = matrix[i, j]
            for k in range(first, j):
                rest -= factor[i, k] * factor[j, k]
            # The floor matters only at an exact singularity, where robosuite's pseudo-inverse is finite too.
            factor[i, j] = math.sqrt(max(rest, 1e-14)) if i == j else rest / factor[j, j]


@no_alloc
def _solve(factor: np.ndarray, vector: np.ndarray, first: int, end: int) -> None:
    """Multiply `vector[first:end]`, in place, by the inverse of the block that `_cholesky` factored."""
    for i in range(first, end):
        for k in range(first, i):
            vector[i] -= factor[i, k] * vector[k]
        vector[i] /= factor[i, i]
    for i in range(end - 1, first - 1, -1):
        for k in range(i + 1, end):
            vector[i] -= factor[k, i] * vector[k]
        vector[i] /= factor[i, i]
