"""One frame, in up to three layers: what the one mirror shows, the opaque shapes, and the translucent ones. Compiled.

A pose or a view is a [3, 4] rigid transform. A window is a rectangle of pixels: left, top, right, bottom.
"""

from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim._render import occlusion, pixels, shading
from vla_rl.sim._render.coverage import BATCH_TABLE_SIZE
from vla_rl.sim._render.kernels import compiled
from vla_rl.sim._render.raster import FACE_COUNT, PADDING, POINT_COUNT, draw_shape, level_in_view, transform
from vla_rl.sim._render.shading import END_DRAWN, FIRST_DRAWN, LEVEL


class Stage(NamedTuple):
    """What all layers of a frame share."""

    shapes: np.ndarray
    poses: np.ndarray  # [S, 3, 4], in the world
    lights: np.ndarray
    focal: float  # pixels
    near: float  # m
    depth: np.ndarray  # see `raster.draw_shape`
    owner: np.ndarray


class Layer(NamedTuple):
    """What differs between the layers of a frame."""

    shown: np.ndarray  # bool [S]
    world_to_view: np.ndarray
    winding: float  # 1, or -1 in a mirror, which turns front faces into back faces
    gain: float  # dims the colours
    window: np.ndarray


@compiled
def draw(
    shapes: np.ndarray,
    wanted: np.ndarray,
    body_pos: np.ndarray,
    body_mat: np.ndarray,
    lamps: np.ndarray,
    lights: np.ndarray,
    camera_pos: np.ndarray,
    camera_mat: np.ndarray,
    focal: float,
    near: float,
    background_depth: np.ndarray,
    depth: np.ndarray,
    owner: np.ndarray,
    image: np.ndarray,
) -> None:
    """Draw the `wanted` shapes into `image`, wherever they are nearer than `background_depth`."""
    size = len(image)
    view = _world_to_view(camera_pos, camera_mat)
    lights = lights.copy()
    lights[0, shading.DIRECTION : shading.DIRECTION + 3] = view[2, :3]  # the headlight

    poses = _world_poses(shapes, body_pos, body_mat)
    opaque = np.zeros(len(shapes), np.bool_)
    translucent = np.zeros(len(shapes), np.bool_)
    mirror = -1
    for index, shape in enumerate(shapes):
        if shape.lamp < 0 or lamps[shape.lamp]:
            opaque[index] = shape.alpha == 1
            translucent[index] = shape.alpha < 1
        if shape.reflectance > 0 and wanted[index]:
            mirror = index
    stage = Stage(shapes, poses, lights, focal, near, depth, owner)

    reflection = image  # never read, unless there is a mirror
    if mirror >= 0:
        reflection = np.zeros_like(image)
        layer = _mirror_layer(stage, mirror, opaque, view, size)
        depth[layer.window[1] : layer.window[3]].ravel().fill(0)
        _draw_layer(stage, layer, image, reflection)
    _copy(background_depth.ravel(), depth.ravel())
    whole = np.array([0, 0, size, size])
    _draw_layer(stage, Layer(opaque & wanted, view, 1.0, 1.0, whole), reflection, image)
    translucent &= wanted
    _draw_layer(
        stage, Layer(translucent, view, 1.0, 1.0, _window_of(stage, translucent, view, size)), reflection, image
    )


@compiled
def nearest(
    shapes: np.ndarray,
    shown: np.ndarray,
    body_pos: np.ndarray,
    body_mat: np.ndarray,
    camera_pos: np.ndarray,
    camera_mat: np.ndarray,
    focal: float,
    near: float,
    offset: np.ndarray,
    depth: np.ndarray,
    owner: np.ndarray,
) -> np.ndarray:
    """Fill `depth` and `owner` from the shapes' exact meshes. Return where each shape's range of owners ends.

    The picture is moved by `offset` [2], in pixels.
    """
    size = len(depth)
    view = _world_to_view(camera_pos, camera_mat)
    for axis in range(2):
        view[axis] += offset[axis] / focal * view[2]
    poses = _world_poses(shapes, body_pos, body_mat)
    depth.ravel().fill(0)
    owner.ravel().fill(0)
    window = np.array([0, 0, size, size])
    most_points = 0
    total_faces = 0
    for shape in shapes:
        most_points = max(most_points, shape.levels[0, POINT_COUNT])
        total_faces += shape.levels[0, FACE_COUNT]
    scratch = _scratch(most_points, total_faces)
    tiles = occlusion.empty_tiles(size)

    pose = np.empty((3, 4))
    ends = np.empty(len(shapes), np.int64)
    count: Any = np.int64(1)
    exact: Any = np.int64(0)
    for index, shape in enumerate(shapes):
        _compose(view, poses[index], pose)
        if shown[index] and level_in_view(shape, pose, focal, near, size, window) >= 0:
            count = draw_shape(shape, exact, pose, focal, near, 1.0, window, depth, owner, tiles, *scratch, count)
        ends[index] = count
    return ends


