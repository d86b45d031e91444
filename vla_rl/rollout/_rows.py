"""Which episode each row of an environment is playing, and what it last saw."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vla_rl._adapters.actor import actor_traits, check_sample
from vla_rl._adapters.env import EnvAdapter
from vla_rl._support.framing import Framing
from vla_rl.protocols import Actor, Env
from vla_rl.rollout._recorder import Recorder
from vla_rl.types import Episode, EpisodeSpec, Observation, Sample, on_host

_RESET_OPTIONS = {"placement": ("task", "placement"), "official": ("task", "start", "draw"), "snapshot": ("snapshot",)}


@dataclass
class _StandIn:
    """An episode that was played before. Its row lies still, but stays in the actor's batch for as long as it did.

    A network's rounding depends on the size of its batch, and a simulator magnifies that into another episode.
    """

    episode: Episode
    decisions_left: int


class Rows:
    """Hands the waiting specs to idle rows, and records every row's episode."""

    def __init__(
        self,
        env: EnvAdapter,
        actor: Actor,
        specs: Sequence[EpisodeSpec],
        keep_images: bool,
        keep_snapshots: bool,
        on_episode: Callable[[Episode], None] | None,
        played: Mapping[EpisodeSpec, Episode],
    ) -> None:
        self._env = env
        self._actor = actor
        traits = actor_traits(actor)
        self._takes_tensors = traits.takes_tensors
        self._framing = traits.framing
        self._keep_images = keep_images
        self._keep_snapshots = keep_snapshots
        self._on_episode = on_episode
        self._waiting = deque(enumerate(specs))
        self._running: dict[int, Recorder] = {}
        self._played = played
        self._stand_ins: dict[int, _StandIn] = {}
        self.finished: dict[int, Episode] = {}  # by their place in `specs`

        # The first reset must cover every row, so spare rows get a start too, and are halted at once.
        every_row = list(range(env.num_envs))
        self._begin(every_row, dict.fromkeys(every_row, specs[0]), first=True)
        env.halt([row for row in every_row if row >= len(specs) or specs[row] in played])

    @property
    def all_finished(self) -> bool:
        """Whether no episode is waiting or running."""
        return not self._waiting and not self._running

    def fill(self, lane: list[int]) -> list[int]:
        """Give the lane's idle rows the next specs, and return its rows that need a decision."""
        while self._waiting:
            idle = [row for row in lane if not self._is_busy(row)]
            round_under_way = not self._env.resets_rows_alone and any(map(self._is_busy, range(self._env.num_envs)))
            if not idle or round_under_way:
                break
            self._begin(idle, {}, first=False)
        busy = [row for row in lane if self._is_busy(row)]
        for row in busy:
            if row not in self._running:
                self._stand_ins[row].decisions_left -= 1
        return busy if any(row in self._running for row in busy) else []

    def observe(self, rows: list[int]) -> Observation:
        """Return what these rows see now."""
        stand_ins = {row: self._stand_ins[row].episode for row in rows if row not in self._running}
        keys = [(stand_ins[row].spec.seed, 0) if row in stand_ins else self._running[row].key for row in rows]
        obs = _observation(self._obs, self._info, rows, np.array(keys, np.int64), self._takes_tensors)
        if not stand_ins:
            return obs
        # The longest instruction decides how far a batch is padded.
        texts = [stand_ins[row].instruction if row in stand_ins else self._info["instruction"][row] for row in rows]
        return replace(obs, instruction=texts)

    def step(self, rows: list[int], sample: Sample) -> None:
        """Run the chunks that the actor chose for these rows."""
        check_sample(self._actor, sample, len(rows), must_be_finite=not self._env.guards_actions)
        actions = np.zeros((self._env.num_envs, *sample.actions.shape[1:]), sample.actions.dtype)
        actions[rows] = sample.actions
        moving = {row: index for index, row in enumerate(rows) if row in self._running}  # with its place in `sample`
        obs, reward, terminated, truncated, self._info = self._env.step(actions, list(moving))
        self._obs = self._env.framed(obs, self._framing)
        for row, index in moving.items():
            self._running[row].add_decision(sample, index, self._info, row, float(reward[row]))
        self._add_moment(list(moving))

        ended_by_actor = [] if sample.done is None else [row for row, index in moving.items() if sample.done[index]]
        self._env.halt(ended_by_actor)
        self._finish([row for row in moving if terminated[row] or truncated[row] or row in ended_by_actor])

    def _is_busy(self, row: int) -> bool:
        return row in self._running or (row in self._stand_ins and self._stand_ins[row].decisions_left > 0)

    def _begin(self, idle: list[int], spare: dict[int, EpisodeSpec], first: bool) -> None:
        begun = {}
        for row in idle[: len(self._waiting)]:
            index, spec = self._waiting.popleft()
            if spec in self._played:
                self.finished[index] = self._played[spec]
                self._stand_ins[row] = _StandIn(self._played[spec], len(self._played[spec].steps))
            else:
                begun[row] = Recorder(index, spec)
        specs = {row: spec for row, spec in spare.items() if row not in begun}
        specs |= {row: recorder.spec for row, recorder in begun.items()}
        if not specs:
            return
        obs, self._info = reset_rows(self._env, specs, first)
        self._obs = self._env.framed(obs, self._framing)
        self._running |= begun
        self._add_moment(list(begun))
        self._finish([row for row in begun if self._info["diverged"][row]])  # a scene can blow up while it settles

    def _add_moment(self, rows: list[int]) -> None:
        # Frames leave their device only if they are to be kept.
        kept = {name: on_host(values) for name, values in self._obs.items() if name == "state" or self._keep_images}
        for row in rows:
            self._running[row].add_moment(kept, self._info, row)
        if self._keep_snapshots:
            snapshots = self._env.snapshot()
            for row in rows:
                self._running[row].snapshots.append(snapshots[row])

    def _finish(self, rows: list[int]) -> None:
        for row in rows:
            recorder = self._running.pop(row)
            episode = recorder.finish(self._info, row, self._actor.action_spec.size)
            self.finished[recorder.index] = episode
            if self._on_episode:
                self._on_episode(episode)


