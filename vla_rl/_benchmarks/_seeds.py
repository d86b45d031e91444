"""An experiment's results for several seeds, taken together."""

from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._support.files import atomic
from vla_rl._support.stats import describe, outcomes, paired, tally

_DRAWS = 2000
_MEANS = ("mean_success", "mean_cost")


def pool(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Counts are added, and means averaged. An arm that only some seeds have is left to those seeds' own results."""
    names = [name for name in results[0]["arms"] if all(name in result["arms"] for result in results)]
    scores = {name: [result["arms"][name] for result in results] for name in names}
    arms: dict[str, Any] = {}
    for name, each in scores.items():
        successes, episodes = (sum(score[key] for score in each) for key in ("successes", "episodes"))
        arm = arms[name] = tally(np.arange(episodes) < successes) | {"by_seed": [score["successes"] for score in each]}
        arm |= {key: float(np.mean([s[key] for s in each])) for key in _MEANS if key in each[0]}
        if "gain" in each[0]:
            arm["gain"] = {other: paired(outcomes(*each), outcomes(*scores[other])) for other in each[0]["gain"]}
        if "curve" in each[0]:
            arm["curve"] = band(np.array([score["curve"] for score in each]), results[0]["validation_episodes"])
    return {"arms": arms} | {key: results[0][key] for key in ("note",) if key in results[0]}


def band(curves: np.ndarray, episodes: int) -> list[list[float]]:
    """Episodes trained, mean success, and its 95% interval, from [seeds, points, 2].

    The bootstrap draws seeds, and then each one's episodes, since runs differ far more than starts do.
    """
    rng, rates = np.random.default_rng(0), curves[..., 1]
    drawn = rng.binomial(episodes, rates[rng.integers(len(rates), size=(_DRAWS, len(rates)))]).mean(1) / episodes
    return np.c_[curves.mean(0), np.percentile(drawn, [2.5, 97.5], axis=0).T].tolist()


def write_report(out: Path, title: str, arms: dict[str, Any]) -> None:
    report = Report(title)
    report.table(["Arm", "Success", "By seed"], [[name, describe(arm), arm["by_seed"]] for name, arm in arms.items()])
    if curves := {name: np.array(arm["curve"]) for name, arm in arms.items() if "curve" in arm}:
        _plot(curves, out / "curves.png")
        report.image(out / "curves.png", "Success on reserved placements, with 95% intervals")
    report.write(out)


def _plot(curves: dict[str, np.ndarray], path: Path) -> None:
    """A panel for each arm, with the others faint behind it."""
    from matplotlib.figure import Figure

    rows = -(-len(curves) // 4)
    figure = Figure(figsize=(10, 2.4 * rows), layout="constrained")
    panels = figure.subplots(rows, 4, sharey=True, squeeze=False)
    for axes, (name, (x, mean, low, high)) in zip(panels.flat, ((k, v.T) for k, v in curves.items()), strict=False):
        for other in curves.values():
            axes.plot(other[:, 0], 100 * other[:, 1], color="0.85", linewidth=1)
        axes.fill_between(x, 100 * low, 100 * high, alpha=0.25)
        axes.plot(x, 100 * mean, marker=".")
        axes.set(title=name, ylim=(-3, 103))
    for axes in panels.flat[len(curves) :]:
        axes.remove()
    figure.supxlabel("Training episodes")
    figure.supylabel("Success, %")
    with atomic(path) as scratch:
        figure.savefig(scratch, dpi=90)
