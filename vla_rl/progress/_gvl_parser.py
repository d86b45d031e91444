"""Read the percentages in a VLM's answer to GVL's prompt, however it is formatted.

An answer is a list of entries. Each begins with a frame's number, and gives its value on that line or a later one.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl.progress._vlm.queries import strip_reasoning

_PERCENT = r"([-+]?(?:\d{1,9}(?:\.\d+)?|\.\d+)) ?%"
_ABOUT = r"(?:~ ?|about |around |approximately |roughly )?"
_LABEL = r"(?:task )?(?:completion|progress)(?: percentages?)? ?[:=] ?"
# "Frame 7", "3. Frame: 7", "7:" or "| 7 |" begins an entry. "Frame 7-9" names no single frame.
_ENTRY_START = re.compile(
    r"[-+>|{ ]*(?:(?:\d+[.)] )?frame ?:? ?(\d{1,9})(?![\d%]|\.\d|-\d+(?![\d.]* ?%)| (?:to|and|&) (?:frame )?\d)"
    r"|(\d{1,9}) ?(?=:|\|))"
)
_NEXT_ENTRY_IN_LINE = re.compile(r"(?<=[%,;.]) ?(?=frame \d+ ?:)")
# A value stands after a label, or first in its entry, or as a field of its own. "Moved 5% closer" is prose.
_VALUE = re.compile(
    rf"(?:{_LABEL}|^ ?(?:[:=(,|]|- |->)? ?){_ABOUT}{_PERCENT}"
    rf"|(?:[,:;.] |\| ?| - ){_ABOUT}{_PERCENT}(?=\.? ?(?:$|[|(,;]|- ))"
)
_SECOND_VALUE = re.compile(rf" ?(?:-|to|or|/) ?{_PERCENT}")  # as in "20% to 30%"
_VALUE_LINE = re.compile(rf"[-+ ]*{_LABEL}|{_PERCENT}$")
_FIELD_LINE = re.compile(r"[-+ ]*(?!frames?\b)[a-z]+ ?: ?\S")  # such as "Description: it lifts"
# Dashes and bullets become "-", and markdown and quotes are dropped.
_PLAIN = str.maketrans("\u2212\u2013\u2014\u2022", "----", "*`#\"'")


@dataclass(frozen=True)
class Percentages:
    """What an answer says of the frames that were asked about."""

    values: np.ndarray  # in the order asked; NaN for each failure
    failures: dict[int, str]  # by frame number: missing, truncated, conflicting or out_of_range


def parse(text: str, numbers: Sequence[int], truncated: bool = False) -> Percentages:
    """Return the percentage that `text` gives to each of these frame numbers. Other frames are ignored."""
    text = strip_reasoning(text)
    if truncated:
        text = text.rpartition("\n")[0]  # the unfinished line may lack its real value
    stated = _stated_values(text)
    values = np.full(len(numbers), math.nan)
    failures = {}
    for index, number in enumerate(numbers):
        if not stated[number]:
            failures[number] = "truncated" if truncated else "missing"
        elif len(stated[number]) > 1:
            failures[number] = "conflicting"
        elif not 0 <= min(stated[number]) <= 100:
            failures[number] = "out_of_range"
        else:
            values[index] = min(stated[number])
    return Percentages(values, failures)


def _stated_values(text: str) -> dict[int, set[float]]:
    stated: dict[int, set[float]] = defaultdict(set)
    open_entry = None  # the number of the frame that still waits for its value
    for line in _lines(text):
        start = _ENTRY_START.match(line)
        if start:
            open_entry = int(start[1] or start[2])
            line = line[start.end() :]
        elif not _VALUE_LINE.match(line):
            if line and not _FIELD_LINE.match(line):  # prose or a heading ends the entry
                open_entry = None
            continue
        values = _values_in(line)
        if open_entry is not None and values:
            stated[open_entry] |= values
            open_entry = None
    return stated


def _lines(text: str) -> Iterator[str]:
    """In lower case, without markup, and split where one line holds several entries."""
    for line in text.lower().translate(_PLAIN).replace("_", " ").splitlines():
        yield from _NEXT_ENTRY_IN_LINE.split(" ".join(line.split()))


def _values_in(line: str) -> set[float]:
    values = set()
    for match in _VALUE.finditer(line):
        values.add(float(match[1] or match[2]))
        second = _SECOND_VALUE.match(line, match.end())
        if second:
            values.add(float(second[1]))
    return values
