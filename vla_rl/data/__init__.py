"""Recorded episodes: data sets, videos and stills, read as they are needed."""

from vla_rl.data._recording import Recording
from vla_rl.data._sources import read_episodes

__all__ = ["Recording", "read_episodes"]
