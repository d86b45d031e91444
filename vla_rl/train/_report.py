"""A training run's report: scores, a film of one start before and after, and curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vla_rl._adapters.env import EnvAdapter
from vla_rl._adapters.members import class_name
from vla_rl._learning import Learner
from vla_rl._output.report import Report
from vla_rl._support.stats import describe, describe_difference, outcomes
from vla_rl.evaluate import add_video
from vla_rl.types import Episode

_FILMS_KEPT = 8
_SUCCESS = {"Success, with 95% intervals": ("validation_success", "sampled_success")}
_PANELS: dict[str, Sequence[str]] = {
    "Best progress in an episode": ("validation_progress", "sampled_progress"),
    "Return": ("return",),
    "Safety cost": ("validation_cost", "cost", "multiplier"),
    "Size of the update": ("kl", "clipped", "reference_kl"),
    "Value network": ("explained_variance",),
    "Critic and editor": ("q", "edit_size"),
    "Imitation": ("imitation_loss",),
}


def keep_for_film(learner: Learner, before: list[Episode]) -> None:
    """Keep the actions of a few failures. Which of them turns into a success is known only at the end."""
    failed = [index for index, episode in enumerate(before) if not episode.success]
    learner.state.notes["films"] = {
        str(index): before[index].executed.tolist() for index in failed[:_FILMS_KEPT] or [0]
    }


def score_lines(result: dict[str, Any]) -> dict[str, str]:
    """Return the scores before and after, and the change, in words."""
    return {
        "Before RL": describe(result["before"]),
        "After RL": describe(result["after"]),
        "Change": describe_difference(result["gain"]),
    }


def write_report(learner: Learner, env: EnvAdapter, result: dict[str, Any], after: list[Episode]) -> None:
    """Write report.html. `after` holds the episodes of the final score."""
    tasks = env.scene["tasks"]
    scene = tasks[0] if len(tasks) == 1 else f"{len(tasks)} tasks"
    report = Report(f"{class_name(learner.algorithm)} on {scene}")
    report.table(["", "Success on starts never trained on"], list(score_lines(result).items()))
    chosen = f"The checkpoint of iteration {result['best_iteration']} was chosen on reserved placements."
    report.paragraph(f"{result['protocol']['summary']} {chosen}")
    if result["warning"]:
        report.paragraph(f"Warning: {result['warning']}")
    report.append("A start that failed before, if any did", _films(learner, env, result, after))
    report.heading("Curves")
    rows = learner.state.metrics
    report.curves(rows, _SUCCESS, x="episodes")
    if all("env_steps" in row for row in rows):  # a run that an earlier release began did not count them
        report.curves(rows, _SUCCESS, x="env_steps")
    report.curves(rows, _PANELS, x="episodes")
    report.paragraph(learner.resources.summary())
    report.details("Protocol", result["protocol"])
    report.write(learner.out)


def _films(learner: Learner, env: EnvAdapter, result: dict[str, Any], after: list[Episode]) -> Report:
    kept = learner.state.notes["films"]
    index = max(map(int, kept), key=lambda index: after[index].success)
    episode = after[index]
    films = Report("")
    succeeded_before = outcomes(result["before"])[index]
    add_video(films, env, episode.spec, np.array(kept[str(index)]), _label("Before", succeeded_before))
    add_video(films, env, episode.spec, episode.executed, _label("After", episode.success))
    return films


def _label(when: str, success: bool) -> str:
    return f"{when} ({'succeeds' if success else 'fails'})"
