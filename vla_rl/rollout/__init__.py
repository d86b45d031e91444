"""The one loop in which an actor meets an environment."""

from vla_rl.rollout._collect import check_fit as check_fit
from vla_rl.rollout._collect import collect
from vla_rl.rollout._collect import reset_rows as reset_rows
from vla_rl.rollout._replay import Replay as Replay

__all__ = ["collect"]
