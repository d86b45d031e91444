"""Progress models: how far a task has come, judged from video."""

from vla_rl.progress._dopamine import Dopamine
from vla_rl.progress._gvl import GVL
from vla_rl.progress._latent import LatentDistance
from vla_rl.progress._pairwise import PairwiseCritic
from vla_rl.progress._topreward import TOPReward
from vla_rl.progress._vlac import VLAC
from vla_rl.progress._yardsticks import Constant, FrameCounter, Truth

__all__ = [
    "GVL",
    "VLAC",
    "Constant",
    "Dopamine",
    "FrameCounter",
    "LatentDistance",
    "PairwiseCritic",
    "TOPReward",
    "Truth",
]
