"""`gymnasium.make("vla_rl/Libero-v0")`: one row, as a plain gymnasium environment."""

from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np

from vla_rl._settings.envs import CAMERAS
from vla_rl.sim.cameras import Cameras
from vla_rl.sim.env import LiberoEnv
from vla_rl.types import RESERVED_PLACEMENTS

_STARTS = {"placement", "start", "sim_state", "snapshot"}


class SingleLiberoEnv(gymnasium.Env):
    """It takes `LiberoEnv`'s arguments, and those of `Cameras`. With several tasks, each reset draws one."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 20}  # type: ignore[misc]

    def __init__(
        self,
        cameras: Sequence[str] = CAMERAS,
        image_size: int | Sequence[int] = 256,
        depth: bool = False,
        segmentation: bool = False,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.render_mode = render_mode
        self.batch: Any
        if isinstance(image_size, int) and set(cameras) <= set(CAMERAS) and not (depth or segmentation):
            self.batch = LiberoEnv(1, cameras=cameras, image_size=image_size, render_mode=render_mode, **settings)
        else:
            libero = LiberoEnv(1, cameras=(), render_mode=render_mode, **settings)
            self.batch = Cameras(libero, cameras, image_size, depth, segmentation)
        self.observation_space = self.batch.single_observation_space
        self.action_space = self.batch.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """Start an episode. The options are `LiberoEnv`'s, each with one value."""
        super().reset(seed=seed)
        options = dict(options or {})
        if "snapshot" not in options:
            options.setdefault("task", int(self.np_random.integers(len(self.batch.unwrapped.tasks))))
        if not options.keys() & _STARTS:
            options["placement"] = int(self.np_random.integers(RESERVED_PLACEMENTS))
        obs, info = self.batch.reset(seed=seed, options=options)
        return _only_row(obs), _only_row(info)

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        """Run an action [7], or a chunk [H, 7]."""
        obs, reward, terminated, truncated, info = self.batch.step([action])
        info = _only_row(info) | {"is_success": bool(info["success"][0])}  # the key that RL libraries read
        return _only_row(obs), float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        """Return the main camera's frame, uint8 [256, 256, 3]."""
        return None if self.render_mode is None else self.batch.render()[0]

    def close(self) -> None:
        """Release what it holds."""
        self.batch.close()


def _only_row(batch: dict[str, Any]) -> dict[str, np.ndarray]:
    return {key: values[0] for key, values in batch.items()}
