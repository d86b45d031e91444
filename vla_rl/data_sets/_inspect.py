"""`vla-rl inspect data=`: what a data set holds, and all that looks wrong in it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._settings.data import Data, data_in_words
from vla_rl._settings.data_sets import InspectDataSettings
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import progress, say
from vla_rl._support.errors import UserError
from vla_rl.data import Recording, by_data_set, read_episodes
from vla_rl.data_sets._episodes import MAX_LISTED, evenly_spaced, most_common, say_first, with_name
from vla_rl.data_sets._sheet import write_sheet
from vla_rl.data_sets._summary import compare, summarise, whole_set_problems
from vla_rl.data_sets._survey import Survey, survey

_SHEET = "contact_sheet.png"
_MAX_REPORT_ROWS = 1000  # in a table
_EPISODE_FIELDS = ("name", "length", "instructions", "success")


@checked(InspectDataSettings)
def inspect_data(
    data: Data,
    out: PathLike,
    *,
    episodes: int | None = InspectDataSettings.episodes,
    resume: bool = InspectDataSettings.resume,
) -> dict[str, Any]:
    """Read every frame and row of `data`, write a report and a contact sheet to `out`, and return the result.

    With `episodes`, only so many are read, evenly spaced. With `resume`, a run in `out` goes on.
    """
    with long_run(Path(out), "inspect", resume, episodes=episodes) as journal:
        return journal.result() or _inspect(data, episodes, journal)


def _inspect(data: Data, count: int | None, journal: Journal) -> dict[str, Any]:
    listed = read_episodes(data)
    journal.check_same_episodes([episode.name for episode in listed])
    chosen = [listed[index] for index in evenly_spaced(len(listed), count or len(listed))]
    surveys = _survey_all(chosen, journal)
    readable = [episode for episode in chosen if not surveys[episode].unusable]
    if not readable:
        journal.abandon()
        raise UserError(f"No episode can be read. {surveys[chosen[0]].unusable}")

    problems = _problems(readable, surveys)
    action_spec = most_common(episode.conventions.action_spec for episode in readable if episode.conventions)
    result = {
        "data": data_in_words(data),
        "listed": len(listed),
        **summarise([surveys[episode] for episode in readable]),
        "action_spec": asdict(action_spec) if action_spec else None,
        "columns": list(readable[0].columns),
        "unusable": [{"name": found.name, "cause": found.unusable} for found in surveys.values() if found.unusable],
        "problems": problems,
        "by_episode": [{key: vars(surveys[episode])[key] for key in _EPISODE_FIELDS} for episode in readable],
    }
    _say(result)

    def write_report() -> None:
        filmed = [(episode, surveys[episode]) for episode in readable if episode.cameras]
        if filmed:
            write_sheet(journal.out / _SHEET, filmed)
        _report(result, journal.out / _SHEET if filmed else None).write(journal.out)

    return journal.finish(result, write_report)


def _survey_all(episodes: Sequence[Recording], journal: Journal) -> dict[Recording, Survey]:
    surveys = {}
    with progress("Reading", len(episodes)) as advance:
        for index, episode in enumerate(episodes):
            key = f"episode-{index}"
            if key not in journal:
                journal.save(key, asdict(survey(episode)))
            surveys[episode] = Survey(**journal.load(key))
            advance()
    return surveys


def _problems(readable: Sequence[Recording], surveys: dict[Recording, Survey]) -> list[dict[str, Any]]:
    """Episodes are compared within their own data set. A problem of a whole one has no episode."""
    problems = []
    for data_set in by_data_set(readable):
        own = [surveys[episode] for episode in data_set]
        compare(own)
        action_spec = most_common(episode.conventions.action_spec for episode in data_set if episode.conventions)
        source = data_set[0].source
        prefix = f"{source.path}: " if source and len(data_set) < len(readable) else ""
        for problem in whole_set_problems(own, action_spec):
            problems.append({"episode": None, "kind": problem["kind"], "text": prefix + problem["text"]})
        problems += [{"episode": found.name, **problem} for found in own for problem in found.problems]
    return problems


def _facts(result: dict[str, Any]) -> dict[str, str]:
    """Return the data set in a few lines, by their labels."""
    damaged = len(result["unusable"])
    episodes = f"{result['episodes']:,} readable, {damaged:,} damaged"
    if result["episodes"] + damaged < result["listed"]:
        episodes += f", of {result['listed']:,} that are listed"
    lengths = result["lengths"]
    spec = result["action_spec"]
    cameras = [f"{camera} ({' or '.join(sizes)})" for camera, sizes in result["cameras"].items()]
    facts = {
        "Episodes": episodes,
        "Frames": f"{result['frames']:,}; {lengths['min']} to {lengths['max']} each, median {lengths['median']:g}",
        "Outcomes": ", ".join(f"{count:,} {name}" for name, count in result["outcomes"].items()),
        "Cameras": ", ".join(cameras) or "none",
        "Frames a second": ", ".join(result["rates"]),
    }
    for name in ("action", "state"):
        facts[name.capitalize()] = f"{len(result[name]['min'])} numbers" if result[name] else "none"
    if spec:
        facts["Action"] += f", {spec['space']} at {spec['rate_hz']:g} Hz"
    elif result["action"]:
        facts["Action"] += "; their meaning is not recorded, so `sft` needs data.actions and data.orientation"
    if result["columns"]:
        facts["Columns"] = ", ".join(result["columns"])
    return facts


def _say(result: dict[str, Any]) -> None:
    for label, text in _facts(result).items():
        say(f"{label}: {text}")
    if result["action"]:
        ranges = zip(result["action"]["min"], result["action"]["max"], strict=True)
        say("Action ranges: " + ", ".join(f"{low:.3g} to {high:.3g}" for low, high in ranges))
    say(f"Tasks: {len(result['tasks']):,}")
    say_first([f"{counts['episodes']:,} x {task or '(none)'}" for task, counts in result["tasks"].items()])
    if result["unusable"]:
        say(f"Damaged episodes, which other commands skip: {len(result['unusable']):,}")
        say_first([with_name(entry["name"], entry["cause"]) for entry in result["unusable"]])

    by_kind = defaultdict(list)
    for problem in result["problems"]:
        by_kind[problem["kind"]].append(problem)
    say(f"What looks wrong: {len(result['problems']) or 'nothing'}")
    for alike in by_kind.values():  # so that a common fault does not hide a rare one
        shown = alike[: max(MAX_LISTED // len(by_kind), 1)]
        for problem in shown:
            say(f"  {problem['episode']}: {problem['text']}" if problem["episode"] else f"  {problem['text']}")
        if len(alike) > len(shown):
            say(f"    and {len(alike) - len(shown):,} more of this kind")


def _report(result: dict[str, Any], sheet: Path | None) -> Report:
    report = Report("Data set")
    report.table(["Data", result["data"]], list(_facts(result).items()))
    damaged = [[entry["name"], entry["cause"]] for entry in result["unusable"]]
    _add_table(report, "Damaged episodes", ["Episode", "Cause"], damaged)
    problems = [[problem["episode"] or "All", problem["text"]] for problem in result["problems"]]
    _add_table(report, "What looks wrong", ["Episode", "Finding"], problems)
    if sheet:
        report.heading("Contact sheet")
        report.image(sheet, "Evenly spaced frames, as they are read. A red caption marks an episode with a finding.")
    tasks = [[task or "(none)", *counts.values()] for task, counts in result["tasks"].items()]
    _add_table(report, "Tasks", ["Instruction", "Episodes", "Successes", "Failures", "Unknown"], tasks)
    for name in ("action", "state"):
        numbers = zip(*(result[name] or {}).values(), strict=True)
        rows = [[index, *(f"{value:.4g}" for value in values)] for index, values in enumerate(numbers)]
        _add_table(report, name.capitalize(), ["Number", "Least", "Most", "Mean", "Standard deviation"], rows)
    return report


def _add_table(report: Report, heading: str, header: list[str], rows: list[list[Any]]) -> None:
    if not rows:
        return
    report.heading(heading)
    report.table(header, rows[:_MAX_REPORT_ROWS])
    if len(rows) > _MAX_REPORT_ROWS:
        report.paragraph(f"result.json has {len(rows) - _MAX_REPORT_ROWS:,} more.")
