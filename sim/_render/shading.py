"""Colour, as fixed-function OpenGL computes it: light at the corners, times a trilinear texture. Compiled.

Only triangles that own a sample are lit, and a pixel is shaded once for each triangle in it.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from vla_rl.sim._render.raster import at, compiled, f32, inlined, transform

# A light, in view space. A DIRECTIONAL one has no position.
POSITION, DIRECTION, AMBIENT, DIFFUSE, SPECULAR, COS_CUTOFF, EXPONENT, DIRECTIONAL, LIGHT_SIZE = 0, 3, 6, 9, 12, 15, 16, 17, 18
# A visible triangle. Planes over the screen give its barycentric weights, b1 = p1 / p0 and b2 = p2 / p0, and each
# attribute is a plane over those weights.
_PLANES = [(name, np.float32, 3) for name in ("p0", "p1", "p2", "red", "green", "blue", "u", "v")]
_RECORD = np.dtype([*_PLANES, ("owner", np.uint16), ("coarse", np.bool_), ("mirror", np.bool_)], align=True)
_BATCH = 256  # triangles lit together, small enough to stay in cache
u32, u64 = np.uint32, np.uint64
_LANES = u64(0x00FF00FF00FF)


@compiled
def visible_triangles(owner: np.ndarray, window: np.ndarray, count: int) -> np.ndarray:
    """[count + 1]: 1 for each drawn triangle that still owns a sample. Owner 0 is nothing."""
    visible = np.zeros(count, np.int32)
    for row in range(4 * window[1], 4 * window[3]):
        for name in owner[row, window[0] : window[2]]:
            visible[u32(name)] = 1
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
    corners = np.empty((9, 3 * _BATCH), np.float32)  # position, normal and the resulting colour, a row each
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
    return records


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


@compiled
def _light(shape: Any, lights: np.ndarray, gain: Any, corners: np.ndarray, count: int) -> None:
    """Blinn-Phong with a local viewer. The loops have no branches or calls, so that they vectorise."""
    diffuse, specular = np.empty(count, np.float32), np.empty(count, np.float32)
    spot, shininess = np.empty(count, np.float32), shape.shininess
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


@compiled
def resolve(
    shapes: np.ndarray, records: np.ndarray, slots: np.ndarray, owner: np.ndarray, window: np.ndarray, reflection: np.ndarray, image: np.ndarray
) -> None:
    """Average each pixel's samples into `image`, over what is already there where they are empty or translucent."""
    for y in range(u32(window[1]), u32(window[3])):
        for x in range(u32(window[0]), u32(window[2])):
            row = u32(4 * y)
            names = (owner[row, x], owner[u32(row + 1), x], owner[u32(row + 2), x], owner[u32(row + 3), x])
            red = green = blue = opacity = f32(0)
            todo = (names[0] > 0) | (names[1] > 0) << 1 | (names[2] > 0) << 2 | (names[3] > 0) << 3
            while todo:
                name = names[0] if todo & 1 else names[1] if todo & 2 else names[2] if todo & 4 else names[3]
                same = (names[0] == name, names[1] == name, names[2] == name, names[3] == name)
                todo &= ~(same[0] | same[1] << 1 | same[2] << 2 | same[3] << 3)
                record = records[u32(slots[u32(name)])]
                shape = shapes[record.owner]
                r, g, b = _fragment(shape, record, f32(x), f32(y))
                if record.mirror:
                    r, g = min(r + f32(reflection[y, x, 0]), f32(255)), min(g + f32(reflection[y, x, 1]), f32(255))
                    b = min(b + f32(reflection[y, x, 2]), f32(255))
                weight = f32(same[0] + same[1] + same[2] + same[3]) * f32(0.25) * shape.alpha
                red, green, blue, opacity = red + weight * r, green + weight * g, blue + weight * b, opacity + weight
            if opacity > 0:
                rest = f32(1) - opacity
                image[y, x, 0] = np.int32(red + rest * f32(image[y, x, 0]) + f32(0.5))
                image[y, x, 1] = np.int32(green + rest * f32(image[y, x, 1]) + f32(0.5))
                image[y, x, 2] = np.int32(blue + rest * f32(image[y, x, 2]) + f32(0.5))


