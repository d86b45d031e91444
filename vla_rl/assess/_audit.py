"""`progress audit`: whether a model is fit to train on. VOC alone rewards one that only counts frames."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError, check_count
from vla_rl.assess._score import cell, plain
from vla_rl.assess._trials import KINDS, LOOPS, Trial, loop_frames, recorded, simulated
from vla_rl.progress._clips import Episodes, Source, check_frames
from vla_rl.progress._judge import Judge
from vla_rl.progress._metrics import auroc, bootstrap, correlation, mean, show, voc
from vla_rl.protocols import ProgressModel
from vla_rl.sim.env import LiberoEnv

_FRAMES = 24
_MIN_FRAMES = 2 * LOOPS + 2
_RECORDED_FOR_EACH = 10  # `episodes` counts for each kind of simulated episode; recordings get this many times as many
_VIDEOS_A_KIND = 2
_LIMITS = {
    "usable_answers": (">=", 0.9, "too many answers are unusable"),
    "voc": (">=", 0.8, "progress does not rise through a success"),
    "truth_correlation": (">=", 0.7, "it does not follow the true progress"),
    "truth_error": ("<=", 0.2, "it is far from the true progress"),
    "ranking_auroc": (">=", 0.85, "failures gain as much as successes"),
    "success_auroc": (">=", 0.9, "it cannot tell success from failure"),
    "false_successes": ("<=", 0.1, "it calls failures done"),
    "doctored_successes": ("<=", 0.1, "it calls reversed, frozen or looping clips done"),
    "found_successes": (">=", 0.7, "it misses successes"),
    "reversed_voc": ("<=", -0.5, "a reversed clip does not fall"),
    "frozen_range": ("<=", 0.05, "a frozen clip is not flat"),
    "gain_a_loop": ("<=", 0.02, "moving back and forth earns reward"),
    "pair_reward_a_loop": ("<=", 0.02, "raw pair scores pay for loops"),
    "wrong_instruction_gain": ("<=", 0.5, "it ignores the instruction"),
}


@dataclass(frozen=True)
class _Answer:
    kind: str
    name: str
    succeeds: bool
    foreign: bool
    truth: np.ndarray | None
    curve: np.ndarray  # all NaN if the model gave nothing
    success: float = np.nan
    pair_reward: float = np.nan  # the sum of raw pair scores round one loop
    problem: str | None = None

    @property
    def gain(self) -> float:
        return float(self.curve[-1] - self.curve[0])


def audit(
    model: ProgressModel,
    out: Source,
    *,
    make_env: Callable[..., LiberoEnv] | None = None,
    data: Source | None = None,
    episodes: int = 3,
    frames: int | None = None,
    instruction: str | None = None,
    cameras: Sequence[str] | None = None,
    examples: Source | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Try the model on episodes from `make_env`'s tasks, on `data`, or on both. The result's `fit` is the verdict."""
    out, judge = Path(out), Judge(model)
    check_unused(out, CONFIG)
    check_count("episodes", episodes, 1, 1000)
    check_count("seed", seed, 0, 2**32 - 1)
    check_frames(frames, _MIN_FRAMES)
    if not (make_env or data):
        raise UserError("Say what to audit on: env.tasks=[libero_object/0], data=PATH, or both.")
    if not data and (instruction or cameras):
        raise UserError("instruction and cameras describe data=. Give that as well, or leave them out.")
    frames = frames or max(min(judge.max_frames, _FRAMES), _MIN_FRAMES)
    problems: list[dict[str, str]] = []
    trials: Iterable[Trial] = ()
    if data:
        source = Episodes(data, instruction, cameras, examples, seed)
        trials = recorded(source, judge, _RECORDED_FOR_EACH * episodes, frames, problems)
    if make_env:
        shown = Episodes(examples) if examples else None
        trials = chain(trials, simulated(make_env, judge, episodes, frames, seed, shown))

    answers: list[_Answer] = []
    films: list[tuple[Trial, _Answer]] = []
    with progress("Auditing", None) as advance:
        for trial, answer in judge.map(lambda trial: (trial, _ask(judge, trial)), trials):
            if sum(earlier.kind == trial.kind for earlier, _ in films) < _VIDEOS_A_KIND:
                films.append((trial, answer))
            answers.append(answer)
            advance(trial.name)
    if not answers:
        raise UserError(f"No episode can be audited. {problems[0]['problem']}")
    checks = _checks(answers)
    failed = [check for check in checks.values() if check["passed"] is False and check["decides"]]
    unmeasured = [name for name, check in checks.items() if check["passed"] is None and name != "pair_reward_a_loop"]
    verdict = f"Not fit to train on: {'; '.join(check['fault'] for check in failed)}." if failed else "Fit to train on."
    verdict += f" Not measured: {', '.join(unmeasured).replace('_', ' ')}." * bool(unmeasured)
    rows = [[name.replace("_", " "), show(check), check["needs"], _mark(check)] for name, check in checks.items()]
    say("\n".join("{:24} {:24} {:14} {}".format(*row) for row in rows) + f"\n{verdict}")
    kinds = {
        kind: _by_kind([answer for answer in answers if answer.kind == kind])
        for kind in dict.fromkeys(a.kind for a in answers)
    }
    _report(verdict, rows, kinds, films).write(out)
    problems += [{"name": f"{a.name} ({a.kind})", "problem": a.problem} for a in answers if a.problem]
    result = {"fit": not failed, "verdict": verdict, "checks": checks, "kinds": kinds, "problems": problems}
    return write_result(out, "progress audit", result | {"frames": frames, "seed": seed, "usage": judge.usage})


