"""Cloning, and two on-policy algorithms that share one clipped update."""

from vla_rl.algorithms._grpo import GRPO
from vla_rl.algorithms._ppo import PPO

__all__ = ["GRPO", "PPO"]
