"""Progress models: how far a task has come, judged from video."""

from vla_rl.progress._clips import Episodes as Episodes
from vla_rl.progress._dopamine import Dopamine
from vla_rl.progress._gvl import GVL
from vla_rl.progress._judge import Judge as Judge
from vla_rl.progress._latent import LatentDistance
from vla_rl.progress._latent import success_centres as success_centres
from vla_rl.progress._metrics import pair_score as pair_score
from vla_rl.progress._pairwise import PairwiseCritic
from vla_rl.progress._sampling import evenly as evenly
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
