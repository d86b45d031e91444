"""What a renderer is asked to draw."""

from dataclasses import dataclass

import mujoco
import numpy as np

CAMERAS = {"agentview": "agentview", "wrist": "robot0_eye_in_hand"}  # our names, and MuJoCo's


@dataclass(frozen=True)
class Look:
    """How an episode departs from the official look. The defaults are no departure."""

    camera_offset: tuple[float, ...] = (0.0, 0.0, 0.0)  # m, in the world; the agent camera
    camera_turn: tuple[float, ...] = (0.0, 0.0, 0.0)  # rad, a rotation vector in the camera's own frame
    light_gain: tuple[float, ...] = (1.0, 1.0, 1.0)  # red, green, blue; the scene's lights, not the headlight
    light_offset: tuple[float, ...] = (0.0, 0.0, 0.0)  # m
    patterns: int | None = None  # backdrop texture t shows pattern (patterns + t) % PATTERNS


@dataclass(frozen=True)
class View:
    qpos: np.ndarray
    fixtures: np.ndarray  # [F, 7]
    lamps: np.ndarray  # bool: which stove burners glow
    look: Look


def aim_camera_and_lights(model: mujoco.MjModel, usual: mujoco.MjModel, look: Look) -> None:
    """Set `model`'s agent camera and lights to those of `usual`, changed by `look`."""
    camera = model.camera(CAMERAS["agentview"]).id
    model.cam_pos[camera] = usual.cam_pos[camera] + look.camera_offset
    model.cam_quat[camera] = usual.cam_quat[camera]
    mujoco.mju_quatIntegrate(model.cam_quat[camera], look.camera_turn, 1.0)
    model.light_diffuse[:] = usual.light_diffuse * look.light_gain
    model.light_pos[:] = usual.light_pos + look.light_offset


def light_table(model: mujoco.MjModel) -> np.ndarray:
    """The headlight, then the scene's lights, in world space and with the columns that `shading` names.

    LIBERO's are fixed, unattenuated and cast no shadows.
    """
    head = model.vis.headlight
    directional = model.light_type == 1 if hasattr(model, "light_type") else model.light_directional
    colours = (model.light_ambient, model.light_diffuse, model.light_specular)
    cone = (np.cos(np.radians(model.light_cutoff)), model.light_exponent, directional)
    headlight = (0, 0, 0, 0, 0, 0, *head.ambient, *head.diffuse, *head.specular, -1, 0, 1)
    return np.vstack(
        [headlight, np.column_stack([model.light_pos, model.light_dir, *colours, *cone])], dtype=np.float32
    )


def drawn_alpha(alpha: float) -> float:
    """MuJoCo draws translucent geoms twice."""
    return 1.0 if alpha >= 0.995 else 1 - (1 - alpha) ** 2
