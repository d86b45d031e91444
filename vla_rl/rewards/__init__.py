"""Rewards for finished episodes: success alone, or success and a progress model's judgement.

A reward with a `model` works in two steps. `judge` replaces the simulator's progress with the model's, and then a
call turns progress into rewards. Without a model, the simulator's truth is used as it is.
"""

from vla_rl.rewards._outcome import EnvReward, SuccessReward
from vla_rl.rewards._pairs import PairReward
from vla_rl.rewards._planned import StagedReward, WaypointReward
from vla_rl.rewards._preferred import PreferenceReward
from vla_rl.rewards._self_referenced import SelfReferencedReward
from vla_rl.rewards._self_referenced import nearness as nearness
from vla_rl.rewards._shaping import MilestoneReward, ShapedReward
from vla_rl.rewards._shaping import shaping as shaping

__all__ = [
    "EnvReward",
    "MilestoneReward",
    "PairReward",
    "PreferenceReward",
    "SelfReferencedReward",
    "ShapedReward",
    "StagedReward",
    "SuccessReward",
    "WaypointReward",
]
