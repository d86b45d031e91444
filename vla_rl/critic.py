"""Train a Q function offline, from demonstrations and a policy's rollouts."""

import os
from pathlib import Path
from typing import Any

from vla_rl import checkpoint
from vla_rl._adapters.actor import actor_traits
from vla_rl._nn.noise import seeded
from vla_rl._nn.resources import Resources
from vla_rl._output.journal import long_run
from vla_rl._output.report import Report
from vla_rl._settings.critic import CriticSettings
from vla_rl._settings.data import Data
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.critics import Fitted, fit_critic
from vla_rl.data import read_episodes
from vla_rl.protocols import Actor

__all__ = ["train_critic"]

_PANELS = {"Loss": ["loss"], "Mean Q": ["q"], "Q against the outcome": ["held_out_auroc"]}


def train_critic(
    policy: Actor,
    data: Data,
    out: str | os.PathLike,
    *,
    method: str = CriticSettings.method,
    steps: int = CriticSettings.steps,
    discount: float = CriticSettings.discount,
    inner_discount: float = CriticSettings.inner_discount,
    expectile: float = CriticSettings.expectile,
    conservatism: float = CriticSettings.conservatism,
    seed: int = CriticSettings.seed,
    resume: bool = CriticSettings.resume,
) -> dict[str, Any]:
    """Train a critic on one or more data sets, write it to `out`/checkpoint, and return the result.

    `policy` stays frozen, and lends its greedy chunks and its `features`. `discount` is for each chunk, and
    `inner_discount` for each step within one. With `resume`, a run in `out` goes on.
    """
    out = Path(out)
    settings = CriticSettings(
        data=data,
        method=method,
        steps=steps,
        discount=discount,
        inner_discount=inner_discount,
        expectile=expectile,
        conservatism=conservatism,
        seed=seed,
        resume=resume,
    )
    traits = actor_traits(policy)
    if traits.needs_simulator:
        raise UserError(
            "This policy reads the simulator's true state, and a critic learns from frames. Give one that sees."
        )
    fixed = {name: value for name, value in vars(settings).items() if name not in ("data", "resume")}
    fixed |= {"policy": checkpoint.fingerprint(policy), "temperature": traits.temperature}
    with long_run(out, "critic", resume, **fixed) as journal:
        finished = journal.result()
        if finished:
            return finished
        resources = Resources(out)
        with seeded(seed):
            fitted = fit_critic(policy, read_episodes(data), settings, journal, resources)
        fitted.critic.save(out / "checkpoint", method)

        if fitted.summary["successes"] == fitted.summary["episodes"]:
            say("Warning: every episode succeeds, so Q has seen no bad action. Add `vla-rl demos rollouts=true`.")
        resources.write()
        say(resources.summary())
        say(f"Fitted {method} on {fitted.summary['episodes']} episodes, into {out / 'checkpoint'}.")
        return journal.finish(fitted.summary | {"problems": fitted.problems}, lambda: _write_report(out, fitted))


def _write_report(out: Path, fitted: Fitted) -> None:
    report = Report("Critic")
    report.table([key.replace("_", " ") for key in fitted.summary], [list(fitted.summary.values())])
    report.curves(fitted.metrics, _PANELS, x="step")
    report.write(out)
