"""Run a policy on arms through ROS 2, record every episode, and, if asked, go on learning meanwhile."""

from typing import Any

from vla_rl.deploy._deploy import deploy
from vla_rl.deploy._log import resumable as resumable

__all__ = ["deploy"]


def rehearse(*args: Any, **settings: Any) -> None:
    """Run `vla-rl rehearse`. The simulator is imported only now, since a deployment does not need it."""
    from vla_rl.deploy import _rehearsal

    _rehearsal.rehearse(*args, **settings)
