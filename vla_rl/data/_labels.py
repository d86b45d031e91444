"""The CSV that gives each video its instruction and outcome, as spreadsheets save it."""

import codecs
import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vla_rl._support.errors import UserError
from vla_rl._support.files import explain
from vla_rl.data._decode import VIDEO_SUFFIXES
from vla_rl.data._names import clean, outcome_of

TABLE_SUFFIXES = (".csv", ".tsv")
_MAX_BYTES = 64 << 20
# The header is looked for in this much of a file's beginning.
_HEAD_BYTES = 16 << 10
_HEAD_LINES = 20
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
_YES = ("true", "t", "yes", "y", "pass", "passed", "ok")
_NO = ("false", "f", "no", "n")
_UNKNOWN = ("", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown")
# Without .ts, with which tables of other things name their time stamps.
_VIDEO_NAME = re.compile("|".join(rf"{re.escape(suffix)}\b" for suffix in VIDEO_SUFFIXES if suffix != ".ts"))
_ZERO_OR_ONE = re.compile(r"([01])([.,]0+)?([eE]\+?0+)?")


@dataclass(frozen=True)
class Label:
    """One row of a table."""

    video: str  # as written
    instruction: str
    success: bool | None
    folder: Path  # the table's, from which `video` is a path
    where: str  # the file and line


class _Header(NamedTuple):
    line: int  # from 1
    separator: str
    cells: list[str]


def read_labels(path: Path) -> list[Label]:
    """Return the rows of a table of videos. A table of something else, such as joint angles, has none."""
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
        return _read_rows(path, data.decode(encoding), header)
    except OSError as error:
        raise explain(error, path) from None
    except UnicodeError:
        raise UserError(f"{path} is not Unicode text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise UserError(f"{path} is damaged ({error}). Check its quotation marks.") from None


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _find_header(path: Path, head: str) -> _Header | None:
    """Titles may come before the header."""
    for number, line in enumerate(_lines(head)[:_HEAD_LINES], start=1):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            columns = _possible_columns(cells)
            if "video" in columns and len(columns) > 1:
                return _Header(number, separator, cells)
    if _VIDEO_NAME.search(head.lower().replace("\0", "")):
        raise UserError(
            f"{path} names videos, but has no header that is understood. Start it with video,instruction,success "
            "and save it as CSV UTF-8, or move it out of the folder."
        )
    return None


def _possible_columns(cells: list[str]) -> dict[str, list[int]]:
    """Return, for each column that these cells of a header name, the indices of those that fit it best."""
    names = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in cells]
    columns = {}
    for column, patterns in _HEADERS.items():
        for pattern in patterns:
            indices = [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
            if indices:
                columns[column] = indices
                break
    return columns


def _columns(path: Path, header: _Header) -> dict[str, int]:
    columns = {}
    for column, indices in _possible_columns(header.cells).items():
        if len(indices) > 1:
            names = " and ".join(repr(header.cells[index]) for index in indices)
            raise UserError(f"{path}, line {header.line}: {names} could each be the {column} column. Rename one.")
        columns[column] = indices[0]
    return columns


def _read_rows(path: Path, text: str, header: _Header) -> list[Label]:
    columns = _columns(path, header)
    width = 1 + max(index for index, cell in enumerate(header.cells) if cell.strip())
    reader = csv.reader(_lines(text)[header.line :], delimiter=header.separator, skipinitialspace=True)
    labels = []
    for cells in reader:
        where = f"{path}, line {header.line + reader.line_num}"
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(f"{where} has more cells than the header. Quote text that holds {header.separator!r}.")
        row = {column: cells[index].strip() for column, index in columns.items() if index < len(cells)}
        if not any(row.values()) or cells == header.cells or _is_comment(cells):
            continue
        if not row.get("video"):
            raise UserError(f"{where} names no video. Name one, or delete the row.")
        if any(_holds_later_rows(cell) for cell in cells):
            raise UserError(f"{where} ends a cell that holds several rows. Close the quotation mark above it.")
        success = _outcome(row.get("success", ""), where)
        labels.append(Label(row["video"], clean(row.get("instruction")), success, path.parent, where))
    return labels


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(("#", "```")) and not any(cells[1:])


def _holds_later_rows(cell: str) -> bool:
    """A quotation mark that is never closed swallows the lines below, which name videos."""
    later_lines = cell.lower().partition("\n")[2]
    return bool(_VIDEO_NAME.search(later_lines))


def _outcome(cell: str, where: str) -> bool | None:
    number = _ZERO_OR_ONE.fullmatch(cell)
    if number:
        return number[1] == "1"
    word = cell.lower()
    if word in _UNKNOWN:
        return None
    if word in _YES + _NO:
        return word in _YES
    outcome = outcome_of(cell)
    if outcome is None:
        raise UserError(f"{where}: {cell!r} is not an outcome. Write 1 or 0, or leave the cell empty.")
    return outcome
