"""Visibility: which triangle is nearest at each of a pixel's four samples. Compiled.

View space is x right, y down, z forward.
"""

import math
from typing import Any

import numpy as np

from vla_rl.sim._jit import kernel
from vla_rl.sim._render.lanes import as_bits, at, load, store, where
from vla_rl.sim._render.meshes import CELLS

f32 = np.float32
_SOURCES, _FAST = (
    [f"_render/{name}.py" for name in ("lanes", "raster", "shading", "pixels", "cpu")],
    {"contract", "arcp", "nsz"},
)
compiled = kernel(*_SOURCES, fastmath=_FAST, _nrt=True)
# For code that allocates nothing. Numba otherwise counts references to every array, atomically, in the inner loops.
lean = kernel(*_SOURCES, fastmath=_FAST, _nrt=False)
inlined = kernel(*_SOURCES, fastmath=_FAST, _nrt=False, forceinline=True)

# OpenGL's four sample points, in each of four pixels side by side.
_SAMPLE_X = (np.arange(4)[:, None] + [0.625, 0.125, 0.875, 0.375]).astype(f32).ravel()
_SAMPLE_Y = np.tile([0.125, 0.375, 0.625, 0.875], 4).astype(f32)
_INSET = f32(0.124)  # no sample is nearer than this to its pixel's border
_WIDE_PIXELS = 12  # wider triangles are worth finding each row's ends for
_OVERLAP = 1e-6  # triangles are grown by this share, so that rounding leaves no gap between them
PADDING = 4  # pixels past the end of each row of samples, for the last vector
_CELL_PIXELS = 1.7  # a mesh is drawn at the coarsest level whose cells look no larger than this

# A mesh, a texture and a material, fixed to a body. Meshes and textures are given by address: all tasks share them.
SHAPE = np.dtype(
    [
        *(
            (name, np.int64)
            for name in ("body", "lamp", "sky", "points", "faces", "corners", "texels", "mips", "mip_count")
        ),
        ("fixed", np.bool_),  # the same in every frame of every episode
        ("levels", np.int64, (len(CELLS) + 1, 4)),
        ("pose", np.float64, (3, 4)),
        ("bounds", np.float64, (2, 3)),
        ("colour", np.float32, 3),
        ("texture_size", np.float32, 2),
        *((name, np.float32) for name in ("alpha", "specular", "shininess", "emission", "reflectance")),
    ],
    align=True,
)


@lean
def level_in_view(shape: Any, pose: np.ndarray, focal: float, near: float, size: int, window: np.ndarray) -> int:
    """The level of detail to draw, or -1 if the shape's box lies outside `window`: x0, y0, x1, y1 in pixels."""
    outside = 31
    for corner in range(8):
        x, y, z = transform(
            pose, shape.bounds[corner & 1, 0], shape.bounds[corner >> 1 & 1, 1], shape.bounds[corner >> 2, 2]
        )
        outside &= _sides(x, y, z, focal, near, size / 2, (window[0], window[1], window[2], window[3]))
    if outside:
        return -1
    squared = 0.0
    for axis in range(3):
        eye = -(pose[0, axis] * pose[0, 3] + pose[1, axis] * pose[1, 3] + pose[2, axis] * pose[2, 3])
        squared += max(shape.bounds[0, axis] - eye, eye - shape.bounds[1, axis], 0.0) ** 2
    level = 0
    for cell in CELLS:
        level += cell < _CELL_PIXELS * math.sqrt(squared) / focal
    return level


@inlined
def _sides(x: float, y: float, z: float, focal: float, near: float, centre: float, window: tuple) -> int:
    """A bit for each side of the view that a point lies beyond; the lowest is the near plane."""
    x, y = focal * x + centre * z, focal * y + centre * z
    before = (x < window[0] * z) << 1 | (y < window[1] * z) << 2
    return (z < near) | before | (x > window[2] * z) << 3 | (y > window[3] * z) << 4


@inlined
def rows(pose: np.ndarray) -> tuple:
    """A [3, 4] transform as tuples, which stay in registers where an array would be read again after every store."""
    x, y, z = pose[0], pose[1], pose[2]
    return (x[0], x[1], x[2], x[3]), (y[0], y[1], y[2], y[3]), (z[0], z[1], z[2], z[3])


