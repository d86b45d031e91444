"""Predicates of your own, for the goal of a task file.

```python
@predicates.register("Near")
def near(scene, first, second):
    return np.linalg.norm(scene.position(first) - scene.position(second)) < 0.1
```
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._scenes.goal_words import OWN_PREDICATES, RESERVED

__all__ = ["Scene", "register"]


class Scene(Protocol):
    """One moment, in the world's frame. Names are those of the task file."""

    def position(self, name: str) -> np.ndarray:
        """Return [3] in metres, for an object, a fixture or a region."""

    def rotation(self, name: str) -> np.ndarray:
        """Return [3, 3], whose columns are the axes of an object, a fixture or a region."""

    def touching(self, first: str, second: str) -> bool:
        """Return whether two objects or fixtures are in contact."""


def register(name: str) -> Callable[[Callable[..., bool]], Callable[..., bool]]:
    """Return a decorator that lets goals use `(name a b ...)`. The function gets a `Scene`, and then those names."""
    if name.lower() in RESERVED:
        raise UserError(f"{name} is built in. Give your predicate another name.")

    def decorate(function: Callable[..., bool]) -> Callable[..., bool]:
        OWN_PREDICATES[name.lower()] = function
        return function

    return decorate