@compiled
def _scratch(most_points: int, total_faces: int) -> tuple:
    """Return the last three arrays that `draw_shape` takes."""
    screen = np.empty((most_points + PADDING, 4), np.float32)
    return screen, np.empty(BATCH_TABLE_SIZE, np.int32), np.empty(total_faces + 2, np.int32)


@compiled
def _world_to_view(camera_pos: np.ndarray, camera_mat: np.ndarray) -> np.ndarray:
    view = np.zeros((3, 4))
    for axis, sign in enumerate((1, -1, -1)):  # MuJoCo's cameras look along -z, with y up
        view[axis, :3] = sign * camera_mat[axis::3]
        view[axis, 3] = -np.sum(view[axis, :3] * camera_pos)
    return view


@compiled
def _world_poses(shapes: np.ndarray, body_pos: np.ndarray, body_mat: np.ndarray) -> np.ndarray:
    body_pose = np.empty((3, 4))
    poses = np.empty((len(shapes), 3, 4))
    for index, shape in enumerate(shapes):
        body_pose[:, :3] = body_mat[shape.body].reshape(3, 3)
        body_pose[:, 3] = body_pos[shape.body]
        _compose(body_pose, shape.pose, poses[index])
    return poses


@compiled
def unpack(image: np.ndarray, frame: np.ndarray) -> None:
    """Write colours that are packed as 0x00BBGGRR into uint8 [size, size, 3]."""
    for y in range(len(frame)):
        packed = image[y]
        channels = frame[y].ravel()
        for x in range(len(frame)):
            colour = packed[x]
            channels[3 * x] = colour
            channels[3 * x + 1] = colour >> 8
            channels[3 * x + 2] = colour >> 16


@compiled
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """Numba's slice assignment is ten times slower than this loop."""
    for i in range(len(source)):
        target[i] = source[i]


@compiled
def _draw_layer(stage: Stage, layer: Layer, reflection: np.ndarray, image: np.ndarray) -> None:
    """Draw one layer into `image`. A mirror among its shapes adds the colours of `reflection`."""
    size = len(image)
    shapes = stage.shapes
    window = layer.window
    poses = np.empty_like(stage.poses)  # in view space
    spans = np.zeros((len(shapes), 3), np.int64)  # see `shading.prepare`
    most_points = 0
    total_faces = 0
    for index, shape in enumerate(shapes):
        _compose(layer.world_to_view, stage.poses[index], poses[index])
        level = -1
        if layer.shown[index]:
            level = level_in_view(shape, poses[index], stage.focal, stage.near, size, window)
        spans[index, LEVEL] = level
        if level >= 0:
            most_points = max(most_points, shape.levels[level, POINT_COUNT])
            total_faces += shape.levels[level, FACE_COUNT]
    if not total_faces or window[0] >= window[2] or window[1] >= window[3]:
        return

    stage.owner[window[1] : window[3]].ravel().fill(0)
    screen, batch, drawn = _scratch(most_points, total_faces)
    count: Any = np.int64(1)  # owner 0 is no triangle. For a bare 1, Numba would compile the callees twice
    tiles = occlusion.empty_tiles(size)
    measured = 0  # the rank of the shapes that `tiles` were measured for
    order = _drawing_order(shapes)
    for index in order:
        shape = shapes[index]
        if spans[index, LEVEL] < 0:
            continue
        if _rank(shape) > measured and layer.winding > 0:
            measured = _rank(shape)
            occlusion.measure(stage.depth, tiles)
        if shape.sky and tiles.min() > 0:
            continue
        spans[index, FIRST_DRAWN] = count
        count = draw_shape(
            shape,
            spans[index, LEVEL],
            poses[index],
            stage.focal,
            stage.near,
            layer.winding,
            window,
            stage.depth,
            stage.owner,
            tiles,
            screen,
            batch,
            drawn,
            count,
        )
        spans[index, END_DRAWN] = count
    if count == 1:
        return

    lights = _lights_in_view(stage.lights, layer.world_to_view)
    triangles, mappings = shading.prepare(
        shapes, poses, spans, order, drawn[:count], lights, layer.gain, stage.focal, size
    )
    pixels.resolve(shapes, triangles, mappings, stage.owner, window, reflection, image)


@compiled
def _rank(shape: Any) -> int:
    """The floor and the walls are mostly hidden, so they come after other shapes, and the sky after them."""
    if shape.sky:
        return 2
    return 1 if shape.body == 0 and shape.alpha == 1 else 0


