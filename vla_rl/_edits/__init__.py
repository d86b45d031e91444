"""The small networks that choose and judge edits of a frozen policy's chunks, and what they read.

Off-policy RL, offline critics and steering all work on these, so none of them needs a log-probability.
"""

from vla_rl._edits._networks import Ensemble as Ensemble
from vla_rl._edits._networks import Scaler as Scaler
from vla_rl._edits._networks import Sizes as Sizes
from vla_rl._edits._proposals import Proposal as Proposal
from vla_rl._edits._proposals import propose as propose
from vla_rl._edits._proposals import propose_along as propose_along
