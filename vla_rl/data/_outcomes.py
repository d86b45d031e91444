"""What an episode's columns say of its outcome."""

from collections.abc import Mapping, Sequence
from typing import TypeGuard

import numpy as np

from vla_rl._support.console import say

SUCCESS_NAMES = ("next.success", "success", "is_success", "is_episode_successful")


def is_binary(values: np.ndarray | None) -> TypeGuard[np.ndarray]:
    """Return whether there are values, and all are 0 or 1. A shaped reward says nothing of success."""
    return (
        values is not None and values.size > 0 and values.dtype.kind in "biuf" and bool(np.isin(values, (0, 1)).all())
    )


class Flags:
    """A data set's columns that state success."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns
        self._has_warned = False

    def agreed(self, episode: str, outcomes: Mapping[str, bool]) -> bool | None:
        """Return the outcome that all these columns give. The first episode on which they differ gets a warning."""
        distinct = set(outcomes.values())
        if len(distinct) == 1:
            return distinct.pop()
        if distinct and not self._has_warned:
            self._has_warned = True
            say(
                f"Warning: the columns of {episode} differ on its success. Where they do, the outcome is left unknown. "
                f"Choose with data.success_column= from: {', '.join(outcomes)}."
            )
        return None
