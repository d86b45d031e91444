"""Which tasks and starts to train on next, from how the policy has lately done on each."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from vla_rl._settings.curriculum import CurriculumSettings

__all__ = ["Curriculum"]

_RULES = {  # the logarithm of a weight, from a success rate
    "failures": lambda rate: np.log(1 - rate + 1e-9),  # VLA-RL's code
    "hardest": lambda rate: 0.5 - rate,  # VLA-RL's paper
    "middling": lambda rate: -np.abs(rate - 0.5),  # where half succeed, and groups differ most
}


@dataclass(kw_only=True, unsafe_hash=True)
class Curriculum(CurriculumSettings):
    """Draws tasks, and with `starts` one of so many fixed placements of each, by their recent success.

    A choice is numbered task * starts + start. The run keeps the history, which maps each to its latest outcomes.
    """

    def probabilities(self, rates: np.ndarray) -> np.ndarray:
        """Return how often each choice is drawn, from their success rates."""
        return softmax(_RULES[self.rule](rates) / self.temperature)

    def draw(self, history: dict[str, list[int]], tasks: int, count: int, rng: np.random.Generator) -> list[int]:
        """Return `count` choices. One that was never tried counts as never solved."""
        rates = np.zeros(tasks * (self.starts or 1))
        for choice, outcomes in history.items():
            rates[int(choice)] = np.mean(outcomes)
        return rng.choice(len(rates), count, p=self.probabilities(rates)).tolist()

    def record(self, history: dict[str, list[int]], choice: int, success: bool) -> None:
        """Add an episode's outcome to `history`."""
        outcomes = [*history.get(str(choice), []), int(success)]
        history[str(choice)] = outcomes[-self.window :]
