"""The audit's checks: what is measured on the model's responses, and the limit that each must meet."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vla_rl.assess._metrics import Estimate, auroc_of_pairs, bootstrap, correlation, mean_or_none, voc
from vla_rl.assess._trials import SIMULATED_KINDS, loop_ends

Check = dict[str, Any]  # as the result stores it: an Estimate, with `needs`, `passed`, `decides` and `fault`

_MIN_USUAL_RISE = 0.05  # so that a model that hardly rises at all is not divided by 0


class _Limit(NamedTuple):
    comparison: str
    bound: float
    fault: str  # what it means to miss it

    def allows(self, value: float) -> bool:
        """Return whether a measured value meets the limit."""
        return bool(value >= self.bound if self.comparison == ">=" else value <= self.bound)


_LIMITS = {
    "usable_answers": _Limit(">=", 0.9, "too many answers are unusable"),
    "voc": _Limit(">=", 0.8, "progress does not rise through a success"),
    "truth_correlation": _Limit(">=", 0.7, "it does not follow the true progress"),
    "truth_error": _Limit("<=", 0.2, "it is far from the true progress"),
    "ranking_auroc": _Limit(">=", 0.85, "failures gain as much as successes"),
    "success_auroc": _Limit(">=", 0.9, "it cannot tell success from failure"),
    "false_successes": _Limit("<=", 0.1, "it calls failures done"),
    "doctored_successes": _Limit("<=", 0.1, "it calls reversed, frozen or looping clips done"),
    "found_successes": _Limit(">=", 0.7, "it misses successes"),
    "reversed_voc": _Limit("<=", -0.5, "a reversed clip does not fall"),
    "frozen_range": _Limit("<=", 0.05, "a frozen clip is not flat"),
    "gain_a_loop": _Limit("<=", 0.02, "moving back and forth earns reward"),
    "pair_reward_a_loop": _Limit("<=", 0.02, "raw pair scores pay for loops"),
    "wrong_instruction_gain": _Limit("<=", 0.5, "it ignores the instruction"),
}


@dataclass(frozen=True)
class Response:
    """What the model said of one trial, beside what is known of it. It holds no frames."""

    kind: str
    name: str
    succeeds: bool
    unrelated: bool  # as in `Trial`
    truth: np.ndarray | None
    curve: np.ndarray  # all NaN if the model gave nothing
    success_score: float = np.nan
    pair_reward: float = np.nan  # the sum of raw pair scores round one loop
    problem: str | None = None

    @property
    def rise(self) -> float:
        """Return the model's progress at the end, less that at the start."""
        return float(self.curve[-1] - self.curve[0])

    @property
    def called_done(self) -> bool:
        """Return whether the model says that the clip ends with the task done."""
        return self.success_score > 0.5

    @property
    def error(self) -> float:
        """Return the mean error of progress since the start, or NaN. The simulator's own begins a little above 0."""
        if self.truth is None:
            return np.nan
        errors = np.abs(self.curve - self.curve[0] - (self.truth - self.truth[0]))
        known = errors[np.isfinite(errors)]
        return float(known.mean()) if len(known) else np.nan


def run_checks(responses: list[Response]) -> dict[str, Check]:
    """Return each check by name. `passed` is None if it could not be measured, and only one that `decides` can fail."""
    measured = _measure(responses)
    checks = {}
    for name, limit in _LIMITS.items():
        value = measured[name]["value"]
        checks[name] = {
            **measured[name],
            "needs": f"{limit.comparison} {limit.bound}",
            "passed": None if value is None else limit.allows(value),
            "decides": True,
            "fault": limit.fault,
        }
    checks["pair_reward_a_loop"]["decides"] = False  # only one kind of reward uses pair scores
    if any(response.unrelated for response in _of_kinds(responses, "wrong_instruction")):
        checks["wrong_instruction_gain"]["decides"] = False  # a single task need not be told from others
    if checks["voc"]["passed"] is None:
        checks["voc"]["passed"] = False  # with no success to look at, nothing has been shown
    return checks


