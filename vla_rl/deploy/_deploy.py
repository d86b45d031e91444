"""`vla-rl deploy`: check the arms, play and record episodes, and hand them to the learning loop."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.reward import RewardAdapter
from vla_rl._adapters.robot import RobotAdapter
from vla_rl._output.runs import CONFIG, check_unused
from vla_rl._output.tracking import check_trackers
from vla_rl._settings.data import Data
from vla_rl._settings.deploy import DeploySettings
from vla_rl._settings.fields import checked
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, unknown
from vla_rl._support.framing import Framing
from vla_rl.deploy._arms import ArmThreads, IsDone
from vla_rl.deploy._dry_run import first_observation, report_dry_run, try_policy
from vla_rl.deploy._log import ArmLog, resumable
from vla_rl.protocols import Actor, Algorithm, Reward, Robot
from vla_rl.real import (
    CONSOLE_HELP,
    KEYBOARD_HELP,
    Actions,
    ArmEnv,
    Profile,
    check_transport,
    has_keyboard,
    load_profile,
)
from vla_rl.rollout import check_fit
from vla_rl.types import Observation, Sample

if TYPE_CHECKING:
    from vla_rl.deploy._background import BackgroundLearning

_MAX_ARMS = 16
_MAX_EPISODE_BYTES = 4e9  # an episode's frames stay in memory until it ends


@checked(DeploySettings)
def deploy(
    policy: Actor | None,
    robot: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike,
    *,
    instruction: str | None = DeploySettings.instruction,
    episodes: int = DeploySettings.episodes,
    max_steps: int = DeploySettings.max_steps,
    greedy: bool = DeploySettings.greedy,
    dry_run: bool = DeploySettings.dry_run,
    algorithm: Algorithm | None = None,
    reward: Reward | None = None,
    driver: Robot | None = None,
    demos: Data | None = DeploySettings.demos,
    seed: int = DeploySettings.seed,
    audit: str = DeploySettings.audit,
    trackers: Sequence[str] = DeploySettings.trackers,
    resume: bool = DeploySettings.resume,
) -> dict[str, Any]:
    """Run `policy` on the arms that `robot` describes, record them in `out`, and return the result.

    `robot` is one profile or several. With no policy, the operator drives, to record demonstrations. With an
    algorithm, the policy samples and learns, and is written to `out`/checkpoint after every update. With `resume`,
    the run in `out` goes on until it has `episodes` in all. `driver` is for a profile with `transport: own`.
    """
    out = Path(out)
    _check_out(out, resume, dry_run)
    if policy is not None and actor_traits(policy).needs_simulator:
        raise UserError("This policy reads the simulator's state, which no arm has. Deploy a student of it.")
    profiles = _profiles(robot, driver, dry_run)
    actor = _IdleActor(profiles[0]) if policy is None else policy
    instruction = _instruction(actor, instruction)
    is_done = _check_learning(algorithm is not None, reward, demos, trackers)

    with ExitStack() as stack:
        learning = None
        if algorithm is not None:
            from vla_rl.deploy._background import BackgroundLearning  # brings torch

            learning = BackgroundLearning(actor, algorithm, reward, out, seed=seed, resume=resume)
            stack.enter_context(closing(learning))
            learning.prepare(demos, audit)
        envs = _connect(profiles, actor, instruction, max_steps, stack, driver)
        checks = [{"topics": env.check(), **try_policy(env, actor, greedy)} for env in envs]
        if dry_run:
            return report_dry_run(out, envs, checks)

        log = stack.enter_context(closing(ArmLog(out, envs[0].action_spec, envs[0].framing, instruction, episodes)))
        seeds = np.random.default_rng(seed).integers(2**62, size=episodes).tolist()[log.played() :]
        arms = ArmThreads(actor, learning, is_done, log, seeds, greedy and learning is None)
        if learning:
            learning.start(first_observation(envs[0]), log.earlier_episodes(), trackers, arms.fail)
        try:
            with _without_full_collections():
                _open(envs, log, max_steps, manual=policy is None)
                arms.play(envs)
            if learning:
                learning.finish()
        finally:
            result = _wind_up(envs, log, learning, checks)
        return result


class _IdleActor:
    """Stands in for a policy while the operator drives. Its chunks are never played."""

    def __init__(self, profile: Profile) -> None:
        self.action_spec = Actions(profile).spec
        self.cameras = tuple(profile.cameras)

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return one action of zeros."""
        return Sample(np.zeros((1, 1, self.action_spec.size)))


def _check_out(out: Path, resume: bool, dry_run: bool) -> None:
    if not resumable(out):
        check_unused(out, CONFIG)
    elif dry_run:
        raise UserError(f"A dry run would replace the report in {out}. Give a new folder as out=.")
    elif not resume:
        raise UserError(
            f"{out} is not empty, and nothing is ever overwritten. Give a new folder as out=, or add resume=true to go "
            "on with it."
        )


