"""`demos`, `sft`, `train` and `critic`."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from vla_rl._settings.critic import CriticSettings
from vla_rl._settings.demos import DemosSettings
from vla_rl._settings.sft import SftSettings
from vla_rl._settings.train import TrainSettings
from vla_rl.cli._parts import TARGET
from vla_rl.cli._run.actors import open_actor, open_sampler, open_trainable
from vla_rl.cli._run.envs import env_maker, is_other_simulator, policys_own
from vla_rl.cli._run.job import Job, say_device

_NEW_POLICY_IMAGE_SIZE = 64


def demos(job: Job) -> None:
    """Record the expert, or a policy's own episodes."""
    config = job.config
    expert = open_sampler(job, config["rollouts"], "Add rollouts=true.")
    suited = policys_own([expert], with_scene=True)
    if not expert.cameras and not is_other_simulator(config["env"]):  # it needs no frames, but its pupil does
        suited.update(cameras=["agentview", "wrist"], image_size=_NEW_POLICY_IMAGE_SIZE)
    make_env = env_maker(job, suited)
    job.record()
    from vla_rl.demos import record_demos

    record_demos(expert, make_env, job.out, **job.arguments(DemosSettings))


def sft(job: Job) -> None:
    """Clone demonstrations."""
    from vla_rl.sft import sft

    config = job.config
    arguments = job.arguments(SftSettings)
    if TARGET in config["policy_settings"]:
        arguments["policy"] = open_actor(job, config["policy"], config["policy_settings"])
    else:
        say_device("policy", config["device"])
        arguments["policy"] = config["policy"] or SftSettings.policy
        arguments["policy_settings"] = config["policy_settings"]
    sft(out=job.out, **arguments)


def train(job: Job) -> None:
    """Improve a policy by RL, or go on doing so."""
    config = job.config
    if config["policy"] == "mini" and is_other_simulator(config["env"]):
        policy, make_env = _new_mini(job)
    else:
        policy = open_trainable(job, job.latest_policy() or config["policy"])
        make_env = env_maker(job, policys_own([policy], with_scene=True))
    parts = job.parts("algorithm", "curriculum", "reward")
    job.record()
    from vla_rl.train import train

    train(policy, make_env, job.out, **parts, **job.arguments(TrainSettings))


def critic(job: Job) -> None:
    """Train a Q function offline."""
    policy = open_sampler(job, job.config["method"] == "calql", "Only method=calql does.")
    job.record()
    from vla_rl.critic import train_critic

    train_critic(policy, out=job.out, **job.arguments(CriticSettings))


def _new_mini(job: Job) -> tuple[Any, Callable[..., Any]]:
    """A new `mini` that fits the environment, which is made only once: Isaac cannot start twice."""
    from vla_rl.train import untrained_mini

    config = job.config
    suited = {"cameras": list(config["env"].get("views") or {}), "image_size": _NEW_POLICY_IMAGE_SIZE}
    env = job.resources.enter_context(closing(env_maker(job, suited)()))
    say_device("policy", config["device"])
    return untrained_mini(env, config["policy_settings"], config["seed"], config["device"]), lambda: env
