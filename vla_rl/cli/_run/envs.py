"""Make the environment that `env` describes, with the settings that were left open taken from the policy."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl.cli._classes import allow_local_import, builder
from vla_rl.cli._keys import task_names_code
from vla_rl.cli._parts import ENV, LIBERO, OPEN_ENV_KEYS, TARGET, Config
from vla_rl.cli._run.job import Job
from vla_rl.cli._words import as_word

_IMAGE_SIZE = 256  # for actors that take frames of any size
_ROWS = 16
_WARP_ROWS = 64
_MAX_OFFICIAL_ROWS = 4


def policys_own(actors: Sequence[Any], with_scene: bool) -> Config:
    """Return the settings that suit these actors. `with_scene` adds the shift and perturbations of the first."""
    from vla_rl._adapters.actor import actor_traits

    traits = [actor_traits(actor) for actor in actors]
    inherited = ("tasks", "shift", "perturb") if with_scene else ("tasks",)
    settings = {key: traits[0].trained_on.get(key) for key in inherited}
    settings["cameras"] = list(dict.fromkeys(camera for actor in actors for camera in actor.cameras))
    settings["image_size"] = next((each.image_size for each in traits if each.image_size), _IMAGE_SIZE)
    return settings


def env_maker(job: Job, suited: Config) -> Callable[..., Any]:
    """Fill the config's open settings from `suited`, and return the function that makes the environment."""
    env = job.config["env"]
    if env[TARGET] != LIBERO.target:
        _allow_only_typed_imports(env.get("tasks"), suited.get("tasks"))
    suited = {"num_envs": _usual_rows(env.get("engine")), **suited}
    for key, value in suited.items():
        if key in env and env[key] is None:
            env[key] = value

    if not ENV.with_target(env[TARGET]):  # where nothing is known, a user's class keeps its own default
        known = {key: value for key, value in env.items() if value is not None or key not in OPEN_ENV_KEYS}
        return builder(known, "env")
    if env["tasks"] is None:
        example = "[libero_object/0]" if env[TARGET] == LIBERO.target else "NAME"
        raise UserError(f"Name the tasks, as in env.tasks={example}.")
    return builder(env, "env")


def is_other_simulator(env: Config) -> bool:
    """Return whether the section is of a `GymEnv`."""
    return "simulator" in env


def _usual_rows(engine: str | None) -> int:
    if engine == "official":  # each row is a process
        return min(os.cpu_count() or 1, _MAX_OFFICIAL_ROWS)
    return _WARP_ROWS if engine == "warp" else _ROWS


def _allow_only_typed_imports(typed: Any, inherited: Any) -> None:
    """A task named `package:Name-v0` imports its package. The user may ask for that, and a checkpoint may not."""
    if isinstance(typed, list):
        for task in map(str, typed):
            package = task.rpartition(":")[0].rpartition("/")[2].partition(".")[0]
            if package.isidentifier():
                allow_local_import(package)
    elif typed is None and inherited:
        tasks = inherited if isinstance(inherited, list) else [inherited]
        if any(map(task_names_code, tasks)):
            word = as_word("env.tasks", tasks)
            raise UserError(f"The policy's task may name code, which it may not choose. If you trust it, add: {word}")
