"""Check a user's BDDL file before LIBERO sees it.

LIBERO's own parser answers mistakes with bare assertions, and passes yaw angles to `eval`. It only ever gets the
text that this module writes back.
"""

import ast
import contextlib
import math
import operator
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl._support.errors import UserError, check_choice, unknown

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_OBJECTS = 64
_MAX_NUMBER_LENGTH = 64
WORKSPACES = {
    "libero_tabletop_manipulation": "table",
    "libero_floor_manipulation": "floor",
    "libero_coffee_table_manipulation": "coffee_table",
    "libero_kitchen_tabletop_manipulation": "kitchen_table",
    "libero_living_room_tabletop_manipulation": "living_room_table",
    "libero_study_tabletop_manipulation": "study_table",
}
_ARITY = {"in": 2, "on": 2, "open": 1, "close": 1, "turnon": 1, "turnoff": 1}
_REQUIRED = ("problem", ":language", ":regions", ":fixtures", ":objects", ":init", ":goal")
_OPTIONAL = (":domain", ":obj_of_interest", ":requirements")
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


class Problem(NamedTuple):
    """A task file that has been checked."""

    text: str  # in lower case, on one line, with plain decimals
    instruction: str


def read(path: Path, categories: Collection[str]) -> Problem:
    """Return the problem in a file. `categories` are the kinds of object that LIBERO has."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError("It is larger than 1 MiB, the limit for a task file.")
        return normalise(_decode(path.read_bytes()), categories)
    except OSError as error:
        raise UserError(f"Cannot read the task file {path}: {error.strerror}. Check the path.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def normalise(text: str, categories: Collection[str]) -> Problem:
    """Return the problem in `text`, or raise `UserError` with what is wrong with it."""
    sections = _sections(_parse(text))
    problem = _words(sections["problem"], "(problem NAME)")[-1]
    check_choice("problem", problem, WORKSPACES)
    if sections.get(":domain", ["robosuite"]) != ["robosuite"]:
        raise UserError("The domain must be (:domain robosuite).")

    fixtures = _instances(sections[":fixtures"], [*categories, WORKSPACES[problem]])
    objects = _instances(sections[":objects"], categories)
    declared = fixtures + objects
    if len(set(declared)) != len(declared) or len(declared) > MAX_OBJECTS:
        raise UserError(f"Declare at most {MAX_OBJECTS} objects and fixtures, each under a name of its own.")
    # Official files keep regions of objects that they no longer declare, so those are refused only where they are used.
    regions = [f"{target}_{name}" for target, name in map(_region, sections[":regions"]) if target in declared]
    names = declared + regions
    for name in sections.get(":obj_of_interest", []):
        check_choice("object", name, names)

    for predicate in sections[":init"] + _goal_predicates(sections[":goal"]):
        _check_predicate(predicate, names)
    placed = [predicate[1] for predicate in sections[":init"] if predicate[0] in ("on", "in")]
    for name in objects:
        if placed.count(name) != 1:
            raise UserError(f"{name} must be placed exactly once: give :init one (On {name} REGION).")

    instruction = " ".join(_words(sections[":language"], "(:language words ...)"))
    forms = [[key, *body] for key, body in sections.items()]
    return Problem(_write(["define", *forms]), instruction)


def _goal_predicates(section: list) -> list:
    if len(section) != 1 or not isinstance(section[0], list):
        raise UserError("Write the goal as (:goal (And (On a b) ...)).")
    goal = section[0]
    predicates = goal[1:] if goal[:1] == ["and"] else [goal]
    if not predicates:
        raise UserError("The goal is empty. Write it as (:goal (And (On a b) ...)).")
    return predicates


def _decode(raw: bytes) -> str:
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _parse(text: str) -> list:
    """Return the sections of the (define ...) form, as nested lists of lower-case words."""
    stack: list[list] = [[]]
    opened: list[int] = []  # the line of each bracket that is still open
    for number, line in enumerate(text.lower().splitlines(), 1):
        for token in re.findall(r"[()]|[^\s()]+", line.partition(";")[0]):
            if token == "(":
                if len(stack) > MAX_DEPTH:
                    raise UserError(f"Line {number}: brackets nest more than {MAX_DEPTH} deep. Is a ) missing?")
                stack.append([])
                opened.append(number)
            elif token == ")":
                if not opened:
                    raise UserError(f"Line {number}: this ) closes nothing.")
                opened.pop()
                closed = stack.pop()
                stack[-1].append(closed)
            else:
                stack[-1].append(token)
    if opened:
        raise UserError(f"The ( on line {opened[-1]} is never closed.")
    forms = [form for form in stack[0] if isinstance(form, list) and form[:1] == ["define"]]
    if len(forms) != 1:
        raise UserError("A task file holds exactly one (define ...) form.")
    if any(isinstance(form, list) and str(form[:1]).startswith("[':") for form in stack[0]):
        raise UserError("A section lies outside (define ...). Is there a ) too many?")
    return forms[0][1:]


def _sections(forms: list) -> dict[str, list]:
    sections: dict[str, list] = {}
    for form in forms:
        if not isinstance(form, list) or not form:
            raise UserError(f"Expected a section such as (:init ...), not {_write(form)}.")
        check_choice("section", form[0], _REQUIRED + _OPTIONAL)
        if form[0] in sections:
            raise UserError(f"The section {form[0]} appears twice. Merge the two.")
        sections[form[0]] = form[1:]
    for key in _REQUIRED:
        if key not in sections:
            raise UserError(f"The section ({key} ...) is missing.")
    return sections


def _words(form: Any, expected: str) -> list[str]:
    if not isinstance(form, list) or not form or not all(isinstance(word, str) for word in form):
        raise UserError(f"Expected {expected}, not {_write(form)}.")
    return form


def _instances(form: list, categories: Collection[str]) -> list[str]:
    """Return the names in `a b - kind c - kind`, and regroup it in place: LIBERO keeps only each kind's last line."""
    kinds: dict[str, list[str]] = {}
    pending: list[str] = []
    words = iter(_words(form, "lines of the form NAME - KIND") if form else [])
    for word in words:
        if word == "-":
            kind = next(words, "")
            check_choice("object kind", kind, categories)
            kinds.setdefault(kind, []).extend(pending)
            pending = []
        elif re.fullmatch(r"\w+", word, re.ASCII):
            pending.append(word)
        else:
            raise UserError(f"The name {word!r} may hold only letters, digits and underscores.")
    if pending:
        raise UserError(f"{pending[0]} has no kind. Write: {pending[0]} - KIND")
    form[:] = [word for kind, names in kinds.items() for word in (*names, "-", kind)]
    return [name for names in kinds.values() for name in names]


