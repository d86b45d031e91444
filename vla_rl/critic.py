"""Train a Q function offline, from demonstrations and a policy's rollouts."""

import copy
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError, check_choice, check_count, check_number
from vla_rl.critics import QCritic
from vla_rl.critics._critic import decode
from vla_rl.critics._offline import BINS, Learner
from vla_rl.critics._transitions import Transitions, transitions
from vla_rl.data import Recording, find_layout, read_episodes
from vla_rl.policies import Mini
from vla_rl.progress._metrics import auroc

__all__ = ["train_critic"]

_LOG_EVERY = 100
_HELD_OUT = 10  # one episode in so many
_MAX_STEPS_OF_DATA = 10_000_000  # about 6 GB of features


def train_critic(
    policy: Mini,
    data: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike,
    *,
    method: str = "calql",
    steps: int = 4000,
    discount: float = 0.95,
    inner_discount: float = 0.9,
    expectile: float = 0.7,
    conservatism: float = 5.0,
    seed: int = 0,
) -> dict[str, Any]:
    """Write the critic to `out`/checkpoint. `policy` lends its frozen backbone. `discount` is for each chunk."""
    out = Path(out)
    check_unused(out, CONFIG)
    if not isinstance(policy, Mini):
        raise UserError(
            "A critic reads the scene through the backbone of a mini policy, and can then steer any other. "
            "Clone one on the same data and with the same horizon, and give that as policy=."
        )
    check_choice("method", method, BINS)
    check_count("steps", steps)
    check_count("seed", seed, 0, 2**32 - 1)
    check_number("discount", discount, 0, 0.999)
    check_number("inner_discount", inner_discount, 0, 1)
    check_number("expectile", expectile, 0.5, 0.99)
    check_number("conservatism", conservatism)
    recordings: list[Recording] = []
    for source in [data] if isinstance(data, str | os.PathLike) else data:
        episodes = read_episodes(source)
        policy.action_spec.check(
            find_layout(episodes, policy.cameras, policy.image_size).action_spec,
            theirs="data's",
            remedy="Give data of the same robot.",
        )
        recordings += episodes

    rng = np.random.default_rng(seed)
    with torch.random.fork_rng([]), closing(Tracker(out)) as tracker:
        torch.manual_seed(seed)
        critic = QCritic(copy.deepcopy(policy), BINS[method])
        parts, problems = _read(recordings, critic, discount, inner_discount)
        order = rng.permutation(len(parts))
        held, fitted = ([parts[index] for index in part] for part in np.split(order, [len(parts) // _HELD_OUT]))
        learner = Learner(critic, method, discount, expectile, conservatism, rng)
        with progress("Fitting", steps) as advance:
            for step, metrics in enumerate(learner.train(Transitions.join(fitted), steps), 1):
                advance(f"Q {metrics['q']:.2f}")
                if step % _LOG_EVERY == 0 or step == steps:
                    tracker.log(metrics | _held_out(critic, held), step)
    critic._save(out / "checkpoint", method)

    successes = sum(bool(part.succeeds[0]) for part in parts)
    result = {"method": method, "episodes": len(parts), "successes": successes, "held_out_episodes": len(held)}
    result["held_out_auroc"] = tracker.rows[-1].get("held_out_auroc")
    report = Report("Critic")
    report.table([key.replace("_", " ") for key in result], [list(result.values())])
    report.curves(
        tracker.rows, {"Loss": ["loss"], "Mean Q": ["q"], "Q against the outcome": ["held_out_auroc"]}, "step"
    )
    report.write(out)
    if successes == len(parts):
        say("Warning: every episode succeeds, so Q has seen no bad action. Add `vla-rl demos rollouts=true`.")
    say(f"Fitted {method} on {len(fitted)} episodes, into {out / 'checkpoint'}.")
    return write_result(out, "critic", result | {"problems": problems})


def _read(
    recordings: Sequence[Recording], critic: QCritic, discount: float, inner_discount: float
) -> tuple[list[Transitions], list[dict[str, str]]]:
    parts, problems, steps = [], [], 0
    with progress("Reading", len(recordings)) as advance:
        for recording in recordings:
            try:
                parts.append(transitions(recording, critic, discount, inner_discount))
                steps += recording.length
            except Unusable as error:
                problems.append({"name": recording.name, "problem": str(error)})
            if steps > _MAX_STEPS_OF_DATA:
                raise UserError(f"A critic takes up to {_MAX_STEPS_OF_DATA:,} steps of data. Give less.")
            advance()
    if not any(part.succeeds[0] for part in parts):
        cause = problems[0]["problem"] if problems else "Add demonstrations to data=."
        raise UserError(f"No usable episode succeeds, so there is nothing to steer towards. {cause}")
    if problems:
        say(f"Warning: {len(problems)} episodes were unusable. result.json lists them.")
    return parts, problems


@torch.no_grad()
def _held_out(critic: QCritic, episodes: list[Transitions]) -> dict[str, float]:
    if not episodes:
        return {}
    data = Transitions.join(episodes)
    values = decode(critic.twins(data.features, data.chunks[:, None])).amin(0)[:, 0]
    score = auroc(values.cpu().numpy(), data.succeeds.cpu().numpy())
    return {} if score is None else {"held_out_auroc": score}
