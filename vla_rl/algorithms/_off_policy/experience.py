"""Where the replay's rows come from: the run's own episodes, those that a person guided, and earlier runs."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._distributed import collective
from vla_rl._edits import propose_along
from vla_rl._support.errors import UserError
from vla_rl.algorithms._off_policy.replay import Rows
from vla_rl.policies import Edited
from vla_rl.types import RunInfo, ScoredEpisode

Origin = dict[str, Any]  # JSON: all that decides what a replay's numbers mean

_MAX_GUIDED_EDIT = 3.0  # a person may go far beyond the editor's limits, and the critics' inputs should stay modest


def rows_of(scored: ScoredEpisode, actor: Edited) -> Rows:
    """Return an episode's rows. Where a person took part, the edit is what they did, less what the policy proposed."""
    episode, rewards = scored
    if episode.helped is None:
        situations = episode.trace["situation"]
        edits = episode.trace["edit"]
        guided = np.zeros(len(rewards), bool)
    else:
        images = {camera: frames[:-1] for camera, frames in episode.images.items()}
        proposal = propose_along(actor.base, images, episode.state[:-1], [episode.instruction] * len(rewards))
        situations = proposal.situations
        edits = actor.space.between(proposal.chunks, episode.actions, episode.steps)
        edits = edits.clip(-_MAX_GUIDED_EDIT, _MAX_GUIDED_EDIT)
        guided = episode.helped
    rows = Rows.of_episode(situations, edits, rewards, np.full(len(rewards), episode.success), guided)
    return replace(rows, cues=torch.tensor(episode.trace["cues"])) if "cues" in episode.trace else rows


def gather_rows(episodes: Sequence[ScoredEpisode], to_rows: Callable[[ScoredEpisode], Rows]) -> list[Rows]:
    """Return the rows of every rank's episodes, in order. Only the rank that played one has its trace."""
    own = {}
    for index, scored in enumerate(episodes):
        if scored.episode.trace or scored.episode.images:
            own[index] = {name: column.numpy() for name, column in vars(to_rows(scored)).items()}
    everyones = collective.gather_by_index(own)
    return [
        Rows(**{name: torch.tensor(column) for name, column in everyones[index].items()}) for index in sorted(everyones)
    ]


def origin_of(actor: Edited, run: RunInfo) -> Origin:
    """Return what experience must share with this run to be of use to it."""
    origin = {
        "policy": checkpoint.fingerprint(actor.base),
        **{f"actions' {name}": value for name, value in asdict(actor.action_spec).items()},
        "edit_limits": actor.space.limits,
        "privileged": actor.privileged,
        **run.setting,
    }
    if actor.design.get("parts", 1) > 1:
        origin["sequence"] = actor.design["parts"]
    return json.loads(json.dumps(origin))  # tuples become lists, as they are once stored


def earlier_rows(run: str | os.PathLike, origin: Origin) -> Rows:
    """Return the replay of an earlier off-policy run, if it has this `origin`."""
    latest = Path(run).expanduser() / "latest" / checkpoint.FILE
    state = checkpoint.algorithm_state(latest) if latest.is_file() else {}
    if "replay" not in state or "origin" not in state:
        raise UserError(f"{run} holds no replay. Give algorithm.replay the folder of a run of algorithm=off_policy.")
    for key in origin | state["origin"]:
        theirs = state["origin"].get(key)
        if theirs != origin.get(key):
            raise UserError(
                f"The replay in {run} has {key}={theirs}, and this run has {origin.get(key)}, so its experience "
                "does not apply. Leave it out of algorithm.replay."
            )
    # Hints and cues are features that the earlier run fitted for itself.
    return Rows.restored({name: column for name, column in state["replay"].items() if name not in ("hints", "cues")})