@compiled
def _drawing_order(shapes: np.ndarray) -> np.ndarray:
    return np.array([index for rank in range(3) for index in range(len(shapes)) if _rank(shapes[index]) == rank])


@compiled
def _lights_in_view(world_lights: np.ndarray, view: np.ndarray) -> np.ndarray:
    lights = world_lights.copy()
    for light in lights:
        px, py, pz = light[shading.POSITION : shading.POSITION + 3]
        dx, dy, dz = light[shading.DIRECTION : shading.DIRECTION + 3]
        for axis in range(3):
            light[shading.POSITION + axis] = transform(view, px, py, pz)[axis]
            light[shading.DIRECTION + axis] = transform(view, dx, dy, dz)[axis] - view[axis, 3]
    return lights


@compiled
def _mirror_layer(stage: Stage, mirror: int, opaque: np.ndarray, view: np.ndarray, size: int) -> Layer:
    """Return the layer that shows in the top of shape `mirror`: the opaque shapes that stand above it, upside down."""
    pose = stage.poses[mirror]
    bounds = stage.shapes[mirror].bounds
    normal = pose[:, 2]
    height = np.sum(normal * pose[:, 3]) + bounds[1, 2]
    flip = np.zeros((3, 4))
    for axis in range(3):
        flip[axis, :3] = -2 * normal[axis] * normal
        flip[axis, 3] = 2 * height * normal[axis]
        flip[axis, axis] += 1
    mirrored_view = np.empty((3, 4))
    _compose(view, flip, mirrored_view)

    shown = np.zeros(len(stage.shapes), np.bool_)
    for index, shape in enumerate(stage.shapes):
        top = np.sum(normal * stage.poses[index, :, 3])
        for axis in range(3):
            slope = np.sum(normal * stage.poses[index, :, axis])
            top += max(slope * shape.bounds[0, axis], slope * shape.bounds[1, axis])
        shown[index] = opaque[index] and top > height and index != mirror and not shape.sky

    pose_in_view = np.empty((3, 4))
    _compose(view, pose, pose_in_view)
    top_face = bounds.copy()
    top_face[0, 2] = bounds[1, 2]
    window = _window_of_box(top_face, pose_in_view, stage.focal, stage.near, size)
    return Layer(shown, mirrored_view, -1.0, np.float64(stage.shapes[mirror].reflectance), window)


@compiled
def _window_of(stage: Stage, shown: np.ndarray, view: np.ndarray, size: int) -> np.ndarray:
    """Return a window around the shapes that are `shown`."""
    window = np.array([size, size, 0, 0])
    pose = np.empty((3, 4))
    for index, shape in enumerate(stage.shapes):
        if not shown[index]:
            continue
        _compose(view, stage.poses[index], pose)
        own = _window_of_box(shape.bounds.copy(), pose, stage.focal, stage.near, size)
        if own[0] < own[2] and own[1] < own[3]:
            for axis in range(2):
                window[axis] = min(window[axis], own[axis])
                window[2 + axis] = max(window[2 + axis], own[2 + axis])
    return window


@compiled
def _window_of_box(bounds: np.ndarray, pose: np.ndarray, focal: float, near: float, size: int) -> np.ndarray:
    """Return a window around a box, whose `pose` is in view space."""
    corners = np.empty((8, 3))
    for corner in range(8):
        corners[corner] = transform(pose, bounds[corner & 1, 0], bounds[corner >> 1 & 1, 1], bounds[corner >> 2, 2])
    window = np.array([size, size, 0, 0])
    for corner in range(8):
        own = corners[corner]
        if own[2] < near:
            continue
        for axis in range(3):
            other = corners[corner ^ 1 << axis]
            share = (own[2] - near) / (own[2] - other[2]) if other[2] < near else 1.0  # of the edge that is in front
            for along in (0.0, share):
                scale = focal / (own[2] + along * (other[2] - own[2]))
                for side in range(2):
                    pixel = int(size / 2 + scale * (own[side] + along * (other[side] - own[side])))
                    window[side] = min(window[side], pixel)
                    window[2 + side] = max(window[2 + side], pixel + 1)
    return np.minimum(np.maximum(window, 0), size)


@compiled
def _compose(outer: np.ndarray, inner: np.ndarray, result: np.ndarray) -> None:
    """Write the product of two rigid transforms into `result`."""
    for i in range(3):
        for j in range(4):
            result[i, j] = outer[i, 0] * inner[0, j] + outer[i, 1] * inner[1, j] + outer[i, 2] * inner[2, j]
        result[i, 3] += outer[i, 3]
