"""Check a user's BDDL file before LIBERO sees it.

LIBERO's own parser answers mistakes with bare assertions, and passes yaw angles to `eval`. It only ever gets the
text that this module writes back.
"""

import ast
import contextlib
import inspect
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl._support.errors import UserError, check_choice, unknown
from vla_rl.sim._scenes import goal_words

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
_REQUIRED = ("problem", ":language", ":regions", ":fixtures", ":objects", ":init", ":goal")
_OPTIONAL = (":domain", ":obj_of_interest", ":requirements", ":cost", ":moving_objects")  # two are VLA-Arena's
_FORK_REMEDY = "If it is from a fork of LIBERO whose code you trust, set VLA_RL_FORK to that fork's folder."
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


class Header(NamedTuple):
    """What LIBERO's environments tell of their file."""

    problem: str
    language: str
    objects_of_interest: list[str]


class _Word(str):
    line: int


class _Form(list):
    line: int


def read(path: Path, categories: Collection[str] | None) -> Problem:
    """Return the problem in a file.

    `categories` are the kinds of object that exist. With None a fork will build it, and any kind, scene or predicate
    may exist.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError("It is larger than 1 MiB, the limit for a task file.")
        return normalise(_decode(path.read_bytes()), categories)
    except OSError as error:
        raise UserError(f"Cannot read the task file {path}: {error.strerror}. Check the path.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def normalise(text: str, categories: Collection[str] | None) -> Problem:
    """Return the problem in `text`, or raise `UserError` with what is wrong with it."""
    sections = _sections(_parse(text))
    with _at(sections["problem"]):
        problem = _words(sections["problem"], "(problem NAME)")[-1]
        _check_exists("problem", problem, None if categories is None else WORKSPACES)
    if categories is not None and ":moving_objects" in sections:
        with _at(sections[":moving_objects"]):
            raise UserError(f"Only VLA-Arena's code moves objects. {_FORK_REMEDY}")
    with _at(sections.get(":domain")):
        if sections.get(":domain", ["robosuite"]) != ["robosuite"]:
            raise UserError("The domain must be (:domain robosuite).")

    fixtures = _instances(sections[":fixtures"], categories and [*categories, WORKSPACES[problem]])
    objects = _instances(sections[":objects"], categories)
    declared = fixtures + objects
    with _at(sections[":objects"]):
        if len(set(declared)) != len(declared) or len(declared) > MAX_OBJECTS:
            raise UserError(f"Declare at most {MAX_OBJECTS} objects and fixtures, each under a name of its own.")
    # Official files keep regions of objects that they no longer declare, so those are refused only where they are used.
    regions = [f"{target}_{name}" for target, name in map(_region, sections[":regions"]) if target in declared]
    names = declared + regions
    if categories is not None:  # only a segmentation reads these, and forks' files are careless with them
        for name in sections.get(":obj_of_interest", []):
            with _at(name):
                check_choice("object", name, names)

    for predicate in sections[":init"]:
        _check_predicate(predicate, names, categories and goal_words.LIBERO_PREDICATES)
    with _at(sections[":goal"]):
        if len(sections[":goal"]) != 1 or not isinstance(sections[":goal"][0], list):
            raise UserError("Write the goal as (:goal (And (On a b) ...)).")
    sections[":goal"][0] = _goal(sections[":goal"][0], names, is_of_a_fork=categories is None)
    placed = [predicate[1] for predicate in sections[":init"] if predicate[0] in ("on", "in")]
    for name in objects:
        with _at(name):
            if placed.count(name) != 1 and categories is not None:  # some forks' own files leave one at the origin
                raise UserError(f"{name} must be placed exactly once: give :init one (On {name} REGION).")

    with _at(sections[":language"]):
        instruction = " ".join(_words(sections[":language"], "(:language words ...)"))
    forms = [[key, *body] for key, body in sections.items()]
    return Problem(_write(["define", *forms]), instruction)


def fork_package(fork: Path) -> str | None:
    """Return the name of the package in a fork's top folder, if it has one."""
    return next((name for name in ("libero", "vla_arena") if (fork / name / name / "envs").is_dir()), None)


