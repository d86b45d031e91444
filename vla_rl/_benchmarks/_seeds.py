"""An experiment's results for several seeds, taken together."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._support.files import atomic
from vla_rl._support.stats import describe, outcomes, paired, tally

_BOOTSTRAP_DRAWS = 2000
_PANELS_IN_A_ROW = 4


def pool(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Add the seeds' counts, and average their means. An arm that only some seeds have is left out."""
    first = results[0]
    names = [name for name in first["arms"] if all(name in result["arms"] for result in results)]
    by_seed = {name: [result["arms"][name] for result in results] for name in names}
    arms = {}
    for name, scores in by_seed.items():
        successes = [score["successes"] for score in scores]
        episodes = sum(score["episodes"] for score in scores)
        arm = tally(np.arange(episodes) < sum(successes)) | {"by_seed": successes}
        for key in ("mean_success", "mean_cost", "solved_in_training"):
            if key in scores[0]:
                arm[key] = float(np.mean([score[key] for score in scores]))
        if "steps_to_90" in scores[0]:
            steps = [score["steps_to_90"] for score in scores]
            arm["steps_to_90"] = None if None in steps else sum(steps)
        if "gain" in scores[0]:
            arm["gain"] = {other: paired(outcomes(*scores), outcomes(*by_seed[other])) for other in scores[0]["gain"]}
        if "curve" in scores[0]:
            arm["curve"] = band(np.array([score["curve"] for score in scores]), first["validation_episodes"])
        arms[name] = arm
    return {"arms": arms, "note": first["note"]} if "note" in first else {"arms": arms}


def band(curves: np.ndarray, episodes: int) -> list[list[float]]:
    """Return rows of episodes trained, mean success and its 95% interval, from curves [seeds, points, 2].

    The bootstrap draws seeds, and then each one's episodes, since runs differ far more than starts do.
    """
    rng = np.random.default_rng(0)
    _, rates = np.moveaxis(curves, -1, 0)  # [seeds, points]
    drawn_seeds = rng.integers(len(rates), size=(_BOOTSTRAP_DRAWS, len(rates)))
    drawn_rates = rng.binomial(episodes, rates[drawn_seeds]).mean(1) / episodes
    low, high = np.percentile(drawn_rates, [2.5, 97.5], axis=0)
    return np.column_stack([curves.mean(0), low, high]).tolist()


def write_report(out: Path, title: str, arms: dict[str, Any]) -> None:
    """Write the pooled scores, and the learning curves of the arms that have one."""
    report = Report(title)
    report.table(["Arm", "Success", "By seed"], [[name, describe(arm), arm["by_seed"]] for name, arm in arms.items()])
    curves = {name: np.array(arm["curve"]) for name, arm in arms.items() if "curve" in arm}
    if curves:
        _plot(curves, out / "curves.png")
        report.image(out / "curves.png", "Success on reserved placements, with 95% intervals")
    report.write(out)


def _plot(curves: dict[str, np.ndarray], path: Path) -> None:
    """Draw a panel for each arm, with the others faint behind it."""
    from matplotlib.figure import Figure

    rows = math.ceil(len(curves) / _PANELS_IN_A_ROW)
    figure = Figure(figsize=(10, 2.4 * rows), layout="constrained")
    panels = figure.subplots(rows, _PANELS_IN_A_ROW, sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, curves, strict=False):
        for other in curves.values():
            episodes, mean, _, _ = other.T
            axes.plot(episodes, 100 * mean, color="0.85", linewidth=1)
        episodes, mean, low, high = curves[name].T
        axes.fill_between(episodes, 100 * low, 100 * high, alpha=0.25)
        axes.plot(episodes, 100 * mean, marker=".")
        axes.set(title=name, ylim=(-3, 103))
    for axes in panels.flat[len(curves) :]:
        axes.remove()
    figure.supxlabel("Training episodes")
    figure.supylabel("Success, %")
    with atomic(path) as scratch:
        figure.savefig(scratch, dpi=90)
