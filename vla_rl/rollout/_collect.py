"""The one loop in which an actor meets an environment."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from vla_rl._support.errors import UserError
from vla_rl.protocols import Actor
from vla_rl.types import Episode, EpisodeSpec, Observation, Sample, on_host


def collect(
    env: VectorEnv,
    actor: Actor,
    specs: Sequence[EpisodeSpec],
    *,
    greedy: bool = False,
    keep_images: bool = False,
    on_episode: Callable[[Episode], None] | None = None,
) -> list[Episode]:
    """Run one episode for each spec, and return them in that order. A row that finishes takes the next spec.

    If the environment has `overlap`, its rows form two lanes, and the actor decides for one while the other moves.
    """
    check_fit(env, actor)
    if not specs:
        return []
    rows = _Rows(env, specs, keep_images, actor, on_episode)
    overlap = getattr(env.unwrapped, "overlap", False)
    lanes = deque(lane.tolist() for lane in np.array_split(np.arange(env.num_envs), 1 + overlap))
    asked: deque[tuple[list[int], Callable[[], Sample]]] = deque()
    with ThreadPoolExecutor(1) as thinker:
        while rows.queue or rows.running:
            while len(asked) < len(lanes):
                lanes.rotate(-1)
                active = rows.fill(lanes[-1])
                decide = functools.partial(actor.sample, rows.observe(active), greedy)
                asked.append((active, thinker.submit(decide).result if active and overlap else decide))
            active, answer = asked.popleft()
            if active:
                rows.step(active, answer(), overlap)
    return [rows.finished[index] for index in range(len(specs))]


class _Rows:
    """Which episode each row of the environment is playing, and what it last saw."""

    _obs: dict[str, Any]
    _info: dict[str, Any]

    def __init__(
        self,
        env: VectorEnv,
        specs: Sequence[EpisodeSpec],
        keep_images: bool,
        actor: Actor,
        on_episode: Callable[[Episode], None] | None,
    ) -> None:
        self._env, self._keep_images, self._on_episode = env, keep_images, on_episode
        self._action_size, self._takes_tensors = actor.action_spec.size, getattr(actor, "takes_tensors", False)
        self.queue = deque(enumerate(specs))
        self.running: dict[int, _Recording] = {}
        self.finished: dict[int, Episode] = {}
        spare = list(range(len(specs), env.num_envs))
        self._begin(list(range(env.num_envs)), dict.fromkeys(spare, specs[0]))  # a first reset must cover all rows
        _halt(env, spare)

    def fill(self, lane: list[int]) -> list[int]:
        """Give its idle rows the next specs, and return those that need a decision."""
        in_rounds = not getattr(self._env.unwrapped, "resets_rows_alone", True)  # it can only reset all rows together
        while self.queue and not (in_rounds and self.running) and (idle := [r for r in lane if r not in self.running]):
            self._begin(idle, None)
        return [row for row in lane if row in self.running]

    def observe(self, rows: list[int]) -> Observation:
        obs = {name: values[rows] for name, values in self._obs.items()}
        obs = obs if self._takes_tensors else {name: on_host(values) for name, values in obs.items()}
        info = {
            name: values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]
            for name, values in self._info.items()
        }
        state, keys = obs.pop("state"), np.array([self.running[row].key for row in rows], np.int64)
        return Observation(obs, state, list(info["instruction"]), keys, info)

    def step(self, rows: list[int], sample: Sample, alone: bool) -> None:
        actions = np.zeros((self._env.num_envs, *sample.actions.shape[1:]), sample.actions.dtype)
        actions[rows] = sample.actions
        inner: Any = self._env.unwrapped
        self._obs, reward, terminated, truncated, self._info = (
            inner.step(actions, rows) if alone else self._env.step(actions)
        )
        for index, row in enumerate(rows):
            self.running[row].act(sample, index, self._info, row, float(reward[row]))
        self._see(rows)
        ended = [] if sample.done is None else np.compress(sample.done, rows).tolist()
        _halt(self._env, ended)
        self._finish([row for row in rows if terminated[row] or truncated[row] or row in ended])

    def _begin(self, idle: list[int], spare: dict[int, EpisodeSpec] | None) -> None:
        fresh = {row: _Recording(*self.queue.popleft()) for row in idle[: len(self.queue)]}
        specs = (spare or {}) | {row: recording.spec for row, recording in fresh.items()}
        self._obs, self._info = reset_rows(self._env, specs, first=spare is not None)
        self.running |= fresh
        self._see(list(fresh))
        self._finish([row for row in fresh if self._info["diverged"][row]])  # a scene can blow up while it settles

    def _see(self, rows: list[int]) -> None:
        """Frames leave their device only if they are to be kept."""
        kept = {name: on_host(values) for name, values in self._obs.items() if name == "state" or self._keep_images}
        for row in rows:
            self.running[row].see(kept, self._info, row)

    def _finish(self, rows: list[int]) -> None:
        for row in rows:
            recording = self.running.pop(row)
            self.finished[recording.index] = recording.finish(self._info, row, self._action_size)
            if self._on_episode:
                self._on_episode(self.finished[recording.index])


def check_fit(env: VectorEnv, actor: Actor) -> None:
    """Compare the actor's conventions with the environment's, before anything moves."""
    inner: Any = env.unwrapped
    if hasattr(actor, "check_tasks"):
        actor.check_tasks([task.name for task in inner.tasks])
    actor.action_spec.check(inner.action_spec)
    offered: Any = env.single_observation_space
    for camera in actor.cameras:
        if camera not in offered.spaces:
            raise UserError(f"The policy needs the camera {camera}. Add it to env.cameras.")
        size = getattr(actor, "image_size", None)
        if size and offered[camera].shape[0] != size:
            raise UserError(
                f"The policy needs {size} px frames, not {offered[camera].shape[0]}. Set env.image_size={size}."
            )


def _halt(env: VectorEnv, rows: list[int]) -> None:
    """Spend no more time on these rows, if the environment allows it."""
    if rows and (halt := getattr(env.unwrapped, "halt", None)):
        halt(rows)


def reset_rows(env: VectorEnv, specs: dict[int, EpisodeSpec], first: bool) -> tuple[dict, dict]:
    """Rows share one call's seed and kind of start, so unlike rows are reset in turn."""
    kinds: dict[tuple, list[int]] = defaultdict(list)
    for row, spec in specs.items():
        kinds[spec.start is None, spec.scene_seed].append(row)
    for (placed, seed), rows in kinds.items():
        chosen = [specs[row if row in rows else rows[0]] for row in range(env.num_envs)]
        names = ("task", "placement") if placed else ("task", "start", "draw")
        options = {name: [getattr(spec, name) for spec in chosen] for name in names}
        result = env.reset(
            seed=seed, options=options | {"reset_mask": [first or row in rows for row in range(env.num_envs)]}
        )
        first = False
    return result


