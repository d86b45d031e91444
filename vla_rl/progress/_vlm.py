"""What the VLM progress models share: the way to their VLM, the cache of its answers, and the count of their use."""

import hashlib
import json
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.errors import Unusable, UserError, check_count, check_number
from vla_rl._support.files import cache_dir, write_text
from vla_rl.progress._base import Model
from vla_rl.progress._endpoint import Endpoint
from vla_rl.progress._prompts import Answer, Query
from vla_rl.types import Clip, Example


@dataclass(kw_only=True, eq=False)
class VLMModel(Model):
    """A model that asks `vlm`: a hub id or folder to run in this process, or the name that `endpoint` serves."""

    vlm: str
    endpoint: str | None = None
    api_key_env: str | None = None
    concurrency: int = 8
    timeout: float = 300.0
    retries: int = 6
    batch_size: int = 4
    device: str = "auto"

    def __post_init__(self) -> None:
        """Subclasses check their own settings first, since this may load gigabytes."""
        if not isinstance(self.vlm, str) or not self.vlm.strip():
            raise UserError(f"vlm must be a hub id, a folder or a served model's name, not {self.vlm!r}.")
        check_count("concurrency", self.concurrency, high=1024)
        check_number("timeout", self.timeout, low=0.01)
        check_count("retries", self.retries, low=0)
        check_count("batch_size", self.batch_size)
        local = self.endpoint is None
        for name in ("api_key_env", "concurrency", "timeout", "retries") if local else ("batch_size", "device"):
            if getattr(self, name) != getattr(VLMModel, name):
                raise UserError(f"{name} has no effect {'without' if local else 'with'} an endpoint. Leave it out.")
        self._usage: Counter[str] = Counter()
        self._usage_lock = threading.Lock()
        self._backend: Any
        if self.endpoint is None:
            from vla_rl.progress._local_vlm import LocalVLM  # brings torch

            self._backend = LocalVLM(self.vlm, self.device, self.batch_size)
            self.concurrency = 1
        else:
            self._backend = Endpoint(
                self.endpoint, self.vlm, self.api_key_env, self.concurrency, self.timeout, self.retries
            )

    @property
    def usage(self) -> Counter[str]:
        """`queries` includes the cached ones; tokens are those spent in this run."""
        with self._usage_lock:
            return self._usage.copy()

    def _count(self, **amounts: int) -> None:
        with self._usage_lock:
            self._usage.update(amounts)

    def _ask(self, queries: Sequence[Query]) -> list[Answer]:
        """Answers come from the cache where they can, and equal queries are sent once."""
        paths = [self._path(query) for query in queries]
        answers = {path: answer for path in set(paths) if (answer := _recall(path))}
        new = {path: query for path, query in zip(paths, queries, strict=True) if path not in answers}
        fresh = self._backend.answer(list(new.values()), [partial(self._keep, path) for path in new])
        answers.update(zip(new, fresh, strict=True))
        self._count(queries=len(queries), cached=len(queries) - len(new))
        return [answers[path] for path in paths]

    def _numbers(self, queries: Sequence[Query], read: Callable[[Answer], float]) -> tuple[np.ndarray, str]:
        """One number for each query, NaN where `read` finds none, and what was wrong with the first such answer."""
        answers = self._ask(queries)
        numbers = np.array([math.nan if answer.rejected else read(answer) for answer in answers], dtype=float)
        failed = np.flatnonzero(np.isnan(numbers))
        self._count(unparsed=len(failed))
        return numbers, answers[failed[0]].describe() if len(failed) else ""

    def _examples(self, clip: Clip) -> Sequence[Example]:
        if len(clip.examples) < self.shots:
            raise Unusable(f"The model needs {self.shots} other successful episodes, and has {len(clip.examples)}.")
        return clip.examples[: self.shots]

    def _path(self, query: Query) -> Path:
        parts = [x if isinstance(x, str) else [x.shape, hashlib.sha256(x.tobytes()).hexdigest()] for x in query.prompt]
        settings = replace(query.settings, temperature=float(query.settings.temperature))
        key = _digest([self._backend.identity, parts, asdict(settings), int(query.seed) if settings.temperature else 0])
        return cache_dir() / "vlm" / key[:2] / f"{key}.json"

    def _keep(self, path: Path, answer: Answer) -> None:
        self._count(prompt_tokens=answer.prompt_tokens, completion_tokens=answer.completion_tokens)
        if not answer.rejected:
            write_text(path, json.dumps({"answer": asdict(answer), "sha256": _digest(asdict(answer))}))


def chain(score: Callable[[np.ndarray], np.ndarray], frames: np.ndarray, length: int) -> np.ndarray:
    """[length - 1]: for each frame after the first, `score` of the pair from the last frame that had one.

    Only `frames` are asked about, and the first of them is 0. A frame whose pair has no usable answer is NaN, and the
    next one is compared across the gap, so that no step is guessed.
    """
    steps = np.full(length - 1, np.nan)
    adjacent = score(np.stack([frames[:-1], frames[1:]], axis=1))
    if np.isnan(adjacent).all():
        return steps
    last = 0
    for before, after, step in zip(frames[:-1], frames[1:], adjacent, strict=True):
        steps[after - 1] = step if before == last else score(np.array([[last, after]]))[0]
        last = last if np.isnan(steps[after - 1]) else after
    return steps


def confidence(value: float, low: float, threshold: float) -> float:
    """Map low..1 onto 0..1, so that `threshold` and all above it, but nothing else, exceed 0.5."""
    mapped = float(np.interp(value, [low, threshold, 1], [0, 0.5, 1]))
    return max(mapped, math.nextafter(0.5, 1)) if value >= threshold - 1e-9 else mapped


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _recall(path: Path) -> Answer | None:
    try:
        entry = json.loads(path.read_bytes())
        return Answer(**entry["answer"]) if entry["sha256"] == _digest(entry["answer"]) else None
    except (OSError, ValueError, LookupError, TypeError):  # absent or damaged: ask again
        return None
