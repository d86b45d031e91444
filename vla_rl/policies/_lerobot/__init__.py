"""SmolVLA, pi0 and pi0.5, through lerobot. It is imported only when such a checkpoint is opened."""

from vla_rl.policies._lerobot.policy import LeRobot

__all__ = ["LeRobot"]
