"""The base of the progress models that ask a VLM."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl._settings.models import VLMSettings
from vla_rl._support.errors import Unusable
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._vlm import cache
from vla_rl.progress._vlm.endpoint import Endpoint
from vla_rl.progress._vlm.queries import Answer, Backend, Decoding, Query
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
        self._reasons = False  # whether the VLM has been seen to reason before it answers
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

    def _ask(self, queries: Sequence[Query], is_usable: Callable[[Answer], bool]) -> list[Answer]:
        """Answers come from the cache where they can, and equal queries are sent once. Only usable ones are stored."""
        paths = [cache.entry_path(self._backend.identity, query) for query in queries]
        answers: dict[Path, Answer] = {}
        unanswered: dict[Path, Query] = {}
        for path, query in zip(paths, queries, strict=True):
            stored = cache.load(path)
            if stored is not None and is_usable(stored):  # a cache may hold unusable answers from earlier versions
                answers[path] = stored
            else:
                unanswered[path] = query

        allow_reasoning = self._reasons
        answers.update(self._send(unanswered, is_usable, allow_reasoning))
        if not allow_reasoning:
            cut_off = {
                path: query
                for path, query in unanswered.items()
                if self._may_need_more_tokens(query, answers[path]) and not is_usable(answers[path])
            }
            answers.update(self._send(cut_off, is_usable, allow_reasoning=True))
        self._count(queries=len(queries), cached=len(queries) - len(unanswered))
        return [answers[path] for path in paths]

    def _send(
        self, queries: dict[Path, Query], is_usable: Callable[[Answer], bool], allow_reasoning: bool
    ) -> dict[Path, Answer]:
        def on_answer(path: Path, answer: Answer) -> None:
            self._count(prompt_tokens=answer.prompt_tokens, completion_tokens=answer.completion_tokens)
            if not answer.rejected and is_usable(answer):
                cache.store(path, answer)
                self._reasons = self._reasons or answer.reasoned

        to_send = list(queries.values())
        if allow_reasoning:
            to_send = [replace(query, decoding=self._with_reasoning(query.decoding)) for query in to_send]
        answers = self._backend.answer(to_send, [partial(on_answer, path) for path in queries])
        return dict(zip(queries, answers, strict=True))

    def _with_reasoning(self, decoding: Decoding) -> Decoding:
        if decoding.max_tokens is None or decoding.word:  # there is no limit, or only the very next token matters
            return decoding
        return replace(decoding, max_tokens=decoding.max_tokens + self.reasoning_tokens)

    def _may_need_more_tokens(self, query: Query, answer: Answer) -> bool:
        if not answer.truncated or self._with_reasoning(query.decoding) == query.decoding:
            return False
        # A server may pass reasoning on as plain text. In process, the chat template shows whether it is that.
        return answer.reasoned or self.endpoint is not None

    def _ask_numbers(self, queries: Sequence[Query], read: Callable[[Answer], float]) -> Numbers:
        """`read` returns the number in an answer, or NaN if it has none."""
        answers = self._ask(queries, is_usable=lambda answer: not math.isnan(read(answer)))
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
