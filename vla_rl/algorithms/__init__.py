"""Cloning, and two on-policy algorithms that share one clipped update."""

from vla_rl.algorithms._grpo import GRPO
from vla_rl.algorithms._imitation import demonstration_losses as demonstration_losses
from vla_rl.algorithms._imitation import reader as reader
from vla_rl.algorithms._ppo import PPO
from vla_rl.algorithms._update import OnPolicy as OnPolicy
from vla_rl.algorithms._update import Scored as Scored

__all__ = ["GRPO", "PPO"]