class _Recording:
    """An episode under way. It copies its own row, so that whole batches are not kept alive."""

    def __init__(self, index: int, spec: EpisodeSpec) -> None:
        self.index, self.spec = index, spec
        self._columns: dict[str, list] = defaultdict(list)
        self._images: dict[str, list] = defaultdict(list)
        self._trace: dict[str, list] = defaultdict(list)

    @property
    def key(self) -> tuple[int, int]:
        return self.spec.seed, sum(self._columns["steps"])

    def see(self, obs: dict, info: dict, row: int) -> None:
        for name, values in (
            ("state", obs["state"]),
            ("progress", info["progress"]),
            ("privileged", info["privileged"]),
        ):
            self._columns[name].append(values[row].copy())
        for name in (name for name in obs if name != "state"):
            self._images[name].append(obs[name][row].copy())

    def act(self, sample: Sample, index: int, info: dict, row: int, reward: float) -> None:
        self._columns["rewards"].append(reward)
        self._columns["actions"].append(sample.actions[index])
        self._columns["steps"].append(int(info["steps"][row]))
        self._columns["cost"].append(float(info["cost"][row]))
        if sample.log_prob is not None:
            self._columns["log_prob"].append(sample.log_prob[index])
        for name, values in sample.trace.items():
            self._trace[name].append(values[index].copy())

    def finish(self, info: dict, row: int, action_size: int) -> Episode:
        columns = self._columns
        return Episode(
            spec=self.spec,
            task=info["task"][row],
            instruction=info["instruction"][row],
            success=bool(info["success"][row]),
            diverged=bool(info["diverged"][row]),
            costs=np.array(columns["cost"]),
            actions=np.array(columns["actions"]) if columns["actions"] else np.empty((0, 1, action_size)),
            steps=np.array(columns["steps"], np.int64),
            trace={name: np.array(values) for name, values in self._trace.items()},
            log_prob=np.array(columns["log_prob"]) if columns["log_prob"] else None,
            state=np.array(columns["state"]),
            progress=np.array(columns["progress"]),
            privileged=np.array(columns["privileged"]),
            images={name: np.array(frames) for name, frames in self._images.items()},
            rewards=np.array(columns["rewards"]),
            failed="failed" in info and bool(info["failed"][row]),
        )
