"""`eval`, `compare`, `replay`, `critic audit` and `serve`."""

import sys
from contextlib import redirect_stderr

from vla_rl._settings.critic import QAuditSettings
from vla_rl._settings.evaluate import CompareSettings, EvalSettings, ReplaySettings
from vla_rl._settings.serve import ServeSettings
from vla_rl.cli._run.actors import open_actor, open_compared, open_critic, open_steered
from vla_rl.cli._run.envs import env_maker, policys_own
from vla_rl.cli._run.job import Job


def evaluate(job: Job) -> None:
    """Score a policy, and perhaps a second one on the same starts."""
    from vla_rl._adapters.actor import actor_traits

    config = job.config
    actor = open_steered(job)
    compared = open_compared(job) if config["compare"] else None
    actors = [actor] if compared is None else [actor, compared]
    make_env = env_maker(job, policys_own(actors, with_scene=config["setting"] == "trained"))
    job.record()

    labels = {key: config[key] for key in ("policy", "compare", "setting", "steering", "temperature")}
    resolved = actor_traits(actor).resolved_settings
    labels["policy_settings"] = config["policy_settings"] if resolved is None else resolved
    from vla_rl.evaluate import evaluate

    evaluate(actor, make_env, job.out, compare=compared, labels=labels, **job.arguments(EvalSettings))


def compare(job: Job) -> None:
    """Set stored results side by side."""
    from vla_rl.evaluate import compare_results

    compare_results(out=job.out, **job.arguments(CompareSettings))


def replay(job: Job) -> None:
    """Film a stored episode again."""
    from vla_rl.evaluate import replay

    replay(out=job.out, **job.arguments(ReplaySettings))


def audit_critic(job: Job) -> None:
    """Compare a critic's values with what the simulator makes of each chunk."""
    from vla_rl.steering import Steered

    policy = open_actor(job, job.config["policy"], job.config["policy_settings"])
    critic = open_critic(job, policy)
    make_env = env_maker(job, policys_own([Steered(policy, critic)], with_scene=True))
    job.record()
    from vla_rl.evaluate import audit_critic

    audit_critic(policy, critic, make_env, job.out, **job.arguments(QAuditSettings))


def serve(job: Job) -> None:
    """Serve a policy until the command is stopped."""
    # Scripts read the port from the first line on standard error, so what loading says goes to standard output.
    with redirect_stderr(sys.stdout):
        actor = open_steered(job)
    sys.stdout.flush()
    from vla_rl.serve import serve

    serve(actor, **job.arguments(ServeSettings))
