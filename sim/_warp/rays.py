"""A ray caster that looks as `sim/_render` does: four samples a pixel, lit corners, mipmaps, one mirror, translucency.

MuJoCo Warp's own renderer has another look, which has taken a policy from 50% to 0%.
"""

from typing import Any

import warp as wp

from vla_rl.sim._render import shading
from vla_rl.sim._render.textures import PATTERNS
from vla_rl.sim._scenes.starts import NOISE_LEVELS
from vla_rl.sim._warp.record import vector_at

wp.set_module_options({"enable_backward": False, "max_unroll": 1})
_FAR = 1e4
_SAMPLE_X = wp.vec4(0.625, 0.125, 0.875, 0.375)  # OpenGL's four sample points
_SAMPLE_Y = wp.vec4(0.125, 0.375, 0.625, 0.875)
_BACK_FACES = 6  # a ray passes through so many of one mesh, as OpenGL culls them
Corner: Any = wp.types.vector(5, float)  # normal, and texture coordinates


@wp.struct
class Texture:
    """The arrays of `textures.pyramid`."""

    texels: wp.array[int]
    mips: wp.array[wp.vec3i]


@wp.struct
class Shape:
    """A mesh, a texture and a material, fixed to a body."""

    mesh: wp.uint64
    corners: wp.array2d[Corner]
    body: int
    pose: wp.transform
    centre: wp.vec3
    radius: float
    texture: int  # -1 for none
    backdrop: int  # -1, or what to add to a row's pattern
    knob: int  # -1, or the qpos that must reach `threshold` for it to show
    threshold: float
    sky: bool
    colour: wp.vec3
    alpha: float
    specular: float
    shininess: float
    emission: float
    reflectance: float


@wp.struct
class Stage:
    """All that a frame shows. The first textures are the patterns.

    `poses` and `spheres` are by world; `lights`, `patterns` and `noise` are by row.
    """

    shapes: wp.array[Shape]
    textures: wp.array[Texture]
    poses: wp.array2d[wp.transform]
    spheres: wp.array2d[wp.vec4]  # centre and squared radius; a hidden shape's is negative
    lights: wp.array3d[float]
    patterns: wp.array[int]
    noise: wp.array[int]  # a seed, or -1 for none


@wp.struct
class _Eye:
    origin: wp.vec3
    axes: wp.mat33  # from a pixel's (x, y, 1) to its ray, whose length is 1 along the view
    headlight: wp.vec3
    world: int
    row: int


@wp.kernel
def draw(
    stage: Stage,
    rows: wp.array[int],
    cameras: wp.array[wp.transform],
    focal: float,
    near: float,
    salt: int,
    frames: wp.array4d[wp.uint8],
) -> None:
    """Draw one pixel of one world. `salt` gives each camera other noise."""
    world, y, x = wp.tid()
    size = frames.shape[1]
    turn = wp.quat_to_matrix(wp.transform_get_rotation(cameras[world]))
    half = 0.5 * float(size) / focal
    eye = _Eye()
    eye.origin = wp.transform_get_translation(cameras[world])
    eye.axes = turn * wp.mat33(1.0 / focal, 0.0, -half, 0.0, -1.0 / focal, half, 0.0, 0.0, -1.0)
    eye.headlight = turn * wp.vec3(0.0, 0.0, -1.0)
    eye.world = world
    eye.row = rows[world]

    centre = wp.vec3(float(x) + 0.5, float(y) + 0.5, 1.0)
    total = wp.vec3()
    colour = wp.vec3()
    shaded = wp.vec2i(-1)  # the hit that `colour` is of. Samples on one face share it
    for sample in range(4):
        pixel = wp.vec3(float(x) + _SAMPLE_X[sample], float(y) + _SAMPLE_Y[sample], 1.0)
        depth, solid, glass = _trace(stage, eye, pixel, near, -1)
        if solid[0] >= 0 and _is_mirror(stage.shapes[solid[0]], solid[1]):
            reflection = _reflected(stage, eye, pixel, centre, depth, solid[0])
            colour = wp.min(_shade(stage, eye, centre, solid, 1.0) + reflection, wp.vec3(1.0))
        elif solid[0] != shaded[0] or solid[1] != shaded[1]:
            colour = _shade(stage, eye, centre, solid, 1.0)
        shaded = solid
        if glass[0] >= 0:
            total += wp.lerp(colour, _shade(stage, eye, centre, glass, 1.0), stage.shapes[glass[0]].alpha)
        else:
            total += colour

    random = wp.rand_init(stage.noise[eye.row], (salt * size + y) * size + x)
    for channel in range(3):
        level = total[channel] * 255.0 / 4.0 + wp.where(stage.noise[eye.row] < 0, 0.0, NOISE_LEVELS * wp.randn(random))
        frames[eye.row, y, x, channel] = wp.uint8(wp.clamp(level + 0.5, 0.0, 255.0))


