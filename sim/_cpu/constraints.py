"""From contacts, limits, welds and dry friction to accelerations, an island at a time, by MuJoCo's soft constraints.

A "tree" is a kinematic tree: the robot, a free object, or one drawer. A "dof" is a degree of freedom.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._cpu import solver
from vla_rl.sim._cpu.collisions import FIXED, MAX_CONTACTS
from vla_rl.sim._cpu.kernels import inlined, no_alloc
from vla_rl.sim._cpu.solver import CONE, ONE_WAY, TWO_WAY, Problem
from vla_rl.sim._tier import tier

_TINY = 1e-15
_IMPEDANCES = (1e-4, 0.9999)

# MuJoCo's solref and solimp: a time constant and a damping ratio; and then the impedance at no depth and at full depth,
# that depth, and the midpoint and power of the curve between them.
_SOFTNESS = (np.float64, 7)
_DOF = np.dtype(
    [
        ("parent", np.int64),  # the dof before it in its tree, or -1
        ("root", np.int64),  # the body at whose subtree's centre of mass MuJoCo gives its motion
        ("qpos", np.int64),
        ("mobility", np.float64),  # its inverse inertia, roughly
        ("friction", np.float64),
        ("friction_softness", *_SOFTNESS),
        ("range", np.float64, 2),  # infinite without a limit
        ("margin", np.float64),
        ("limit_softness", *_SOFTNESS),
    ]
)
_TREE = np.dtype(
    [
        ("first", np.int64),  # its dofs
        ("end", np.int64),
        ("first_entry", np.int64),  # its part of the mass matrix
        ("end_entry", np.int64),
        ("island", np.int64),  # the lowest tree in it
        ("shift", np.int64),  # from its dofs to its island's columns
    ]
)
_SURFACE = np.dtype(
    [
        ("tree", np.int64),
        ("last_dof", np.int64),  # of those that move it, or -1
        ("mobility", np.float64),  # its body's inverse mass, roughly
        ("rows", np.int64),
        ("priority", np.int64),
        ("weight", np.float64),  # in the mean of two surfaces' softness
        ("margin", np.float64),
        ("gap", np.float64),
        ("friction", np.float64, 3),  # sliding, spinning and rolling
        ("softness", *_SOFTNESS),
    ]
)
_WELD = np.dtype(  # it pulls a free body to a pose
    [
        ("tree", np.int64),
        ("qpos", np.int64),
        ("mobility", np.float64, 2),  # along, and about an axis
        ("softness", *_SOFTNESS),
        ("target", np.float64, 7),
    ]
)


class Constraints(NamedTuple):
    """What `accelerate` needs of one model, and views of its data."""

    dofs: np.ndarray
    trees: np.ndarray
    surfaces: np.ndarray  # one for each geom
    welds: np.ndarray
    entries: np.ndarray  # [N, 2]: the row and column of each number of `inertia`
    timestep: float
    impratio: float
    tolerance: float
    qpos: np.ndarray
    qvel: np.ndarray
    inertia: np.ndarray
    motions: np.ndarray  # [nv, 6]: each dof's angular and linear motion
    centres: np.ndarray  # of each subtree's mass
    smooth_force: np.ndarray  # all forces but the constraints'
    constraint_force: np.ndarray
    acceleration: np.ndarray  # the last substep's, from which the next solution starts
    softness: np.ndarray  # scratch
    problem: Problem


def bind(
    model: mujoco.MjModel, data: mujoco.MjData, tolerance: float, movers: Sequence[dict[str, Any]] = ()
) -> Constraints:
    """Return the first argument of `accelerate`. `tolerance` is in m or rad, a second squared."""
    _check_model(model)
    entries = _mass_entries(model)
    trees = np.zeros(model.ntree, _TREE)
    for name, owners in (("", model.dof_treeid), ("_entry", model.dof_treeid[entries[:, 0]])):
        trees[f"first{name}"] = np.searchsorted(owners, np.arange(model.ntree))
        trees[f"end{name}"] = np.searchsorted(owners, np.arange(model.ntree), "right")
    return Constraints(
        dofs=_dof_table(model),
        trees=trees,
        surfaces=_surface_table(model),
        welds=_weld_table(model, movers),
        entries=entries,
        timestep=model.opt.timestep,
        impratio=model.opt.impratio,
        tolerance=tolerance,
        qpos=data.qpos,
        qvel=data.qvel,
        inertia=data.qM if tier() == "exact" else data.M,
        motions=data.cdof,
        centres=data.subtree_com,
        smooth_force=data.qfrc_smooth,
        constraint_force=data.qfrc_constraint,
        acceleration=data.qacc_warmstart,
        softness=np.zeros(7),
        problem=solver.new_problem(model.nv, MAX_CONTACTS + 3 * model.nv),
    )


def _check_model(model: mujoco.MjModel) -> None:
    """LIBERO's scenes have none of these."""
    solrefs = np.concatenate([model.geom_solref, model.jnt_solref, model.dof_solref])
    unsupported = {
        "equality constraints": model.neq,
        "tendons": model.ntendon,
        "explicit contact pairs": model.npair,
        "a ball joint with a limit": model.jnt_limited[model.jnt_type == mujoco.mjtJoint.mjJNT_BALL].any(),
        "a solref that is not positive": (solrefs <= 0).any(),
        "pyramidal friction cones": model.opt.cone != mujoco.mjtCone.mjCONE_ELLIPTIC,
    }
    for feature, is_there in unsupported.items():
        if is_there:
            raise UserError(f"This scene has {feature}, which the fast engine does not simulate. Use engine=official.")


