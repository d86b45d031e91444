"""Triangles as MuJoCo's OpenGL renderer draws them, and coarser copies for when they are smaller than a pixel.

A "soup" is float32 [F, 3, 8]: position, normal and texture coordinates at each corner of each triangle. Lighting is
computed at corners, so primitives must be cut into the same facets as MuJoCo's.
"""

from typing import NamedTuple

import mujoco
import numpy as np

CELLS = 0.00025 * 2 ** (np.arange(16) / 2)  # m; the grid of each level of detail
_GEOM = mujoco.mjtGeom


class _Mesh(NamedTuple):
    points: np.ndarray  # [V, 3]
    faces: np.ndarray  # [T, 4], as in `levels_of_detail`


def mesh_soup(model: mujoco.MjModel, mesh: int) -> np.ndarray:
    """Return the triangles of one of the model's meshes."""
    faces = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
    positions = model.mesh_vert[model.mesh_vertadr[mesh] + model.mesh_face[faces]]
    normals = model.mesh_normal[model.mesh_normaladr[mesh] + model.mesh_facenormal[faces]]
    if model.mesh_texcoordadr[mesh] >= 0:
        uv = model.mesh_texcoord[model.mesh_texcoordadr[mesh] + model.mesh_facetexcoord[faces]]
        return _soup(positions, normals, uv)
    flat = _unit(np.cross(positions[:, 1] - positions[:, 0], positions[:, 2] - positions[:, 0]))[:, None]
    at_crease = (normals * flat).sum(-1, keepdims=True) < 0.8
    return _soup(positions, np.where(at_crease, flat, normals))


