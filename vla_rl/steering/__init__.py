"""Value-guided steering: offer a critic several chunks of a frozen actor, and run the one that it picks."""

from vla_rl.steering._candidates import Candidates as Candidates
from vla_rl.steering._steered import Steered

__all__ = ["Steered"]