@wp.func
def _trace(stage: Stage, eye: _Eye, pixel: wp.vec3, near: float, mirror: int) -> tuple[float, wp.vec2i, wp.vec2i]:
    """Return the nearest opaque depth, the hit there, and the nearest translucent hit before it.

    A hit is a shape and a face, or -1 twice. A ray that comes out of shape `mirror` passes through it and the sky.
    """
    ray = eye.axes * pixel
    unit = wp.normalize(ray)
    solid = wp.vec2i(-1)
    glass = wp.vec2i(-1)
    solid_depth = float(_FAR)
    glass_depth = float(_FAR)
    for index in range(stage.shapes.shape[0]):
        sphere = stage.spheres[eye.world, index]
        if wp.length_sq(wp.cross(wp.vec3(sphere[0], sphere[1], sphere[2]) - eye.origin, unit)) > sphere[3]:
            continue
        if mirror >= 0 and (index == mirror or stage.shapes[index].sky):
            continue
        inverse = wp.transform_inverse(stage.poses[eye.world, index])
        origin = wp.transform_point(inverse, eye.origin)
        along = wp.transform_vector(inverse, ray)
        start = float(near)
        for _ in range(_BACK_FACES):
            hit = wp.mesh_query_ray(stage.shapes[index].mesh, origin + start * along, along, solid_depth - start)
            if not hit.result:
                break
            start += hit.t
            if hit.sign > 0.0:
                if stage.shapes[index].alpha == 1.0:
                    solid_depth = start
                    solid = wp.vec2i(index, hit.face)
                elif start < glass_depth:
                    glass_depth = start
                    glass = wp.vec2i(index, hit.face)
                break
            start += 1e-5
    return solid_depth, solid, wp.where(glass_depth < solid_depth, glass, wp.vec2i(-1))


@wp.func
def _is_mirror(shape: Shape, face: int) -> bool:
    return shape.reflectance > 0.0 and shape.corners[face, 0][2] > 0.99


@wp.func
def _reflected(stage: Stage, eye: _Eye, pixel: wp.vec3, centre: wp.vec3, depth: float, mirror: int) -> wp.vec3:
    """Return the colour that the mirror adds, from an eye on its other side."""
    normal = wp.transform_vector(stage.poses[eye.world, mirror], wp.vec3(0.0, 0.0, 1.0))
    flip = wp.identity(3, float) - 2.0 * wp.outer(normal, normal)
    point = eye.origin + depth * (eye.axes * pixel)
    origin = point + flip * (eye.origin - point)
    behind = _Eye(origin, flip * eye.axes, eye.headlight, eye.world, eye.row)  # type: ignore[call-arg]
    _depth, solid, _glass = _trace(stage, behind, pixel, depth + 1e-4, mirror)
    return _shade(stage, behind, centre, solid, stage.shapes[mirror].reflectance)


