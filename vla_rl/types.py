"""The values that pass between environments, policies and algorithms.

Shapes: B rows, T decisions, H actions in a chunk, A numbers in an action, K random choices along a chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vla_rl._support.errors import UserError, check_count, check_number

if TYPE_CHECKING:  # the simulator imports this module, and must start without torch
    from torch import Tensor

__all__ = [
    "LIBERO_ACTIONS",
    "ActionSpec",
    "Clip",
    "Episode",
    "EpisodeSpec",
    "Example",
    "Needs",
    "Observation",
    "RobotReading",
    "RunInfo",
    "Sample",
    "Score",
    "ScoredEpisode",
]

# Placement ids below this are for training. The next as many are reserved for tuning and for choosing checkpoints,
# and those after them stand in for official starts where a task has none.
RESERVED_PLACEMENTS = 2**48
TEST_PLACEMENTS = 2 * RESERVED_PLACEMENTS


def on_host(values: Any) -> np.ndarray:
    """Return a NumPy array, from an array or from a torch tensor on any device."""
    return values.detach().cpu().numpy() if hasattr(values, "detach") else np.asarray(values)


@dataclass(frozen=True)
class ActionSpec:
    """What an action's numbers mean. An environment and a policy each declare one, and the two must be equal."""

    space: str  # what is commanded, such as "end_effector_delta"
    size: int  # A
    rate_hz: float  # actions a second
    rotation: str  # how a turn is written, such as "axis_angle"
    gripper_closed: float  # the command that closes the gripper
    scale: tuple[float, ...]  # metres or radians for a command of 1, for each number but the gripper's

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> ActionSpec:
        """Return the spec whose fields a checkpoint or a data set stored."""
        return replace(cls(**values), scale=tuple(values["scale"]))

    @classmethod
    def declared(cls, actions: str | Mapping[str, Any]) -> ActionSpec:
        """Return the spec that a user gave as `actions=`: the word libero, or a mapping of every field."""
        if actions == "libero":
            return LIBERO_ACTIONS
        names = [entry.name for entry in fields(cls)]
        if (
            not isinstance(actions, Mapping)
            or set(actions) != set(names)
            or not isinstance(actions["scale"], list | tuple)
        ):
            raise UserError(f"actions must be libero, or a mapping of {', '.join(names)} (a list), not {actions!r}.")
        check_count("actions.size", actions["size"])
        check_number("actions.rate_hz", actions["rate_hz"], 0.001)
        check_number("actions.gripper_closed", actions["gripper_closed"], -1e6, 1e6)
        for scale in actions["scale"]:
            check_number("each of actions.scale", scale)
        return cls.from_json(dict(actions))

    def check(
        self,
        other: ActionSpec,
        ours: str = "policy's",
        theirs: str = "environment's",
        remedy: str = "Use a policy that was trained for this environment.",
    ) -> None:
        """Raise a `UserError` that names the first field in which `other` differs."""
        for name, own in vars(self).items():
            wanted = vars(other)[name]
            if own != wanted:
                raise UserError(f"The {ours} actions have {name}={own}, but the {theirs} have {wanted}. {remedy}")


LIBERO_ACTIONS = ActionSpec("end_effector_delta", 7, 20.0, "axis_angle", 1.0, (0.05,) * 3 + (0.5,) * 3)


@dataclass(frozen=True)
class Observation:
    """A batch of what a policy may see. For an actor with `takes_tensors`, images and state may be torch's."""

    images: dict[str, np.ndarray]  # uint8 [B, h, w, 3], upright
    state: np.ndarray  # float32 [B, S]; in LIBERO the hand's position and axis-angle, and two fingers
    instruction: list[str]
    # int64 [B, 2]: each row's episode seed and step. Actors draw noise from these, so that an episode does not
    # depend on its neighbours in the batch.
    keys: np.ndarray
    info: dict[str, Any] = field(default_factory=dict)  # the simulator's truth, a row each: for experts and critics