def _mass_entries(model: mujoco.MjModel) -> np.ndarray:
    if tier() != "exact":
        return np.column_stack([np.repeat(np.arange(model.nv), model.M_rownnz), model.M_colind]).astype(np.int64)
    entries = []
    for dof in range(model.nv):
        ancestor = dof
        while ancestor >= 0:
            entries.append((dof, ancestor))
            ancestor = int(model.dof_parentid[ancestor])
    return np.array(entries)


def _dof_table(model: mujoco.MjModel) -> np.ndarray:
    joints = model.dof_jntid
    dofs = np.zeros(model.nv, _DOF)
    dofs["parent"] = model.dof_parentid
    dofs["root"] = model.body_rootid[model.dof_bodyid]
    dofs["qpos"] = model.jnt_qposadr[joints]
    dofs["mobility"] = model.dof_invweight0
    dofs["friction"] = model.dof_frictionloss
    dofs["friction_softness"] = np.hstack([model.dof_solref, model.dof_solimp])
    dofs["range"] = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.inf, np.inf])
    dofs["margin"] = model.jnt_margin[joints]
    dofs["limit_softness"] = np.hstack([model.jnt_solref, model.jnt_solimp])[joints]
    return dofs


def _weld_table(model: mujoco.MjModel, movers: Sequence[dict[str, Any]]) -> np.ndarray:
    welds = np.zeros(len(movers), _WELD)
    for weld, mover in zip(welds, movers, strict=True):
        weld["tree"] = model.dof_treeid[mover["dof"]]
        weld["qpos"] = mover["qpos"]
        weld["mobility"] = model.body_invweight0[model.dof_bodyid[mover["dof"]]]
        weld["softness"] = mover["softness"]
    return welds


def _surface_table(model: mujoco.MjModel) -> np.ndarray:
    bodies = model.geom_bodyid
    welds = model.body_weldid[bodies]
    surfaces = np.zeros(model.ngeom, _SURFACE)
    surfaces["tree"] = model.body_treeid[bodies]
    surfaces["last_dof"] = np.where(welds, model.body_dofadr[welds] + model.body_dofnum[welds] - 1, -1)
    surfaces["mobility"] = model.body_invweight0[bodies, 0]
    surfaces["rows"] = model.geom_condim
    surfaces["priority"] = model.geom_priority
    surfaces["weight"] = model.geom_solmix.clip(min=_TINY) if tier() == "exact" else 1.0  # the current tier has none
    surfaces["margin"] = model.geom_margin
    surfaces["gap"] = model.geom_gap
    surfaces["friction"] = model.geom_friction.clip(min=mujoco.mjMINMU)
    surfaces["softness"] = np.hstack([model.geom_solref, model.geom_solimp])
    return surfaces