def _profiles(
    robot: str | os.PathLike | Sequence[str | os.PathLike], driver: Robot | None, dry_run: bool
) -> list[Profile]:
    sources = [robot] if isinstance(robot, str | os.PathLike) else list(robot or ())
    if not 0 < len(sources) <= _MAX_ARMS:
        raise UserError(f"Give robot=, the profile of an arm, or up to {_MAX_ARMS} of them. docs/arm.md shows one.")
    profiles = [load_profile(str(source)) for source in sources]
    for profile in profiles:
        check_transport(profile, has_driver=driver is not None)
    if len(profiles) > 1 and any(profile.transport not in ("ros1", "ros2") for profile in profiles):
        raise UserError("Only arms under ROS can share a deployment. Deploy these one at a time.")
    if len({(profile.domain, profile.namespace) for profile in profiles}) < len(profiles):
        raise UserError("Two profiles name one guard. Give each arm its own domain or namespace.")
    if len({Actions(profile).state_size for profile in profiles}) > 1:
        raise UserError("These arms have states of different sizes. Deploy them one at a time.")
    have_start_buttons = all(profile.joy and "start" in profile.joy.buttons for profile in profiles)
    driver_has_buttons = driver is not None and RobotAdapter(driver, has_switch=False).has_buttons
    if not (dry_run or have_start_buttons or driver_has_buttons or _uses_keyboard(len(profiles))):
        raise UserError("Nobody could start an episode. Run one arm from a terminal, or set joy.buttons.start.")
    return profiles


def _uses_keyboard(arms: int) -> bool:
    return arms == 1 and has_keyboard()


def _instruction(actor: Actor, given: str | None) -> str:
    if given and given.strip():
        return given.strip()
    known = actor_traits(actor).instructions
    if len(known) != 1:
        raise UserError('Say what the arm is to do, as in instruction="put the cup on the plate".')
    return known[0]


def _check_learning(learns: bool, reward: Reward | None, demos: Any, trackers: Sequence[str]) -> IsDone | None:
    """Refuse what would have no effect, and return the reward's way to end an episode, if it has one."""
    adapter = None if reward is None else RewardAdapter(reward)
    is_done = adapter.is_done if adapter else None
    if adapter and adapter.reads_true_progress:
        raise UserError("An arm has no true progress. Give reward.model=, or leave out reward=.")
    if not learns and (demos or (adapter and not is_done)):
        raise UserError("demos= and rewards other than pairs are for learning. Add algorithm=ppo, or leave them out.")
    if check_trackers(trackers) and not learns:
        raise UserError("trackers= show the updates of learning. Add algorithm=ppo, or leave them out.")
    return is_done


def _connect(
    profiles: list[Profile],
    actor: Actor,
    instruction: str,
    max_steps: int,
    stack: ExitStack,
    driver: Robot | None = None,
) -> list[ArmEnv]:
    """Return the arms, which only listen as yet, once each is known to fit the actor."""
    traits = actor_traits(actor)
    framing = traits.framing or Framing(traits.image_size or profiles[0].image_size)
    cameras = tuple(dict.fromkeys([*actor.cameras, *profiles[0].cameras]))
    if max_steps * len(cameras) * 3 * framing.size**2 > _MAX_EPISODE_BYTES:
        raise UserError(f"An episode's frames would take over {_MAX_EPISODE_BYTES / 1e9:.0f} GB. Lower max_steps.")
    envs = []
    for profile in profiles:
        for camera in cameras:
            if camera not in profile.cameras:
                raise UserError(f"{unknown('camera', camera, profile.cameras)} Name it in the profile's cameras.")
        env = stack.enter_context(closing(ArmEnv(profile, cameras, framing, instruction, driver)))
        actor.action_spec.check(env.action_spec, theirs="profile's", remedy="Set the profile's actions.")
        check_fit(env, actor)
        envs.append(env)
    return envs


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """A full garbage collection, with torch loaded, would pause the arm for longer than its watchdog allows."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _open(envs: list[ArmEnv], log: ArmLog, max_steps: int, manual: bool) -> None:
    keyboard = _uses_keyboard(len(envs))
    if keyboard:
        say(KEYBOARD_HELP if envs[0].profile.transport == "ros2" else f"{KEYBOARD_HELP}\n{CONSOLE_HELP}")
    for number, env in enumerate(envs):
        label = f"Arm {number + 1}: " if len(envs) > 1 else ""
        env.open(max_steps, keyboard, manual, _saying_after(label), log.played(number))


def _saying_after(label: str) -> Callable[[str], None]:
    return lambda text: say(label + text)


def _wind_up(
    envs: list[ArmEnv], log: ArmLog, learning: "BackgroundLearning | None", checks: list[dict[str, Any]]
) -> dict[str, Any]:
    """Stop every arm first of all. Then keep the episodes that were under way, and write the result."""
    for env in envs:
        env.close()
    for number, env in enumerate(envs):
        log.keep(number, env.episode)
    if learning is None:
        return log.finish({"checks": checks}, [])
    learning.close()
    return log.finish({"checks": checks, **learning.result}, learning.metrics)