def instruction_in(path: Path) -> str:
    """Return a file's :language line. Unlike `read`, it lets that hold brackets and semicolons."""
    line = next(line for line in _decode(path.read_bytes()).splitlines() if "(:language" in line)
    return " ".join(line.strip().removeprefix("(:language").removesuffix(")").lower().split())


def header_of(path: Path) -> Header:
    """Return the header of a file that is known to be sound."""
    sections = _sections(_parse(_decode(path.read_bytes())))
    objects = [str(name) for name in sections.get(":obj_of_interest", [])]
    return Header(str(sections["problem"][-1]), " ".join(sections[":language"]), objects)


def goal_of(text: str) -> list:
    """Return the goal of a problem that has been normalised, as nested lists of words."""
    return _sections(_parse(text))[":goal"][0]


@contextlib.contextmanager
def _at(part: Any) -> Iterator[None]:
    """Add the line of this word or form to an error that has none yet."""
    try:
        yield
    except UserError as error:
        if str(error).startswith("Line ") or not isinstance(part, _Word | _Form):
            raise
        raise UserError(f"Line {part.line}: {error}") from None


def _check_exists(kind: str, name: str, known: Collection[str] | None, remedy: str = _FORK_REMEDY) -> None:
    if known is not None and name not in known:
        raise UserError(f"{unknown(kind, name, known)} {remedy}")


def _goal(form: Any, names: list[str], is_of_a_fork: bool) -> list:
    """Return a part of the goal, checked, and with its shorthands spelled out."""
    with _at(form):
        if isinstance(form, list) and form and form[0] in goal_words.CONNECTIVES:
            if len(form) == 1:
                raise UserError("The goal is empty. Write it as (:goal (And (On a b) ...)).")
            if form[0] == "not" and len(form) != 2:
                raise UserError("Not takes one predicate, as in (Not (On a b)).")
            return [form[0], *(_goal(part, names, is_of_a_fork) for part in form[1:])]
        _check_predicate(form, names, None if is_of_a_fork else _goal_predicates())
    if form[0] in goal_words.SHORTHANDS and not is_of_a_fork:
        return goal_words.SHORTHANDS[form[0]](*form[1:])
    return form


def _goal_predicates() -> dict[str, int]:
    """Return how many names each takes."""
    functions = goal_words.OTHER_PREDICATES | goal_words.OWN_PREDICATES
    arities = {name: len(inspect.signature(function).parameters) - 1 for name, function in functions.items()}
    return goal_words.LIBERO_PREDICATES | dict.fromkeys(goal_words.SHORTHANDS, 2) | arities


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
                stack.append(_on_line(_Form(), number))
                opened.append(number)
            elif token == ")":
                if not opened:
                    raise UserError(f"Line {number}: this ) closes nothing.")
                opened.pop()
                closed = stack.pop()
                stack[-1].append(closed)
            else:
                stack[-1].append(_on_line(_Word(token), number))
    if opened:
        raise UserError(f"The ( on line {opened[-1]} is never closed.")
    forms = [form for form in stack[0] if isinstance(form, list) and form[:1] == ["define"]]
    if len(forms) != 1:
        raise UserError("A task file holds exactly one (define ...) form.")
    if any(isinstance(form, list) and str(form[:1]).startswith("[':") for form in stack[0]):
        raise UserError("A section lies outside (define ...). Is there a ) too many?")
    return forms[0][1:]


def _on_line(part: Any, line: int) -> Any:
    part.line = line
    return part


def _sections(forms: list) -> dict[str, list]:
    sections: dict[str, list] = {}
    for form in forms:
        with _at(form):
            if not isinstance(form, _Form) or not form:
                raise UserError(f"Expected a section such as (:init ...), not {_write(form)}.")
            check_choice("section", form[0], _REQUIRED + _OPTIONAL)
            if form[0] in sections:
                raise UserError(f"The section {form[0]} appears twice. Merge the two.")
        sections[form[0]] = _on_line(_Form(form[1:]), form.line)
    for key in _REQUIRED:
        if key not in sections:
            raise UserError(f"The section ({key} ...) is missing.")
    return sections