def reset_rows(env: Env | EnvAdapter, specs: dict[int, EpisodeSpec], first: bool) -> tuple[dict, dict]:
    """Start each row of `specs` as its spec says. With `first`, the other rows are reset too.

    Rows share one call's seed and kind of start, so rows that differ in those are reset in turn.
    """
    alike: dict[tuple[str, int], list[int]] = defaultdict(list)
    for row, spec in specs.items():
        alike[_kind_of_start(spec), spec.scene_seed].append(row)
    for (kind, seed), rows in alike.items():
        chosen = [specs[row if row in rows else rows[0]] for row in range(env.num_envs)]
        options = {name: [vars(spec)[name] for spec in chosen] for name in _RESET_OPTIONS[kind]}
        options["reset_mask"] = [first or row in rows for row in range(env.num_envs)]
        obs, info = env.reset(seed=seed, options=options)
        first = False
    return obs, info


def _kind_of_start(spec: EpisodeSpec) -> str:
    if spec.snapshot is not None:
        return "snapshot"
    return "placement" if spec.start is None else "official"


def first_observation(env: EnvAdapter, spec: EpisodeSpec, framing: Framing | None) -> Callable[[int], Observation]:
    """Reset the environment to `spec`. Return a function that gives so many copies of what a row then sees."""
    obs, info = reset_rows(env, dict.fromkeys(range(env.num_envs), spec), first=True)
    framed = env.framed(obs, framing)

    def copies(count: int) -> Observation:
        keys = np.array([[seed, 0] for seed in range(count)], np.int64)
        return _observation(framed, info, [0] * count, keys, takes_tensors=False)

    return copies


def _observation(obs: dict, info: dict, rows: list[int], keys: np.ndarray, takes_tensors: bool) -> Observation:
    images = {name: values[rows] for name, values in obs.items()}
    if not takes_tensors:
        images = {name: on_host(values) for name, values in images.items()}
    state = images.pop("state")
    own_info = {name: _take(values, rows) for name, values in info.items()}
    return Observation(images, state, list(own_info["instruction"]), keys, own_info)


def _take(values: Any, rows: list[int]) -> Any:
    return values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]
