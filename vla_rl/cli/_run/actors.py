"""Open what `policy=` names."""

import sys
from contextlib import closing
from typing import Any

from vla_rl._settings.fields import rules
from vla_rl._settings.serve import RemoteSettings
from vla_rl._settings.steering import SteeringSettings
from vla_rl._support.errors import UserError, check_choice
from vla_rl.cli._classes import check_arguments, import_class
from vla_rl.cli._keys import is_server
from vla_rl.cli._parts import TARGET, Config
from vla_rl.cli._run.job import Job, say_device


def open_actor(job: Job, source: str | None, settings: Config) -> Any:
    """Return the actor at `source`. If `settings` name a class and there is no source, return a new one of it."""
    device = job.config.get("device", "cpu")
    if TARGET in settings:
        return _users_actor(source, settings, device, job.config.get("seed", 0))
    assert source
    if is_server(source):
        from vla_rl.remote import RemotePolicy

        for key in settings:
            check_choice("key", f"policy.{key}", [f"policy.{name}" for name in rules(RemoteSettings)])
        return job.resources.enter_context(closing(RemotePolicy(source, **settings)))
    if source.lower() == "scripted":
        if settings:
            raise UserError(f"The scripted expert takes no settings. Leave out policy.{min(settings)}.")
        from vla_rl.sim.expert import ScriptedExpert

        return ScriptedExpert()
    if source == "mini":
        raise UserError("A new mini policy knows nothing. Clone one with `vla-rl sft`, and give its folder as policy=.")
    from vla_rl.checkpoint import load_policy

    say_device("policy", device)
    return load_policy(source, device, **settings)


def open_sampler(job: Job, samples: bool, remedy: str) -> Any:
    """Return the policy, at the temperature that was asked for. `remedy` says how to make it sample."""
    from vla_rl._adapters.actor import actor_traits

    config = job.config
    actor = open_actor(job, config["policy"], config["policy_settings"])
    if config["temperature"] != 1:
        if not (samples and actor_traits(actor).has_temperature):
            raise UserError(f"temperature applies to a checkpoint that samples. {remedy}")
        actor.temperature = config["temperature"]
    return actor


def open_steered(job: Job) -> Any:
    """Return the policy, steered if that was asked for."""
    config = job.config
    steering = config["steering"]
    actor = open_sampler(job, bool(steering) or not config["greedy"], "Add greedy=false, or steering=.")
    if not steering:
        return actor
    from vla_rl.steering import Steered

    critic = None if steering.lower() == "random" else open_critic(job, actor)
    return Steered(actor, critic, **job.arguments(SteeringSettings))


def open_critic(job: Job, actor: Any) -> Any:
    """Return the critic that `steering=` names. It shares `actor` if it was trained on that."""
    from vla_rl.critics import QCritic

    say_device("critic", job.config["device"])
    return QCritic.load(job.config["steering"], job.config["device"], policy=actor)


def open_trainable(job: Job, source: str | None) -> Any:
    """Return the policy at `source`, unless it is a built-in actor that cannot learn."""
    settings = job.config["policy_settings"]
    policy = open_actor(job, source, settings)
    if TARGET not in settings and not _is_torch_module(type(policy)):  # a user's class is told which member it lacks
        raise UserError(
            "The scripted expert and remote policies cannot learn. Give a checkpoint, or clone one with `vla-rl demos` "
            "and `vla-rl sft`."
        )
    return policy


def open_compared(job: Job) -> Any:
    """Return `compare=`. If a class of the user's saved it, that is the class which `policy._target_` names."""
    source = job.config["compare"]
    target = job.config["policy_settings"].get(TARGET)
    if target and not is_server(source) and source.lower() != "scripted":
        from vla_rl.checkpoint import saved_class

        if saved_class(source):
            return open_actor(job, source, {TARGET: target})
    return open_actor(job, source, {})


def loading_arguments(settings: Config) -> Config:
    """Return `policy_settings` as `load_policy` takes them, with the class in place of its name."""
    arguments = dict(settings)
    if TARGET in arguments:
        arguments["policy_class"] = import_class(arguments.pop(TARGET), "policy.")
    return arguments


def _users_actor(source: str | None, settings: Config, device: str, seed: int) -> Any:
    arguments = loading_arguments(settings)
    actor_class = arguments.pop("policy_class")
    if not source and not _is_torch_module(actor_class):  # it has no weights to place or to save
        check_arguments(actor_class, settings[TARGET], arguments, "policy.")
        return actor_class(**arguments)
    from vla_rl.checkpoint import construct, load_policy

    say_device("policy", device)
    if source:
        return load_policy(source, device, policy_class=actor_class, **arguments)
    return construct(actor_class, device, seed, arguments)


def _is_torch_module(actor_class: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(actor_class, type) and issubclass(actor_class, torch.nn.Module)
