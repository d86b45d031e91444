"""What an algorithm learns from: episodes with their rewards, and demonstrations."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.algorithms import Scored, demonstration_losses, reader
from vla_rl.curriculum import Curriculum
from vla_rl.data import Frames, decoded, find_layout, read_episodes
from vla_rl.evaluate._films import Env
from vla_rl.evaluate._spread import everyones, merged, play_share
from vla_rl.policies import BasePolicy
from vla_rl.protocols import Policy, Reward
from vla_rl.types import RESERVED_PLACEMENTS, Episode, EpisodeSpec

_TREND = 4  # iterations on each side of the comparison that looks for a reward being exploited
_DEMONSTRATION_BATCH = 64
Losses = Callable[[np.random.Generator], Iterator[torch.Tensor]]  # the parts of the loss on a batch of demonstrations
_RESUME = "Mend it, and go on with resume=true."


class Experience:
    """One iteration's episodes. An instance is the `Run` that an algorithm calls."""

    def __init__(
        self,
        env: Env,
        policy: Policy,
        reward: Reward,
        curriculum: Curriculum | None,
        history: dict[str, list[int]],
        seed: int,
        iteration: int,
    ) -> None:
        self._env, self._policy, self._reward, self._curriculum, self._history = (
            env,
            policy,
            reward,
            curriculum,
            history,
        )
        self._seed, self._label = seed, f"Iteration {iteration}"
        self.rng = np.random.default_rng([seed, iteration])
        self.episodes: list[Episode] = []  # as the simulator saw them
        self.returns: list[float] = []

    def __call__(self, starts: int, repeats: int) -> list[Scored | None]:
        choices, scenes = self._scenes(starts)
        specs = [
            EpisodeSpec(task, int(self.rng.integers(2**62)), placement)
            for task, placement in scenes
            for _ in range(repeats)
        ]
        watches = getattr(self._reward, "model", None) is not None
        own = play_share(self._env, self._policy, specs, self._label, repeats, keep_images=watches)
        judged, rewards = score(self._reward, own, _RESUME)
        played = everyones(own)
        judged, rewards = everyones(judged), merged(rewards)
        _check_scored(len(judged), sum(bool(len(episode.steps)) for episode in played.values()))
        self.episodes += played.values()
        scored = [(judged[index], rewards[index]) if index in judged else None for index in played]
        for index, entry in enumerate(scored):
            if entry and self._curriculum:
                self._curriculum._record(self._history, choices[index // repeats], entry[0].success)
        self.returns += [float(entry[1].sum()) for entry in scored if entry]
        return scored

    def _scenes(self, count: int) -> tuple[list[int], list[tuple[int, int]]]:
        """The curriculum's choices, and a task and placement for each."""
        tasks, pool = len(self._env.tasks), self._curriculum and self._curriculum.starts
        if self._curriculum:
            choices = self._curriculum._draw(self._history, tasks, count, self.rng)
        else:
            choices = np.resize(self.rng.permutation(tasks), count).tolist()
        rngs = [np.random.default_rng([self._seed, 0, choice]) if pool else self.rng for choice in choices]
        placements = [int(rng.integers(RESERVED_PLACEMENTS)) for rng in rngs]
        return choices, [
            (choice // (pool or 1), placement) for choice, placement in zip(choices, placements, strict=True)
        ]


def score(reward: Reward, played: dict[int, Episode], remedy: str) -> tuple[dict[int, Episode], dict[int, np.ndarray]]:
    """The episodes that could be scored, as the reward's model saw them, and their rewards."""
    ran = {index: episode for index, episode in played.items() if len(episode.steps)}
    if not ran:
        return {}, {}
    try:
        judged = getattr(reward, "judge", list)(list(ran.values()))
        kept = {index: episode for index, episode in zip(ran, judged, strict=True) if episode}
        rewards = [np.asarray(earned, np.float64) for earned in reward(list(kept.values()))]
    except Exception as error:  # a user's model may raise anything
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"The reward failed: {str(cause).rstrip('.')}. {remedy}") from error
    shapes = [(len(episode.steps),) for episode in kept.values()]
    if [earned.shape for earned in rewards] != shapes or not all(np.isfinite(earned).all() for earned in rewards):
        raise UserError(f"The reward must give one finite number for each decision of each episode. {remedy}")
    return kept, dict(zip(kept, rewards, strict=True))


def _check_scored(scored: int, ran: int) -> None:
    if missing := ran - scored:
        cause = f"reward's model could not score {missing} of {ran} episodes"
        if missing > scored:
            raise UserError(f"The {cause}. `vla-rl progress audit` shows why. {_RESUME}")
        say(f"Warning: the {cause}. They are left out.")


@contextmanager
def demonstrations(
    source: str | os.PathLike, policy: BasePolicy, microbatch: int | None, scratch: Path
) -> Iterator[Losses]:
    episodes = [episode for episode in read_episodes(source) if episode.success is not False]
    if not episodes:
        raise UserError(f"{source} holds only failures. Give demonstrations that succeed.")
    layout = find_layout(episodes, policy.cameras, policy.image_size)
    policy.action_spec.check(layout.action_spec, theirs="data's", remedy="Give data of the same robot.")
    with decoded(episodes, layout, {}, scratch) as data:
        yield imitation_losses(policy, data, microbatch)


def imitation_losses(policy: BasePolicy, data: Frames, microbatch: int | None) -> Losses:
    def losses(rng: np.random.Generator) -> Iterator[torch.Tensor]:
        rows = rng.integers(len(data.episode), size=_DEMONSTRATION_BATCH)
        return demonstration_losses(policy, data, reader(policy, data), rows, microbatch, during_rl=True)

    return losses


def exploitation(rows: Sequence[dict[str, Any]]) -> str | None:
    """A warning, if reward has clearly risen of late while true success has not."""
    rows = [row for row in rows if "return" in row][-2 * _TREND :]
    if len(rows) < 2 * _TREND:
        return None
    returns, successes = (np.reshape([row[key] for row in rows], (2, _TREND)) for key in ("return", "sampled_success"))
    (before, after), (was, now) = returns.mean(1), successes.mean(1)
    if after - before <= 2 * np.sqrt(returns.var(1, ddof=1).sum() / _TREND) or now > was or was > 0.95:
        return None
    return (
        f"reward rose from {before:.2f} to {after:.2f} while true success went from {was:.0%} to {now:.0%}. "
        "The policy may be exploiting the reward."
    )
