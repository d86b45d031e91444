"""Episodes divided among the ranks of a job. Every rank learns how all of them went; frames and traces stay put."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from gymnasium.vector import VectorEnv

from vla_rl._distributed import collective, sharding
from vla_rl._support import ranks
from vla_rl._support.console import progress
from vla_rl.protocols import Actor
from vla_rl.rollout import collect
from vla_rl.types import Episode, EpisodeSpec


def play_share(
    env: VectorEnv, actor: Actor, specs: Sequence[EpisodeSpec], label: str, group: int = 1, **options: Any
) -> dict[int, Episode]:
    """This rank's episodes, by their place in `specs`. A `group` of neighbours is never split."""
    own = [index for index in range(len(specs)) if index // group % ranks.size() == ranks.rank()]
    with progress(label, len(own)) as advance, sharding.whole(actor):
        played = collect(env, actor, [specs[index] for index in own], on_episode=lambda episode: advance(), **options)
    return dict(zip(own, played, strict=True))


def everyones(own: dict[int, Episode]) -> dict[int, Episode]:
    """All ranks' episodes, in order and without frames. Only this rank's have their traces."""
    joined = {index: replace(episode, images={}) for index, episode in own.items()}
    if ranks.size() > 1:
        light = {
            index: vars(episode) | {"spec": asdict(episode.spec), "trace": {}} for index, episode in joined.items()
        }
        for index, fields in merged(light).items():
            joined.setdefault(index, Episode(**fields | {"spec": EpisodeSpec(**fields["spec"])}))
    return dict(sorted(joined.items()))


def merged(own: dict[int, Any]) -> dict[int, Any]:
    return {index: value for part in collective.gather(list(own.items())) for index, value in part}
