"""The accelerations of one island, which is some kinematic trees that contacts join.

This is MuJoCo's convex problem (see "Computation" in its documentation), so it has the same one answer. An island has
about fifteen degrees of freedom, where the whole scene has fifty, and so Newton's method can use dense matrices.

The cost is (a - M^-1 f)' M (a - M^-1 f) / 2, plus a penalty for each constraint on its rows of `J a - reference`.
Shapes: n degrees of freedom, R rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim._cpu.kernels import inlined, no_alloc

TWO_WAY, ONE_WAY, CONE = range(3)  # kinds of constraint: dry friction or a weld; a limit; a contact with friction
MAX_ROWS = 6  # of a contact
_MAX_ITERATIONS = 100
_MAX_LINE_ITERATIONS = 40
_LINE_TOLERANCE = 0.01  # of the cost's slope at the start of a line

CONSTRAINT = np.dtype(
    [
        ("kind", np.int64),
        ("row", np.int64),  # its first
        ("rows", np.int64),
        ("first", np.int64),  # its rows of the Jacobian are zero outside the columns from `first` to `end`
        ("end", np.int64),
        ("contact", np.int64),  # -1 for a joint's
        ("stiffness", np.float64),  # of the penalty on its first row
        ("bound", np.float64),  # of a two-way force
        ("scale", np.float64, MAX_ROWS),  # for each row of a cone: in these units it is round, with the slope scale[0]
    ]
)


class Problem(NamedTuple):
    """Room for the largest island. An island of n fills the first n columns."""

    mass: np.ndarray  # M [n, n]
    constraints: np.ndarray
    jacobian: np.ndarray  # J [R, n]
    by_row: np.ndarray  # [4, R]
    by_dof: np.ndarray  # [6, n]
    hessian: np.ndarray  # [n, n], and then its Cholesky factor
    curvature: np.ndarray  # [MAX_ROWS + 1, MAX_ROWS]: of one constraint's penalty, and a row of scratch


# The rows of `by_row` and `by_dof`. The caller fills those whose names are public, and reads them afterwards.
REFERENCE, FORCE, _RESIDUAL, _ROW_STEP = range(4)
SMOOTH_FORCE, ACCELERATION, CONSTRAINT_FORCE, _GRADIENT, _STEP, _MASS_STEP = range(6)


def new_problem(dofs: int, constraints: int) -> Problem:
    """Return room for so many. What is never written to takes no memory."""
    return Problem(
        mass=np.zeros((dofs, dofs)),
        constraints=np.empty(constraints, CONSTRAINT),
        jacobian=np.empty((MAX_ROWS * constraints, dofs)),
        by_row=np.empty((4, MAX_ROWS * constraints)),
        by_dof=np.zeros((6, dofs)),
        hessian=np.zeros((dofs, dofs)),
        curvature=np.zeros((MAX_ROWS + 1, MAX_ROWS)),
    )


@no_alloc
def solve(problem: Problem, n: int, count: int, tolerance: float) -> None:
    """Solve for `count` constraints, starting from `ACCELERATION`, until a step is shorter than `tolerance`."""
    constraints = problem.constraints[:count]
    jacobian = problem.jacobian
    force = problem.by_row[FORCE]
    residual = problem.by_row[_RESIDUAL]
    row_step = problem.by_row[_ROW_STEP]
    acceleration = problem.by_dof[ACCELERATION]
    needed = problem.by_dof[CONSTRAINT_FORCE]  # M a - f, which the constraints must supply
    gradient = problem.by_dof[_GRADIENT]
    step = problem.by_dof[_STEP]
    mass_step = problem.by_dof[_MASS_STEP]
    rows = constraints[count - 1].row + constraints[count - 1].rows if count else 0

    _times_mass(problem.mass, acceleration, needed, n)
    for dof in range(n):
        needed[dof] -= problem.by_dof[SMOOTH_FORCE, dof]
    _times_jacobian(constraints, jacobian, acceleration, residual)
    for row in range(rows):
        residual[row] -= problem.by_row[REFERENCE, row]
        row_step[row] = 0.0
    _forces(constraints, residual, row_step, 0.0, force)

    for iteration in range(_MAX_ITERATIONS):
        _gradient(constraints, jacobian, needed, force, gradient, n)
        # The last Hessian is good enough to tell that nothing is left to do.
        if iteration and _newton_step(problem.hessian, gradient, step, n) < tolerance:
            break
        _hessian(problem, constraints, residual, n)
        _factor(problem.hessian, n)
        if not _newton_step(problem.hessian, gradient, step, n) >= tolerance:  # NaN ends it too
            break
        _times_mass(problem.mass, step, mass_step, n)
        _times_jacobian(constraints, jacobian, step, row_step)
        slopes = (_dot(gradient, step, 0, n), _dot(needed, step, 0, n), _dot(mass_step, step, 0, n))
        length = _line_search(constraints, residual, row_step, force, slopes)
        for dof in range(n):
            acceleration[dof] += length * step[dof]
            needed[dof] += length * mass_step[dof]
        for row in range(rows):
            residual[row] += length * row_step[row]


@no_alloc
def _line_search(
    constraints: np.ndarray, residual: np.ndarray, row_step: np.ndarray, force: np.ndarray, slopes: tuple
) -> float:
    """Return the length of step at which the cost's slope is about zero, and leave the forces there in `force`.

    `slopes` are the whole cost's at the start, that of its first term, and how fast the latter grows.
    """
    first_slope, smooth_slope, growth = slopes
    short, short_slope = 0.0, first_slope
    long, long_slope = math.inf, 0.0
    was_short = True
    length = 1.0
    for iteration in range(_MAX_LINE_ITERATIONS):
        slope = smooth_slope + length * growth - _forces(constraints, residual, row_step, length, force)
        if abs(slope) <= _LINE_TOLERANCE * abs(first_slope) or iteration == _MAX_LINE_ITERATIONS - 1:
            break
        # False position. An end that stays put has its slope halved, or a stiff contact there would stall the search.
        if slope < 0:
            short, short_slope = length, slope
            long_slope /= 2 if was_short else 1
        else:
            long, long_slope = length, slope
            short_slope /= 1 if was_short else 2
        was_short = slope < 0
        length = 2 * length if long == math.inf else short + (long - short) * short_slope / (short_slope - long_slope)
    return length


@no_alloc
def _forces(
    constraints: np.ndarray, residual: np.ndarray, row_step: np.ndarray, length: float, force: np.ndarray
) -> float:
    """Write each row's force at `residual + length * row_step`, and return the forces' product with `row_step`."""
    product = 0.0
    for constraint in constraints:
        row = constraint.row
        first = residual[row] + length * row_step[row]
        if constraint.kind == TWO_WAY:
            force[row] = min(max(-constraint.stiffness * first, -constraint.bound), constraint.bound)
        elif constraint.kind == ONE_WAY:
            force[row] = max(-constraint.stiffness * first, 0.0)
        else:
            slope = constraint.scale[0]
            sideways = 0.0
            for k in range(1, constraint.rows):
                force[row + k] = constraint.scale[k] * (residual[row + k] + length * row_step[row + k])
                sideways += force[row + k] ** 2
            pressure, grip = _cone_forces(constraint.stiffness, slope, slope * first, math.sqrt(sideways))
            force[row] = pressure * slope
            for k in range(1, constraint.rows):
                force[row + k] *= -grip * constraint.scale[k]
                product += force[row + k] * row_step[row + k]
        product += force[row] * row_step[row]
    return product


@no_alloc
def _cone_forces(stiffness: float, slope: float, normal: float, sideways: float) -> tuple[float, float]:
    """Return, in the round cone's units, the normal force, and the friction for each unit of sideways residual."""
    if normal >= slope * sideways:  # the two are parting
        return 0.0, 0.0
    stiffness /= slope * slope
    if slope * normal + sideways <= 0:  # sticking
        return -stiffness * normal, stiffness
    pressure = stiffness * (slope * sideways - normal) / (1 + slope * slope)
    return pressure, pressure * slope / sideways


