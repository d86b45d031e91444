"""`vla-rl critic audit`: restore a moment, run each candidate from it, and compare what followed with its Q.

Shapes: M moments, N candidates of each.
"""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from vla_rl._adapters.actor import actor_traits, fingerprint
from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._settings.critic import CriticSettings, QAuditSettings
from vla_rl._settings.fields import checked
from vla_rl._support.console import progress, say
from vla_rl._support.errors import UserError
from vla_rl._support.stats import describe, tally
from vla_rl.evaluate._evaluate import MakeEnv
from vla_rl.evaluate._protocol import evaluation_specs
from vla_rl.protocols import Actor, Critic
from vla_rl.rollout import check_fit, collect, first_observation
from vla_rl.steering import Candidates, Steered
from vla_rl.types import EpisodeSpec, Observation, Sample

_LATEST = 0.7  # of an episode: later on, its outcome is mostly decided
_BOOTSTRAP_DRAWS = 2000


@checked(QAuditSettings)
def audit_critic(
    policy: Actor,
    critic: Critic,
    make_env: MakeEnv,
    out: str | os.PathLike,
    *,
    moments: int = QAuditSettings.moments,
    candidates: int = QAuditSettings.candidates,
    seed: int = QAuditSettings.seed,
    resume: bool = QAuditSettings.resume,
) -> dict[str, Any]:
    """Return how well `critic` orders the chunks of one moment, and write a report to `out`.

    Each moment is from another steered episode, on a reserved placement. After a candidate, steering goes on.
    """
    out = Path(out)
    steered = Steered(policy, critic)
    fixed = {"moments": moments, "candidates": candidates, "seed": seed, "policy": fingerprint(policy)}
    with long_run(out, "critic audit", resume, **fixed) as journal:
        finished = journal.result()
        if finished:
            return finished
        with closing(adapt_env(make_env())) as env:
            if not env.restores_states:
                raise UserError("The audit needs snapshots, which only LIBERO on env.engine=cpu has.")
            check_fit(env, steered)
            journal.check_same(**env.conditions)
            specs = evaluation_specs(env, "reserved", moments, seed)
            trials = _try_all(env, steered, Candidates(policy, critic, candidates), specs, journal)

        result = measures(*(np.array([trial[key] for trial in trials]) for key in ("values", "returns")))
        lines = _lines(result)
        say("\n".join(f"{name}: {text}" for name, text in lines.items()))
        return journal.finish(result | {"trials": trials}, lambda: _write_report(out, lines))


def measures(values: np.ndarray, returns: np.ndarray) -> dict[str, Any]:
    """Return the audit's measures, from Q and the real returns, both [M, N]. Candidate 0 is the greedy chunk.

    The correlation is within each moment: one across moments would reward a Q that ignores the action.
    """
    informative = np.flatnonzero(np.ptp(returns, axis=1) > 0)
    correlations = np.array(
        [spearmanr(values[row], returns[row]).statistic if np.ptp(values[row]) else 0.0 for row in informative]
    )
    correlation = None
    if len(correlations):
        redrawn = np.random.default_rng(0).choice(correlations, (_BOOTSTRAP_DRAWS, len(correlations))).mean(1)
        correlation = {"mean": correlations.mean().item(), "interval": np.percentile(redrawn, [2.5, 97.5]).tolist()}
    rows = np.arange(len(values))
    return {
        "moments": len(values),
        "informative_moments": len(informative),
        "correlation": correlation,
        "after_best": tally(returns[rows, values.argmax(1)] > 0),
        "after_greedy": tally(returns[:, 0] > 0),
        "after_worst": tally(returns[rows, values.argmin(1)] > 0),
    }


class _FirstChunks:
    """An actor that begins each episode with the chunk that its seed numbers, and then hands over.

    The episodes go on from step `elapsed` of the one with `seed`, and `actor` is told so. If it took that moment for a
    start, it would find it strange, and stay greedy.
    """

    def __init__(self, chunks: np.ndarray, actor: Steered, seed: int, elapsed: int) -> None:
        self.action_spec = actor.action_spec
        self.cameras = actor.cameras
        self.framing = actor.framing
        self._waiting = dict(enumerate(chunks))
        self._actor = actor
        self._seed = seed
        self._elapsed = elapsed

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the chunks. All episodes get the same noise, so that only their first chunks tell them apart."""
        keys = obs.keys.copy()
        keys[:, 0] = self._seed
        keys[:, 1] += self._elapsed
        actions = self._actor.sample(replace(obs, keys=keys), greedy).actions
        for row, number in enumerate(obs.keys[:, 0].tolist()):
            actions[row] = self._waiting.pop(number, actions[row])
        return Sample(actions)


def _try_all(
    env: EnvAdapter, steered: Steered, candidates: Candidates, specs: Sequence[EpisodeSpec], journal: Journal
) -> list[dict[str, Any]]:
    trials = []
    with progress("Auditing", len(specs)) as advance:
        for index, spec in enumerate(specs):
            trials.append(journal.remember(f"moment{index}", partial(_try, env, steered, candidates, spec)))
            advance()
    return trials


def _try(env: EnvAdapter, steered: Steered, candidates: Candidates, spec: EpisodeSpec) -> dict[str, Any]:
    (episode,) = collect(env, steered, [spec], greedy=True, keep_snapshots=True)
    decision = int(np.random.default_rng(spec.seed).uniform(0, _LATEST) * len(episode.steps))
    moment = replace(spec, snapshot=episode.snapshots[decision])
    chunks, values, _ = candidates.judge(first_observation(env, moment, actor_traits(steered).framing)(1))
    branches = [replace(moment, seed=number) for number in range(chunks.shape[1])]
    actor = _FirstChunks(chunks[0], steered, spec.seed, int(episode.steps[:decision].sum()))
    played = collect(env, actor, branches, greedy=True)
    returns = [branch.success * CriticSettings.discount ** (branch.steps.sum() / chunks.shape[2]) for branch in played]
    return {"task": episode.task, "decision": decision, "values": values.mean(0)[0].tolist(), "returns": returns}


def _lines(result: dict[str, Any]) -> dict[str, str]:
    correlation = "undefined: no candidate changed an outcome"
    if result["correlation"]:
        low, high = result["correlation"]["interval"]
        correlation = f"{result['correlation']['mean']:.2f} (95% interval {low:.2f} to {high:.2f})"
    return {
        "Moments at which the candidates' returns differ": f"{result['informative_moments']} of {result['moments']}",
        "Rank correlation of Q with the return, within such a moment": correlation,
        "Success after the chunk with the highest Q": describe(result["after_best"]),
        "After the greedy chunk": describe(result["after_greedy"]),
        "After the chunk with the lowest Q": describe(result["after_worst"]),
    }


def _write_report(out: Path, lines: dict[str, str]) -> None:
    report = Report("Audit of a critic")
    report.table(["Measure", "Result"], list(lines.items()))
    report.write(out)