@inlined
def _fragment(shape: Any, record: Any, x: Any, y: Any) -> tuple:
    """The triangle's colour, 0 to 255, at the pixel's centre, which may lie just outside it."""
    scale = f32(1) / _plane(record.p0, x, y)
    b1, b2 = _plane(record.p1, x, y) * scale, _plane(record.p2, x, y) * scale
    c1, c2 = b1, b2
    if record.coarse or not abs(b1) + abs(b2) < f32(1e3):
        # A merged triangle stands for a patch of the surface: reaching beyond it would invent colours.
        c1, c2 = _saturate(b1), _saturate(b2)
        excess = f32(1) / max(c1 + c2, f32(1))
        c1, c2 = c1 * excess, c2 * excess
    red, green = _saturate(_plane(record.red, c1, c2)), _saturate(_plane(record.green, c1, c2))
    blue = _saturate(_plane(record.blue, c1, c2))
    if not shape.mip_count:
        return red * f32(255), green * f32(255), blue * f32(255)

    mips, texels = at(shape.mips, np.int64), at(shape.texels, np.uint32)
    stride = f32(0)  # the larger of the squared steps through the texture, in texels, for one pixel along x and along y
    for axis in range(2):
        d1, d2 = record.p1[axis] - b1 * record.p0[axis], record.p2[axis] - b2 * record.p0[axis]
        du, dv = (d1 * record.u[0] + d2 * record.u[1]) * f32(mips[1]), (d1 * record.v[0] + d2 * record.v[1]) * f32(mips[2])
        stride = max(stride, (du * du + dv * dv) * scale * scale)
    # A float's bits are a piecewise linear log2, and the mip level is half of it. Its low 8 bits blend two levels.
    level = min(max((_bits(f32(stride)) - (127 << 23)) >> 16, 0), (shape.mip_count - 1) << 8)
    u, v = _plane(record.u, c1, c2), _plane(record.v, c1, c2)
    u, v = u - np.floor(u), v - np.floor(v)
    texel = _bilinear(texels, mips, u32(3 * (level >> 8)), u, v)
    if level & 255:
        blend = u64(level & 255)
        low, high = texel >> u64(8), _bilinear(texels, mips, u32(3 * (level >> 8) + 3), u, v) >> u64(8)
        texel = (low & _LANES) * (u64(256) - blend) + (high & _LANES) * blend
    unit = f32(1 / 256)
    red, blue = red * f32(np.uint16(texel)) * unit, blue * f32(np.uint16(texel >> u64(16))) * unit
    return red, green * f32(np.uint16(texel >> u64(32))) * unit, blue


@intrinsic
def _bits(context: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.int32))

    return types.int32(types.float32), build


@inlined
def _plane(plane: np.ndarray, x: Any, y: Any) -> Any:
    return plane[0] * x + plane[1] * y + plane[2]


@inlined
def _saturate(value: Any) -> Any:
    return min(value, f32(1)) if value > 0 else f32(0)


@inlined
def _bilinear(texels: np.ndarray, mips: np.ndarray, entry: Any, u: Any, v: Any) -> Any:
    """Red, blue and green, times 256, in three 16-bit lanes of one integer, so that one product weighs all three."""
    first, width, height = mips[entry], mips[u32(entry + 1)], mips[u32(entry + 2)]
    x, y = np.int32(u * f32(width << 8)) + 128, np.int32(v * f32(height << 8)) + 128
    right, down, x, y = x & 255, y & 255, x >> 8, y >> 8
    x0, x1 = (x if x else width) - 1, x if x < width else 0
    top, bottom = first + ((y if y else height) - 1) * width, first + (y if y < height else 0) * width
    both = (right * down + 128) >> 8
    upper = _tap(texels, top + x0, 256 - right - down + both) + _tap(texels, top + x1, right - both)
    return upper + _tap(texels, bottom + x0, down - both) + _tap(texels, bottom + x1, both)


@inlined
def _tap(texels: np.ndarray, index: int, weight: int) -> Any:
    packed = u64(texels[u64(index)])
    return ((packed | packed << u64(24)) & _LANES) * u64(weight)
