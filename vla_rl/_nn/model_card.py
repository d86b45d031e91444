"""The README.md that lets a checkpoint's folder be uploaded to the Hugging Face Hub as it is."""

from collections.abc import Mapping
from pathlib import Path

from vla_rl._support.files import write_text

CARD = "README.md"
_MARK = "<!-- Written by vla-rl at each save. Remove this line to keep your own edits. -->"


def write_card(
    folder: Path, title: str, summary: str, facts: Mapping[str, object], command: str, base_model: str | None = None
) -> None:
    """Write `folder`/README.md, unless the user has one of their own there.

    Empty facts are left out. `command` uses the model by its hub id, OWNER/NAME. `base_model` is a hub id.
    """
    lines = ["---", "library_name: vla-rl", "pipeline_tag: robotics"]
    if base_model:
        lines.append(f"base_model: {base_model}")
    lines += ["tags: [vla-rl]", "---", _MARK, "", f"# {title}", "", summary, "", "| | |", "|---|---|"]
    lines += [f"| {name} | {_cell(value)} |" for name, value in facts.items() if value]
    lines += ["", "Upload this folder, and then use it by its id:", ""]
    lines += ["```bash", "hf upload OWNER/NAME .", command, "```", ""]
    text = "\n".join(lines)

    path = folder / CARD
    earlier = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else _MARK
    if _MARK in earlier and earlier != text:
        write_text(path, text)


def _cell(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return " ".join(text.split()).replace("|", r"\|")
