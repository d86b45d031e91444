"""robosuite's OSC_POSE controller and Panda gripper, compiled. The arm is joints 0 to 6; the fingers are 7 and 8."""

import math

import numpy as np

from vla_rl.sim._jit import kernel

compiled = kernel("_controller.py", "_stepping.py", _nrt=True)
lean = kernel("_controller.py", "_stepping.py", _nrt=False)  # allocates nothing, so it need not count references

METRES, RADIANS = 0.05, 0.5  # a full-scale action
KP, POSTURE_KP = 150.0, 10.0  # both critically damped
GRIPPER_SPEED, FINGER_TRAVEL = 0.01, 0.04  # of the range -1..1, each substep; m

# The controller's memory, one vector a row.
GOAL_POS, GOAL_ORI, GRIPPER, HOME, STALE = 0, 3, 12, 13, 20


def initial_memory(home: np.ndarray, grip_pos: np.ndarray, grip_mat: np.ndarray) -> np.ndarray:
    """The official controller is made at the home pose, and `set_init_state` does not tell it that the arm moved."""
    return np.concatenate([grip_pos, grip_mat, [0.0], home[:7], [1.0]])


@lean
def finger_targets(ctrl: np.ndarray, memory: np.ndarray, command: float) -> None:
    memory[GRIPPER] = min(max(memory[GRIPPER] + GRIPPER_SPEED * np.sign(command), -1.0), 1.0)
    ctrl[7] = FINGER_TRAVEL / 2 - FINGER_TRAVEL / 2 * memory[GRIPPER]
    ctrl[8] = -ctrl[7]


@compiled
def set_goal(memory: np.ndarray, action: np.ndarray, grip_pos: np.ndarray, grip_mat: np.ndarray) -> None:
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
        for j in range(3):
            row = rotation[i]
            memory[GOAL_ORI + 3 * i + j] = row[0] * grip_mat[j] + row[1] * grip_mat[3 + j] + row[2] * grip_mat[6 + j]


@lean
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
    work: np.ndarray,
) -> None:
    """tau = J' [L_pos f; L_ori t] + (M a - J' L J a) + bias, where L = (J M^-1 J')^-1 and a pulls toward home."""
    mass, factor, mobility, solved = work[0], work[1], work[2], work[3]
    wrench, posture, leak = work[4, 0], work[4, 1], work[4, 2]
    for i in range(7):
        for j in range(i + 1):  # MuJoCo stores a chain's row i as i + 1 entries
            mass[i, j] = mass[j, i] = inertia[i * (i + 1) // 2 + (i - j if diagonal_first else j)]
        posture[i] = POSTURE_KP * (memory[HOME + i] - qpos[i]) - 2 * math.sqrt(POSTURE_KP) * qvel[i]
    _cholesky(mass, factor, 0, 7)
    for i in range(6):
        for k in range(7):
            solved[i, k] = jacobian[i, k]
        _solve(factor, solved[i], 0, 7)
        for j in range(i + 1):
            mobility[i, j] = _dot(solved[i], jacobian[j])
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        twist = 0.0
        for axis in range(3):
            twist += grip_mat[3 * j + axis] * memory[GOAL_ORI + 3 * k + axis]
            twist -= grip_mat[3 * k + axis] * memory[GOAL_ORI + 3 * j + axis]
        wrench[i], wrench[3 + i] = KP * (memory[GOAL_POS + i] - grip_pos[i]), KP * twist / 2
    for i in range(6):
        wrench[i] -= 2 * math.sqrt(KP) * _dot(jacobian[i], qvel)
        leak[i] = _dot(jacobian[i], posture)
    for first in (0, 3):  # force and torque are decoupled apart
        _cholesky(mobility, factor, first, first + 3)
        _solve(factor, wrench, first, first + 3)
    _cholesky(mobility, factor, 0, 6)
    _solve(factor, leak, 0, 6)
    for i in range(7):
        ctrl[i] = bias[i] + _dot(mass[i], posture)
        for k in range(6):
            ctrl[i] += jacobian[k, i] * (wrench[k] - leak[k])


@lean
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Over the arm's seven joints."""
    total = 0.0
    for i in range(7):
        total += a[i] * b[i]
    return total


@lean
def _cholesky(matrix: np.ndarray, factor: np.ndarray, first: int, end: int) -> None:
    """Factor the diagonal block [first, end), reading only its lower triangle."""
    for i in range(first, end):
        for j in range(first, i + 1):
            rest = matrix[i, j]
            for k in range(first, j):
                rest -= factor[i, k] * factor[j, k]
            # The floor matters only at an exact singularity, where robosuite's pseudo-inverse is finite too.
            factor[i, j] = math.sqrt(max(rest, 1e-14)) if i == j else rest / factor[j, j]


@lean
def _solve(factor: np.ndarray, vector: np.ndarray, first: int, end: int) -> None:
    for i in range(first, end):
        for k in range(first, i):
            vector[i] -= factor[i, k] * vector[k]
        vector[i] /= factor[i, i]
    for i in range(end - 1, first - 1, -1):
        for k in range(i + 1, end):
            vector[i] -= factor[k, i] * vector[k]
        vector[i] /= factor[i, i]
