"""Which tasks and starts to train on next, from how the policy has lately done on each."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from vla_rl._support.errors import check_choice, check_count, check_number

__all__ = ["Curriculum"]

_RULES = {  # the logarithm of a weight, from a success rate
    "failures": lambda rate: np.log(1 - rate + 1e-9),  # VLA-RL's code
    "hardest": lambda rate: 0.5 - rate,  # VLA-RL's paper
    "middling": lambda rate: -np.abs(rate - 0.5),  # where half succeed, and groups differ most
}


@dataclass(frozen=True, kw_only=True)
class Curriculum:
    """`starts` fixes so many placements for each task and chooses among them; None chooses only the task."""

    rule: str = "failures"
    temperature: float = 1.0
    starts: int | None = 50
    window: int = 20  # tries that a success rate counts

    def __post_init__(self) -> None:
        check_choice("curriculum rule", self.rule, _RULES)
        check_number("curriculum.temperature", self.temperature, 1e-3)
        check_count("curriculum.starts", 1 if self.starts is None else self.starts, 1, 100_000)
        check_count("curriculum.window", self.window)

    def probabilities(self, rates: np.ndarray) -> np.ndarray:
        return softmax(_RULES[self.rule](rates) / self.temperature)

    def _draw(self, history: dict[str, list[int]], tasks: int, count: int, rng: np.random.Generator) -> list[int]:
        """Each number is task * starts + start. One that was never tried counts as never solved."""
        rates = np.zeros(tasks * (self.starts or 1))
        for choice, outcomes in history.items():
            rates[int(choice)] = np.mean(outcomes)
        return rng.choice(len(rates), count, p=self.probabilities(rates)).tolist()

    def _record(self, history: dict[str, list[int]], choice: int, success: bool) -> None:
        history[str(choice)] = [*history.get(str(choice), []), int(success)][-self.window :]
