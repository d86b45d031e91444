"""What gpu-check prints and writes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Entry = Mapping[str, Any]  # a check's `passed`, `detail`, `seconds` and figures
_VERDICTS = {True: "passed", False: "FAILED", None: "not run"}


def outcome_folder(scratch: Path) -> Path:
    """Return the folder that a worker makes once it has started, and in which it leaves NAME.json for each check."""
    return scratch / "outcomes"


def line(name: str, entry: Entry) -> str:
    """Return one check, for the terminal."""
    return f"{_VERDICTS[entry['passed']]:8} {name:32} {entry['seconds']:4.0f} s  {entry['detail']}"


def summary(checks: Mapping[str, Entry]) -> str:
    """Return how many checks passed, failed and did not run."""
    counts = Counter(entry["passed"] for entry in checks.values())
    return f"{counts[True]} passed, {counts[False]} failed, {counts[None]} not run"


def markdown(result: Mapping[str, Any]) -> str:
    """Return the whole result as a page that can be pasted into a bug report."""
    checks = result["checks"]
    versions = ", ".join(f"{package} {version}" for package, version in result["versions"].items())
    lines = [
        "# vla-rl gpu-check",
        "",
        f"{summary(checks)}, in {result['seconds']:.0f} s.",
        "",
        f"- Host: {result['hardware']}",
        f"- GPUs (name, memory, driver): {'; '.join(checks['device'].get('nvidia_smi', ())) or 'none found'}",
        f"- Versions: {versions}",
        f"- Commit: {result['commit'] or 'unknown'}",
        "",
        "| Check | Result | Seconds | Detail |",
        "|---|---|---|---|",
    ]
    for name, entry in checks.items():
        detail = entry["detail"].replace("|", "\\|")
        lines.append(f"| `{name}` | {_VERDICTS[entry['passed']]} | {entry['seconds']:.0f} | {detail} |")
    for name, entry in checks.items():
        if "traceback" in entry:
            lines += ["", f"## {name}", "", "```text", entry["traceback"].rstrip(), "```"]
    return "\n".join(lines) + "\n"
