"""`vla-rl eval`."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from vla_rl._adapters.actor import actor_traits, fingerprint
from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._distributed import collective
from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._output.tracking import Tracker
from vla_rl._settings.envs import PERTURBATIONS
from vla_rl._settings.evaluate import EvalSettings
from vla_rl._settings.fields import checked
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import write_text
from vla_rl._support.ranks import leads
from vla_rl._support.stats import describe, describe_difference, paired, tally
from vla_rl.evaluate._films import add_failures, add_video
from vla_rl.evaluate._playing import play, summarise
from vla_rl.evaluate._protocol import evaluation_specs, protocol_record
from vla_rl.evaluate._published import describe_published, published_score
from vla_rl.evaluate._stored import write_actions
from vla_rl.evaluate._suites import as_markdown, suite_scores, suite_table
from vla_rl.protocols import Actor
from vla_rl.rollout import SavedEpisodes, check_fit
from vla_rl.types import Episode

MakeEnv = Callable[..., Any]  # gives an `Env`


@checked(EvalSettings)
def evaluate(
    policy: Actor,
    make_env: MakeEnv,
    out: str | os.PathLike,
    *,
    episodes: int | None = EvalSettings.episodes,
    starts: str = EvalSettings.starts,
    greedy: bool = EvalSettings.greedy,
    seed: int = EvalSettings.seed,
    compare: Actor | None = None,
    robustness: bool = EvalSettings.robustness,
    labels: dict[str, Any] | None = None,
    resume: bool = EvalSettings.resume,
) -> dict[str, Any]:
    """Score `policy`, write result.json, table.md, actions.npz and report.html into `out`, and return the result.

    `make_env` returns an `Env`, and takes overrides of its arguments, as `functools.partial(LiberoEnv, ...)` does.
    `compare` is a second actor to play on the same starts. `labels` are stored in the result as they are.
    With `resume`, a run in `out` goes on. `vla-rl eval --help` describes the other arguments.
    """
    out = Path(out)
    traits = actor_traits(policy)
    settings = {"episodes": episodes, "starts": starts, "greedy": greedy, "seed": seed, "robustness": robustness}
    with long_run(out, "eval", resume, **settings) as journal:
        journal.check_same(policy=fingerprint(policy), compare=fingerprint(compare) if compare else None)
        finished = journal.result()
        if finished:
            return finished
        collective.gather()  # no rank writes before the first has looked at `out`
        with closing(adapt_env(make_env())) as env:
            specs = evaluation_specs(env, starts, episodes, seed)
            check_fit(env, compare or policy)
            if robustness and not env.is_libero:
                raise UserError("Only LIBERO's scenes can be perturbed. Leave out robustness.")
            journal.check_same(**env.conditions)
            played = play(env, policy, specs, "Evaluating", greedy, SavedEpisodes(journal, "policy"))
            compared = None
            if compare:
                compared = play(env, compare, specs, "Comparing", greedy, SavedEpisodes(journal, "compare"))
            films = _films(env, played)

        protocol = protocol_record(env, specs, played, starts, greedy)
        result = {**(labels or {}), **summarise(played), "protocol": protocol}
        result["suites"] = suite_scores(result)
        trained_on = traits.trained_on.get("tasks")
        if trained_on:
            result["unseen_tasks"] = [task for task in env.scene["tasks"] if task not in trained_on]
        if traits.decoding:
            protocol["decoding"] = traits.decoding
        if compared:
            result["compared"] = summarise(compared) | {"paired": paired(_successes(played), _successes(compared))}
        published = published_score(policy, result)
        if published:
            result["published"] = published
        say("\n".join(_verdicts(result)))
        if robustness:
            result["robustness"] = _robustness(policy, make_env, env.scene["perturb"], played, greedy, journal)

        _write_metrics(out, played)
        write_actions(out, played)
        if leads():
            write_text(out / "table.md", as_markdown(*suite_table(_by_policy(result)), [protocol["summary"]]))
        return journal.finish(result, lambda: _write_report(out, result, films))


def _films(env: EnvAdapter, played: list[Episode]) -> Report:
    """Film the first success, and each task's failures."""
    films = Report("")
    success = next((episode for episode in played if episode.success), None)
    if success:
        add_video(films, env, success.spec, success.executed, "The first episode that succeeds")
    add_failures(films, env, played)
    return films


