"""The one loop in which an actor meets an environment."""

from vla_rl.rollout._collect import check_fit as check_fit
from vla_rl.rollout._collect import collect
from vla_rl.rollout._guided import guided_episode as guided_episode
from vla_rl.rollout._replay import Replay as Replay
from vla_rl.rollout._rows import first_observation as first_observation
from vla_rl.rollout._rows import reset_rows as reset_rows
from vla_rl.rollout._saved import SavedEpisodes as SavedEpisodes
from vla_rl.rollout._saved import episode_from_data as episode_from_data
from vla_rl.rollout._saved import episode_to_data as episode_to_data

__all__ = ["collect"]