@no_alloc
def _cone_curvature(constraint: Any, residual: np.ndarray, curvature: np.ndarray) -> bool:
    """Write the Hessian of a cone's penalty by its rows, and return whether it has any."""
    rows = constraint.rows
    scale = constraint.scale
    slope = scale[0]
    direction = curvature[MAX_ROWS]
    sideways = 0.0
    for k in range(1, rows):
        direction[k] = scale[k] * residual[constraint.row + k]
        sideways += direction[k] ** 2
    sideways = math.sqrt(sideways)
    normal = slope * residual[constraint.row]
    if normal >= slope * sideways:
        return False

    stiffness = constraint.stiffness / (slope * slope)
    if slope * normal + sideways <= 0:
        for i in range(rows):
            for j in range(rows):
                curvature[i, j] = stiffness * scale[i] ** 2 if i == j else 0.0
        return True

    _, grip = _cone_forces(constraint.stiffness, slope, normal, sideways)
    stiffness /= 1 + slope * slope
    curvature[0, 0] = stiffness * slope * slope
    for i in range(1, rows):
        direction[i] *= scale[i] / sideways
        curvature[0, i] = curvature[i, 0] = -stiffness * slope * slope * direction[i]
        for j in range(1, i + 1):
            curvature[i, j] = curvature[j, i] = (stiffness * slope * slope - grip) * direction[i] * direction[j]
        curvature[i, i] += grip * scale[i] ** 2
    return True


