"""The loop: draw episodes and update, validate, log, save."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl._adapters.algorithm import algorithm_traits
from vla_rl._learning._learner import Learner
from vla_rl._learning._source import Source
from vla_rl._learning._warnings import check_signal, exploitation
from vla_rl._nn.noise import seeded
from vla_rl._output.tracking import Tracker
from vla_rl._support import ranks
from vla_rl._support.console import duration, say
from vla_rl._support.errors import Diverged


@dataclass(frozen=True)
class Validation:
    """How the best checkpoint is chosen. `score` plays the reserved placements, and summarises them."""

    score: Callable[[], dict[str, Any]]
    every: int  # iterations


def learn(
    learner: Learner,
    source: Source,
    *,
    iterations: int | None = None,
    validation: Validation | None = None,
    patience: int | None = None,
    trackers: Sequence[str] = (),
) -> None:
    """Go on from the learner's last iteration, up to `iterations` or until the source is exhausted.

    With `validation`, iteration 0 only scores the starting policy, and the checkpoint is the best policy so far.
    Without, it is the newest. All randomness derives from the seed and the iteration, so resuming changes nothing.
    """
    state = learner.state
    first = state.metrics[-1]["step"] + 1 if state.metrics else int(validation is None)
    with closing(Tracker(learner.out, trackers, state.metrics)) as tracker:
        for iteration in itertools.count(first):
            if source.exhausted or (iterations is not None and iteration > iterations):
                break
            started = time.monotonic()
            metrics: dict[str, float] = {}

            if iteration > 0:
                source.begin(iteration, np.random.default_rng([learner.seed, iteration]))
                try:
                    with seeded(learner.seed, iteration, ranks.rank()):
                        metrics |= learner.iterate(source)
                except Diverged as error:
                    if validation is None:
                        raise
                    state.warning = f"Learning stopped in iteration {iteration}, and the best policy is kept. {error}"
                    say(f"Warning: {state.warning}")
                    break
                if source.exhausted and not source.episodes:
                    break
                metrics |= source.metrics()
                state.episodes += source.episodes

            is_last = iteration == iterations or source.exhausted
            if validation and (iteration % validation.every == 0 or is_last):
                metrics |= _validate(learner, validation, iteration)

            metrics |= {"episodes": state.episodes, "seconds": time.monotonic() - started}
            metrics["env_steps"] = source.steps + (state.metrics[-1].get("env_steps", 0) if state.metrics else 0)
            tracker.log(metrics, iteration)
            state.metrics = tracker.rows
            warning = exploitation(state.metrics)
            if warning:
                state.warning = f"By iteration {iteration}, {warning}"
                say(f"Warning: {warning}")

            learner.save_latest()
            if validation is None:
                learner.save_checkpoint()
            say(_progress_line(state.metrics, iterations))
            if patience and iteration >= min(patience, iterations or patience):
                check_signal([row for row in state.metrics if row["step"] > 0])


def _validate(learner: Learner, validation: Validation, iteration: int) -> dict[str, float]:
    """Keep the policy if it is the best so far: within the cost limit, then by success, then by progress."""
    with learner.resources.timing("validating"):
        score = validation.score()
    limit = algorithm_traits(learner.algorithm).cost_limit
    excess_cost = 0 if limit is None else max(score["mean_cost"] - limit, 0)
    rank = [-excess_cost, score["rate"], score["mean_progress"]]
    if score["mean_return"] and not (score["rate"] or score["mean_progress"]):  # the task has only its own reward
        rank.append(score["mean_return"])
    best = learner.state.best
    if best is None or rank >= best["rank"]:
        learner.state.best = {"rank": rank, "iteration": iteration}
        learner.save_checkpoint()
    return {
        "validation_success": score["rate"],
        "validation_success_low": score["interval"][0],
        "validation_success_high": score["interval"][1],
        "validation_progress": score["mean_progress"],
        "validation_cost": score["mean_cost"],
    }


def _progress_line(rows: list[dict[str, Any]], iterations: int | None) -> str:
    row = rows[-1]
    rates = [
        f"{kind} success {row[f'{kind}_success']:.0%}" for kind in ("sampled", "validation") if f"{kind}_success" in row
    ]
    total = "" if iterations is None else f"/{iterations}"
    line = f"Iteration {row['step']}{total}, {row['episodes']} episodes: {', '.join(rates)}"
    if iterations is None or not 0 < row["step"] < iterations:
        return line
    mean_seconds = np.mean([each["seconds"] for each in rows if each["step"] > 0])
    return f"{line}; about {duration(mean_seconds * (iterations - row['step']))} left"
