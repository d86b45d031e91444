"""Light the corners of the triangles that own a sample, as fixed-function OpenGL does. Compiled."""

from typing import Any

import numpy as np

from vla_rl.sim._render.lanes import at
from vla_rl.sim._render.raster import compiled, f32, inlined, lean, transform

# A light, in view space. A DIRECTIONAL one has no position.
POSITION, DIRECTION, AMBIENT, DIFFUSE, SPECULAR, COS_CUTOFF, EXPONENT, DIRECTIONAL, LIGHT_SIZE = 0, 3, 6, 9, 12, 15, 16, 17, 18
# A visible triangle. Planes over the screen give its barycentric weights, b1 = p1 / p0 and b2 = p2 / p0, and each
# attribute is a plane over those weights.
_PLANES = [(name, np.float32, 3) for name in ("p0", "p1", "p2", "red", "green", "blue", "u", "v")]
_RECORD = np.dtype([*_PLANES, ("owner", np.uint16), ("coarse", np.bool_), ("mirror", np.bool_)], align=True)
_BATCH = 256  # triangles lit together, small enough to stay in cache


@compiled
def visible_triangles(owner: np.ndarray, window: np.ndarray, count: int) -> np.ndarray:
    """[count + 1]: 1 for each drawn triangle that still owns a sample. Owner 0 is nothing."""
    visible = np.zeros(count, np.int32)
    for y in range(window[1], window[3]):
        samples = at(owner[y].ctypes.data, np.int32)
        for sample in range(4 * window[0], 4 * window[2]):
            visible[np.uint32(samples[sample])] = 1
    visible[0] = 0
    return visible


@compiled
def prepare(
    shapes: np.ndarray, poses: np.ndarray, spans: np.ndarray, drawn: np.ndarray, slots: np.ndarray, lights: np.ndarray, gain: float, focal: float, size: int
) -> np.ndarray:
    """The records of the visible triangles. Turns `slots` from flags into indices of those records.

    `spans` [S, 3] has each shape's level and its range in `drawn`. `gain` dims colours, as a mirror does.
    """
    records = np.empty(slots.sum(), _RECORD)
    corners = np.empty((12, 3 * _BATCH), np.float32)  # three rows each: position, normal, colour, scratch
    _fill(shapes, poses, spans, drawn, slots, lights, gain, focal, size, records, corners)
    return records


@lean
def _fill(
    shapes: np.ndarray, poses: np.ndarray, spans: np.ndarray, drawn: np.ndarray, slots: np.ndarray, lights: np.ndarray, gain: float, focal: float, size: int, records: np.ndarray, corners: np.ndarray
) -> None:
    total = 0
    for index in range(len(shapes)):
        shape, (level, first, end) = shapes[index], spans[index]
        pending = 0
        for name in range(first, end):
            if slots[name]:
                slots[name] = total + pending
                record = records[total + pending]
                record.owner = index
                _set_up(shape, level, drawn[name], poses[index], focal, size, record, corners, 3 * pending)
                pending += 1
            if pending == _BATCH or (pending and name == end - 1):
                _light(shape, lights, f32(gain), corners, 3 * pending)
                for triangle in range(pending):
                    record, i = records[total + triangle], 3 * triangle
                    _store(record.red, corners[6, i], corners[6, i + 1], corners[6, i + 2])
                    _store(record.green, corners[7, i], corners[7, i + 1], corners[7, i + 2])
                    _store(record.blue, corners[8, i], corners[8, i + 1], corners[8, i + 2])
                total, pending = total + pending, 0


@inlined
def _store(plane: np.ndarray, a: Any, b: Any, c: Any) -> None:
    """An attribute with these values at the three corners."""
    plane[0], plane[1], plane[2] = b - a, c - a, a


