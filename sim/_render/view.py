"""What a renderer is asked to draw."""

from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

MUJOCO_CAMERAS = {"agentview": "agentview", "wrist": "robot0_eye_in_hand"}  # by our names


@dataclass(frozen=True)
class Appearance:
    """How an episode's frames depart from the official ones. The defaults are no departure."""

    camera_offset: tuple[float, ...] = (0.0, 0.0, 0.0)  # m, in the world; the agent camera
    camera_turn: tuple[float, ...] = (0.0, 0.0, 0.0)  # rad, a rotation vector in the camera's own frame
    light_gain: tuple[float, ...] = (1.0, 1.0, 1.0)  # red, green, blue; the scene's lights, not the headlight
    light_offset: tuple[float, ...] = (0.0, 0.0, 0.0)  # m
    patterns: int | None = None  # the table's, floor's or wall's texture t shows pattern (patterns + t) % PATTERNS


@dataclass(frozen=True)
class View:
    """One moment of a scene."""

    qpos: np.ndarray
    fixtures: np.ndarray  # [F, 7]
    lamps: np.ndarray  # bool: which stove burners glow
    appearance: Appearance


def lit_lamps(meta: dict[str, Any], qpos: np.ndarray) -> np.ndarray:
    """Return, for each stove burner in a bundle's `meta`, whether its knob is turned far enough for it to glow."""
    return np.array([qpos[lamp["qpos"]] >= lamp["threshold"] for lamp in meta["visuals"]["lamps"]], bool)


def aim_camera_and_lights(model: mujoco.MjModel, usual: mujoco.MjModel, appearance: Appearance) -> None:
    """Set `model`'s agent camera and lights to those of `usual`, changed by `appearance`."""
    camera = model.camera(MUJOCO_CAMERAS["agentview"]).id
    model.cam_pos[camera] = usual.cam_pos[camera] + appearance.camera_offset
    model.cam_quat[camera] = usual.cam_quat[camera]
    mujoco.mju_quatIntegrate(model.cam_quat[camera], appearance.camera_turn, 1.0)
    model.light_diffuse[:] = usual.light_diffuse * appearance.light_gain
    model.light_pos[:] = usual.light_pos + appearance.light_offset


def light_table(model: mujoco.MjModel) -> np.ndarray:
    """Return the headlight, then the scene's lights, in world space and with the columns that `shading` names.

    LIBERO's are fixed, unattenuated and cast no shadows.
    """
    head = model.vis.headlight
    headlight = (0, 0, 0, 0, 0, 0, *head.ambient, *head.diffuse, *head.specular, -1, 0, 1)
    directional = model.light_type == 1 if hasattr(model, "light_type") else model.light_directional  # by tier
    columns = [
        model.light_pos,
        model.light_dir,
        model.light_ambient,
        model.light_diffuse,
        model.light_specular,
        np.cos(np.radians(model.light_cutoff)),
        model.light_exponent,
        directional,
    ]
    return np.vstack([headlight, np.column_stack(columns)], dtype=np.float32)


def drawn_alpha(alpha: float) -> float:
    """Return the opacity with which a geom shows. MuJoCo draws translucent ones twice."""
    return 1.0 if alpha >= 0.995 else 1 - (1 - alpha) ** 2
