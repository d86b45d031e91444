"""Play episodes on each arm in a thread of its own, so that none waits for another, nor for learning."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from vla_rl._support.cancellation import cancel_on
from vla_rl._support.errors import Unusable
from vla_rl.deploy._log import ArmLog
from vla_rl.protocols import Actor
from vla_rl.real import ArmClosed, ArmEnv, ArmEpisode
from vla_rl.rollout import collect
from vla_rl.types import EpisodeSpec, Observation, Sample

if TYPE_CHECKING:
    from vla_rl.deploy._background import BackgroundLearning

_SAVING_SECONDS = 0.5
IsDone = Callable[[dict[str, np.ndarray], str], bool]  # a reward's, of the frames so far and the instruction


class ArmThreads:
    """Plays one episode for each seed, on whichever arm is free."""

    def __init__(
        self,
        actor: Actor,
        learning: "BackgroundLearning | None",
        is_done: IsDone | None,
        log: ArmLog,
        seeds: list[int],
        greedy: bool,
    ) -> None:
        self._shared_actor = _TakingTurns(actor)
        self._learning = learning
        self._is_done = is_done
        self._log = log
        self._seeds = iter(seeds)
        self._greedy = greedy
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def play(self, envs: list[ArmEnv]) -> None:
        """Return when all episodes are played. Raise the first error of any arm, or that was given to `fail`."""
        for number, env in enumerate(envs):
            threading.Thread(target=self._run, args=(number, env), daemon=True).start()
        playing = len(envs)
        while playing:
            try:
                error = self._outcomes.get(timeout=_SAVING_SECONDS)
            except queue.Empty:
                for number, env in enumerate(envs):
                    self._log.keep_so_far(number, env.episode)
                continue
            if error:
                raise error
            playing -= 1

    def fail(self, error: BaseException) -> None:
        """Have `play` raise this. Any thread may call it."""
        self._outcomes.put(error)

    def _run(self, number: int, env: ArmEnv) -> None:
        try:
            with suppress(ArmClosed), _watcher() as watcher:
                actor = self._learning.new_actor() if self._learning else self._shared_actor
                for seed in self._seeds:
                    watched = _Watched(actor, env, self._is_done, watcher) if self._is_done else actor
                    self._play_episode(number, env, watched, seed)
            self._outcomes.put(None)
        except BaseException as error:
            self.fail(error)

    def _play_episode(self, number: int, env: ArmEnv, actor: Actor, seed: int) -> None:
        keep_images = self._learning is not None and self._learning.keep_images
        spec = EpisodeSpec(task=0, seed=seed, placement=0)
        (episode,) = collect(env, actor, [spec], greedy=self._greedy, keep_images=keep_images)
        self._log.keep(number, env.episode)
        if self._learning:
            self._learning.add(episode, env.episode)


@contextmanager
def _watcher() -> Iterator[ThreadPoolExecutor]:
    """A thread for the reward's model, which gives up its retries when the block ends."""
    ended = threading.Event()
    with ThreadPoolExecutor(1, initializer=cancel_on, initargs=(ended,)) as executor:
        try:
            yield executor
        finally:
            ended.set()


class _TakingTurns:
    """An actor that answers one arm at a time, as a steered or remote one must."""

    def __init__(self, actor: Actor) -> None:
        self.action_spec = actor.action_spec
        self.cameras = actor.cameras
        self._actor = actor
        self._turn = threading.Lock()

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the actor's sample."""
        with self._turn:
            return self._actor.sample(obs, greedy)


class _Watched:
    """An actor for one episode, beside which a reward watches the frames, and ends the episode when it is done."""

    def __init__(self, actor: Actor, env: ArmEnv, is_done: IsDone, watcher: ThreadPoolExecutor) -> None:
        self.action_spec = actor.action_spec
        self.cameras = actor.cameras
        self._actor = actor
        self._env = env
        self._is_done = is_done
        self._watcher = watcher
        self._frames: dict[str, list[np.ndarray]] = defaultdict(list)
        self._watching: Future | None = None

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the actor's sample. If the reward is not busy, show it the frames so far."""
        sample = self._actor.sample(obs, greedy)
        for camera, frames in obs.images.items():
            self._frames[camera].append(frames[0])
        if self._watching:
            if not self._watching.done():
                return sample
            self._watching.result()  # raises what the reward raised
        so_far = {camera: list(frames) for camera, frames in self._frames.items()}
        self._watching = self._watcher.submit(self._watch, so_far, obs.instruction[0], self._env.episode)
        return sample

    def _watch(self, frames: dict[str, list[np.ndarray]], instruction: str, episode: ArmEpisode) -> None:
        if any(len(clip) < 2 for clip in frames.values()):
            return
        images = {camera: np.array(clip) for camera, clip in frames.items()}
        with suppress(Unusable):  # no answer is not a yes
            if self._is_done(images, instruction):
                self._env.declare_success(episode)