@inlined
def transform(pose: Any, x: Any, y: Any, z: Any) -> tuple:
    return (
        pose[0][0] * x + pose[0][1] * y + pose[0][2] * z + pose[0][3],
        pose[1][0] * x + pose[1][1] * y + pose[1][2] * z + pose[1][3],
        pose[2][0] * x + pose[2][1] * y + pose[2][2] * z + pose[2][3],
    )


@lean
def draw_shape(
    shape: Any,
    level: int,
    pose: np.ndarray,
    focal: float,
    near: float,
    winding: float,
    window: np.ndarray,
    depth: np.ndarray,
    owner: np.ndarray,
    screen: np.ndarray,
    sides: np.ndarray,
    drawn: np.ndarray,
    count: int,
) -> int:
    """Rasterise the shape's front faces. Each one that covers a sample is appended to `drawn`; returns the new count.

    depth holds 1/z, and owner an index into `drawn`; both are [size, size + PADDING, 4].
    `screen` [V + 4, 3] and `sides` [V] are scratch space.
    """
    first_point, point_count, first_face, face_count = shape.levels[level]
    points, faces = at(shape.points + 12 * first_point, np.float32), at(shape.faces, np.uint32)
    centre, bounds = len(depth) / 2, (window[0], window[1], window[2], window[3])
    matrix = rows(pose)
    for point in range(point_count):
        x, y, z = transform(matrix, points[3 * point], points[3 * point + 1], points[3 * point + 2])
        inverse = 1 / z
        screen[point, 0], screen[point, 1] = centre + focal * x * inverse, centre + focal * y * inverse
        screen[point, 2] = inverse if z >= near else -1.0
        sides[point] = _sides(x, y, z, focal, near, centre, bounds)

    limits = (f32(window[0]), f32(window[1]), f32(window[2]), f32(window[3]))
    polygon = screen[point_count:]
    # Most faces are culled, in no predictable order, so a pass without branches lists the rest first.
    first = end = count
    for face in range(first_face, first_face + face_count):
        i, j, k = faces[4 * face], faces[4 * face + 1], faces[4 * face + 2]
        a, b, c = _row(screen, i), _row(screen, j), _row(screen, k)
        front = ((b[0] - a[0]) * (c[1] - a[1]) - (c[0] - a[0]) * (b[1] - a[1])) * f32(winding) < 0
        drawn[np.uint32(end)] = face
        end += ((sides[i] & sides[j] & sides[k]) == 0) & (front | ((sides[i] | sides[j] | sides[k]) & 1 == 1))

    for candidate in range(first, end):
        face = drawn[np.uint32(candidate)]
        i, j, k = faces[4 * face], faces[4 * face + 1], faces[4 * face + 2]
        a, b, c = _row(screen, i), _row(screen, j), _row(screen, k)
        if min(a[2], b[2], c[2]) > 0:
            covered = _triangle(a, b, c, winding, limits, depth, owner, count)
        else:
            covered = False
            for corner in range(2, _clip(points, (i, j, k), pose, focal, near, centre, screen, polygon)):
                a, b, c = _row(polygon, 0), _row(polygon, corner - 1), _row(polygon, corner)
                covered |= _triangle(a, b, c, winding, limits, depth, owner, count)
        drawn[np.uint32(count)] = face
        count += covered
    return count


@inlined
def _row(table: np.ndarray, index: Any) -> tuple:
    return table[index, 0], table[index, 1], table[index, 2]


