"""An arm as an environment of one row, so that `collect` drives it as it does a simulator."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from vla_rl._support.errors import UserError
from vla_rl._support.framing import Framing
from vla_rl.protocols import Robot
from vla_rl.real._actions import Actions
from vla_rl.real._checks import check_arm
from vla_rl.real._console import Console
from vla_rl.real._episode import ArmEpisode, ArmObservation
from vla_rl.real._link import Link
from vla_rl.real._operator import InputDevice, Joystick, Keyboard
from vla_rl.real._pilot import Pilot
from vla_rl.real._profile import Profile
from vla_rl.real._transport import Connection


class ArmTask(NamedTuple):
    """What the arm is to do."""

    name: str
    instruction: str


class ArmEnv(VectorEnv):
    """One arm, as a `protocols.Env`. It only listens until `open` is called.

    `reset` waits for the operator. `step` returns shortly before its chunk ends, while the arm goes on moving.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.DISABLED}  # type: ignore[misc]
    num_envs = 1
    resets_rows_alone = True
    repeats_starts = False
    why_starts_differ = "a person resets its scene"
    knows_truth = False
    guards_actions = True  # NaN in a chunk stops the arm, and not the deployment
    frames_itself = True  # as each message is decoded, so that no whole frame is kept

    def __init__(
        self,
        profile: Profile,
        cameras: tuple[str, ...],
        framing: Framing,
        instruction: str,
        driver: Robot | None = None,
    ) -> None:
        self.profile = profile
        self.cameras = cameras
        self.framing = framing
        self.tasks = (ArmTask("arm", instruction),)
        self._connection = Connection(profile, driver)
        self._link = Link(self._connection.open_node(), profile, cameras, framing)
        self._actions = Actions(profile)
        self.action_spec = self._actions.spec
        images = {camera: spaces.Box(0, 255, (framing.size, framing.size, 3), np.uint8) for camera in cameras}
        state = spaces.Box(-np.inf, np.inf, (self._actions.state_size,), np.float32)
        self.single_observation_space = spaces.Dict({**images, "state": state})
        self._keyboard: Keyboard | None = None
        self._opened: Pilot | None = None

    def check(self) -> dict[str, dict[str, float]]:
        """Refuse an arm that is not ready, without moving it. Return each topic's `rate_hz` and `delay`."""
        return check_arm(self._link, self._connection.open_node)

    def observe(self) -> ArmObservation:
        """Return what the arm showed when it was checked."""
        arm = self._link.arm
        return ArmObservation(self._link.frames(), self._actions.state(arm.position, arm.angles))

    @property
    def position(self) -> np.ndarray:
        """The measured pose [7], or the joints' angles."""
        return self._link.arm.position

    @property
    def stop_reason(self) -> str | None:
        """Why the guard is stopped, or None if it is armed."""
        status = self._link.status
        return status.reason if status else "the guard is silent"

    def limited(self, action: np.ndarray) -> np.ndarray:
        """Return what the limits would leave of an action, if it were the first."""
        limiter = self._link.arm.limiter
        origin = limiter.origin
        target = limiter.limit(self._actions.target(action, origin))
        limiter.restart()  # since it was not sent
        return self._actions.action(target, self._actions.closes(action), origin)

    def checked_chunk(self, actions: Any) -> np.ndarray:
        """Return [H, A], from [1, H, A]."""
        chunk = np.asarray(actions, np.float64)[0]
        if chunk.ndim != 2 or not len(chunk) or chunk.shape[1] != self.action_spec.size:
            raise UserError(f"The policy gave a chunk of shape {list(chunk.shape)}, not [H, {self.action_spec.size}].")
        return chunk

    def open(self, max_steps: int, keyboard: bool, manual: bool, say: Callable[[str], None], played: int = 0) -> None:
        """Start to command the arm. With `manual`, only the operator moves it. `played` counts earlier episodes."""
        profile = self.profile
        devices: list[InputDevice] = []
        if keyboard:
            self._keyboard = Keyboard(len(profile.limits.step))
        if self._connection.station:
            devices.append(Console(self._connection.station, self._link, self._keyboard, say))
        elif self._keyboard:
            devices.append(self._keyboard)
        if profile.joy:
            devices.append(Joystick(self._link.node, profile.joy, profile.timeouts.watchdog))
        self._opened = Pilot(self._link, devices, max_steps, manual, say, played)

    @property
    def episode(self) -> ArmEpisode:
        """The record of the episode under way, or of the last. Before the first, it is empty."""
        return self._opened.episode if self._opened else ArmEpisode(ended=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """Wait until the operator starts an episode, and return its first observation and info."""
        return _batch(self._pilot.begin()), self._info(0)

    def step(self, actions: Any) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        """Play a chunk [1, H, A], and return gymnasium's observation, reward, terminated, truncated and info."""
        chunk = self.checked_chunk(actions)
        obs = _batch(self._pilot.play(chunk))
        ended = self.episode.ended  # read first, since a verdict may come at any moment
        info = self._info(len(chunk))
        success = info["success"]
        terminated = success | (ended and self.episode.failed)
        return obs, success.astype(np.float32), terminated, ended & ~terminated, info

    def halt(self, rows: list[int]) -> None:
        """End the episode as a failure."""
        self._pilot.end(success=False)

    def declare_success(self, episode: ArmEpisode) -> None:
        """End this episode as a success, if it is still under way. Any thread may call this."""
        self._pilot.end(True, episode)

    def close_extras(self, **kwargs: Any) -> None:
        """Stop the arm, and give the terminal back."""
        if self._opened:
            self._opened.close("the deployment ended")
        self._connection.close()
        if self._keyboard:
            self._keyboard.close()

    @property
    def _pilot(self) -> Pilot:
        if self._opened is None:
            raise RuntimeError("This arm only listens until `open` is called.")
        return self._opened

    def _info(self, steps: int) -> dict[str, Any]:
        """An arm knows no true progress or cost. `steps` is the chunk's length; `episode` has what was sent."""
        return {
            "success": np.array([self.episode.success]),
            "steps": np.array([steps]),
            "task": [self.tasks[0].name],
            "instruction": [self.tasks[0].instruction],
            "progress": np.zeros(1),
            "cost": np.zeros(1),
            "privileged": np.zeros((1, 0), np.float32),
            "diverged": np.zeros(1, bool),
        }


def _batch(observation: ArmObservation) -> dict[str, np.ndarray]:
    return {name: values[None] for name, values in {**observation.frames, "state": observation.state}.items()}
