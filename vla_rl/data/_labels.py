"""The CSV that gives each video its instruction and outcome, as spreadsheets save it."""

import codecs
import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from vla_rl._support.errors import UserError
from vla_rl._support.files import explain
from vla_rl.data._decode import VIDEO_SUFFIXES
from vla_rl.data._names import clean, outcome_of

TABLE_SUFFIXES = (".csv", ".tsv")
_MAX_BYTES, _HEAD_BYTES, _HEAD_LINES = 64 << 20, 16 << 10, 20
# For each column, patterns for its header without spaces and signs. The earlier pattern wins.
_HEADERS = {
    "video": ("(video|file|clip|videofile)(s|name|path)?|path", "episode(s|name|id)?|folder|name"),
    "instruction": (
        "(language|task)?instructions?",
        "task(description|text)|language|prompt|command",
        "task(name)?",
        "description|caption|text|goal",
    ),
    "success": ("(is|task)?success(ful)?|succeeded", "outcome|result", "status|label"),
}
_OUTCOMES: dict[str, bool | None] = dict.fromkeys(("true", "t", "yes", "y", "pass", "passed", "ok"), True)
_OUTCOMES |= dict.fromkeys(("false", "f", "no", "n"), False)
_OUTCOMES |= dict.fromkeys(("", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"))


@dataclass(frozen=True)
class Label:
    video: str  # as written
    instruction: str
    success: bool | None
    where: str  # the file and line


def read_labels(path: Path) -> list[Label]:
    """The rows of a table of videos. A table of something else, such as joint angles, has none."""
    try:
        with path.open("rb") as file:
            data = file.read(_HEAD_BYTES)
            encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            header = _find_header(path, data.decode(encoding, errors="replace"))
            if header is None:
                return []
            data += file.read(_MAX_BYTES)
        if len(data) > _MAX_BYTES:
            raise UserError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, the limit for a table of videos.")
        return _rows(path, data.decode(encoding), *header)
    except OSError as error:
        raise explain(error, path) from None
    except UnicodeError:
        raise UserError(f"{path} is not Unicode text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise UserError(f"{path} is damaged ({error}). Check its quotation marks.") from None


def _find_header(path: Path, head: str) -> tuple[int, str, list[str]] | None:
    """The header's line, the separator and the header's cells. Titles may come before it."""
    for number, line in enumerate(io.StringIO(head, newline="").readlines()[:_HEAD_LINES]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            columns = _columns(cells)
            if "video" in columns and len(columns) > 1:
                return number, separator, cells
    if any(suffix in head.lower().replace("\0", "") for suffix in VIDEO_SUFFIXES):
        raise UserError(
            f"{path} names videos, but has no header that is understood. Start it with video,instruction,success "
            "and save it as CSV UTF-8, or move it out of the folder."
        )
    return None


def _columns(cells: list[str]) -> dict[str, list[int]]:
    names = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in cells]
    columns: dict[str, list[int]] = {}
    for column, patterns in _HEADERS.items():
        for pattern in patterns:
            if places := [place for place, name in enumerate(names) if re.fullmatch(pattern, name)]:
                columns.setdefault(column, places)
    return columns


def _rows(path: Path, text: str, start: int, separator: str, header: list[str]) -> list[Label]:
    columns = _columns(header)
    for column, places in columns.items():
        if len(places) > 1:
            names = " and ".join(repr(header[place]) for place in places)
            raise UserError(f"{path}, line {start + 1}: {names} could each be the {column} column. Rename one.")
    width = max(place for place, cell in enumerate(header) if cell.strip()) + 1
    lines = io.StringIO(text, newline="").readlines()[start + 1 :]
    reader, labels = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    for cells in reader:
        where = f"{path}, line {start + 1 + reader.line_num}"
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(f"{where} has more cells than the header. Quote text that holds {separator!r}.")
        row = {column: cells[place].strip() for column, (place,) in columns.items() if place < len(cells)}
        if cells == header or not any(row.values()) or (cells[0].startswith(("#", "```")) and not any(cells[1:])):
            continue
        if not row.get("video"):
            raise UserError(f"{where} names no video. Name one, or delete the row.")
        if any(re.search(rf"\n.*{re.escape(suffix)}\b", cell.lower()) for cell in cells for suffix in VIDEO_SUFFIXES):
            raise UserError(f"{where} ends a cell that holds several rows. Close the quotation mark above it.")
        labels.append(
            Label(row["video"], clean(row.get("instruction")), _outcome(row.get("success", ""), where), where)
        )
    return labels


def _outcome(cell: str, where: str) -> bool | None:
    if number := re.fullmatch(r"([01])([.,]0+)?([eE]\+?0+)?", cell):
        return number[1] == "1"
    if cell.lower() in _OUTCOMES:
        return _OUTCOMES[cell.lower()]
    if (outcome := outcome_of(cell)) is None:
        raise UserError(f"{where}: {cell!r} is not an outcome. Write 1 or 0, or leave the cell empty.")
    return outcome
