"""Scores by suite, in the table that papers use."""

from collections.abc import Mapping
from typing import Any

from vla_rl._support.stats import outcomes, tally
from vla_rl.sim.tasks import resolve_tasks, suite_names

Result = Mapping[str, Any]

_TITLES = {
    "libero_spatial": "Spatial",
    "libero_object": "Object",
    "libero_goal": "Goal",
    "libero_10": "Long",
    "libero_90": "90",
}


def suite_scores(result: Result) -> dict[str, dict[str, Any]]:
    """Return the score of each suite that has a task in `result`, with its number of `tasks`."""
    scores = {}
    for suite in suite_names():
        own = {name: score for name, score in result["tasks"].items() if name.partition("/")[0] == suite}
        if own:
            scores[suite] = tally(outcomes({"tasks": own})) | {"tasks": len(own)}
    return scores


def suite_table(results: Mapping[str, Result]) -> tuple[list[str], list[list[str]]]:
    """Return a header, and a row of percentages for each named result. All has every episode, of any task."""
    scores = {name: suite_scores(result) for name, result in results.items()}
    suites = [suite for suite in suite_names() if any(suite in own for own in scores.values())]
    header = ["Policy", *(_TITLES.get(suite, suite) for suite in suites), "All", "Episodes"]
    rows = []
    for name, result in results.items():
        cells = [_suite_cell(suite, scores[name].get(suite)) for suite in suites]
        rows.append([name, *cells, _percent(result), str(result["episodes"])])
    return header, rows


def as_markdown(header: list[str], rows: list[list[str]], notes: list[str]) -> str:
    """Return the table, with its notes beneath it."""
    lines = [_markdown_row(header), "|" + "---|" * len(header), *map(_markdown_row, rows)]
    return "\n\n".join(["\n".join(lines), *map(_as_text, notes)]) + "\n"


def _suite_cell(suite: str, score: Result | None) -> str:
    if score is None:
        return "\N{EN DASH}"
    size = len(resolve_tasks(suite))
    if score["tasks"] < size:
        return f"{_percent(score)}, on {score['tasks']} of {size} tasks"
    return _percent(score)


def _percent(score: Result) -> str:
    low, high = score["interval"]
    return f"{100 * score['rate']:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def _markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(_as_text, cells))} |"


def _as_text(text: str) -> str:
    """A policy's name is the user's own, and must not be read as markup."""
    return "".join(f"\\{letter}" if letter in "\\`*_[]<>|&~$" else letter for letter in " ".join(text.split()))