@dataclass(frozen=True)
class Sample:
    """An actor's decision for each row of an observation."""

    actions: np.ndarray  # [B, H, A], in the environment's units
    trace: dict[str, np.ndarray] = field(default_factory=dict)  # [B, ...]: all that `Policy.score` needs of this draw
    log_prob: np.ndarray | None = None  # [B, K, A]
    done: np.ndarray | None = None  # [B]: rows whose episode the actor ends, once this chunk has run


@dataclass(frozen=True)
class Score:
    """How likely a policy now finds some of its earlier draws."""

    log_prob: Tensor  # [B, K, A]
    entropy: Tensor  # [B, K, A]


@dataclass(frozen=True)
class EpisodeSpec:
    """Everything that decides an episode, apart from the actor. Give either `placement` or `start`."""

    task: int  # an index into the environment's tasks
    seed: int  # of the actor's noise
    placement: int | None = None  # the seed of a random arrangement of the scene
    start: int | None = None  # the number of one of LIBERO's official starts
    draw: int = 0  # which of LIBERO's successive resets after that seed an official start is laid over
    scene_seed: int = 0  # the seed of the reset, for an official start
    # A moment of that start's earlier episode, to go on from.
    snapshot: Any = field(default=None, hash=False, repr=False)


@dataclass(frozen=True)
class Episode:
    """T decisions, and the T + 1 moments around them."""

    spec: EpisodeSpec
    task: str
    instruction: str
    success: bool
    diverged: bool  # the simulation blew up; it counts as a failure
    costs: np.ndarray  # [T]: the safety cost
    actions: np.ndarray  # [T, H, A]
    steps: np.ndarray  # [T]: how many of each chunk's actions ran
    trace: dict[str, np.ndarray]  # [T, ...]
    log_prob: np.ndarray | None  # [T, K, A]
    state: np.ndarray  # [T + 1, S]
    progress: np.ndarray  # [T + 1], by the simulator's truth, until a reward's model has judged it
    privileged: np.ndarray  # [T + 1, P]: what only a simulator knows, for value networks
    images: dict[str, np.ndarray]  # [T + 1, h, w, 3], if they were asked for
    rewards: np.ndarray | None = None  # [T]: the environment's own
    failed: bool = False  # the environment ended it without success
    objects: dict[str, np.ndarray] = field(default_factory=dict)  # [T + 1, 7]: position, and quaternion wxyz
    features: np.ndarray | None = None  # [T + 1, F]: the policy's `features`, for an algorithm that needs them
    snapshots: Sequence[Any] = ()  # [T + 1]: the environment's, if they were asked for
    # [1, h, w, 3]: how the task began, if this episode went on from a snapshot and its reward reads images
    first_images: dict[str, np.ndarray] = field(default_factory=dict)
    helped: np.ndarray | None = None  # bool [T]: chosen by a person. If given, there is no trace, and images are kept
    stage: str | None = None  # of the task, at the moment of most progress, if the environment names stages

    @property
    def terminal(self) -> bool:
        """Whether nothing could have followed. A time limit is not terminal."""
        return self.success or self.diverged or self.failed

    def until(self, decisions: int) -> Episode:
        """Return the episode cut after its first `decisions` decisions."""
        return self.part(0, decisions)

    def part(self, first: int, end: int) -> Episode:
        """Return the decisions from `first` up to but not including `end`, with the moments around them."""
        decisions = slice(first, end)
        moments = slice(first, end + 1)
        return replace(
            self,
            costs=self.costs[decisions],
            actions=_cut(self.actions, decisions),
            steps=self.steps[decisions],
            trace=_cut(self.trace, decisions),
            log_prob=_cut(self.log_prob, decisions),
            rewards=_cut(self.rewards, decisions),
            state=self.state[moments],
            progress=self.progress[moments],
            privileged=self.privileged[moments],
            images=_cut(self.images, moments),
            objects=_cut(self.objects, moments),
            features=_cut(self.features, moments),
            snapshots=self.snapshots[moments],
            helped=_cut(self.helped, decisions),
        )

    @property
    def executed(self) -> np.ndarray:
        """[steps, A]: the actions that ran, in order."""
        return self.actions[np.arange(self.actions.shape[1]) < self.steps[:, None]]


