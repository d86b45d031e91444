"""Two on-policy algorithms that share one clipped update, several off-policy ones, and distillation."""

from vla_rl.algorithms._batch import Decisions
from vla_rl.algorithms._distill import Distill
from vla_rl.algorithms._grpo import GRPO
from vla_rl.algorithms._off_policy import CQN, VARL, VPTR, MoDem, OffPolicy
from vla_rl.algorithms._on_policy import OnPolicy
from vla_rl.algorithms._ppo import PPO

__all__ = ["CQN", "GRPO", "PPO", "VARL", "VPTR", "Decisions", "Distill", "MoDem", "OffPolicy", "OnPolicy"]