@no_alloc
def accelerate(scene: Constraints, contacts: np.ndarray, awake: np.ndarray) -> None:
    """Write `acceleration`, `constraint_force` and the contacts' forces. A tree that is not awake is held still."""
    _find_islands(scene, contacts)
    for index in range(len(scene.trees)):
        tree = scene.trees[index]
        if not awake[index]:
            for dof in range(tree.first, tree.end):
                scene.qvel[dof] = 0.0
                scene.acceleration[dof] = 0.0
                scene.smooth_force[dof] = 0.0
                scene.constraint_force[dof] = 0.0
        elif tree.island == index:
            _solve_island(scene, contacts, index)


@no_alloc
def _find_islands(scene: Constraints, contacts: np.ndarray) -> None:
    trees = scene.trees
    for index in range(len(trees)):
        trees[index].island = index
    for contact in contacts:
        a = scene.surfaces[contact.geoms[0]].tree
        b = scene.surfaces[contact.geoms[1]].tree
        if a == FIXED or b == FIXED or trees[a].island == trees[b].island:
            continue
        lower = min(trees[a].island, trees[b].island)
        higher = max(trees[a].island, trees[b].island)
        for tree in trees:
            if tree.island == higher:
                tree.island = lower


@no_alloc
def _solve_island(scene: Constraints, contacts: np.ndarray, island: int) -> None:
    problem = scene.problem
    n = _load_trees(scene, island)
    count = 0
    for tree in scene.trees:
        if tree.island == island:
            for dof in range(tree.first, tree.end):
                count = _add_joint(scene, dof, dof + tree.shift, count)
    for weld in scene.welds:
        if scene.trees[weld.tree].island == island:
            count = _add_weld(scene, weld, count)
    for index in range(len(contacts)):
        contact = contacts[index]
        moving = max(scene.surfaces[contact.geoms[0]].tree, scene.surfaces[contact.geoms[1]].tree)
        if scene.trees[moving].island == island:
            count = _add_contact(scene, contact, index, count)

    solver.solve(problem, n, count, scene.tolerance)

    for tree in scene.trees:
        if tree.island == island:
            for dof in range(tree.first, tree.end):
                scene.acceleration[dof] = problem.by_dof[solver.ACCELERATION, dof + tree.shift]
                scene.constraint_force[dof] = problem.by_dof[solver.CONSTRAINT_FORCE, dof + tree.shift]
    for constraint in problem.constraints[:count]:
        if constraint.contact >= 0:
            contacts[constraint.contact].force = problem.by_row[solver.FORCE, constraint.row]


@no_alloc
def _load_trees(scene: Constraints, island: int) -> int:
    """Give an island's trees their columns, write their masses and forces there, and return how many there are."""
    mass = scene.problem.mass
    by_dof = scene.problem.by_dof
    n = 0
    for tree in scene.trees:
        if tree.island != island:
            continue
        tree.shift = n - tree.first
        for dof in range(tree.first, tree.end):
            by_dof[solver.SMOOTH_FORCE, n] = scene.smooth_force[dof]
            by_dof[solver.ACCELERATION, n] = scene.acceleration[dof]
            n += 1
            for column in range(n):
                mass[n - 1, column] = mass[column, n - 1] = 0.0
        for entry in range(tree.first_entry, tree.end_entry):
            row = scene.entries[entry, 0] + tree.shift
            column = scene.entries[entry, 1] + tree.shift
            mass[row, column] = mass[column, row] = scene.inertia[entry]
    return n


