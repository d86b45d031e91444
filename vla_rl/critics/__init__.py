"""Q functions over action chunks, trained offline, which steer a frozen policy."""

from vla_rl.critics._critic import QCritic
from vla_rl.critics._offline import LEARNERS as LEARNERS
from vla_rl.critics._transitions import Transitions as Transitions
from vla_rl.critics._transitions import read_transitions as read_transitions

__all__ = ["QCritic"]
