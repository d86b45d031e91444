"""Goals that are more than LIBERO's own conjunction: with `Or`, `Not`, `Sequence`, or other predicates.

A goal is a tree. A branch is a connective and its parts. A leaf has the predicate's `words`, and the index of its
`term` in `_goals`, if it has one.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._scenes.goal_words import OTHER_PREDICATES, OWN_PREDICATES

Judge = Callable[[list[list[str]]], list[bool]]  # whether each of these predicates holds

# A step of a sequence is done once it has held for so many control steps on end, and has failed to hold for so many
# since the step before. The numbers are LIBERO-Mem's. So "put it back three times" is not met by leaving it alone.
_HELD_STEPS = 6
_UNHELD_STEPS = 16
_UNMET_PROGRESS = 0.95  # at most


class Verdict(NamedTuple):
    """What a part of the goal has come to."""

    holds: bool
    progress: float


class Logic:
    """Judges one tree. If there is a `judge`, that decides every leaf, and terms only give progress."""

    def __init__(self, tree: Any, scene: Any, judge: Judge | None) -> None:
        self._tree = tree
        self._scene = scene
        self._judge = judge
        self._leaves = [part for part in _parts(tree) if isinstance(part, dict)]
        self.sequences = sum(isinstance(part, list) and part[0] == "sequence" for part in _parts(tree))

    def verdict(self, values: np.ndarray, memory: np.ndarray) -> Verdict:
        """Judge one more step. `values` has each term's progress, and `memory` a row for each sequence."""
        if self._judge:
            holding = self._judge([leaf["words"] for leaf in self._leaves])
        else:
            holding = [self._holds(leaf, values) for leaf in self._leaves]
        leaves = []
        for leaf, holds in zip(self._leaves, holding, strict=True):
            on_the_way = 0.0 if leaf["term"] is None else min(values[leaf["term"]], _UNMET_PROGRESS)
            leaves.append(Verdict(holds, 1.0 if holds else on_the_way))
        np.nan_to_num(memory, copy=False)
        return _combine(self._tree, iter(leaves), iter(memory))

    def _holds(self, leaf: dict[str, Any], values: np.ndarray) -> bool:
        if leaf["term"] is not None:
            return bool(values[leaf["term"]] == 1)
        name, *arguments = leaf["words"]
        predicate = OTHER_PREDICATES.get(name) or OWN_PREDICATES.get(name)
        if predicate is None:
            raise UserError(f"The predicate {name} is your own, so it needs engine=cpu on the exact tier.")
        return bool(predicate(self._scene, *arguments))


def _parts(tree: Any) -> Iterator[Any]:
    yield tree
    if isinstance(tree, list):
        for branch in tree[1:]:
            yield from _parts(branch)


def _combine(tree: Any, leaves: Iterator[Verdict], counters: Iterator[np.ndarray]) -> Verdict:
    if isinstance(tree, dict):
        return next(leaves)
    connective, *branches = tree
    parts = [_combine(branch, leaves, counters) for branch in branches]
    if connective == "not":
        return Verdict(not parts[0].holds, float(not parts[0].holds))
    if connective == "or":
        return max(parts)
    if connective == "and":
        return Verdict(all(part.holds for part in parts), float(np.mean([part.progress for part in parts])))
    return _sequence(parts, next(counters))


def _sequence(steps: list[Verdict], counters: np.ndarray) -> Verdict:
    """`counters` has the steps that are done, and for how long the next one has held and has not."""
    done = int(counters[0])
    if done < len(steps):
        if steps[done].holds:
            counters[1] += 1
        else:
            counters[1:] = 0, counters[2] + 1
        if counters[1] >= _HELD_STEPS and counters[2] >= _UNHELD_STEPS:
            done += 1
            counters[:] = done, 0, 0
    if done == len(steps):
        return steps[-1]
    under_way = min(steps[done].progress, _UNMET_PROGRESS) if counters[2] else 0.0
    return Verdict(False, (done + under_way) / len(steps))