@lean
def _clip(
    points: Any,
    corners: tuple,
    pose: np.ndarray,
    focal: float,
    near: float,
    centre: float,
    screen: np.ndarray,
    polygon: np.ndarray,
) -> int:
    """Cut a triangle at the near plane. Fills `polygon` with screen corners, and returns how many."""
    count = 0
    for edge in range(3):
        i, j = corners[edge], corners[(edge + 1) % 3]
        if screen[i, 2] > 0:
            polygon[count, 0], polygon[count, 1], polygon[count, 2] = _row(screen, i)
            count += 1
        if (screen[i, 2] > 0) != (screen[j, 2] > 0):
            i, j = min(i, j), max(i, j)  # both triangles along an edge must cut it at the very same point
            a = transform(pose, points[3 * i], points[3 * i + 1], points[3 * i + 2])
            b = transform(pose, points[3 * j], points[3 * j + 1], points[3 * j + 2])
            share = min(max((near - a[2]) / (b[2] - a[2] + 1e-30), 0.0), 1.0)
            polygon[count, 0] = centre + focal * (a[0] + share * (b[0] - a[0])) / near
            polygon[count, 1] = centre + focal * (a[1] + share * (b[1] - a[1])) / near
            polygon[count, 2] = 1 / near
            count += 1
    return count


@inlined
def _triangle(
    a: tuple, b: tuple, c: tuple, winding: float, limits: tuple, depth: np.ndarray, owner: np.ndarray, name: int
) -> bool:
    """Test four pixels at a time against the triangle's barycentric weights. Returns whether it won any sample."""
    left, top = int(max(min(a[0], b[0], c[0]) + _INSET, limits[0])), int(max(min(a[1], b[1], c[1]) + _INSET, limits[1]))
    right, bottom = min(max(a[0], b[0], c[0]) - _INSET, limits[2]), min(max(a[1], b[1], c[1]) - _INSET, limits[3])
    # Double precision, and an origin near the triangle: corners cut by the near plane lie far off the screen.
    ax, ay = np.float64(a[0]), np.float64(a[1])
    bx, by, cx, cy = b[0] - ax, b[1] - ay, c[0] - ax, c[1] - ay
    area = bx * cy - cx * by
    if not area * winding < 0:
        return False
    b_x, b_y, c_x, c_y = cy / area, -cx / area, -by / area, bx / area
    xs, ys = load(at(_SAMPLE_X.ctypes.data, np.float32), 0), load(at(_SAMPLE_Y.ctypes.data, np.float32), 0)
    b_first = xs * b_x + ys * b_y + ((left - ax) * b_x + (top - ay) * b_y)
    c_first = xs * c_x + ys * c_y + ((left - ax) * c_x + (top - ay) * c_y)
    depths, owners, won = at(depth.ctypes.data, np.float32), at(owner.ctypes.data, np.int32), 0
    for y in range(top, math.ceil(bottom)):
        b_row, c_row = b_first + f32(y - top) * f32(b_y), c_first + f32(y - top) * f32(c_y)
        span = (0.0, np.float64(right - left))
        if right - left > _WIDE_PIXELS:
            b_start, c_start = (left - ax) * b_x + (y - ay) * b_y, (left - ax) * c_x + (y - ay) * c_y
            span = _narrow(_narrow(span, b_start, b_x, b_y), c_start, c_x, c_y)
            span = _narrow(span, 1 - b_start - c_start, -b_x - c_x, -b_y - c_y)
        for x in range(left + int(span[0]), left + math.ceil(span[1]), 4):
            b_weight, c_weight = b_row + f32(x - left) * f32(b_x), c_row + f32(x - left) * f32(c_x)
            inverse, first = b_weight * (b[2] - a[2]) + c_weight * (c[2] - a[2]) + a[2], 4 * (y * depth.shape[1] + x)
            inside = (b_weight > -_OVERLAP) & (c_weight > -_OVERLAP) & (b_weight + c_weight < 1 + _OVERLAP)
            nearer = inside & (inverse >= load(depths, first))
            store(depths, first, where(nearer, inverse, load(depths, first)))
            store(owners, first, where(nearer, name, load(owners, first)))
            won |= as_bits(nearer)
    return won != 0


@inlined
def _narrow(span: tuple, start: float, along_x: float, along_y: float) -> tuple:
    """Cut `span` to where a weight is positive anywhere in the height of a row of pixels."""
    low, high = span
    edge = -(start + max(along_y, 0.0)) / along_x
    if along_x > 0:
        return min(max(low, edge), high), high
    return (low, max(min(high, edge), low)) if along_x < 0 else span
