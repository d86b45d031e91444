"""Q functions over action chunks, trained offline, which steer a frozen policy."""

from vla_rl.critics._critic import QCritic
from vla_rl.critics._edit_critic import EditCritic as EditCritic
from vla_rl.critics._training import Fitted as Fitted
from vla_rl.critics._training import fit_critic as fit_critic

__all__ = ["QCritic"]
