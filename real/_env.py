"""An arm as an environment of one row, so that `collect` drives it as it does a simulator."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from vla_rl._support.errors import UserError
from vla_rl.real._actions import Actions
from vla_rl.real._link import Link
from vla_rl.real._operator import Joystick, Keyboard
from vla_rl.real._pilot import Pilot, View
from vla_rl.real._profile import Profile


class ArmEnv(VectorEnv):
    """`reset` waits for the operator. `step` returns shortly before its chunk ends, while the arm goes on moving."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.DISABLED}  # type: ignore[misc]
    num_envs, tasks = 1, ()
    resets_rows_alone = True
    repeats_starts = False
    knows_truth = False
    pilot: Pilot

    def __init__(self, profile: Profile, cameras: tuple[str, ...], image_size: int, instruction: str) -> None:
        """It only listens until `open` is called."""
        self.link, self.actions, self._instruction = Link(profile, cameras, image_size), Actions(profile), instruction
        self.action_spec = self.actions.spec
        self.cameras = cameras
        images = {camera: spaces.Box(0, 255, (image_size, image_size, 3), np.uint8) for camera in cameras}
        state = spaces.Box(-np.inf, np.inf, (self.actions.state_size,), np.float32)
        self.single_observation_space = spaces.Dict(images | {"state": state})
        self._keyboard: Keyboard | None = None

    def open(self, max_steps: int, keyboard: bool, manual: bool, say: Callable[[str], None]) -> None:
        profile = self.link.profile
        self._keyboard = Keyboard(len(profile.limits.step)) if keyboard else None
        inputs = [self._keyboard, profile.joy and Joystick(self.link.node, profile)]
        self.pilot = Pilot(self.link, [source for source in inputs if source], max_steps, manual, say)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        return _batch(self.pilot.begin()), self._info(0)

    def step(self, actions: Any) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        chunk = self.checked(actions)
        obs, ended = _batch(self.pilot.play(chunk)), self.pilot.take.ended
        info = self._info(len(chunk))
        return obs, info["success"].astype(np.float32), info["success"], ended & ~info["success"], info

    def checked(self, actions: Any) -> np.ndarray:
        """[H, A], from [1, H, A]."""
        chunk = np.asarray(actions, np.float64)[0]
        if chunk.ndim != 2 or not len(chunk) or chunk.shape[1] != self.action_spec.size:
            raise UserError(f"The policy gave a chunk of shape {list(chunk.shape)}, not [H, {self.action_spec.size}].")
        return chunk

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "pilot"):
            self.pilot.close("the deployment ended")
        if self._keyboard:
            self._keyboard.close()

    def halt(self, rows: list[int]) -> None:
        self.pilot.end(False)

    def _info(self, steps: int) -> dict[str, Any]:
        """An arm knows no true progress or cost. `steps` is the chunk's length; the pilot's take has what was sent."""
        zeros = {name: np.zeros(1) for name in ("progress", "cost")} | {"privileged": np.zeros((1, 0), np.float32)}
        flags = {"success": np.array([self.pilot.take.success]), "diverged": np.zeros(1, bool)}
        return zeros | flags | {"steps": np.array([steps]), "task": ["arm"], "instruction": [self._instruction]}


def _batch(view: View) -> dict[str, np.ndarray]:
    return {name: values[None] for name, values in (view.frames | {"state": view.state}).items()}
