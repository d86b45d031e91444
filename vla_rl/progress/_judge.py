"""Any progress model, a user's own included, with the optional parts filled in and its answers checked."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress._base import Model
from vla_rl.protocols import ProgressModel
from vla_rl.types import Clip

Item = TypeVar("Item")
Result = TypeVar("Result")


class Judge(Model):
    def __init__(self, model: ProgressModel) -> None:
        if not callable(getattr(model, "progress", None)):
            raise UserError(f"{type(model).__name__} is no progress model: it needs progress(clip, instruction).")
        self.model: Any = model
        for name in Model.__annotations__:
            setattr(self, name, getattr(model, name, getattr(Model, name)))

    @property
    def usage(self) -> Counter[str]:
        return Counter(getattr(self.model, "usage", {}))

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        return self._checked(self.model.progress(clip, instruction), len(clip))

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """NaN if the model cannot say."""
        try:
            return float(getattr(self.model, "success", super().success)(clip, instruction, progress))
        except Unusable:
            return np.nan

    def backward(self, clip: Clip, instruction: str) -> np.ndarray:
        """Progress in true order, judged from the clip played backwards. Its VOC is VROC."""
        if hasattr(self.model, "swapped_progress"):
            return self._checked(self.model.swapped_progress(clip, instruction), len(clip))
        return self.progress(clip.take(np.arange(len(clip))[::-1]), instruction)[::-1]

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """In order, and with no more clips in memory than the model can take at once."""
        if self.concurrency == 1:
            yield from map(work, items)
            return
        pool = ThreadPoolExecutor(self.concurrency)
        waiting: deque[Future[Result]] = deque()
        try:
            for item in items:
                waiting.append(pool.submit(work, item))
                if len(waiting) >= 2 * self.concurrency:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _checked(self, answer: Any, frames: int) -> np.ndarray:
        values = np.asarray(answer, np.float64)
        if values.shape != (frames,):
            name = type(self.model).__name__
            raise UserError(f"{name} gave progress of shape {list(values.shape)} for {frames} frames. Give one each.")
        if not np.isfinite(values).any():
            raise Unusable("The model gave no usable value.")
        return np.where(np.isfinite(values), values, np.nan)
