"""Train a Q function offline, from demonstrations and a policy's rollouts."""

import copy
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl._nn.resources import Resources
from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker
from vla_rl._settings.critic import CriticSettings
from vla_rl._settings.data import Data
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.critics import LEARNERS, QCritic, Transitions, read_transitions
from vla_rl.data import Recording, by_data_set, find_layout, read_episodes
from vla_rl.policies import Mini
from vla_rl.progress import auroc
from vla_rl.types import on_host

__all__ = ["train_critic"]

_LOG_EVERY = 100
_HELD_OUT = 10  # one episode in so many
_MAX_STEPS_OF_DATA = 10_000_000  # about 6 GB of features
_PANELS = {"Loss": ["loss"], "Mean Q": ["q"], "Q against the outcome": ["held_out_auroc"]}


def train_critic(
    policy: Mini,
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
) -> dict[str, Any]:
    """Train a critic on one or more data sets, write it to `out`/checkpoint, and return the result.

    `policy` lends its frozen backbone. `discount` is for each chunk, and `inner_discount` for each step within one.
    """
    out = Path(out)
    check_unused(out, CONFIG)
    if not isinstance(policy, Mini):
        raise UserError(
            "A critic reads the scene through the backbone of a mini policy, and can then steer any other. "
            "Clone one on the same data and with the same horizon, and give that as policy=."
        )
    settings = CriticSettings(
        data=data,
        method=method,
        steps=steps,
        discount=discount,
        inner_discount=inner_discount,
        expectile=expectile,
        conservatism=conservatism,
        seed=seed,
    )
    recordings = read_episodes(data)
    for data_set in by_data_set(recordings):
        _check_suits(data_set, policy)

    rng = np.random.default_rng(seed)
    resources = Resources(out)
    with torch.random.fork_rng([]), closing(Tracker(out)) as tracker:
        torch.manual_seed(seed)
        critic = QCritic(copy.deepcopy(policy), LEARNERS[method].bins)
        resources.begin(critic, lambda: None)
        with resources.timing("reading"):
            episodes, problems = _read(recordings, critic, settings)
        shuffled = [episodes[index] for index in rng.permutation(len(episodes))]
        held_out = shuffled[: len(episodes) // _HELD_OUT]
        fitted = shuffled[len(held_out) :]
        learner = LEARNERS[method](critic, settings, rng)
        with resources.timing("updating"), progress("Fitting", steps) as advance:
            for step, metrics in enumerate(learner.train(Transitions.join(fitted)), start=1):
                advance(f"Q {metrics['q']:.2f}")
                if step % _LOG_EVERY == 0 or step == steps:
                    tracker.log(metrics | _held_out_metrics(critic, held_out), step)
    critic.save(out / "checkpoint", method)

    successes = sum(bool(episode.succeeds[0]) for episode in episodes)
    summary = {
        "method": method,
        "episodes": len(episodes),
        "successes": successes,
        "held_out_episodes": len(held_out),
        "held_out_auroc": tracker.rows[-1].get("held_out_auroc"),
    }
    report = Report("Critic")
    report.table([key.replace("_", " ") for key in summary], [list(summary.values())])
    report.curves(tracker.rows, _PANELS, x="step")
    report.write(out)
    if successes == len(episodes):
        say("Warning: every episode succeeds, so Q has seen no bad action. Add `vla-rl demos rollouts=true`.")
    resources.write()
    say(resources.summary())
    say(f"Fitted {method} on {len(fitted)} episodes, into {out / 'checkpoint'}.")
    return write_result(out, "critic", summary | {"problems": problems})


def _check_suits(recordings: Sequence[Recording], policy: Mini) -> None:
    layout = find_layout(recordings, policy.cameras, policy.image_size, framing=policy.framing)
    policy.action_spec.check(layout.action_spec, theirs="data's", remedy="Give data of the same robot.")


def _read(
    recordings: Sequence[Recording], critic: QCritic, settings: CriticSettings
) -> tuple[list[Transitions], list[dict[str, str]]]:
    """Return the transitions of each usable episode, and the name and problem of each other one."""
    episodes = []
    problems = []
    steps = 0
    with progress("Reading", len(recordings)) as advance:
        for recording in recordings:
            try:
                episodes.append(read_transitions(recording, critic, settings.discount, settings.inner_discount))
                steps += recording.length
            except Unusable as error:
                problems.append({"name": recording.name, "problem": str(error)})
            if steps > _MAX_STEPS_OF_DATA:
                raise UserError(f"A critic takes up to {_MAX_STEPS_OF_DATA:,} steps of data. Give less.")
            advance()
    if not any(episode.succeeds[0] for episode in episodes):
        cause = problems[0]["problem"] if problems else "Add demonstrations to data=."
        raise UserError(f"No usable episode succeeds, so there is nothing to steer towards. {cause}")
    if problems:
        say(f"Warning: {len(problems)} episodes were unusable. result.json lists them.")
    return episodes, problems


@torch.no_grad()
def _held_out_metrics(critic: QCritic, episodes: list[Transitions]) -> dict[str, float]:
    """Return how well Q tells the chunks of successes from those of failures, if there are both."""
    if not episodes:
        return {}
    data = Transitions.join(episodes)
    values = critic.twins.lower(data.features, data.chunks[:, None])[:, 0]
    score = auroc(on_host(values), on_host(data.succeeds))
    return {} if score is None else {"held_out_auroc": score}
