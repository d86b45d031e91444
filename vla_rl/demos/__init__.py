"""Record an expert, with pushes and its corrections, as a LeRobot data set."""

from vla_rl.demos._record import record_demos

__all__ = ["record_demos"]
