"""The adapter of any progress model, a user's own included. Nothing else probes a progress model."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from vla_rl._adapters.members import class_name, require_members
from vla_rl._support.cancellation import await_results, cancel_on
from vla_rl._support.errors import Unusable, UserError, check_count
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._libero.model import LiberoProgress
from vla_rl.progress._pairwise.labels import is_frozen
from vla_rl.progress._pairwise.model import PairwiseCritic
from vla_rl.protocols import ProgressModel
from vla_rl.types import Clip

if TYPE_CHECKING:
    from vla_rl.data import Recording

Item = TypeVar("Item")
Result = TypeVar("Result")

_REQUIRED = {"progress(clip, instruction)": "which returns a value for each frame"}


class Judge(BaseProgressModel):
    """A progress model with its optional members filled in, and its answers checked."""

    def __init__(self, model: ProgressModel) -> None:
        require_members(model, "ProgressModel", _REQUIRED)
        self.model = model
        self._name = class_name(model)

        self.max_frames = self._count("max_frames", low=2)
        self.views = self._count("views", low=1)
        self.shots = self._count("shots", low=0)
        self.example_frames = self._count("example_frames", low=0)
        self.concurrency = self._count("concurrency", low=1)
        if getattr(model, "image_size", None) is not None:
            self.image_size = self._count("image_size", low=1)
        self.examples_of_any_task = bool(getattr(model, "examples_of_any_task", False))

        cameras = getattr(model, "cameras", ())
        if isinstance(cameras, str) or not isinstance(cameras, Iterable):
            raise UserError(f"{self._name}.cameras must be a tuple of names, as in ('agentview',), not {cameras!r}.")
        self.cameras = tuple(cameras)
        self.trained_on = self._mapping("trained_on", "the simulator's `tasks`, `shift` and `perturb`")

        self._success = self._method("success") or super().success
        self._pair_scores = self._method("pair_scores")
        self._swapped_progress = self._method("swapped_progress")
        self._embed = self._method("embed")

    @property
    def has_pair_scores(self) -> bool:
        """Return whether `pair_scores` may be called."""
        return self._pair_scores is not None

    @property
    def can_embed(self) -> bool:
        """Return whether `embed` may be called."""
        return self._embed is not None

    @property
    def usage(self) -> Counter[str]:
        """Return the model's running totals of queries and tokens."""
        return Counter(self._mapping("usage", "totals such as `queries`"))

    def has_seen(self, recording: "Recording") -> bool | None:
        """Return whether the model was fitted on this episode, or None if it has no record."""
        if isinstance(self.model, LiberoProgress):  # its episodes are of a player that no command offers
            return False
        if not isinstance(self.model, PairwiseCritic) or self.model.fitted_episodes is None:
            return None
        return self.model.fitted_episodes.includes(recording)

    def doubt(self, recording: "Recording", frames: np.ndarray, clip: Clip, instruction: str) -> str | None:
        """Return why the curve for the clip of these frames may mislead: it is frozen, or strange to the model."""
        if is_frozen(clip):
            return "The video is frozen: every frame shows the same moment."
        if isinstance(self.model, LiberoProgress):
            return self.model.doubt(clip, instruction)
        if not isinstance(self.model, PairwiseCritic) or self.model.fitted_episodes is None:
            return None
        # Its record is of frames as they were stored, which it may have been told to turn.
        resembles = self.model.fitted_episodes.resembles
        if resembles(clip.frames) or resembles(recording.frames(recording.cameras[0], frames, self.image_size)):
            return None
        return "It looks unlike the videos that the model was fitted on. Check the camera and orientation=."

    def has_seen_task(self, instruction: str) -> bool | None:
        """Return whether the model was fitted on this instruction, or None if it has no record."""
        if not isinstance(self.model, PairwiseCritic | LiberoProgress):
            return None
        return instruction.casefold() in map(str.casefold, self.model.instructions)

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return float64 [T], with NaN for a frame that has no value. Raise `Unusable` if none has one."""
        return self._curve("progress", self.model.progress(clip, instruction), len(clip))

    def backward_progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return progress in true order, judged from the clip played backwards. Its VOC is VROC."""
        if self._swapped_progress:
            return self._curve("swapped_progress", self._swapped_progress(clip, instruction), len(clip))
        backwards = clip.take(np.arange(len(clip))[::-1])
        return self.progress(backwards, instruction)[::-1]

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return the model's success score, or NaN if it cannot say."""
        try:
            answer = self._success(clip, instruction, progress)
        except Unusable:
            return np.nan
        score = self._numbers("success", answer)
        if score.size != 1:
            raise UserError(f"{self._name}.success returned shape {list(score.shape)}. Give one number, from 0 to 1.")
        return score.item()

    def pair_scores(self, clip: Clip, pairs: np.ndarray, instruction: str) -> np.ndarray:
        """Return the model's raw scores [n], for frame numbers [n, 2] (before, after)."""
        assert self._pair_scores
        scores = self._numbers("pair_scores", self._pair_scores(clip, pairs, instruction))
        if scores.shape != (len(pairs),):
            raise UserError(
                f"{self._name}.pair_scores returned shape {list(scores.shape)} for {len(pairs)} pairs. Give one each."
            )
        return scores

    def embed(self, clip: Clip) -> np.ndarray:
        """Return the model's vector [D] for the whole clip."""
        assert self._embed
        answer = self._embed(clip)
        vector = self._numbers("embed", answer)
        if vector.ndim != 1 or not len(vector):
            raise UserError(f"{self._name}.embed returned shape {list(vector.shape)}. Give one vector [D] for a clip.")
        if not np.isfinite(vector).all():
            raise UserError(f"{self._name}.embed returned NaN or infinity. Its vector must be finite.")
        return answer if isinstance(answer, np.ndarray) else vector  # an array keeps its precision

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `work(item)` for each item in order, from as many threads as the model allows.

        Items are taken only a little ahead of the results, so that few clips are in memory at once.
        """
        if self.concurrency == 1:
            yield from map(work, items)
            return
        given_up = threading.Event()
        pool = ThreadPoolExecutor(self.concurrency, initializer=cancel_on, initargs=(given_up,))
        waiting: deque[Future[Result]] = deque()
        try:
            for item in items:
                waiting.append(pool.submit(work, item))
                if len(waiting) >= 2 * self.concurrency:
                    yield from await_results([waiting.popleft()])
            for future in waiting:
                yield from await_results([future])
        finally:  # after an error or Ctrl-C, the threads must not go on asking
            given_up.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _count(self, member: str, low: int) -> int:
        value = getattr(self.model, member, getattr(BaseProgressModel, member))
        check_count(f"{self._name}.{member}", value, low)
        return int(value)

    def _mapping(self, member: str, contents: str) -> dict[str, Any]:
        value = getattr(self.model, member, None) or {}
        if not isinstance(value, Mapping):
            raise UserError(f"{self._name}.{member} must be a dict of {contents}, not a {type(value).__name__}.")
        return dict(value)

    def _method(self, member: str) -> Callable[..., Any] | None:
        method = getattr(self.model, member, None)
        if method is not None and not callable(method):
            raise UserError(f"{self._name}.{member} must be a method, not {method!r}. See protocols.ProgressModel.")
        return method

    def _numbers(self, member: str, answer: Any) -> np.ndarray:
        """Return what a method answered as a float64 array. It may be a torch tensor, on any device."""
        if answer is None:
            raise UserError(f"{self._name}.{member} returned None. It must return numbers.")
        if hasattr(answer, "detach"):
            answer = answer.detach().cpu().double().numpy()
        try:
            return np.asarray(answer, np.float64)
        except (TypeError, ValueError):
            raise UserError(f"{self._name}.{member} must return numbers, not this {type(answer).__name__}.") from None

    def _curve(self, member: str, answer: Any, frames: int) -> np.ndarray:
        values = self._numbers(member, answer)
        if values.shape != (frames,):
            raise UserError(
                f"{self._name}.{member} returned shape {list(values.shape)} for {frames} frames. Give one value each."
            )
        if not np.isfinite(values).any():
            raise Unusable("The model gave no usable value.")
        return np.where(np.isfinite(values), values, np.nan)