@inlined
def _set_up(
    shape: Any, level: int, face: int, pose: np.ndarray, focal: float, size: int, record: Any, corners: np.ndarray, column: int
) -> None:
    points, faces = at(shape.points + 12 * shape.levels[level, 0], np.float32), at(shape.faces + 16 * face, np.uint32)
    source = at(shape.corners + 60 * faces[3], np.float32)
    for corner in range(3):
        point, (x, y, z) = 3 * faces[corner], (source[5 * corner], source[5 * corner + 1], source[5 * corner + 2])
        position = transform(pose, points[point], points[point + 1], points[point + 2])
        for axis in range(3):
            corners[axis, column + corner] = position[axis]
            corners[3 + axis, column + corner] = pose[axis, 0] * x + pose[axis, 1] * y + pose[axis, 2] * z
    _store(record.u, source[3], source[8], source[13])
    _store(record.v, source[4], source[9], source[14])
    record.coarse, record.mirror = shape.levels[level, 2] > 0, shape.reflectance > 0 and source[2] > 0.99

    origin, b, c = _position(corners, column), _position(corners, column + 1), _position(corners, column + 2)
    one = (b[0] - origin[0], b[1] - origin[1], b[2] - origin[2])
    two = (c[0] - origin[0], c[1] - origin[1], c[2] - origin[2])
    _store_plane(record.p0, one, two, focal, size)
    _store_plane(record.p1, two, origin, focal, size)
    _store_plane(record.p2, origin, one, focal, size)


@inlined
def _position(corners: np.ndarray, column: int) -> tuple:
    return np.float64(corners[0, column]), np.float64(corners[1, column]), np.float64(corners[2, column])


@inlined
def _store_plane(plane: np.ndarray, a: tuple, b: tuple, focal: float, size: int) -> None:
    """ray . (a x b), as a plane over pixel indices."""
    x, y, z = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
    plane[0], plane[1], plane[2] = x, y, z * focal + (x + y) * (0.5 - size / 2)


@lean
def _light(shape: Any, lights: np.ndarray, gain: Any, corners: np.ndarray, count: int) -> None:
    """Blinn-Phong with a local viewer. The loops have no branches or calls, so that they vectorise."""
    diffuse, specular, spot, shininess = corners[9], corners[10], corners[11], shape.shininess
    px, py, pz, nx, ny, nz = corners[0], corners[1], corners[2], corners[3], corners[4], corners[5]
    for channel in range(3):
        corners[6 + channel, :count] = shape.emission * shape.colour[channel] * gain
    for light in lights:
        dx, dy, dz = light[DIRECTION], light[DIRECTION + 1], light[DIRECTION + 2]
        ox, oy, oz = light[POSITION], light[POSITION + 1], light[POSITION + 2]
        directional, cutoff, exponent = light[DIRECTIONAL] > 0, light[COS_CUTOFF], light[EXPONENT]
        for i in range(count):
            lx, ly, lz = _unit(
                -dx if directional else ox - px[i], -dy if directional else oy - py[i], -dz if directional else oz - pz[i]
            )
            vx, vy, vz = _unit(px[i], py[i], pz[i])
            hx, hy, hz = _unit(lx - vx, ly - vy, lz - vz)
            aim, facing = -(lx * dx + ly * dy + lz * dz), nx[i] * lx + ny[i] * ly + nz[i] * lz
            spot[i] = _power(aim, exponent) * f32(aim >= cutoff)
            diffuse[i] = max(facing, f32(0))
            specular[i] = _power(nx[i] * hx + ny[i] * hy + nz[i] * hz, shininess) * f32(facing > 0)
        for channel in range(3):
            colour, base = corners[6 + channel], shape.colour[channel] * gain
            a, d, s = base * light[AMBIENT + channel], base * light[DIFFUSE + channel], shape.specular * light[SPECULAR + channel]
            for i in range(count):
                colour[i] = min(colour[i] + spot[i] * (a + d * diffuse[i] + s * specular[i]), f32(1))


@inlined
def _unit(x: Any, y: Any, z: Any) -> tuple:
    scale = f32(1) / np.sqrt(x * x + y * y + z * z + f32(1e-20))
    return x * scale, y * scale, z * scale


@inlined
def _power(base: Any, exponent: Any) -> Any:
    """base ** exponent for a base up to 1, by series: libm's pow would not vectorise."""
    base = max(base, f32(0))
    t = (base - f32(1)) / (base + f32(1))
    s = t * t
    y = max(exponent * t * (f32(2) + s * (f32(2 / 3) + s * (f32(2 / 5) + s * f32(0.5)))), f32(-32)) * f32(1 / 64)
    result = f32(1) + y * (f32(1) + y * (f32(1 / 2) + y * f32(1 / 6)))
    for _ in range(6):
        result *= result
    return result
