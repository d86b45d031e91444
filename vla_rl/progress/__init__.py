"""Progress models: how far a task has come, judged from video."""

from vla_rl.progress._base import BaseProgressModel as BaseProgressModel
from vla_rl.progress._baselines import Constant, FrameCounter, Truth
from vla_rl.progress._clips import ClipReader as ClipReader
from vla_rl.progress._dopamine import Dopamine
from vla_rl.progress._fitted import FittedEpisodes as FittedEpisodes
from vla_rl.progress._frame_features import FrameFeatures as FrameFeatures
from vla_rl.progress._gvl import GVL
from vla_rl.progress._helper import Helper as Helper
from vla_rl.progress._judge import Judge as Judge
from vla_rl.progress._latent import LatentDistance
from vla_rl.progress._latent import success_centres as success_centres
from vla_rl.progress._libero import fit_libero as fit_libero
from vla_rl.progress._libero.model import LiberoProgress
from vla_rl.progress._metrics import auroc as auroc
from vla_rl.progress._metrics import pair_score as pair_score
from vla_rl.progress._pairwise.labels import done_labels as done_labels
from vla_rl.progress._pairwise.labels import progress_labels as progress_labels
from vla_rl.progress._pairwise.model import PairwiseCritic
from vla_rl.progress._pairwise.training import PairwiseTrainer as PairwiseTrainer
from vla_rl.progress._pairwise.training import TrainingClip as TrainingClip
from vla_rl.progress._policy_critic import PolicyCritic
from vla_rl.progress._robometer import Robometer
from vla_rl.progress._sampling import even_frames as even_frames
from vla_rl.progress._sampling import resampled_frames as resampled_frames
from vla_rl.progress._topreward import TOPReward
from vla_rl.progress._video_values import VideoValues
from vla_rl.progress._vlac import VLAC

__all__ = [
    "GVL",
    "VLAC",
    "Constant",
    "Dopamine",
    "FrameCounter",
    "LatentDistance",
    "LiberoProgress",
    "PairwiseCritic",
    "PolicyCritic",
    "Robometer",
    "TOPReward",
    "Truth",
    "VideoValues",
]
