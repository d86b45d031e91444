"""The settings of `LiberoEnv` and `GymEnv`.

A command fills `tasks`, `cameras`, `image_size` and `num_envs` from the policy where they are null.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl._settings.fields import Settings, setting
from vla_rl._support.errors import UserError, check_number

ENGINES = ("cpu", "warp", "official")
RENDERERS = ("cpu", "opengl")
PROTOCOLS = ("openvla", "simplevla_rl", "lerobot")
CAMERAS = ("agentview", "wrist")
# A perturbation's index seeds its random stream, so new ones go at the end.
PERTURBATIONS = ("layout", "camera", "lighting", "arm", "textures", "noise", "instruction")
OTHER_SIMULATORS = ("gymnasium", "robosuite", "maniskill", "isaac_lab", "isaac_gym")
WHOLE_OBSERVATION = "all"  # the key of an observation that is one array

MIN_IMAGE_SIZE = 16
MAX_IMAGE_SIZE = 1024
MAX_SHIFT = 0.3  # m, along each axis
MAX_STEPS = 1_000_000
DEFAULT_MAX_CONTACTS = 512

Shift = Sequence[float] | Mapping[str, Sequence[float]]


@dataclass(kw_only=True)
class LiberoSettings(Settings):
    """LIBERO's tasks, on one of three engines."""

    section: ClassVar[str] = "env."

    tasks: Sequence[str] | None = setting(
        None, "suites, tasks such as libero_goal/3, .bddl files or folders of them; null: the policy's own"
    )
    engine: str = setting(
        "cpu", "or warp, for a GPU (docs/engines.md); or official: LIBERO itself", choices=ENGINES, kind="engine"
    )
    renderer: str = setting("cpu", "or opengl, for the cpu engine", choices=RENDERERS, kind="renderer")
    protocol: str = setting("openvla", "or simplevla_rl, lerobot", choices=PROTOCOLS, kind="protocol")
    max_steps: int | None = setting(None, "actions in an episode; null: the protocol's limit", low=1, high=MAX_STEPS)
    shift: Any = setting(None, "[x, y] in metres for the objects that the goal moves, or {object: [x, y]}")
    perturb: Sequence[str] | None = setting(
        None, f"any of {', '.join(PERTURBATIONS)}", choices=PERTURBATIONS, kind="perturbation"
    )
    cameras: Sequence[str] | None = setting(
        None, "agentview, wrist; null: the policy's", choices=CAMERAS, kind="camera"
    )
    image_size: int | None = setting(
        None, "a frame's side in pixels; null: the policy's", low=MIN_IMAGE_SIZE, high=MAX_IMAGE_SIZE
    )
    num_envs: int | None = setting(
        None, "null: 16, or one for each core (at most 4) with the official engine", low=1, high=10_000_000
    )
    threads: int | None = setting(None, "null: one for each core, shared among a machine's ranks", low=1, high=100_000)
    overlap: bool = setting(
        False, "move half of the rows while the policy decides for the others; for a GPU or a server"
    )
    max_contacts: int | None = setting(
        None, f"engine=warp: room for each row's contacts; null: {DEFAULT_MAX_CONTACTS}", low=1, high=16384
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overlap and self.num_envs == 1:
            raise UserError("overlap moves half of the rows at a time. Raise num_envs, or leave it out.")
        if self.max_contacts is not None and self.engine != "warp":
            raise UserError("Only engine=warp has a limit on contacts. Leave out max_contacts.")
        if isinstance(self.shift, Mapping):
            for offset in self.shift.values():
                _check_offset(offset)
        elif self.shift is not None:
            _check_offset(self.shift)


@dataclass(kw_only=True)
class GymSettings(Settings):
    """Any gymnasium environment. Keys are paths such as agent/qpos; docs/engines.md explains them."""

    section: ClassVar[str] = "env."

    simulator: str = setting("gymnasium", "which library makes it", choices=OTHER_SIMULATORS, kind="simulator")
    tasks: Sequence[str] | None = setting(None, "one id, or PACKAGE:ID; null: the policy's own")
    settings: Mapping[str, Any] | None = setting(None, "arguments of the simulator, as env.settings.NAME=VALUE")
    state: Sequence[str] = setting(
        (WHOLE_OBSERVATION,), "keys of the numbers that the policy reads; all: an observation that is one array"
    )
    privileged: Sequence[str] = setting((), "keys that only PPO's value network reads")
    views: Mapping[str, str] | None = setting(None, "each camera's key, as env.views.NAME=KEY")
    success: str | None = setting("success", "a key of info, or terminated, or reward (above 0), or null")
    progress: str | None = setting(None, "from 0 to 1: a key of info, or reward; null: success alone")
    actions: Any = setting(None, "what they mean, as for sft; null: the simulator's own")
    action_range: float = setting(1.0, "what an action of 1 stands for, where the simulator states no bound", low=1e-6)
    instruction: str | None = setting(None, "null: the task's name")
    cameras: Sequence[str] | None = setting(None, "null: the policy's, or all views for a new one")
    image_size: int | None = setting(
        None, "null: the policy's, or 64 for a new one", low=MIN_IMAGE_SIZE, high=MAX_IMAGE_SIZE
    )
    max_steps: int | None = setting(None, "actions in an episode; null: the simulator's limit", low=1, high=MAX_STEPS)
    num_envs: int = setting(16, "rows that play at once", low=1, high=1_000_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        for camera, key in (self.views or {}).items():
            if not isinstance(key, str):
                raise UserError(f"env.views.{camera} must be a key of the observation, not {key!r}.")


def _check_offset(offset: Any) -> None:
    is_list = isinstance(offset, Collection) and not isinstance(offset, str | bytes | Mapping | set)
    if not is_list or getattr(offset, "ndim", 1) != 1 or len(offset) != 2:  # a NumPy array will do too
        raise UserError(f"A shift is [x, y] in metres, not {offset!r}.")
    for value in offset:
        check_number("A shift, in metres,", value, -MAX_SHIFT, MAX_SHIFT)
