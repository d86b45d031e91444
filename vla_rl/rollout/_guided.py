"""An episode that was recorded step by step, as a demonstration or a takeover is, cut into a policy's chunks."""

from collections.abc import Callable

import numpy as np

from vla_rl.types import Episode, EpisodeSpec


def guided_episode(
    actions: np.ndarray,
    states: np.ndarray,
    read_frames: Callable[[np.ndarray], dict[str, np.ndarray]],
    *,
    chosen: np.ndarray,
    horizon: int,
    instruction: str,
    success: bool,
    progress: np.ndarray | None = None,
) -> Episode:
    """Return the episode whose steps had these `actions` [N, A], from these `states` [N, S].

    `read_frames` returns each camera's frames at some steps. `chosen` [N] says which actions a person or an expert
    chose, and a chunk counts as `helped` if most of its were. The last step also stands for the last moment.
    """
    count = len(actions)
    starts = np.arange(0, count, horizon)
    in_chunk = starts[:, None] + np.arange(horizon)  # [T, H]
    ran = in_chunk < count
    in_chunk = in_chunk.clip(max=count - 1)
    moments = np.append(starts, count - 1)
    return Episode(
        spec=EpisodeSpec(task=0, seed=0, placement=0),
        task=instruction,
        instruction=instruction,
        success=success,
        diverged=False,
        costs=np.zeros(len(starts)),
        actions=actions[in_chunk],
        steps=ran.sum(1),
        trace={},
        log_prob=None,
        state=states[moments],
        progress=np.zeros(len(moments)) if progress is None else progress[moments],
        privileged=np.empty((len(moments), 0)),
        images=read_frames(moments),
        rewards=np.where(starts == starts[-1], float(success), 0.0),
        helped=(chosen[in_chunk] & ran).sum(1) > ran.sum(1) / 2,
    )
