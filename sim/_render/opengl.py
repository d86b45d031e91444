"""MuJoCo's own OpenGL renderer on EGL, for the fast engine: the official pixels, at the GPU's speed if there is one."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mujoco
import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._render import egl, textures
from vla_rl.sim._render.view import MUJOCO_CAMERAS, View, aim_camera_and_lights
from vla_rl.sim._scenes.assets import ensure_assets, package_dir
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.physics import fixture_bodies, place_fixtures


class Backdrop:
    """Swaps the textures of a scene's table, floor and walls in an OpenGL context."""

    def __init__(self, bundle: Bundle, model: mujoco.MjModel, context: mujoco.MjrContext) -> None:
        self._model = model
        self._context = context
        self._ids = {shape["texture_id"] for shape in bundle.meta["visuals"]["shapes"] if shape["backdrop"]}
        self._usual: dict[int, np.ndarray] = {}
        self._shown: int | None = None

    def show(self, patterns: int | None) -> None:
        """Show the patterns that `Appearance.patterns` means, or the usual textures for None."""
        if patterns == self._shown:
            return
        self._shown = patterns
        for texture in self._ids:
            pixels = self._model.tex(texture).data
            if texture not in self._usual:
                self._usual[texture] = pixels.copy()
            if patterns is None:
                pixels[:] = self._usual[texture]
            else:
                pattern = textures.pattern((patterns + texture) % textures.PATTERNS)
                pixels[..., :3] = textures.resize(pattern, *pixels.shape[:2])
            mujoco.mjr_uploadTexture(self._model, self._context, texture)


class OpenGlRenderer:
    """One thread owns the context and draws for all rows. Each task's full model is compiled once."""

    def __init__(self, cameras: tuple[str, ...], size: int) -> None:
        self._cameras = cameras
        self._size = size
        self._scenes: dict[Bundle, _Scene] = {}
        self._thread = ThreadPoolExecutor(1)
        self._context = self._thread.submit(_make_context, size).result()

    def draw(self, bundle: Bundle, view: View) -> np.ndarray:
        """Return uint8 [cameras, size, size, 3], upright."""
        return self._thread.submit(self._draw, bundle, view).result()

    def close(self) -> None:
        """Free the contexts, and end the thread."""
        self._thread.submit(self._free).result()
        self._thread.shutdown()

    def _draw(self, bundle: Bundle, view: View) -> np.ndarray:
        if bundle not in self._scenes:
            self._scenes[bundle] = _Scene(bundle, self._size)
        return self._scenes[bundle].draw(view, self._cameras)

    def _free(self) -> None:
        for scene in self._scenes.values():
            scene.context.free()
        self._scenes.clear()
        self._context.free()


def _make_context(size: int) -> Any:
    os.environ["MUJOCO_EGL_DEVICE_ID"] = str(egl.select_device())
    from mujoco.egl import GLContext

    try:
        context = GLContext(size, size)
        context.make_current()
    except (ImportError, RuntimeError) as error:
        raise UserError(f"EGL cannot make an OpenGL context ({error}). {egl.REMEDY}") from None
    return context


class _Scene:
    """One task's full model, with its meshes and textures in the OpenGL context."""

    def __init__(self, bundle: Bundle, size: int) -> None:
        xml = bundle.xml.replace("@assets@", str(ensure_assets())).replace("@robosuite@", str(package_dir("robosuite")))
        model = mujoco.MjModel.from_xml_string(xml)
        model.vis.global_.offwidth = size
        model.vis.global_.offheight = size
        model.site_rgba[:, 3] = bundle.meta["visuals"]["site_alpha"]
        self._bundle = bundle
        self._size = size
        self._model = model
        self._data = mujoco.MjData(model)
        self._scene = mujoco.MjvScene(model, maxgeom=2000)
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # hides the collision geoms
        self.context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._backdrop = Backdrop(bundle, model, self.context)

    def draw(self, view: View, cameras: tuple[str, ...]) -> np.ndarray:
        """Return uint8 [cameras, size, size, 3], upright."""
        model = self._model
        data = self._data
        meta = self._bundle.meta
        self._backdrop.show(view.appearance.patterns)
        aim_camera_and_lights(model, self._bundle.model, view.appearance)
        place_fixtures(model, fixture_bodies(meta), view.fixtures)
        model.site_rgba[[lamp["site"] for lamp in meta["visuals"]["lamps"]], 3] = view.lamps
        data.qpos[:] = view.qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_camlight(model, data)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.context)
        frames = np.empty((len(cameras), self._size, self._size, 3), np.uint8)
        viewport = mujoco.MjrRect(0, 0, self._size, self._size)
        camera = mujoco.MjvCamera()
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        for frame, name in zip(frames, cameras, strict=True):
            camera.fixedcamid = model.camera(MUJOCO_CAMERAS[name]).id
            mujoco.mjv_updateScene(model, data, self._options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene)
            mujoco.mjr_render(viewport, self._scene, self.context)
            mujoco.mjr_readPixels(frame, None, viewport, self.context)
        return frames[:, ::-1]
