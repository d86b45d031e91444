"""`progress audit`: whether a model is fit to train on. VOC alone rewards one that only counts frames."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vla_rl._output.journal import long_run
from vla_rl._output.report import Report
from vla_rl._settings.assess import MIN_AUDIT_FRAMES, AuditSettings
from vla_rl._settings.data import Data
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.assess._answers import Answers, check_same_data, check_same_model
from vla_rl.assess._checks import Check, Response, run_checks, summarise_kinds
from vla_rl.assess._format import describe_estimate, spaced, table_cell
from vla_rl.assess._seen import Sighting, count_seen, describe_seen
from vla_rl.assess._trials import SIMULATED_KINDS, Trial, loop_ends, recorded_trials, simulated_trials
from vla_rl.progress import ClipReader, Judge, even_frames
from vla_rl.protocols import ProgressModel
from vla_rl.sim.env import LiberoEnv

_DEFAULT_FRAMES = 24
_RECORDINGS_PER_EPISODE = 10  # `episodes` counts each kind of simulated episode, so recordings get more
_VIDEOS_PER_KIND = 2
_NO_VERDICT = "No verdict: the model's own training episodes flatter it. Give other episodes as data=, or env.tasks=."


class _Answered(NamedTuple):
    trial: Trial
    response: Response


@checked(AuditSettings)
def audit(
    model: ProgressModel,
    out: PathLike,
    *,
    make_env: Callable[..., LiberoEnv] | None = None,
    data: Data | None = AuditSettings.data,
    episodes: int = AuditSettings.episodes,
    frames: int | None = AuditSettings.frames,
    instruction: str | None = AuditSettings.instruction,
    cameras: Sequence[str] | None = AuditSettings.cameras,
    orientation: str | None = AuditSettings.orientation,
    examples: PathLike | None = AuditSettings.examples,
    seed: int = AuditSettings.seed,
    resume: bool = AuditSettings.resume,
) -> dict[str, Any]:
    """Try the model on episodes from `make_env`'s tasks, on `data`, or on both, and return the result.

    The result's `fit` is the verdict. Episodes that the model was fitted on are left out; if there are no others, they
    are tried, and `fit` is None. With `resume`, a run in `out` goes on.
    """
    judge = Judge(model)
    if not (make_env or data):
        raise UserError("Say what to audit on: env.tasks=[libero_object/0], data=PATH, or both.")
    frames = frames or max(min(judge.max_frames, _DEFAULT_FRAMES), MIN_AUDIT_FRAMES)
    read_as = {"instruction": instruction, "cameras": cameras, "orientation": orientation, "seed": seed}
    with long_run(Path(out), "progress audit", resume, episodes=episodes, clip_frames=frames, **read_as) as journal:
        check_same_model(journal, judge)
        journal.check_same(recorded=bool(data), simulated=bool(make_env))
        finished = journal.result()
        if finished:
            return finished
        problems: list[dict[str, str]] = []
        sources = []
        sightings: list[Sighting] = []
        only_seen = False
        if data:
            reader = ClipReader(data, instruction, cameras, examples, seed, orientation)
            check_same_data(journal, reader)
            sightings = _sightings(judge, reader)
            usable = [index for index, sighting in enumerate(sightings) if not sighting.episode]
            only_seen = not usable and not make_env
            if only_seen:
                usable = list(range(len(sightings)))
            chosen = _spread(usable, _RECORDINGS_PER_EPISODE * episodes)
            sources.append(recorded_trials(reader, judge, chosen, frames, problems))
        if make_env:
            example_reader = ClipReader(examples) if examples else None
            sources.append(simulated_trials(make_env, judge, episodes, frames, seed, example_reader, journal))

        answers = Answers(judge, journal)
        responses, shown, simulated = _run_trials(judge, answers, chain(*sources))
        if not responses:
            raise UserError(f"No episode can be audited. {problems[0]['problem']}")
        for response in responses:
            if response.problem:
                problems.append({"name": f"{response.name} ({response.kind})", "problem": response.problem})

        result = _judgement(responses)
        if only_seen:
            result.update(fit=None, verdict=_NO_VERDICT)
        result["seen"] = count_seen(sightings + simulated)
        result["verdict"] += describe_seen(result["seen"])
        if not only_seen and any(sighting.episode for sighting in sightings):
            result["verdict"] += " Those episodes were left out."
        result.update(problems=problems, frames=frames, seed=seed, usage=answers.usage)
        for name, measured, needs, status in _rows(result["checks"]):
            say(f"{name:24} {measured:24} {needs:14} {status}")
        say(result["verdict"])
        return journal.finish(result, lambda: _report(result, shown).write(journal.out))


def _sightings(judge: Judge, reader: ClipReader) -> list[Sighting]:
    sightings = []
    with progress("Looking for training episodes", len(reader.recordings)) as advance:
        for recording in reader.recordings:
            instruction = reader.instruction(recording)
            sightings.append(Sighting(instruction, judge.has_seen(recording), judge.has_seen_task(instruction)))
            advance()
    return sightings


def _spread(indices: list[int], count: int) -> list[int]:
    return [indices[place] for place in even_frames(len(indices), count)] if indices else []


def _run_trials(
    judge: Judge, answers: Answers, trials: Iterable[Trial]
) -> tuple[list[Response], list[_Answered], list[Sighting]]:
    """Every response; the first few trials of each kind, whose frames are kept for the report; the simulated ones."""
    responses = []
    simulated = []
    shown = []
    counts: Counter[str] = Counter()
    with progress("Auditing", None) as advance:
        for trial, answer in answers.map(lambda trial: vars(_ask(judge, trial)), trials):
            responses.append(Response(**answer))
            if trial.kind in SIMULATED_KINDS:  # from placements that no demonstration uses
                simulated.append(Sighting(trial.instruction, False, judge.has_seen_task(trial.instruction)))
            counts[trial.kind] += 1
            if counts[trial.kind] <= _VIDEOS_PER_KIND:
                shown.append(_Answered(trial, responses[-1]))
            advance(trial.name)
    return responses, shown, simulated


def _ask(judge: Judge, trial: Trial) -> Response:
    no_curve = np.full(len(trial.clip), np.nan)
    unanswered = Response(trial.kind, trial.name, trial.success, trial.unrelated, trial.clip.truth, no_curve)
    try:
        curve = judge.progress(trial.clip, trial.instruction)
    except Unusable as error:
        return replace(unanswered, problem=str(error))
    pair_reward = _pair_reward(judge, trial)
    success_score = judge.success(trial.clip, trial.instruction, curve)
    return replace(unanswered, curve=curve, success_score=success_score, pair_reward=pair_reward)


def _pair_reward(judge: Judge, trial: Trial) -> float:
    """The sum of the model's raw pair scores round a looping clip's last loop."""
    if trial.kind != "looping" or not judge.has_pair_scores:
        return np.nan
    last_loop = np.arange(loop_ends(len(trial.clip))[-2], len(trial.clip))
    pairs = np.stack([last_loop[:-1], last_loop[1:]], axis=1)
    try:
        return float(judge.pair_scores(trial.clip, pairs, trial.instruction).sum())
    except Unusable:
        return np.nan


def _judgement(responses: list[Response]) -> dict[str, Any]:
    checks = run_checks(responses)
    faults = [check["fault"] for check in checks.values() if check["passed"] is False and check["decides"]]
    kinds = summarise_kinds(responses)
    return {"fit": not faults, "verdict": _verdict(checks, faults), "checks": checks, "kinds": kinds}


def _verdict(checks: dict[str, Check], faults: list[str]) -> str:
    verdict = f"Not fit to train on: {'; '.join(faults)}." if faults else "Fit to train on."
    # Most models have no pair scores, and that is no gap in their audit.
    unmeasured = [name for name, check in checks.items() if check["passed"] is None and name != "pair_reward_a_loop"]
    if unmeasured:
        verdict += f" Not measured: {spaced(', '.join(unmeasured))}."
    return verdict


def _rows(checks: dict[str, Check]) -> list[list[str]]:
    return [[spaced(name), describe_estimate(check), check["needs"], _status(check)] for name, check in checks.items()]


def _status(check: Check) -> str:
    if check["passed"] is None:
        return "not measured"
    if check["passed"]:
        return "ok"
    return "FAILS" if check["decides"] else "beware"


def _report(result: dict[str, Any], shown: list[_Answered]) -> Report:
    kinds = result["kinds"]
    report = Report("Audit")
    report.paragraph(result["verdict"])
    report.table(["Check", "Measured (95% interval)", "Needs", ""], _rows(result["checks"]))

    report.heading("By kind of clip")
    keys = list(next(iter(kinds.values())))
    header = [spaced(key).capitalize() for key in ("kind", *keys)]
    report.table(header, [[spaced(kind), *(table_cell(kinds[kind][key]) for key in keys)] for kind in kinds])

    report.heading("Clips")
    order = list(kinds)
    for trial, response in sorted(shown, key=lambda answered: order.index(answered.trial.kind)):
        curves = {"model": response.curve}
        if response.truth is not None:
            curves["truth"] = response.truth
        report.clip(trial.clip.frames, curves, f"{spaced(trial.kind)}, {trial.name}: {trial.instruction}")
    return report
