"""Two on-policy algorithms that share one clipped update."""

from vla_rl.algorithms._batch import Decisions
from vla_rl.algorithms._grpo import GRPO
from vla_rl.algorithms._on_policy import OnPolicy
from vla_rl.algorithms._ppo import PPO

__all__ = ["GRPO", "PPO", "Decisions", "OnPolicy"]
