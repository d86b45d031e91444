"""Run a policy on arms through ROS 2, record every episode, and, if asked, go on learning meanwhile."""

from vla_rl.deploy._deploy import deploy

__all__ = ["deploy"]
