"""OpenVLA and OpenVLA-OFT, from their released files, with no remote code."""

from vla_rl.policies._openvla.policy import OpenVLA

__all__ = ["OpenVLA"]
