"""Improve a policy by RL in a simulator."""

from vla_rl.train._train import train
from vla_rl.train._untrained import untrained_mini as untrained_mini

__all__ = ["train"]