def plane_soup(size: np.ndarray) -> np.ndarray:
    """Return the triangles of a plane, whose `size` is its two half sizes and the spacing of its grid."""
    lines = []
    for half in size[:2]:
        inner = int(half / size[2]) // 2 * 2
        lines.append(np.r_[-half, 2 * size[2] * np.arange(-inner // 2, inner // 2 + 1), half])
    x, y = np.meshgrid(*lines, indexing="ij")
    return _grid(np.stack([x, y, 0 * x], -1), np.array([0, 0, 1.0]))


def unit_soup(kind: int, size: np.ndarray) -> np.ndarray:
    """Return a primitive that takes its true shape when it is stretched by `size`."""
    if kind == _GEOM.mjGEOM_BOX:
        return _unit_box()
    angle, along = np.meshgrid(np.linspace(0, 2 * np.pi, 29), np.linspace(-1, 1, 17), indexing="ij")
    along = along[..., None]
    ring = np.stack([np.cos(angle), np.sin(angle), 0 * angle], -1)
    up = np.array([0, 0, 1.0])
    tube = _grid(ring + along * up, ring)
    if kind == _GEOM.mjGEOM_CYLINDER:
        caps = [_grid(ring * (1 - along) / 2 + sign * up, sign * up)[:, ::sign] for sign in (1, -1)]
        return np.concatenate([tube, *caps])
    sphere = ring * np.cos(along * np.pi / 2) + up * np.sin(along * np.pi / 2)
    if kind != _GEOM.mjGEOM_CAPSULE:
        return _grid(sphere, sphere)
    squash = size[0] / size  # so that the caps are round once stretched
    bottom = _grid(sphere[:, :9] * squash - up, sphere[:, :9] / squash)
    top = _grid(sphere[:, 8:] * squash + up, sphere[:, 8:] / squash)
    return np.concatenate([tube, bottom, top])


def _unit_box() -> np.ndarray:
    lines = np.linspace(-1, 1, 5)
    a, b = np.meshgrid(lines, lines, indexing="ij")
    sides = []
    for axis in range(3):
        for sign in (1, -1):
            points = np.roll(np.stack([np.full_like(a, sign), a, b], -1), axis, -1)
            sides.append(_grid(points, sign * np.eye(3)[axis])[:, ::sign])  # reversed corners face the other way
    return np.concatenate(sides)


def stretch(soup: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the soup, scaled along each axis."""
    return _soup(soup[..., :3] * scale, soup[..., 3:6] / scale, soup[..., 6:])


def project_plane(soup: np.ndarray, repeat: np.ndarray) -> None:
    """Set the coordinates of a 2D texture on a shape that has none."""
    soup[..., 6:] = soup[..., :2] * repeat * [0.5, -0.5] - 0.5


def project_cube(soup: np.ndarray, scale: np.ndarray, faces: int) -> None:
    """Set the coordinates of a cube map whose `faces` (1 or 6) are stacked in one image. A triangle takes one face."""
    points = soup[..., :3] * scale
    centre = points.mean(1)
    axis = np.abs(centre).argmax(-1)
    face = 2 * axis + (centre[np.arange(len(axis)), axis] < 0)
    x, y, z = np.eye(3)
    frames = np.array([[-z, -y, x], [z, -y, -x], [x, z, y], [x, -z, -y], [x, -y, z], [-x, -y, -z]])  # OpenGL's order
    local = np.einsum("fij,fcj->fci", frames[face], points)
    soup[..., 6:] = (local[..., :2] / np.maximum(local[..., 2:], 1e-9) + 1) / 2
    if faces == 6:
        soup[..., 7] = (soup[..., 7].clip(0.01, 0.99) + face[:, None]) / 6


def levels_of_detail(soup: np.ndarray, simplify: bool) -> dict[str, np.ndarray]:
    """Return the arrays that the rasteriser reads.

    points  [V, 3]     the positions of all levels, end to end
    faces   [T, 4]     three indices into the level's points, and the soup triangle that lends its corners
    corners [F, 3, 5]  normal and texture coordinates
    levels  [L, 4]     first point, points, first face, faces; level 0 is exact and level i uses CELLS[i - 1]
    """
    points, indices = np.unique(soup[..., :3].reshape(-1, 3), axis=0, return_inverse=True)
    faces = np.c_[indices.reshape(-1, 3), np.arange(len(soup))]
    parts = [_Mesh(points, faces)]
    levels = [[0, len(points), 0, len(faces)]]
    for cell in CELLS:
        coarse = _cluster(points, faces, cell) if simplify else parts[-1]
        first_point, point_count, first_face, face_count = levels[-1]
        if 12 <= len(coarse.faces) < 0.8 * face_count:
            parts.append(coarse)
            levels.append([first_point + point_count, len(coarse.points), first_face + face_count, len(coarse.faces)])
        else:  # it would save little, or be less than a box
            levels.append(levels[-1])
    return {
        "points": np.concatenate([part.points for part in parts]).astype(np.float32),
        "faces": np.concatenate([part.faces for part in parts]).astype(np.int32),
        "corners": np.ascontiguousarray(soup[..., 3:]),
        "levels": np.array(levels, np.int64),
    }


def _cluster(points: np.ndarray, faces: np.ndarray, cell: float) -> _Mesh:
    """Merge the points in each grid cell into the one that best fits the planes around them (a quadric fit)."""
    grid = np.floor((points - points.min(0)) / cell).astype(np.int64)
    group = np.unique(np.ravel_multi_index(tuple(grid.T), tuple(grid.max(0) + 1)), return_inverse=True)[1]
    merged = group[faces[:, :3]]

    def total(index: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(index, column, group.max() + 1) for column in values.T], -1)

    mean = total(group, points) / np.bincount(group)[:, None]
    corners = points[faces[:, :3]].astype(np.float64)
    cross = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    planes = np.repeat(cross[:, :, None] * _unit(cross)[:, None], 3, axis=0)  # area times n n'
    pull = np.einsum("nij,nj->ni", planes, corners.reshape(-1, 3) - mean[merged.ravel()])
    quadric = total(merged.ravel(), planes.reshape(-1, 9)).reshape(-1, 3, 3)
    quadric += (0.02 * np.trace(quadric, axis1=1, axis2=2) + 1e-20)[:, None, None] * np.eye(3)
    best = mean + np.linalg.solve(quadric, total(merged.ravel(), pull)[..., None])[..., 0].clip(-cell / 2, cell / 2)

    keep = (merged != np.roll(merged, 1, axis=1)).all(1)  # faces whose corners are still three points
    used, renumbered = np.unique(merged[keep], return_inverse=True)
    return _Mesh(best[used], np.c_[renumbered.reshape(-1, 3), faces[keep, 3]])


def _grid(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return two triangles for each cell of a grid [I, J, 3], facing along d/di x d/dj."""
    nodes = np.concatenate([points, np.broadcast_to(normals, points.shape)], -1)
    a = nodes[:-1, :-1]  # each cell's corners, in turn
    b = nodes[1:, :-1]
    c = nodes[1:, 1:]
    d = nodes[:-1, 1:]
    triangles = np.stack([a, b, d, b, c, d], 2).reshape(-1, 3, 6)
    return _soup(triangles[..., :3], triangles[..., 3:])


def _soup(positions: np.ndarray, normals: np.ndarray, uv: np.ndarray | None = None) -> np.ndarray:
    uv = np.zeros_like(positions[..., :2]) if uv is None else uv
    return np.concatenate([positions, _unit(normals), uv], -1).astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
