"""Q functions over action chunks, trained offline, which steer a frozen policy."""

from vla_rl.critics._critic import QCritic

__all__ = ["QCritic"]
