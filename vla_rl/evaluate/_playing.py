"""Episodes divided among the ranks of a job. Every rank learns how all of them went; frames and traces stay put."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vla_rl._adapters.env import EnvAdapter
from vla_rl._distributed import collective, sharding
from vla_rl._support import ranks
from vla_rl._support.console import progress, say
from vla_rl._support.stats import tally
from vla_rl.protocols import Actor, Env
from vla_rl.rollout import SavedEpisodes, collect, episode_from_data, episode_to_data
from vla_rl.types import Episode, EpisodeSpec


def play(
    env: Env | EnvAdapter,
    actor: Actor,
    specs: Sequence[EpisodeSpec],
    label: str,
    greedy: bool = True,
    saved: SavedEpisodes | None = None,
) -> list[Episode]:
    """Play `specs` over all ranks, and return every episode, in order."""
    episodes = list(gather_episodes(play_share(env, actor, specs, label, saved=saved, greedy=greedy)).values())
    diverged = sum(episode.diverged for episode in episodes)
    if diverged:
        say(f"Warning: the simulation diverged in {diverged} of {len(episodes)} episodes. They count as failures.")
    return episodes


def play_share(
    env: Env | EnvAdapter,
    actor: Actor,
    specs: Sequence[EpisodeSpec],
    label: str,
    group: int = 1,
    saved: SavedEpisodes | None = None,
    **options: Any,
) -> dict[int, Episode]:
    """Play this rank's part of `specs`, and return it by place in `specs`. A `group` of neighbours is never split.

    Each episode goes into `saved` as it ends, and those that are there already are not played again.
    """
    own = {index: spec for index, spec in enumerate(specs) if index // group % ranks.size() == ranks.rank()}
    earlier = saved.load(own.values()) if saved else {}
    with progress(label, len(own), len(earlier)) as advance, sharding.whole(actor):

        def on_episode(episode: Episode) -> None:
            if saved:
                saved.save(replace(episode, trace={}, log_prob=None, images={}))
            advance()

        played = collect(env, actor, list(own.values()), on_episode=on_episode, played=earlier, **options)
    return dict(zip(own, played, strict=True))


def gather_episodes(own: dict[int, Episode]) -> dict[int, Episode]:
    """Return all ranks' episodes, in order. Only this rank's have their traces and frames."""
    joined = dict(own)
    if ranks.size() > 1:
        as_data = {
            index: episode_to_data(replace(episode, trace={}, images={}, first_images={}))
            for index, episode in own.items()
        }
        for index, fields in collective.gather_by_index(as_data).items():
            joined.setdefault(index, episode_from_data(fields))
    return dict(sorted(joined.items()))


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Return the score of all episodes, with that of each task under `tasks`."""
    tasks = {}
    for name in dict.fromkeys(episode.task for episode in episodes):
        own = [episode for episode in episodes if episode.task == name]
        outcomes = [int(episode.success) for episode in own]
        tasks[name] = {"instruction": own[0].instruction, **_score(own), "outcomes": outcomes}
    return _score(episodes) | {"tasks": tasks}


def _score(episodes: Sequence[Episode]) -> dict[str, Any]:
    return tally([episode.success for episode in episodes]) | {
        "diverged": sum(episode.diverged for episode in episodes),
        "failed_at": dict(Counter(each.stage for each in episodes if each.stage and not each.success).most_common()),
        "mean_progress": float(np.mean([episode.progress.max() for episode in episodes])),
        "mean_return": float(np.mean([0 if each.rewards is None else each.rewards.sum() for each in episodes])),
        "mean_cost": float(np.mean([episode.costs.sum() for episode in episodes])),
    }