@wp.func
def _shade(stage: Stage, eye: _Eye, centre: wp.vec3, hit: wp.vec2i, gain: float) -> wp.vec3:
    """Return a hit's colour at the pixel's centre, which may lie just outside the triangle."""
    if hit[0] < 0:
        return wp.vec3()
    shape = stage.shapes[hit[0]]
    pose = stage.poses[eye.world, hit[0]]
    points = wp.mat33()  # a row for each corner
    colours = wp.mat33()
    u = wp.vec3()
    v = wp.vec3()
    for k in range(3):
        corner = shape.corners[hit[1], k]
        point = wp.transform_point(pose, wp.mesh_get_point(shape.mesh, 3 * hit[1] + k))
        normal = wp.transform_vector(pose, wp.vec3(corner[0], corner[1], corner[2]))
        points[k] = point - eye.origin
        colours[k] = _light(shape, stage.lights[eye.row], eye, point, normal, gain)
        u[k] = corner[3]
        v[k] = corner[4]

    # The barycentric weights are ratios of planes over the screen, as in `_render/shading.py`.
    ab = points[1] - points[0]
    ac = points[2] - points[0]
    planes = wp.matrix_from_rows(wp.cross(ab, ac), wp.cross(ac, points[0]), wp.cross(points[0], ab)) * eye.axes
    at = planes * centre
    if at[0] == 0.0:
        return colours[0]
    weights = wp.vec3(at[0] - at[1] - at[2], at[1], at[2]) / at[0]
    colour = wp.min(wp.max(weights * colours, wp.vec3()), wp.vec3(1.0))
    if shape.texture < 0:
        return colour

    index = shape.texture
    if shape.backdrop >= 0 and stage.patterns[eye.row] >= 0:
        index = (stage.patterns[eye.row] + shape.backdrop) % PATTERNS
    texture = stage.textures[index]
    stride = wp.vec2()  # the squared step in texels, for a pixel along x and along y
    for axis in range(2):
        d1 = planes[1, axis] - weights[1] * planes[0, axis]
        d2 = planes[2, axis] - weights[2] * planes[0, axis]
        slope = wp.vec3(-d1 - d2, d1, d2) / at[0]
        step = wp.vec2(wp.dot(slope, u) * float(texture.mips[0][1]), wp.dot(slope, v) * float(texture.mips[0][2]))
        stride[axis] = wp.length_sq(step)
    level = wp.clamp(0.5 * wp.log2(wp.max(wp.max(stride), 1.0)), 0.0, float(texture.mips.shape[0] - 1))
    place = wp.vec2(wp.dot(weights, u), wp.dot(weights, v))
    fine = _bilinear(texture, int(level), place)
    coarse = _bilinear(texture, int(wp.ceil(level)), place)
    return wp.cw_mul(colour, wp.lerp(fine, coarse, level - wp.floor(level)))


@wp.func
def _light(shape: Shape, lights: wp.array2d[float], eye: _Eye, point: wp.vec3, normal: wp.vec3, gain: float) -> wp.vec3:
    """Blinn-Phong with a local viewer. The first light is the headlight."""
    away = wp.normalize(point - eye.origin)
    colour = shape.emission * gain * shape.colour
    for index in range(lights.shape[0]):
        light = lights[index]
        aim = wp.where(index == 0, eye.headlight, vector_at(light, shading.DIRECTION))
        ray = aim
        spot = 1.0
        if light[shading.DIRECTIONAL] == 0.0:
            ray = wp.normalize(point - vector_at(light, shading.POSITION))
            inside = wp.dot(ray, aim)
            falloff = wp.pow(wp.max(inside, 0.0), light[shading.EXPONENT])
            spot = wp.where(inside >= light[shading.COS_CUTOFF], falloff, 0.0)
        facing = wp.max(-wp.dot(normal, ray), 0.0)
        gloss = wp.pow(wp.max(-wp.dot(normal, wp.normalize(ray + away)), 0.0), shape.shininess) * shape.specular
        matte = facing * vector_at(light, shading.DIFFUSE) + vector_at(light, shading.AMBIENT)
        shine = wp.where(facing > 0.0, gloss, 0.0) * vector_at(light, shading.SPECULAR)
        colour += spot * (gain * wp.cw_mul(matte, shape.colour) + shine)
    return wp.min(colour, wp.vec3(1.0))


@wp.func
def _bilinear(texture: Texture, level: int, place: wp.vec2) -> wp.vec3:
    mip = texture.mips[wp.clamp(level, 0, texture.mips.shape[0] - 1)]
    x = wp.clamp(place[0] - wp.floor(place[0]), 0.0, 1.0) * float(mip[1]) + 0.5
    y = wp.clamp(place[1] - wp.floor(place[1]), 0.0, 1.0) * float(mip[2]) + 0.5
    upper = wp.lerp(_texel(texture, mip, int(x) - 1, int(y) - 1), _texel(texture, mip, int(x), int(y) - 1), wp.frac(x))
    lower = wp.lerp(_texel(texture, mip, int(x) - 1, int(y)), _texel(texture, mip, int(x), int(y)), wp.frac(x))
    return wp.lerp(upper, lower, wp.frac(y))


@wp.func
def _texel(texture: Texture, mip: wp.vec3i, x: int, y: int) -> wp.vec3:
    """Indices wrap around, and stay in range even if they were made from NaN."""
    width = mip[1]
    height = mip[2]
    row = (wp.max(y, -1) + height) % height
    column = (wp.max(x, -1) + width) % width
    packed = texture.texels[mip[0] + row * width + column]
    return wp.vec3(float(packed & 255), float(packed >> 8 & 255), float(packed >> 16 & 255)) / 255.0
