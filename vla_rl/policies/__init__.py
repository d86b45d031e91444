"""Policies: a backbone that reads the scene, and a head that draws action chunks."""

from vla_rl.policies._mini import Mini

__all__ = ["Mini"]
