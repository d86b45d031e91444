"""`vla-rl bench policy=...`: where one iteration's time goes, and what batching and overlap gain."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch

from vla_rl._support.console import progress
from vla_rl.algorithms import GRPO
from vla_rl.evaluate import MakeEnv
from vla_rl.policies import BasePolicy
from vla_rl.protocols import Env
from vla_rl.rollout import Replay, collect
from vla_rl.types import Episode, EpisodeSpec, Observation, RunInfo, Sample

_DECISIONS = 8  # in each episode, at most


class _Envs(NamedTuple):
    plain: Env
    blind: Env  # with no cameras
    overlapped: Env


def time_iteration(
    policy: BasePolicy, make_env: MakeEnv, repeats: int, microbatch: int | None
) -> dict[str, list[float]]:
    """Return wall-clock samples, one a repeat, for one short episode in every row. The policy's weights do not move."""
    algorithm = GRPO(learning_rate=0, max_kl=None, microbatch_size=microbatch)
    policy.prepare_training()
    algorithm.setup(policy, RunInfo())
    max_steps = _DECISIONS * policy.horizon
    rounds = []
    with (
        closing(make_env(max_steps=max_steps)) as plain,
        closing(make_env(max_steps=max_steps, cameras=())) as blind,
        closing(make_env(max_steps=max_steps, overlap=True)) as overlapped,
        progress("Timing an iteration", repeats + 1) as advance,
    ):
        rows = plain.num_envs
        for repeat in range(repeats + 1):  # the first only warms up
            specs = [EpisodeSpec(row % len(plain.tasks), row, placement=repeat * rows + row) for row in range(rows)]
            rounds.append(_round(policy, algorithm, _Envs(plain, blind, overlapped), specs))
            advance()
    return {name: [entry[name] for entry in rounds[1:]] for name in rounds[0]}


def _round(policy: BasePolicy, algorithm: GRPO, envs: _Envs, specs: list[EpisodeSpec]) -> dict[str, float]:
    for env in envs:  # settling a new placement is cached, so let no case pay for it
        env.reset(options={"task": [spec.task for spec in specs], "placement": [spec.placement for spec in specs]})
    actor = _TimedActor(policy)
    episodes: list[Episode] = []
    collecting = _seconds(lambda: episodes.extend(collect(envs.plain, actor, specs)))
    replay = Replay({episode.spec.seed: episode.executed for episode in episodes}, policy.horizon)
    simulating = _seconds(lambda: collect(envs.blind, replay, specs))

    advantages = [np.full(len(episode.steps), (-1.0) ** row) for row, episode in enumerate(episodes)]
    updating = _seconds(lambda: algorithm.update(episodes, advantages, np.random.default_rng(0)))

    rows = [_one_row(actor.first_obs, row) for row in range(len(actor.first_obs.state))]
    row_by_row = _seconds(lambda: [policy.sample(row, False) for row in rows])
    batched = _seconds(lambda: policy.sample(actor.first_obs, False))
    overlapped = _seconds(lambda: collect(envs.overlapped, policy, specs))
    return {
        "simulation_seconds": simulating,
        "rendering_seconds": max(collecting - actor.seconds - simulating, 0),  # noise can outweigh small frames
        "inference_seconds": actor.seconds,
        "update_seconds": updating,
        "gain_from_batched_decoding": row_by_row / batched,
        "gain_from_overlap": collecting / overlapped,
    }


def _one_row(obs: Observation, row: int) -> Observation:
    images = {camera: frames[[row]] for camera, frames in obs.images.items()}
    return Observation(images, obs.state[[row]], [obs.instruction[row]], obs.keys[[row]])


class _TimedActor:
    first_obs: Observation

    def __init__(self, policy: BasePolicy) -> None:
        self._policy = policy
        self.action_spec = policy.action_spec
        self.cameras = policy.cameras
        self.image_size = policy.image_size
        self.seconds = 0.0

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        if not self.seconds:
            self.first_obs = obs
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
