"""What your own class must offer. Nothing needs to inherit from these.

Each protocol's methods and attributes are required. Its docstring lists the members that it may also have.
Shapes: B rows, T decisions, H actions in a chunk, A numbers in an action, K random choices along a chunk.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from vla_rl.types import ActionSpec, Clip, Episode, Observation, RobotReading, RunInfo, Sample, Score, ScoredEpisode

if TYPE_CHECKING:
    from torch.nn import Parameter

__all__ = ["Actor", "Algorithm", "Critic", "Env", "EpisodeSource", "Policy", "ProgressModel", "Reward", "Robot"]


class Actor(Protocol):
    """Anything that acts. It can be evaluated, served and deployed.

    | Optional member | Default | Meaning |
    |---|---|---|
    | `image_size` | any | The side of the frames that it needs, in pixels |
    | `framing` | see docs/data.md | How a camera's frame becomes its input: `fit`, `crop`, `turn` and `filter` |
    | `horizon` | unknown | H |
    | `takes_tensors` | `False` | It gets a GPU simulator's torch tensors as they are, in place of NumPy arrays |
    | `instructions` | none | Those that it was trained on. `deploy` takes the only one as its default |
    | `trained_on` | nothing | Its scene's `tasks`, `shift` and `perturb`, which commands take as defaults |
    | `needs_simulator` | `False` | It reads `Observation.info`, so it cannot be served or deployed |
    | `check_tasks(names)` | accepts all | Raises `UserError` for tasks that it must not be run on |
    | `candidates(obs, count)` | `sample`, repeated | Chunks [B, count, H, A] for steering |
    """

    action_spec: ActionSpec
    """What its actions mean. It must equal the environment's."""
    cameras: tuple[str, ...]
    """The cameras that it reads."""

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Choose a chunk of actions for each row: the likeliest if `greedy`, and otherwise a random draw."""


class Policy(Actor, Protocol):
    """An actor that can score its own draws again, so that RL can train it.

    To be saved it must be a `torch.nn.Module`: a checkpoint holds its `state_dict()`. When `sample` is not greedy, it
    returns `log_prob`, and a `trace` that holds all that `score` needs.

    | Optional member | Default | Meaning |
    |---|---|---|
    | `imitation_loss(obs, actions)` | none | The loss [B, H, A] on demonstrated chunks, for `sft` and `demos=` |
    | `features(obs)` | none | A vector [B, F] for each row, for PPO's value network, an editor and a critic |
    | `rl_learning_rate` | 3e-4 | What `algorithm.learning_rate=null` stands for |
    | `prepare_training()` | nothing | Called once, before any optimiser is made |
    | `scores_exactly` | `True` | If `False`, as in bfloat16, old log-probabilities are taken from `score` |
    | `repeated_layers()` | none | The modules that `shard=true` gathers one at a time |
    """

    temperature: float
    """Widens the distribution, in `sample` and `score` alike."""

    def score(self, trace: dict[str, np.ndarray]) -> Score:
        """Return the log-probability and entropy, under the present weights, of the draws in these rows of traces."""

    def rl_parameters(self) -> Iterator[Parameter]:
        """Yield the weights that RL may change."""


class Env(Protocol):
    """A batch of scenes, called rows. LIBERO, any gymnasium environment through `GymEnv`, and an arm are each one.

    An observation maps `state` to float32 [B, S], and each camera to uint8 [B, h, w, 3], upright. An info has, for each
    row, `success`, `steps` (how many of the chunk's actions ran), `task` and `instruction`. It may add `progress`,
    `cost`, `privileged`, `diverged`, `failed`, `objects` and `stage`, which fill the like fields of an `Episode`.

    | Optional member | Default | Meaning |
    |---|---|---|
    | `overlap` | `False` | Half of the rows move while the actor decides for the others. `step` then gets `rows=` |
    | `restores_states` | `False` | `snapshot()` gives JSON for each row, with `elapsed` steps, for `reset` |
    | `why_starts_differ` | | The reason to give when `repeats_starts` is false |
    | `scene`, `simulator`, `step_limits` | from the tasks | What results and checkpoints record of it |
    """

    num_envs: int
    """B."""
    action_spec: ActionSpec
    """What its actions mean."""
    cameras: tuple[str, ...]
    """The cameras in its observations."""

    @property
    def tasks(self) -> Sequence[Any]:
        """Its tasks, each with a `name` and an `instruction`, as `vla_rl.sim.tasks.Task` has."""

    @property
    def resets_rows_alone(self) -> bool:
        """Whether some rows can be reset while others go on. If not, rows play in rounds."""

    @property
    def repeats_starts(self) -> bool:
        """Whether one placement always gives the same start, as GRPO and a curriculum need."""

    @property
    def knows_truth(self) -> bool:
        """Whether it has LIBERO's true progress and scripted expert, against which a reward's model is audited."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        """Start episodes, and return the observation and info of all rows.

        `options` holds, for each row, `reset_mask` (whether to reset it), `task` (an index) and `placement` (a seed).
        """

    def step(self, actions: Any) -> tuple[dict, np.ndarray, np.ndarray, np.ndarray, dict]:
        """Run chunks [B, H, A], and return gymnasium's observation, reward, terminated, truncated and info.

        A row whose episode has ended is ignored until it is reset.
        """

    def halt(self, rows: list[int]) -> None:
        """End these rows' episodes, so that no more time is spent on them."""

    def close(self) -> None:
        """Release what it holds."""


class Reward(Protocol):
    """Turns finished episodes into a number for each decision.

    | Optional member | Default | Meaning |
    |---|---|---|
    | `needs_images` | `False` | `Episode.images` is kept for it |
    | `judge(episodes)` | as they are | Runs first, and returns each episode as it sees it, or `None` to leave it out |
    | `model`, `audit_checks` | none, all | A `ProgressModel` to audit before training, and the checks that must pass |
    | `examples` | none | The successful episodes that the audit shows to `model` |
    | `bind(algorithm)` | nothing | Called once before training, to read the algorithm's settings or refuse it |
    | `is_done(images, instruction)` | never | Ends an arm's episode as a success, from its frames so far |
    | `update(episodes)` | nothing | Called after each iteration with its episodes. It may return metrics |
    | `relabel(cues)` | none | Pays a replay's decisions anew, from the `trace["cues"]` that `judge` gave them |
    | `state_dict()`, `load_state_dict(state)` | no state | As an algorithm's: saved with the run, for resuming |
    """

    def __call__(self, episodes: Sequence[Episode]) -> Sequence[np.ndarray]:
        """Return rewards [T] for each of a batch of episodes."""


class EpisodeSource(Protocol):
    """Where an algorithm gets its episodes in one iteration: from the simulator, or from the arms' queue."""

    iteration: int
    """Counts from 1."""
    rng: np.random.Generator
    """Seeded by the run and the iteration. An algorithm that draws only from this and from torch resumes exactly."""

    def draw(self, starts: int, repeats: int = 1) -> list[list[ScoredEpisode]]:
        """Play `repeats` episodes from each of `starts` starts, and return one group of episodes for each start.

        An episode that could not be scored is left out, so a group may be short or empty. On an arm, consecutive
        episodes make a group, and with `repeats=1` each stretch in which nobody helped is a group of its own.
        """


class Algorithm(Protocol):
    """Improves a policy, one iteration at a time. The loop around it validates, saves, resumes and reports.

    | Optional member | Default | Meaning |
    |---|---|---|
    | `needs` | `Needs()` | What it asks of the run |
    | `actor` | the policy | Without `needs.log_probs`: what plays and is saved in its place, after `setup` |
    | `gamma` | none | Its discount for each decision, which `reward=shaping` needs |
    | `cost_limit` | none | Checkpoints whose mean safety cost is within it are preferred |
    | `microbatch_size` | all | Demonstrated frames in one pass of `RunInfo.imitation_losses` |
    """

    def setup(self, policy: Policy, run: RunInfo) -> None:
        """Make optimisers and networks for `policy`. It is called once, with torch seeded by the run."""

    def iterate(self, source: EpisodeSource) -> Mapping[str, float]:
        """Draw episodes, change the policy's weights, and return metrics to log.

        The metric `signal`, if given, is the share of the data that had anything to teach. A run stops if it is 0 in
        each of its first `patience` iterations.
        """

    def state_dict(self) -> Mapping[str, Any]:
        """Return all that resuming needs but the policy: tensors and plain values, in nested mappings and lists."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned. It is called after `setup`."""


class Critic(Protocol):
    """A Q function: says how good each of several chunks would be, so that it can steer an actor."""

    action_spec: ActionSpec
    """What the actions that it judges mean."""
    cameras: tuple[str, ...]
    """The cameras that it reads."""
    horizon: int
    """H."""

    def q(self, obs: Observation, actions: np.ndarray) -> np.ndarray:
        """Return values [B, N], for actions [B, N, H, A] in the environment's units."""


class ProgressModel(Protocol):
    """Judges from video how far a task has come.

    | Optional member | Default | Meaning |
    |---|---|---|
    | `max_frames`, `image_size` | 64, whole frames | The clips that it wants |
    | `views`, `cameras` | 1, none | How many cameras it can use, in `clip.views`, and which it prefers |
    | `shots`, `example_frames` | 0, 15 | Successful episodes, in `clip.examples` |
    | `concurrency` | 1 | Clips that it may be given at once, from threads |
    | `success(clip, instruction, progress)` | yes from 0.8 | From 0 to 1: whether the clip ends done |
    | `pair_scores(clip, pairs, instruction)` | none | Raw scores, which the audit sums over loops |
    | `embed(clip)` | none | One vector, for `reward=srpo` |
    | `usage` | none | Totals of `queries`, `unparsed`, `prompt_tokens` and `completion_tokens` |
    """

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T]: 0 at the start, 1 when the task is done, and NaN for a frame with no usable answer.

        Raise `Unusable` if the whole clip cannot be judged.
        """


class Robot(Protocol):
    """An arm with a driver of your own. It is connected when it is made, and a profile with `transport: own` limits it.

    The guard is its only caller, from one thread. No method may wait for motion. An exception stops the arm. It must
    keep its last target if the process dies.

    | Optional member | Default | Meaning |
    |---|---|---|
    | `grip(closed)` | none | Closes or opens a gripper, for a profile with `gripper.switch` |
    | `leader()` | none | A leader arm's joints, in the profile's order, with which the operator takes over |
    | `buttons()` | none | The names of those that are down: arm, stop, start, success, failure, guide |
    """

    def read(self) -> RobotReading:
        """Return the present joints and frames. It is called 40 times a second. Raise if they are old."""

    def send(self, target: np.ndarray) -> np.ndarray:
        """Move towards the profile's joints, or a pose [7], and return the target that was sent."""

    def hold(self) -> None:
        """Keep still. It is called when the guard stops, beside the last target that the guard sends."""

    def stop(self) -> None:
        """Leave the arm safe, and let go of its connection. Nothing is called after this."""

    def fault(self) -> str | None:
        """Return why it cannot be commanded now, such as a hardware stop, or None."""
