"""The base of the progress models that ask a VLM."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl._settings.models import VLMSettings
from vla_rl._support.errors import Unusable
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._vlm import cache
from vla_rl.progress._vlm.endpoint import Endpoint
from vla_rl.progress._vlm.queries import Answer, Backend, Query
from vla_rl.types import Clip, Example


class Numbers(NamedTuple):
    """One number for each of several queries."""

    values: np.ndarray  # NaN where the answer is unusable
    problem: str  # what was wrong with the first such answer; empty if there is none


class VLMModel(VLMSettings, BaseProgressModel):
    """Asks `vlm` through the cache, and counts what that costs. A subclass also derives from its own settings."""

    def __eq__(self, other: object) -> bool:
        return self is other  # unlike its settings, a model has state

    def __hash__(self) -> int:
        return id(self)

    @property
    def usage(self) -> Counter[str]:
        """Return running totals. `queries` includes the cached ones; tokens are those spent in this run."""
        with self._usage_lock:
            return self._usage.copy()

    def _connect(self) -> None:
        """Reach the VLM. A subclass calls this after all its checks, since it may load gigabytes."""
        self._usage: Counter[str] = Counter()
        self._usage_lock = threading.Lock()
        self._backend: Backend
        if self.endpoint is None:
            from vla_rl.progress._vlm.local import LocalVLM

            self._backend = LocalVLM(self.vlm, self.device, self.batch_size)
            self.concurrency = 1
        else:
            self._backend = Endpoint(
                self.endpoint, self.vlm, self.api_key_env, self.concurrency, self.timeout, self.retries
            )

    def _count(self, **amounts: int) -> None:
        with self._usage_lock:
            self._usage.update(amounts)

    def _ask(self, queries: Sequence[Query]) -> list[Answer]:
        """Answers come from the cache where they can, and equal queries are sent once."""
        paths = [cache.entry_path(self._backend.identity, query) for query in queries]
        answers: dict[Path, Answer] = {}
        unanswered: dict[Path, Query] = {}
        for path, query in zip(paths, queries, strict=True):
            stored = cache.load(path)
            if stored is None:
                unanswered[path] = query
            else:
                answers[path] = stored
        callbacks = [partial(self._on_answer, path) for path in unanswered]
        fresh = self._backend.answer(list(unanswered.values()), callbacks)
        answers.update(zip(unanswered, fresh, strict=True))
        self._count(queries=len(queries), cached=len(queries) - len(unanswered))
        return [answers[path] for path in paths]

    def _on_answer(self, path: Path, answer: Answer) -> None:
        self._count(prompt_tokens=answer.prompt_tokens, completion_tokens=answer.completion_tokens)
        if not answer.rejected:
            cache.store(path, answer)

    def _ask_numbers(self, queries: Sequence[Query], read: Callable[[Answer], float]) -> Numbers:
        """`read` returns the number in an answer, or NaN if it has none."""
        answers = self._ask(queries)
        values = np.array([math.nan if answer.rejected else read(answer) for answer in answers], dtype=float)
        unusable = [answer for answer, value in zip(answers, values, strict=True) if math.isnan(value)]
        self._count(unparsed=len(unusable))
        return Numbers(values, unusable[0].describe() if unusable else "")

    def _examples(self, clip: Clip) -> Sequence[Example]:
        if len(clip.examples) < self.shots:
            raise Unusable(f"The model needs {self.shots} other successful episodes, and has {len(clip.examples)}.")
        return clip.examples[: self.shots]


def score_steps(score_pairs: Callable[[np.ndarray], Numbers], frames: np.ndarray, length: int) -> Numbers:
    """Return [length - 1]: for each frame after the first, its score against the last frame that had one.

    Only `frames` are asked about, and the first of them is 0. A frame whose pair has no usable answer is NaN, and the
    next one is compared across the gap, so that no step is guessed.
    """
    steps = np.full(length - 1, np.nan)
    neighbours = np.stack([frames[:-1], frames[1:]], axis=1)
    scores, problem = score_pairs(neighbours)
    if np.isnan(scores).all():
        return Numbers(steps, problem)
    last_scored = 0
    for (before, after), score in zip(neighbours, scores, strict=True):
        if before != last_scored:
            score = score_pairs(np.array([[last_scored, after]])).values[0]
        steps[after - 1] = score
        if not math.isnan(score):
            last_scored = after
    return Numbers(steps, problem)


def success_score(value: float, low: float, threshold: float) -> float:
    """Return `value` mapped from low..1 onto 0..1, so that exactly the values from `threshold` up exceed 0.5."""
    score = float(np.interp(value, [low, threshold, 1], [0, 0.5, 1]))
    if value >= threshold - 1e-9:
        return max(score, math.nextafter(0.5, 1))
    return score
