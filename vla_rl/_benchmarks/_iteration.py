"""`vla-rl bench policy=...`: where one iteration's time goes, and what batching and overlap gain."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch

from vla_rl._support.console import progress
from vla_rl.algorithms import GRPO
from vla_rl.evaluate import MakeEnv
from vla_rl.policies import BasePolicy
from vla_rl.rollout import Replay, collect
from vla_rl.types import Episode, EpisodeSpec, Observation, RunInfo, Sample

_DECISIONS = 8  # in each episode, at most


def time_iteration(
    policy: BasePolicy, make_env: MakeEnv, repeats: int, microbatch: int | None
) -> dict[str, list[float]]:
    """Wall-clock samples, a repeat each, for one short episode in every row. The policy's weights do not move."""
    algorithm, short = GRPO(learning_rate=0, max_kl=None, microbatch_size=microbatch), _DECISIONS * policy.horizon
    policy.prepare_training()
    algorithm.setup(policy, RunInfo())
    rounds = []
    with (
        closing(make_env(max_steps=short)) as env,
        closing(make_env(max_steps=short, cameras=())) as blind,
        closing(make_env(max_steps=short, overlap=True)) as overlapped,
        progress("Timing an iteration", repeats + 1) as advance,
    ):
        for repeat in range(repeats + 1):  # the first only warms up
            specs = [EpisodeSpec(row % len(env.tasks), row, repeat * env.num_envs + row) for row in range(env.num_envs)]
            rounds.append(_round(policy, algorithm, (env, blind, overlapped), specs))
            advance()
    return {name: [entry[name] for entry in rounds[1:]] for name in rounds[0]}


def _round(policy: BasePolicy, algorithm: GRPO, envs: tuple[Any, ...], specs: list[EpisodeSpec]) -> dict[str, float]:
    (env, blind, overlapped), actor = envs, _Timed(policy)
    for each in envs:  # settling a new placement is cached, so let no case pay for it
        each.reset(options={"task": [spec.task for spec in specs], "placement": [spec.placement for spec in specs]})
    episodes: list[Episode] = []
    acting = _seconds(lambda: episodes.extend(collect(env, actor, specs)))
    replay = Replay({episode.spec.seed: episode.executed for episode in episodes}, policy.horizon)
    simulation = _seconds(lambda: collect(blind, replay, specs))
    advantages = [np.full(len(episode.steps), (-1.0) ** row) for row, episode in enumerate(episodes)]
    obs = actor.first
    rows = [
        Observation(
            {name: frames[[row]] for name, frames in obs.images.items()}, obs.state[[row]], [text], obs.keys[[row]]
        )
        for row, text in enumerate(obs.instruction)
    ]
    return {
        "simulation_seconds": simulation,
        "rendering_seconds": max(acting - actor.seconds - simulation, 0),  # noise can outweigh small frames
        "inference_seconds": actor.seconds,
        "update_seconds": _seconds(lambda: algorithm.update(episodes, advantages, np.random.default_rng(0))),
        "gain_from_batched_decoding": _seconds(lambda: [policy.sample(row, False) for row in rows])
        / _seconds(lambda: policy.sample(obs, False)),
        "gain_from_overlap": acting / _seconds(lambda: collect(overlapped, policy, specs)),
    }


class _Timed:
    first: Observation

    def __init__(self, policy: BasePolicy) -> None:
        self._policy, self.seconds = policy, 0.0
        self.action_spec, self.cameras, self.image_size = policy.action_spec, policy.cameras, policy.image_size

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        if not self.seconds:
            self.first = obs
        began = time.perf_counter()
        sample = self._policy.sample(obs, greedy)  # it ends by copying to the host, so a GPU has finished
        self.seconds += time.perf_counter() - began
        return sample


def _seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began
