"""`deploy`, `guard` and `rehearse`."""

import functools

from vla_rl._output.runs import write_result
from vla_rl._settings.deploy import DeploySettings, RehearseSettings
from vla_rl._support.console import say
from vla_rl.cli._run.actors import open_steered
from vla_rl.cli._run.job import Job


def deploy(job: Job) -> None:
    """Run a policy on arms, or let the operator drive."""
    from vla_rl.real import check_transport, load_profile

    config = job.config
    arguments = job.arguments(DeploySettings)
    robots = arguments.pop("robot") or ()
    for robot in robots:  # a mistake is found before a policy's gigabytes are loaded
        check_transport(load_profile(robot), has_driver="driver" in config)
    operator_drives = (config["policy"] or "").lower() == "operator"
    actor = None if operator_drives else open_steered(job)
    parts = job.parts("algorithm", "reward", "driver")
    job.record()
    from vla_rl.deploy import deploy

    deploy(actor, robots, job.out, **parts, **arguments)


def guard(job: Job) -> None:
    """Pack the guard for the robot's computer."""
    from vla_rl.real import load_profile, write_guard

    profile = load_profile(job.config["robot"])
    archive = job.out / "guard.pyz"
    write_guard(profile, archive)
    write_result(job.out, "guard", {"profile": profile.values, "digest": profile.digest})
    say(f"Copy {archive} to the robot's computer, source ROS 2 there, and run: python3 guard.pyz")


def rehearse(job: Job) -> None:
    """Publish a LIBERO scene as an arm."""
    from vla_rl.deploy import rehearse
    from vla_rl.real import load_profile
    from vla_rl.sim.env import LiberoEnv

    arguments = job.arguments(RehearseSettings)
    profile = load_profile(arguments.pop("robot") or str(RehearseSettings.robot))
    make_env = functools.partial(LiberoEnv, **job.config["env"], image_size=profile.image_size)
    rehearse(profile, make_env, **arguments)