def _by_policy(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    scores = {str(result.get("policy") or "The policy"): result}
    if "compared" in result:
        scores[f"{result.get('compare') or 'The other policy'} (compared)"] = result["compared"]
    return scores


def _failures(score: dict[str, Any]) -> str:
    return ", ".join(f"{stage} {count}" for stage, count in score["failed_at"].items())


def _robustness(
    policy: Actor, make_env: MakeEnv, usual: list[str], plain: list[Episode], greedy: bool, journal: Journal
) -> dict[str, Any]:
    """Score each perturbation that is not among the `usual` ones in turn, on the starts of the `plain` episodes."""
    specs = [episode.spec for episode in plain]
    scores = {}
    for kind in PERTURBATIONS:
        if kind in usual:
            continue
        with closing(make_env(perturb=[*usual, kind])) as env:
            outcomes = _successes(play(env, policy, specs, f"Perturbing {kind}", greedy, SavedEpisodes(journal, kind)))
        scores[kind] = tally(outcomes) | {"paired": paired(outcomes, _successes(plain))}
        say(f"  {kind:12} {describe(scores[kind])}")
    return scores


def _verdicts(result: dict[str, Any]) -> list[str]:
    lines = [f"Success: {describe(result)}. {result['protocol']['summary']}"]
    if result["protocol"].get("success", True) is None:
        lines = [f"Mean return: {result['mean_return']:.4g}. With env.success=null, no episode counts as a success."]
    if len(result["suites"]) > 1:
        lines += [f"{suite}: {describe(score)}." for suite, score in result["suites"].items()]
    if result["failed_at"]:
        lines.append(f"Failures, by the stage at which they had come farthest: {_failures(result)}.")
    if result.get("unseen_tasks"):
        lines.append(
            f"The policy was not trained on {len(result['unseen_tasks'])} of the {len(result['tasks'])} tasks."
        )
    if "compared" in result:
        other = result["compared"]
        lines.append(
            f"The other policy: {describe(other)}. This one differs by {describe_difference(other['paired'])}."
        )
    if "published" in result:
        lines.append(describe_published(result["published"], result))
    return lines


def _write_report(out: Path, result: dict[str, Any], films: Report) -> None:
    report = Report("Evaluation")
    for line in _verdicts(result):
        report.paragraph(line)
    report.table(*suite_table(_by_policy(result)))
    header = ["Task", "Instruction", "Success", "Failures by stage"]
    tasks = result["tasks"].items()
    rows = {name: [name, score["instruction"], describe(score), _failures(score)] for name, score in tasks}
    if "compared" in result:
        header.append("The other policy")
        for name, row in rows.items():
            row.append(describe(result["compared"]["tasks"][name]))
    report.table(header, list(rows.values()))
    if "robustness" in result:
        report.heading("Robustness")
        scores = result["robustness"].items()
        changes = [[kind, describe(score), describe_difference(score["paired"])] for kind, score in scores]
        report.table(["Perturbation", "Success", "Change"], changes)
    report.append("Episodes", films)
    report.details("Protocol", result["protocol"])
    report.write(out)


def _write_metrics(out: Path, played: list[Episode]) -> None:
    with closing(Tracker(out)) as tracker:
        for index, episode in enumerate(played):
            row = {
                "success": int(episode.success),
                "steps": int(episode.steps.sum()),
                "cost": float(episode.costs.sum()),
            }
            tracker.log(row, index)


def _successes(episodes: Sequence[Episode]) -> list[bool]:
    return [episode.success for episode in episodes]