@inlined
def _add_joint(scene: Constraints, index: int, column: int, count: int) -> int:
    """Add a dof's dry friction, and any limit that it has reached, to `count` constraints. Return the new count."""
    problem = scene.problem
    dof = scene.dofs[index]
    speed = scene.qvel[index]
    if dof.friction > 0:
        constraint = _new_constraint(problem.constraints, count, TWO_WAY, 1, column, column + 1)
        constraint.stiffness, _, damping = _spring(dof.friction_softness, 0.0, dof.mobility, scene.timestep)
        constraint.bound = dof.friction
        problem.jacobian[constraint.row, column] = 1.0
        problem.by_row[solver.REFERENCE, constraint.row] = -damping * speed
        count += 1
    for end, inward in enumerate((1.0, -1.0)):
        depth = dof.margin - inward * (scene.qpos[dof.qpos] - dof.range[end])
        if depth > 0:
            constraint = _new_constraint(problem.constraints, count, ONE_WAY, 1, column, column + 1)
            constraint.stiffness, push, damping = _spring(dof.limit_softness, depth, dof.mobility, scene.timestep)
            problem.jacobian[constraint.row, column] = inward
            problem.by_row[solver.REFERENCE, constraint.row] = push - damping * inward * speed
            count += 1
    return count


@no_alloc
def _add_weld(scene: Constraints, weld: Any, count: int) -> int:
    """Add a weld's six rows to `count` constraints, and return the new count."""
    problem = scene.problem
    tree = scene.trees[weld.tree]
    pose = scene.qpos[weld.qpos : weld.qpos + 7]
    # The quaternion from the target's orientation to the body's.
    a, b, c, d = weld.target[3], -weld.target[4], -weld.target[5], -weld.target[6]
    w = a * pose[3] - b * pose[4] - c * pose[5] - d * pose[6]
    x = a * pose[4] + b * pose[3] + c * pose[6] - d * pose[5]
    y = a * pose[5] - b * pose[6] + c * pose[3] + d * pose[4]
    z = a * pose[6] + b * pose[5] - c * pose[4] + d * pose[3]
    errors = (pose[0] - weld.target[0], pose[1] - weld.target[1], pose[2] - weld.target[2], x, y, z)
    # How each error grows with the body's three linear, or three angular, velocities.
    slopes = (
        (1.0, 0.0, 0.0),
        (0.0, 1.0, 0.0),
        (0.0, 0.0, 1.0),
        (w / 2, -z / 2, y / 2),
        (z / 2, w / 2, -x / 2),
        (-y / 2, x / 2, w / 2),
    )
    depth = math.sqrt(errors[0] ** 2 + errors[1] ** 2 + errors[2] ** 2 + x * x + y * y + z * z)
    for row in range(6):
        dof = tree.first + 3 * (row // 3)
        column = dof + tree.shift
        constraint = _new_constraint(problem.constraints, count + row, TWO_WAY, 1, column, column + 3)
        constraint.stiffness, push, damping = _spring(weld.softness, depth, weld.mobility[row // 3], scene.timestep)
        constraint.bound = math.inf
        reference = -push * errors[row] / max(depth, _TINY)
        for axis in range(3):
            problem.jacobian[constraint.row, column + axis] = slopes[row][axis]
            reference -= damping * slopes[row][axis] * scene.qvel[dof + axis]
        problem.by_row[solver.REFERENCE, constraint.row] = reference
    return count + 6


@inlined
def _add_contact(scene: Constraints, contact: Any, index: int, count: int) -> int:
    """Add a contact to `count` constraints, unless it is too wide to press. Return the new count."""
    a = scene.surfaces[contact.geoms[0]]
    b = scene.surfaces[contact.geoms[1]]
    depth = max(a.margin, b.margin) - max(a.gap, b.gap) - contact.distance
    if depth <= 0:
        return count

    first = len(scene.dofs)
    end = 0
    for surface in (a, b):
        if surface.tree != FIXED:
            tree = scene.trees[surface.tree]
            first = min(first, tree.first + tree.shift)
            end = max(end, surface.last_dof + 1 + tree.shift)
    if a.priority > b.priority:  # the higher priority decides alone
        one, other = a, a
    elif b.priority > a.priority:
        one, other = b, b
    else:
        one, other = a, b
    rows = max(one.rows, other.rows)
    constraint = _new_constraint(scene.problem.constraints, count, CONE if rows > 1 else ONE_WAY, rows, first, end)
    constraint.contact = index
    for row in range(1, rows):
        kind = (row > 2) + (row > 3)  # two rows slide, one spins, and two roll
        constraint.scale[row] = max(one.friction[kind], other.friction[kind])
    constraint.scale[0] = constraint.scale[1] / scene.impratio**0.5

    share = one.weight / (one.weight + other.weight)
    for part in range(len(scene.softness)):
        scene.softness[part] = share * one.softness[part] + (1 - share) * other.softness[part]
    constraint.stiffness, push, damping = _spring(scene.softness, depth, a.mobility + b.mobility, scene.timestep)

    reference = scene.problem.by_row[solver.REFERENCE]
    for row in range(constraint.row, constraint.row + rows):
        reference[row] = 0.0
        for column in range(first, end):
            scene.problem.jacobian[row, column] = 0.0
    reference[constraint.row] = push
    _add_motion(scene, contact, constraint, a, -1.0, damping)
    _add_motion(scene, contact, constraint, b, 1.0, damping)
    return count + 1


@inlined
def _add_motion(scene: Constraints, contact: Any, constraint: Any, surface: Any, sign: float, damping: float) -> None:
    """Add how one surface moves at a contact, in the contact's frame: to the Jacobian, and as damping."""
    if surface.tree == FIXED:
        return
    jacobian = scene.problem.jacobian
    reference = scene.problem.by_row[solver.REFERENCE]
    frame = contact.frame
    shift = scene.trees[surface.tree].shift
    dof = surface.last_dof
    centre = scene.centres[scene.dofs[dof].root]
    x = contact.position[0] - centre[0]
    y = contact.position[1] - centre[1]
    z = contact.position[2] - centre[2]
    while dof >= 0:
        motion = scene.motions[dof]
        turn = (motion[0], motion[1], motion[2])
        move = (
            motion[3] + turn[1] * z - turn[2] * y,
            motion[4] + turn[2] * x - turn[0] * z,
            motion[5] + turn[0] * y - turn[1] * x,
        )
        for k in range(constraint.rows):
            axis, vector = (k, move) if k < 3 else (k - 3, turn)
            along = sign * (frame[axis, 0] * vector[0] + frame[axis, 1] * vector[1] + frame[axis, 2] * vector[2])
            jacobian[constraint.row + k, dof + shift] += along
            reference[constraint.row + k] -= damping * along * scene.qvel[dof]
        dof = scene.dofs[dof].parent


@inlined
def _new_constraint(constraints: np.ndarray, index: int, kind: int, rows: int, first: int, end: int) -> Any:
    constraint = constraints[index]
    constraint.kind = kind
    constraint.row = constraints[index - 1].row + constraints[index - 1].rows if index else 0
    constraint.rows = rows
    constraint.first = first
    constraint.end = end
    constraint.contact = -1
    return constraint


@no_alloc
def _spring(softness: np.ndarray, depth: float, mobility: float, timestep: float) -> tuple[float, float, float]:
    """Return a penalty's stiffness, the acceleration that pushes a constraint out of `depth`, and its damping."""
    lowest, highest = _IMPEDANCES
    seconds = max(softness[0], 2 * timestep)
    damping_ratio = softness[1]
    shallow = min(max(softness[2], lowest), highest)
    deep = min(max(softness[3], lowest), highest)
    width = softness[4]
    midpoint = min(max(softness[5], lowest), highest)
    power = max(softness[6], 1.0)

    if width <= _TINY:
        share = 0.5
    elif depth == 0 or depth >= width:
        share = min(depth / width, 1.0)
    elif depth <= midpoint * width:
        share = midpoint * _raised(depth / width / midpoint, power)
    else:
        share = 1 - (1 - midpoint) * _raised((1 - depth / width) / (1 - midpoint), power)
    impedance = shallow + share * (deep - shallow)
    stiffness = 1 / max((1 - impedance) / impedance * mobility, _TINY)
    return stiffness, impedance * depth / (deep * seconds * damping_ratio) ** 2, 2 / (deep * seconds)


@no_alloc
def _raised(base: float, power: float) -> float:
    """The power is nearly always 2, and `pow` is slow."""
    return base * base if power == 2 else base**power