def _region(region: Any) -> tuple[str, str]:
    """Return the region's target and name. Its numbers are rewritten in place as plain decimals."""
    if not isinstance(region, list) or not region or not isinstance(region[0], str):
        raise UserError(f"Expected (NAME (:target ...) ...) in :regions, not {_write(region)}.")
    target = None
    for field in region[1:]:
        if not isinstance(field, list) or len(field) != 2:
            raise UserError(f"Region {region[0]}: expected (:key value), not {_write(field)}.")
        key, value = field
        check_choice("region field", key, (":target", ":ranges", ":yaw_rotation", ":rgba"))
        if key == ":target":
            (target,) = _words([value], f"one name as the :target of {region[0]}")
            continue
        width = 2 if key == ":yaw_rotation" else 4
        rows = [value] if key == ":rgba" else value
        for row in rows:
            numbers = [_number(word) for word in _words(row, f"{width} numbers in {key} of {region[0]}")]
            if len(numbers) != width:
                raise UserError(f"Region {region[0]}: {key} takes {width} numbers, not {_write(row)}.")
            if key == ":ranges" and (numbers[0] > numbers[2] or numbers[1] > numbers[3]):
                raise UserError(f"Region {region[0]}: a range is (x_low y_low x_high y_high), not {_write(row)}.")
            row[:] = map(repr, numbers)
    if target is None:
        raise UserError(f"Region {region[0]} has no (:target ...).")
    return target, region[0]


def _number(word: str) -> float:
    """Return the value of a decimal, or of arithmetic on decimals and pi."""
    number = math.nan
    if len(word) < _MAX_NUMBER_LENGTH:
        with contextlib.suppress(KeyError, SyntaxError, ValueError, ZeroDivisionError):
            number = _evaluate(ast.parse(word.replace("\N{MINUS SIGN}", "-"), mode="eval").body)
    if not math.isfinite(number):
        raise UserError(f"{word!r} is not a number. Write numbers like -0.25 or pi/2, with spaces between them.")
    return number


def _evaluate(node: ast.expr) -> float:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_evaluate(node.operand))
    text = ast.unparse(node)
    return math.pi if text in ("pi", "np.pi") else float(text)


def _check_predicate(predicate: Any, names: list[str]) -> None:
    if isinstance(predicate, list) and predicate and str(predicate[0]) not in _ARITY:
        raise unknown("predicate", _write(predicate[0]), _ARITY)
    kind, *arguments = _words(predicate, "a predicate such as (On a b)")
    if len(arguments) != _ARITY[kind]:
        raise UserError(f"{_write(predicate)}: {kind} takes {_ARITY[kind]} names.")
    for name in arguments:
        check_choice("object or region", name, names)


def _write(form: Any) -> str:
    return form if isinstance(form, str) else f"({' '.join(map(_write, form))})"