def _words(form: Any, expected: str) -> list[str]:
    if not isinstance(form, list) or not form or not all(isinstance(word, str) for word in form):
        raise UserError(f"Expected {expected}, not {_write(form)}.")
    return form


def _instances(form: list, categories: Collection[str] | None) -> list[str]:
    """Return the names in `a b - kind c - kind`, and regroup it in place: LIBERO keeps only each kind's last line."""
    kinds: dict[str, list[str]] = {}
    pending: list[str] = []
    with _at(form):
        words = iter(_words(form, "lines of the form NAME - KIND") if form else [])
    for word in words:
        with _at(word):
            if word == "-":
                kind = next(words, "")
                _check_exists("object kind", kind, categories)
                kinds.setdefault(kind, []).extend(pending)
                pending = []
            elif re.fullmatch(r"\w+", word, re.ASCII):
                pending.append(word)
            else:
                raise UserError(f"The name {word!r} may hold only letters, digits and underscores.")
    if pending:
        with _at(pending[0]):
            raise UserError(f"{pending[0]} has no kind. Write: {pending[0]} - KIND")
    form[:] = [word for kind, names in kinds.items() for word in (*names, "-", kind)]
    return [name for names in kinds.values() for name in names]


def _region(region: Any) -> tuple[str, str]:
    """Return the region's target and name. Its numbers are rewritten in place as plain decimals."""
    with _at(region):
        if not isinstance(region, list) or not region or not isinstance(region[0], str):
            raise UserError(f"Expected (NAME (:target ...) ...) in :regions, not {_write(region)}.")
        target = None
        for field in region[1:]:
            with _at(field):
                target = _region_field(region[0], field) or target
        if target is None:
            raise UserError(f"Region {region[0]} has no (:target ...).")
    return target, region[0]


def _region_field(region: str, field: Any) -> str | None:
    """Check one field, and return the region's target if it names that."""
    if not isinstance(field, list) or len(field) != 2:
        raise UserError(f"Region {region}: expected (:key value), not {_write(field)}.")
    key, value = field
    check_choice("region field", key, (":target", ":ranges", ":yaw_rotation", ":rgba"))
    if key == ":target":
        return _words([value], f"one name as the :target of {region}")[0]
    width = 2 if key == ":yaw_rotation" else 4
    for row in [value] if key == ":rgba" else value:
        with _at(row):
            numbers = [_number(word) for word in _words(row, f"{width} numbers in {key} of {region}")]
            if len(numbers) != width:
                raise UserError(f"Region {region}: {key} takes {width} numbers, not {_write(row)}.")
            if key == ":ranges" and (numbers[0] > numbers[2] or numbers[1] > numbers[3]):
                raise UserError(f"Region {region}: a range is (x_low y_low x_high y_high), not {_write(row)}.")
        row[:] = map(repr, numbers)
    return None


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


def _check_predicate(predicate: Any, names: list[str], arities: Any) -> None:
    """`arities` maps each predicate that may stand here to its number of names. With None, any may."""
    with _at(predicate):
        if isinstance(predicate, list) and predicate:
            remedy = f"Add it with vla_rl.sim.predicates.register. {_FORK_REMEDY}"
            _check_exists("predicate", _write(predicate[0]), arities, remedy)
        kind, *arguments = _words(predicate, "a predicate such as (On a b)")
        if not arguments or (arities and len(arguments) != arities[kind]):
            raise UserError(f"{_write(predicate)}: {kind} takes {arities[kind] if arities else 'one or two'} names.")
        for name in arguments:
            check_choice("object or region", name, names)


def _write(form: Any) -> str:
    return form if isinstance(form, str) else f"({' '.join(map(_write, form))})"