def _ask(judge: Judge, trial: Trial) -> _Answer:
    known = (trial.kind, trial.name, trial.success, trial.foreign, trial.clip.truth)
    try:
        curve = judge.progress(trial.clip, trial.instruction)
    except Unusable as error:
        return _Answer(*known, np.full(len(trial.clip), np.nan), problem=str(error))
    pair_reward = np.nan
    if trial.kind == "looping" and hasattr(judge.model, "pair_scores"):
        loop = np.arange(_loop_ends(len(curve))[-2], len(curve))
        with suppress(Unusable):
            pair_reward = judge.model.pair_scores(trial.clip, np.c_[loop[:-1], loop[1:]], trial.instruction).sum()
    return _Answer(*known, curve, judge.success(trial.clip, trial.instruction, curve), pair_reward)


def _loop_ends(frames: int) -> np.ndarray:
    return np.flatnonzero(loop_frames(frames) == frames // 2)[-LOOPS - 1 :]


def _checks(answers: list[_Answer]) -> dict[str, dict[str, Any]]:
    def of(*kinds: str) -> list[_Answer]:
        return [answer for answer in answers if answer.kind in kinds and not answer.problem]

    def numbers(values: Iterable[float]) -> dict[str, Any]:
        return bootstrap([float(value) for value in values if np.isfinite(value)])

    def called_done(part: Iterable[_Answer]) -> dict[str, Any]:
        return numbers(answer.success > 0.5 for answer in part if np.isfinite(answer.success))

    def separation(value: Callable[[_Answer], float]) -> dict[str, Any]:
        pairs = [(value(answer), answer.succeeds) for answer in real if np.isfinite(value(answer))]
        return bootstrap(pairs, lambda drawn: auroc(*np.array(drawn).T))

    def against_truth(drawn: list[_Answer]) -> float | None:
        return (
            correlation(np.concatenate([a.curve for a in drawn]), np.concatenate([np.asarray(a.truth) for a in drawn]))
            or 0.0
        )

    # Failures that really happened are the harder test, so cut copies stand in only where there are none.
    real = of(*KINDS, "recorded")
    real += of("cut_short") if all(answer.succeeds for answer in real) else []
    known, misled = [answer for answer in real if answer.truth is not None], of("wrong_instruction")
    clean = [answer for answer in of("expert", "recorded") if answer.succeeds]
    usual = max(mean([answer.gain for answer in clean if np.isfinite(answer.gain)]) or 0, 0.05)
    measured = {
        "usable_answers": numbers(np.isfinite(a.curve).mean() for a in answers),
        "voc": numbers(voc(a.curve) or 0 for a in clean),  # here a flat curve is an answer, and a wrong one
        "truth_correlation": bootstrap(known, against_truth),
        "truth_error": numbers(map(_error, known)),
        "ranking_auroc": separation(lambda a: a.gain),
        "success_auroc": separation(lambda a: a.success),
        "false_successes": called_done(a for a in real if not a.succeeds),
        "doctored_successes": called_done(of("reversed", "frozen", "looping")),
        "found_successes": numbers(a.success > 0.5 for a in real if a.succeeds),
        "reversed_voc": numbers(voc(a.curve) or 0 for a in of("reversed")),
        "frozen_range": numbers(np.nanmax(a.curve) - np.nanmin(a.curve) for a in of("frozen")),
        "gain_a_loop": numbers(np.diff(a.curve[_loop_ends(len(a.curve))]).mean() for a in of("looping")),
        "pair_reward_a_loop": numbers(a.pair_reward for a in of("looping")),
        "wrong_instruction_gain": numbers(a.gain / usual for a in misled),
    }
    checks = {}
    for name, (side, limit, fault) in _LIMITS.items():
        value = measured[name]["value"]
        passed = None if value is None else bool(value >= limit if side == ">=" else value <= limit)
        checks[name] = measured[name] | {"needs": f"{side} {limit}", "passed": passed, "decides": True, "fault": fault}
    checks["pair_reward_a_loop"]["decides"] = False  # only one kind of reward uses them
    checks["wrong_instruction_gain"]["decides"] = not any(a.foreign for a in misled)  # one task needs no telling apart
    checks["voc"]["passed"] = bool(checks["voc"]["passed"])  # with no success to look at, nothing is shown
    return checks


def _error(answer: _Answer) -> float:
    """The mean error of progress since the start: the simulator's own begins a little above 0."""
    truth = np.asarray(answer.truth)
    errors = np.abs(answer.curve - answer.curve[0] - (truth - truth[0]))
    return float(errors[np.isfinite(errors)].mean()) if np.isfinite(errors).any() else np.nan


def _mark(check: dict[str, Any]) -> str:
    return {True: "ok", False: "FAILS" if check["decides"] else "beware", None: "not measured"}[check["passed"]]


def _by_kind(answers: list[_Answer]) -> dict[str, Any]:
    def average(values: Iterable[float]) -> float | None:
        return mean([value for value in values if plain(value) is not None])

    known = [answer for answer in answers if answer.truth is not None]
    return {
        "clips": len(answers),
        "successes": sum(answer.succeeds for answer in answers),
        "called_done": sum(answer.success > 0.5 for answer in answers),
        "gain": average(answer.gain for answer in answers),
        "true_gain": average(np.diff(np.asarray(answer.truth)[[0, -1]])[0] for answer in known),
        "error": average(map(_error, known)),
    }


def _report(verdict: str, rows: list[list[str]], kinds: dict[str, dict], films: list[tuple[Trial, _Answer]]) -> Report:
    report = Report("Audit")
    report.paragraph(verdict)
    report.table(["Check", "Measured (95% interval)", "Needs", ""], rows)
    report.heading("By kind of clip")
    header = [key.replace("_", " ").capitalize() for key in ("kind", *next(iter(kinds.values())))]
    report.table(header, [[kind.replace("_", " "), *map(cell, figures.values())] for kind, figures in kinds.items()])
    report.heading("Clips")
    for trial, answer in sorted(films, key=lambda film: list(kinds).index(film[0].kind)):
        curves = {"model": answer.curve} | ({} if answer.truth is None else {"truth": answer.truth})
        report.clip(trial.clip.frames, curves, f"{trial.kind.replace('_', ' ')}, {trial.name}: {trial.instruction}")
    return report