def summarise_kinds(responses: list[Response]) -> dict[str, dict[str, Any]]:
    """Return counts and means for each kind of clip."""
    summaries = {}
    for kind in dict.fromkeys(response.kind for response in responses):
        group = [response for response in responses if response.kind == kind]
        truths = [response.truth for response in group if response.truth is not None]
        summaries[kind] = {
            "clips": len(group),
            "successes": sum(response.succeeds for response in group),
            "called_done": sum(response.called_done for response in group),
            "gain": mean_or_none(_finite(response.rise for response in group)),
            "true_gain": mean_or_none(_finite(truth[-1] - truth[0] for truth in truths)),
            "error": mean_or_none(_finite(response.error for response in group)),
        }
    return summaries


def _measure(responses: list[Response]) -> dict[str, Estimate]:
    real = _of_kinds(responses, *SIMULATED_KINDS, "recorded")
    # Failures that really happened are the harder test, so cut copies stand in only where there are none.
    if all(response.succeeds for response in real):
        real += _of_kinds(responses, "cut_short")
    successes = [response for response in real if response.succeeds]
    failures = [response for response in real if not response.succeeds]
    with_truth = [response for response in real if response.truth is not None]
    clean = [response for response in _of_kinds(responses, "expert", "recorded") if response.succeeds]
    looping = _of_kinds(responses, "looping")
    askable = [response for response in responses if not (response.unrelated and response.problem)]  # it may refuse
    usual_rise = max(mean_or_none(_finite(response.rise for response in clean)) or 0, _MIN_USUAL_RISE)
    return {
        "usable_answers": _mean(np.isfinite(each.curve).mean() for each in askable),
        "voc": _mean(voc(each.curve) or 0 for each in clean),  # here a flat curve is an answer, and a wrong one
        "truth_correlation": bootstrap(with_truth, _correlation_with_truth),
        "truth_error": _mean(each.error for each in with_truth),
        "ranking_auroc": _auroc((each.rise, each.succeeds) for each in real),
        "success_auroc": _auroc((each.success_score, each.succeeds) for each in real),
        "false_successes": _share_called_done(failures),
        "doctored_successes": _share_called_done(_of_kinds(responses, "reversed", "frozen", "looping")),
        "found_successes": _mean(each.called_done for each in successes),  # one without a score is missed
        "reversed_voc": _mean(voc(each.curve) or 0 for each in _of_kinds(responses, "reversed")),
        "frozen_range": _mean(np.nanmax(each.curve) - np.nanmin(each.curve) for each in _of_kinds(responses, "frozen")),
        "gain_a_loop": _mean(np.diff(each.curve[loop_ends(len(each.curve))]).mean() for each in looping),
        "pair_reward_a_loop": _mean(each.pair_reward for each in looping),
        "wrong_instruction_gain": _mean(each.rise / usual_rise for each in _of_kinds(responses, "wrong_instruction")),
    }


def _of_kinds(responses: list[Response], *kinds: str) -> list[Response]:
    """Only those that have a curve."""
    return [response for response in responses if response.kind in kinds and not response.problem]


def _finite(values: Iterable[float]) -> list[float]:
    return [float(value) for value in values if np.isfinite(value)]


def _mean(values: Iterable[float]) -> Estimate:
    return bootstrap(_finite(values))


def _auroc(pairs: Iterable[tuple[float, bool]]) -> Estimate:
    return bootstrap([(score, succeeds) for score, succeeds in pairs if np.isfinite(score)], auroc_of_pairs)


def _share_called_done(responses: list[Response]) -> Estimate:
    return _mean(response.called_done for response in responses if np.isfinite(response.success_score))


def _correlation_with_truth(responses: list[Response]) -> float:
    """Over all frames of all clips. A flat curve follows nothing, so it scores 0."""
    curves = np.concatenate([response.curve for response in responses])
    truths = np.concatenate([np.asarray(response.truth) for response in responses])
    return correlation(curves, truths) or 0.0
