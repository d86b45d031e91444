"""Run a policy on arms through ROS 2, record every episode, and, if asked, go on learning meanwhile."""

import gc
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.runs import CONFIG, check_unused
from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError, check_count, check_flag, unknown
from vla_rl.deploy._log import ArmLog, report_dry_run
from vla_rl.protocols import Actor, Reward
from vla_rl.real._actions import Actions
from vla_rl.real._checks import check_arm
from vla_rl.real._env import ArmEnv
from vla_rl.real._operator import KEYS, has_keyboard
from vla_rl.real._pilot import Closed
from vla_rl.real._profile import Profile, load_profile
from vla_rl.rollout import check_fit, collect
from vla_rl.types import ActionSpec, EpisodeSpec, Observation, Sample

_MAX_ARMS = 16
_MAX_EPISODE_BYTES = 4e9  # an episode's frames stay in memory until it ends


def deploy(
    policy: Actor | None,
    robot: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike,
    *,
    instruction: str | None = None,
    episodes: int = 10,
    max_steps: int = 400,
    greedy: bool = True,
    dry_run: bool = False,
    algorithm: Any = None,
    reward: Reward | None = None,
    demos: str | os.PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """`robot` is one profile or several. With no policy, the operator drives, to record demonstrations.

    With an algorithm, the policy samples and learns, and is written to `out`/checkpoint after every update.
    """
    out = Path(out)
    check_unused(out, CONFIG)
    check_count("episodes", episodes, 1, 100_000)
    check_count("max_steps", max_steps, 1, 100_000)
    check_count("seed", seed, 0, 2**32 - 1)
    for name, flag in (("greedy", greedy), ("dry_run", dry_run)):
        check_flag(name, flag)
    profiles = _profiles([robot] if isinstance(robot, str | os.PathLike) else robot, dry_run)
    actor = policy or _Bystander(Actions(profiles[0]).spec, tuple(profiles[0].cameras))
    instruction, size = _instruction(policy, instruction), getattr(actor, "image_size", profiles[0].image_size)
    cameras = tuple(dict.fromkeys([*actor.cameras, *profiles[0].cameras]))
    if max_steps * len(cameras) * 3 * size**2 > _MAX_EPISODE_BYTES:
        raise UserError(f"An episode's frames would take over {_MAX_EPISODE_BYTES / 1e9:.0f} GB. Lower max_steps.")
    ends_episodes = hasattr(reward, "_done_now")
    if hasattr(reward, "model") and getattr(reward, "model", None) is None:
        raise UserError("An arm has no true progress. Give reward.model=, or leave out reward=.")
    if not algorithm and (demos or (reward and not ends_episodes)):
        raise UserError("demos= and rewards other than pairs are for learning. Add algorithm=ppo, or leave them out.")

    with ExitStack() as stack:
        learner = None
        if algorithm:
            from vla_rl.deploy._learner import Learner  # brings torch

            learner = stack.enter_context(closing(Learner(policy, algorithm, reward, demos, out, seed)))
        envs, checks = [], []
        for profile in profiles:
            if missing := [camera for camera in cameras if camera not in profile.cameras]:
                raise UserError(f"{unknown('camera', missing[0], profile.cameras)} Name it in the profile's cameras.")
            envs.append(stack.enter_context(closing(ArmEnv(profile, cameras, size, instruction))))
            actor.action_spec.check(envs[-1].action_spec, theirs="profile's", remedy="Set the profile's actions.")
            check_fit(envs[-1], actor)
        for env in envs:
            checks.append({"topics": check_arm(env.link)} | _try_policy(env, actor, instruction, greedy))
        if dry_run:
            return report_dry_run(out, envs, checks)
        log = ArmLog(out, envs[0].action_spec, instruction, episodes)
        run = _Run(actor, learner, reward if ends_episodes else None, log, episodes, greedy and not learner, seed)
        if learner:
            learner.start(envs[0].actions.state_size, run.outcomes.put)
        gc.collect()
        gc.freeze()  # a full collection, with torch loaded, would pause the arm for longer than its watchdog allows
        stack.callback(gc.unfreeze)
        keyboard = len(envs) == 1 and has_keyboard()
        if keyboard:
            say(KEYS)
        try:
            for number, env in enumerate(envs, 1):
                label = f"Arm {number}: " * (len(envs) > 1)
                env.open(max_steps, keyboard, policy is None, lambda text, label=label: say(label + text))  # type: ignore[misc]
            run.play(envs)
            if learner:
                learner.finish()
        finally:
            for env in envs:  # first of all, every arm stops
                env.close()
            for number, env in enumerate(envs):
                if hasattr(env, "pilot"):
                    log.keep(number, env.pilot.take)
            stack.close()
            learned, updates = (learner.result, learner.rows) if learner else ({}, [])
            result = log.finish({"checks": checks} | learned, updates)
        return result


class _Run:
    """Each arm plays in a thread of its own, so that none waits for another, nor for the learner."""

    def __init__(
        self, actor: Actor, learner: Any, judge: Any, log: ArmLog, episodes: int, greedy: bool, seed: int
    ) -> None:
        self._actor, self._learner, self._judge, self._log, self._greedy = actor, learner, judge, log, greedy
        self._seeds = iter(np.random.default_rng(seed).integers(2**62, size=episodes).tolist())
        self._turn = threading.Lock()  # a steered or remote policy answers one arm at a time
        self.outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def play(self, envs: list[ArmEnv]) -> None:
        """Raises the first error of any arm, or of the learner."""
        for number, env in enumerate(envs):
            threading.Thread(target=self._work, args=(number, env), daemon=True).start()
        for _ in envs:
            if error := self.outcomes.get():
                raise error

    def _work(self, number: int, env: ArmEnv) -> None:
        try:
            with suppress(Closed), ThreadPoolExecutor(1) as watcher:
                own = self._learner.new_actor() if self._learner else self._actor
                for seed in self._seeds:
                    actor = _Attended(own, env, self._judge, watcher, threading.Lock() if self._learner else self._turn)
                    if self._learner:
                        actor.at_start = lambda: self._learner.refresh(own)
                    specs = [EpisodeSpec(0, seed, placement=0)]
                    (episode,) = collect(env, actor, specs, greedy=self._greedy, keep_images=bool(self._learner))
                    self._log.keep(number, env.pilot.take)
                    if self._learner:
                        self._learner.add(episode, env.pilot.take)
            self.outcomes.put(None)
        except BaseException as error:
            self.outcomes.put(error)


class _Attended:
    """An actor for one episode. A progress model, if one is given, watches beside it and ends the episode when done."""

    def __init__(self, actor: Actor, env: ArmEnv, judge: Any, watcher: ThreadPoolExecutor, turn: Any) -> None:
        self._actor, self._pilot, self._judge, self._watcher, self._turn = actor, env.pilot, judge, watcher, turn
        self.action_spec, self.cameras = actor.action_spec, actor.cameras
        self.at_start: Callable[[], None] = lambda: None
        self._frames: dict[str, list[np.ndarray]] = defaultdict(list)
        self._watching: Future | None = None

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        if not obs.keys[0, 1]:  # as late as can be, so that an update made during the reset is used
            self.at_start()
        with self._turn:
            sample = self._actor.sample(obs, greedy)
        if self._judge:
            for camera, frames in obs.images.items():
                self._frames[camera].append(frames[0])
            if self._watching is None or self._watching.done():
                if self._watching:
                    self._watching.result()
                so_far = {camera: frames[:] for camera, frames in self._frames.items()}
                self._watching = self._watcher.submit(self._watch, so_far, obs.instruction[0], self._pilot.take)
        return sample

    def _watch(self, frames: dict[str, list[np.ndarray]], instruction: str, take: Any) -> None:
        images = {camera: np.array(each) for camera, each in frames.items()}
        with suppress(Unusable):  # no answer is not a yes
            if len(next(iter(images.values()))) > 1 and self._judge._done_now(images, instruction):
                self._pilot.end(True, take)


class _Bystander:
    """Stands in for a policy while the operator drives. Its chunks are never played."""

    def __init__(self, action_spec: ActionSpec, cameras: tuple[str, ...]) -> None:
        self.action_spec, self.cameras = action_spec, cameras

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        return Sample(np.zeros((1, 1, self.action_spec.size)))


def _profiles(sources: Sequence[str | os.PathLike], dry_run: bool) -> list[Profile]:
    if not 0 < len(sources) <= _MAX_ARMS:
        raise UserError(f"Give robot=, the profile of an arm, or up to {_MAX_ARMS} of them. docs/arm.md shows one.")
    profiles = [load_profile(str(source)) for source in sources]
    if len({(profile.domain, profile.namespace) for profile in profiles}) < len(profiles):
        raise UserError("Two profiles name one guard. Give each arm its own domain or namespace.")
    if len({Actions(profile).state_size for profile in profiles}) > 1:
        raise UserError("These arms have states of different sizes. Deploy them one at a time.")
    buttons = [(profile.joy or {}).get("buttons", ()) for profile in profiles]
    if not (dry_run or (len(profiles) == 1 and has_keyboard()) or all("start" in each for each in buttons)):
        raise UserError("Nobody could start an episode. Run one arm from a terminal, or set joy.buttons.start.")
    return profiles


def _instruction(policy: Actor | None, given: str | None) -> str:
    known = getattr(getattr(policy, "_actor", policy), "config", {}).get("instructions", ())
    if not (given and given.strip()) and len(known) != 1:
        raise UserError('Say what the arm is to do, as in instruction="put the cup on the plate".')
    return given.strip() if given and given.strip() else known[0]


def _try_policy(env: ArmEnv, actor: Actor, instruction: str, greedy: bool) -> dict[str, Any]:
    """On what the arm sees now, without moving it. The first call warms the policy up, and the second is timed."""
    link, limit = env.link, env.link.profile.timeouts["policy"]
    images = {camera: frame[None].copy() for camera, frame in link.frames().items()}
    state = env.actions.state(link.arm.position, link.arm.angles)
    for _ in range(2):
        started = time.monotonic()
        chunk = actor.sample(
            Observation(images, state[None], [instruction], np.zeros((1, 2), np.int64)), greedy
        ).actions
    if (seconds := time.monotonic() - started) > limit:
        raise UserError(f"The policy takes {seconds:.1f} s, over timeouts.policy={limit:g}. Serve it from a GPU.")
    chunk = env.checked(chunk)
    if not np.isfinite(chunk).all():
        raise UserError("The policy gives NaN for what the arm sees now. Check its checkpoint.")
    target, closed = env.actions.target(chunk[0], link.arm.position)
    allowed = env.actions.action(link.arm.limiter.limit(target), closed, link.arm.position)
    found = {"state": state.tolist(), "first_action": chunk[0].tolist(), "first_action_limited": allowed.tolist()}
    return found | {"policy_seconds": seconds, "horizon": len(chunk)}
