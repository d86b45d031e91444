"""`inspect`, `export`, `tasks`, `bench` and `doctor`."""

from vla_rl._output.runs import write_result
from vla_rl._settings.data_sets import ExportDataSettings, InspectDataSettings
from vla_rl._support.console import say
from vla_rl.cli._parts import TARGET
from vla_rl.cli._run.actors import loading_arguments, open_actor, open_trainable
from vla_rl.cli._run.envs import env_maker, policys_own
from vla_rl.cli._run.job import Job

WARP_BENCH_KEYS = ("num_envs", "image_size", "max_contacts")


def inspect(job: Job) -> None:
    """Describe a data set or a checkpoint."""
    if job.config["data"]:
        from vla_rl.data_sets import inspect_data

        inspect_data(out=job.out, **job.arguments(InspectDataSettings))
        return
    from vla_rl.cli._inspect import inspect

    config = job.config
    inspect(config["policy"], loading_arguments(config["policy_settings"]), job.optional_out, config["gpus"])


def export(job: Job) -> None:
    """Write a data set as LeRobot's, or a trained policy in its published layout."""
    config = job.config
    if config["data"]:
        from vla_rl.data_sets import export_data

        export_data(out=job.out, **job.arguments(ExportDataSettings))
        return
    policy = open_actor(job, config["policy"], config["policy_settings"])
    from vla_rl.checkpoint import export_policy

    folder = job.out / "checkpoint"
    export_policy(policy, folder)
    base = policy.config["base"]
    write_result(job.out, "export", {"policy": config["policy"], "base": base})
    say(f"Exported to {folder}, in the layout of {base}.")


def tasks(job: Job) -> None:
    """List tasks, and perhaps draw them."""
    from vla_rl.cli._tasks import list_tasks

    list_tasks(job.config["env"]["tasks"], job.optional_out)


def bench(job: Job) -> None:
    """Time the simulators, or an iteration of training."""
    from vla_rl._benchmarks.speed import SUITES_FIRST_TASKS, bench, bench_policy, bench_warp

    config = job.config
    env = config["env"]
    if config["policy"] or TARGET in config["policy_settings"]:
        policy = open_trainable(job, config["policy"])
        make_env = env_maker(job, policys_own([policy], with_scene=False))
        job.record()
        bench_policy(job.out, policy, make_env, config["repeats"], config["microbatch_size"])
    elif env["engine"] == "warp":
        settings = {key: env[key] for key in WARP_BENCH_KEYS if env[key] is not None}
        bench_warp(job.out, env["tasks"] or SUITES_FIRST_TASKS, settings, config["repeats"])
    else:
        bench(job.out, env["tasks"] or SUITES_FIRST_TASKS, env["renderer"], config["repeats"], config["scaling"])


def doctor(job: Job) -> int:
    """Try each part of the product. The exit status is 1 if one that training needs is broken."""
    from vla_rl.cli._doctor import doctor

    return 0 if doctor(job.optional_out) else 1