@no_alloc
def _hessian(problem: Problem, constraints: np.ndarray, residual: np.ndarray, n: int) -> None:
    """Write the lower triangle of the cost's Hessian."""
    hessian = problem.hessian
    jacobian = problem.jacobian
    curvature = problem.curvature
    for i in range(n):
        for j in range(i + 1):
            hessian[i, j] = problem.mass[i, j]
    for constraint in constraints:
        row = constraint.row
        if constraint.kind == CONE:
            is_curved = _cone_curvature(constraint, residual, curvature)
        else:
            curvature[0, 0] = constraint.stiffness
            is_within_bound = abs(constraint.stiffness * residual[row]) < constraint.bound
            is_curved = is_within_bound if constraint.kind == TWO_WAY else residual[row] < 0
        if not is_curved:
            continue
        rows = jacobian[row : row + constraint.rows]
        if constraint.rows == 3:  # with a constant count, the compiler unrolls the loops over the rows
            _add_curvature(hessian, rows, 3, curvature, constraint.first, constraint.end)
        elif constraint.rows == 4:
            _add_curvature(hessian, rows, 4, curvature, constraint.first, constraint.end)
        else:
            _add_curvature(hessian, rows, constraint.rows, curvature, constraint.first, constraint.end)


@inlined
def _add_curvature(
    hessian: np.ndarray, rows: np.ndarray, count: int, curvature: np.ndarray, first: int, end: int
) -> None:
    """Add one constraint's J' C J, for the `count` `rows` of its Jacobian. The last row of `curvature` is scratch."""
    weights = curvature[-1]
    for i in _unsigned_range(first, end):
        for k in range(count):
            weight = 0.0
            for other in range(count):
                weight += curvature[k, other] * rows[other, i]
            weights[k] = weight
        for j in _unsigned_range(first, i + 1):
            total = hessian[i, j]
            for k in range(count):
                total += weights[k] * rows[k, j]
            hessian[i, j] = total


@no_alloc
def _gradient(
    constraints: np.ndarray, jacobian: np.ndarray, needed: np.ndarray, force: np.ndarray, gradient: np.ndarray, n: int
) -> None:
    for dof in range(n):
        gradient[dof] = needed[dof]
    for constraint in constraints:
        for row in range(constraint.row, constraint.row + constraint.rows):
            if force[row]:
                for dof in _unsigned_range(constraint.first, constraint.end):
                    gradient[dof] -= force[row] * jacobian[row, dof]


@no_alloc
def _factor(matrix: np.ndarray, n: int) -> None:
    """Replace a lower triangle with its Cholesky factor, whose diagonal is stored inverted."""
    for i in range(n):
        for j in range(i):
            matrix[i, j] = (matrix[i, j] - _dot(matrix[i], matrix[j], 0, j)) * matrix[j, j]
        matrix[i, i] = 1 / math.sqrt(max(matrix[i, i] - _dot(matrix[i], matrix[i], 0, i), 1e-15))


@no_alloc
def _newton_step(factor: np.ndarray, gradient: np.ndarray, step: np.ndarray, n: int) -> float:
    """Write the step, and return its length."""
    for i in range(n):
        step[i] = (-gradient[i] - _dot(factor[i], step, 0, i)) * factor[i, i]
    for i in range(n - 1, -1, -1):
        step[i] *= factor[i, i]
        for j in _unsigned_range(0, i):
            step[j] -= factor[i, j] * step[i]
    return math.sqrt(_dot(step, step, 0, n))


@no_alloc
def _times_mass(mass: np.ndarray, vector: np.ndarray, out: np.ndarray, n: int) -> None:
    for dof in range(n):
        out[dof] = _dot(mass[dof], vector, 0, n)


@no_alloc
def _times_jacobian(constraints: np.ndarray, jacobian: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    for constraint in constraints:
        for row in range(constraint.row, constraint.row + constraint.rows):
            out[row] = _dot(jacobian[row], vector, constraint.first, constraint.end)


@no_alloc
def _dot(a: np.ndarray, b: np.ndarray, first: int, end: int) -> float:
    total = 0.0
    for index in _unsigned_range(first, end):
        total += a[index] * b[index]
    return total


@no_alloc
def _unsigned_range(first: int, end: int) -> range:
    """Numba tests a signed index for being negative, which keeps a loop from being vectorised."""
    return range(np.uint64(first), np.uint64(end))