def _cut(column: Any, rows: slice) -> Any:
    """Slice an array, or each array of a dict. None stays None."""
    if isinstance(column, dict):
        return {name: values[rows] for name, values in column.items()}
    return None if column is None else column[rows]


@dataclass(frozen=True)
class Clip:
    """T frames of one episode, in order, for a progress model. The first is where the episode starts."""

    views: dict[str, np.ndarray]  # uint8 [T, h, w, 3] for each camera, upright; the first camera is the main one
    examples: tuple[Example, ...] = ()  # other episodes that succeed, for models that learn from examples
    seed: int = 0  # for models that draw anything, as GVL does its order
    truth: np.ndarray | None = None  # [T], the simulator's progress: only the ground-truth model may read it

    @property
    def frames(self) -> np.ndarray:
        """The main camera's frames, uint8 [T, h, w, 3]."""
        return next(iter(self.views.values()))

    def __len__(self) -> int:
        return len(self.frames)

    def take(self, indices: Any) -> Clip:
        """Return a clip of the frames at `indices`, in that order."""
        views = {camera: frames[indices] for camera, frames in self.views.items()}
        return replace(self, views=views, truth=None if self.truth is None else self.truth[indices])


@dataclass(frozen=True)
class Example:
    """A successful episode, from its first frame to its last."""

    clip: Clip
    instruction: str
    progress: np.ndarray  # [T]: the share of the episode's time that has passed


class ScoredEpisode(NamedTuple):
    """An episode with its rewards, as an algorithm gets it."""

    episode: Episode
    rewards: np.ndarray  # [T]: one for each decision


@dataclass(frozen=True)
class Needs:
    """What an algorithm asks of a run. It is checked before the first episode."""

    repeated_starts: bool = False  # it compares episodes that begin alike
    demonstrations: bool = False  # it cannot run without `demos=`
    images: bool = False  # it reads `Episode.images`
    features: bool = False  # it reads `Episode.features`, which stays None if the policy offers none
    # If false, the policy need not offer `score`, and `draw` also gives whole episodes in which a person helped.
    log_probs: bool = True


@dataclass(frozen=True)
class RunInfo:
    """What an algorithm is told of the run, before the first iteration."""

    seed: int = 0
    state_size: int = 8  # numbers in a row of `Episode.state`
    privileged_size: int = 0  # numbers in a row of `Episode.privileged`; an arm has none
    feature_size: int = 0  # numbers in a row of `Episode.features`; 0 if there will be none
    trial: Sample | None = None  # a draw of the policy's, on which to try an update before the first episode
    lagging: bool = False  # episodes may come from earlier weights, as an arm's do
    # Given a generator, this yields the parts of the imitation loss on one batch of demonstrations or of an operator's
    # takeovers. Each part must be differentiated before the next is taken. None if the run has neither.
    imitation_losses: Callable[[np.random.Generator], Iterator[Tensor]] | None = None
    # For an algorithm that needs no log-probabilities, this yields the episodes of `demos=` in place of that loss.
    demonstrations: Callable[[], Iterator[ScoredEpisode]] | None = None
    observation: Observation | None = None  # of the first start
    setting: dict[str, Any] = field(default_factory=dict)  # JSON: the scene and reward, to which experience is tied
    resumes: bool = False  # `load_state_dict` will follow
    # Given the `cues` [N, ...] that a learning reward left in episodes' traces, this returns what it now pays, [N].
    relabel: Callable[[np.ndarray], np.ndarray] | None = None
    microbatch_limit: int | None = None  # the most rows for a pass, if a larger one ended this run before


@dataclass(frozen=True)
class RobotReading:
    """What a `Robot` measures at one moment."""

    joints: Mapping[str, float]  # radians or metres, by name
    frames: Mapping[str, np.ndarray]  # uint8 [h, w, 3], RGB, by camera
    pose: np.ndarray | None = None  # [7]: the tool's position and quaternion (x, y, z, w), for end-effector actions
