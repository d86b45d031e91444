"""`vla-rl compare`: stored evaluations side by side, with nothing played again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._settings.evaluate import CompareSettings
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import say
from vla_rl._support.files import write_text
from vla_rl._support.stats import describe, describe_difference, paired
from vla_rl.evaluate._stored import read_result
from vla_rl.evaluate._suites import Result, as_markdown, suite_scores, suite_table

_CONDITIONS = ("protocol", "starts", "tier", "engine", "shift", "perturb", "episodes_per_task")
_DECIDE_STARTS = ("protocol", "starts")  # where one of these differs, two episodes of the same number are no pair


@checked(CompareSettings)
def compare_results(results: Sequence[PathLike], out: PathLike) -> dict[str, Any]:
    """Compare the results of `evaluate` in these folders, each with the first. Write and return the comparison."""
    out = Path(out)
    check_unused(out, CONFIG)
    stored = {str(source): read_result(source)[1] for source in results}
    first, *others = stored
    pairs = {name: _paired(stored[name], stored[first]) for name in others}
    warnings = [
        f"Warning: {name} and {first} differ in {difference}."
        for name in others
        for difference in _differences(stored[name], stored[first])
    ]
    notes = [f"{name}: {result['protocol']['summary']}" for name, result in stored.items()]
    notes += [_describe_pair(name, first, pair) for name, pair in pairs.items()]
    header, rows = suite_table(stored)
    table = as_markdown(header, rows, notes + warnings)
    write_text(out / "table.md", table)
    say("\n".join([f"{name}: {describe(result)}" for name, result in stored.items()] + notes + warnings))

    report = Report("Comparison")
    report.table(header, rows)
    for line in notes + warnings:
        report.paragraph(line)
    report.heading("By task")
    report.table(["Task", *stored], _task_rows(stored))
    report.write(out)
    scores = {name: _score(result) | {"paired": pairs.get(name)} for name, result in stored.items()}
    return write_result(out, "compare", {"results": scores, "warnings": warnings})


def _differences(result: Result, first: Result) -> list[str]:
    """Each condition that two results do not share, with both of its values."""
    own = result["protocol"]
    other = first["protocol"]
    found = [f"{key}: {own.get(key)} and {other.get(key)}" for key in _CONDITIONS if own.get(key) != other.get(key)]
    unshared = sorted(set(result["tasks"]) ^ set(first["tasks"]))
    if unshared:
        found.append(f"their tasks: {len(unshared)} in only one of them, such as {unshared[0]}")
    for task, limit in own["step_limits"].items():
        if other["step_limits"].get(task, limit) != limit:
            return [*found, f"step limits: {limit} and {other['step_limits'][task]}, for {task}"]
    return found


def _paired(result: Result, first: Result) -> dict[str, Any] | None:
    """The difference on the starts that both played, if there are any."""
    if any(result["protocol"][key] != first["protocol"][key] for key in _DECIDE_STARTS):
        return None
    both = [
        pair
        for task, score in result["tasks"].items()
        if task in first["tasks"]
        for pair in zip(score["outcomes"], first["tasks"][task]["outcomes"], strict=False)
    ]
    return paired(*zip(*both, strict=True)) | {"episodes": len(both)} if both else None


def _describe_pair(name: str, first: str, pair: dict[str, Any] | None) -> str:
    if pair is None:
        return f"{name} shares no start with {first}, so there is no paired difference."
    return f"{name} differs from {first} by {describe_difference(pair)}, on the {pair['episodes']} starts of both."


def _task_rows(stored: dict[str, dict[str, Any]]) -> list[list[str]]:
    rows = []
    for task in dict.fromkeys(task for result in stored.values() for task in result["tasks"]):
        scores = [result["tasks"].get(task) for result in stored.values()]
        rows.append([task, *(describe(score) if score else "not played" for score in scores)])
    return rows


def _score(result: Result) -> dict[str, Any]:
    return {key: result[key] for key in ("successes", "episodes", "rate", "interval")} | {
        "suites": suite_scores(result)
    }
