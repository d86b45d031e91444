"""What the names of files and cameras say, and instructions as people's tools leave them."""

import codecs
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HDF5_SUFFIXES = (".hdf5", ".h5")
BAG_SUFFIXES = (".bag", ".mcap", ".db3")

_PRINTED_BYTES = re.compile(r"""(?:tf\.Tensor\(\s*)?b(['"])(?P<text>.*)\1(?:\s*,\s*shape=.*\))?""", re.DOTALL)
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\ud800-\udfff]")  # with colour codes, and bytes that are not text

_OPENVLA = re.compile(r"--success=(?P<success>true|false)--task=(?P<task>.*?)(?=--|$)", re.IGNORECASE)
_GROOT = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}_s(?P<digit>[01])(?:_|$)")
# As in SimpleVLA-RL's --task=NAME--success=False--ran=7, and GR00T's _success0.
_STATED_OUTCOME = re.compile(
    r"(?<![a-z])(?:(?P<negation>no|not|non|partial)[-_ ]|is_)?success"
    r"(?:[-_= ]?(?P<word>true|false)|=?(?P<digit>[01]))(?![a-z0-9.])",
    re.IGNORECASE,
)
_TASK_FIELD = re.compile(r"(?:^|--)task=(?P<task>.*?)(?=--\w+=|$)")
# success_0 is the first success, or none.
_NOT_AN_OUTCOME = re.compile(r"success[-_ ]0(?![0-9])|(?:success|failure|fail)[-_ ]rate", re.IGNORECASE)
_NUMBERING = re.compile(
    r"(?<![^-_\s])(?:(?:ep|episode|trial|run|seed|demo|rollout|task|env|idx|attempt)[-_= ]?[0-9]+|0[0-9]+)(?![^-_\s])",
    re.IGNORECASE,
)
_NUMBERED_THINGS = ("button", "number", "slot", "shelf", "level", "position", "to")  # a number after these is meant
_SUCCESS_WORDS = ("success", "successes", "succeeded", "successful", "succ")
_FAILURE_WORDS = ("failure", "failures", "fail", "failed", "unsuccessful")
_NEGATIONS = ("no", "not", "non", "partial")
_VERBS = re.compile(
    "pick|place|put|move|open|close|push|pull|turn|stack|unstack|fold|unfold|pour|wipe|insert|lift|grasp|grab|take|"
    "press|slide|sweep|clean|remove|hang|flip|rotate|sort|scoop"
)

_WRIST = re.compile("wrist|hand|gripper")
_MAIN = re.compile("agentview|main|primary|high|front|exterior|third|head|top|^image$")
_LENS = "(?:cam|camera|view|image|rgb)[0-9]?"
_PLACE = (
    "agentview|main|primary|secondary|high|low|front|back|rear|side|left|right|top|overhead|head|base|ego|exterior|"
    "external|third|person|wrist|hand|eye|in|gripper|observation|images"
)
_CAMERA = re.compile(rf"(?:(?:{_LENS}|{_PLACE})[-_. ]?|(?:cam|camera|view|image)[-_ ][0-9][-_. ]?)+")
_MAX_CAMERA_NAME = 48  # characters; it bounds the time that the pattern above can take


class NameReading(NamedTuple):
    """What a file's name says of its episode."""

    instruction: str
    success: bool | None


def clean(text: object) -> str:
    """Return an instruction on one line, out of any printed tensor or bytes. It is empty if `text` holds no word."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    if not isinstance(text, str):
        return ""
    printed = _PRINTED_BYTES.fullmatch(text.strip())
    if printed:
        text = printed["text"]
        with suppress(UnicodeError):
            text = codecs.decode(text.encode(), "unicode_escape").encode("latin-1").decode()
    text = _CONTROL.sub(" ", text)
    return " ".join(text.split()) if any(letter.isalnum() for letter in text) else ""


def natural(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts 9 before 10."""
    parts = re.split("([0-9]+)", name.casefold())  # text and numbers alternate
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def episode_name(root: Path, path: Path) -> str:
    """Return the name of the episode at `path`, within the source `root`."""
    name = root.name if path == root else path.relative_to(root).as_posix()
    return name.encode(errors="backslashreplace").decode()  # a name that is not UTF-8 could not go into JSON


def order_cameras(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names with the main view first, and wrist views last."""

    def rank(name: str) -> tuple:
        is_wrist = bool(_WRIST.search(name.lower()))
        is_main = bool(_MAIN.search(name.lower()))
        return is_wrist, not is_main, natural(name)

    return tuple(sorted(names, key=rank))


def is_camera(stem: str) -> bool:
    """Return whether a file is named after a camera, as cam_high is, and not after an episode, as front_001 is."""
    return len(stem) <= _MAX_CAMERA_NAME and bool(_CAMERA.fullmatch(stem.lower()))


def outcome_of(word: str) -> bool | None:
    """Return whether a word means success or failure, or None if it means neither."""
    if word.lower() in _SUCCESS_WORDS:
        return True
    if word.lower() in _FAILURE_WORDS:
        return False
    return None


def hints_at_outcome(stem: str) -> bool:
    """Return whether any word of a name means success or failure."""
    return any(outcome_of(word) is not None for word in re.findall("[a-zA-Z]+", stem))


def read_name(stem: str) -> NameReading:
    """Return what a file's name says. Words without a verb, as in my_first_video, are no instruction."""
    openvla = _OPENVLA.search(stem)
    if openvla:
        return NameReading(clean(openvla["task"].replace("_", " ")), openvla["success"].lower() == "true")
    groot = _GROOT.match(stem)
    if groot:
        return NameReading("", groot["digit"] == "1")
    statements = list(_STATED_OUTCOME.finditer(stem))
    if statements:
        said = {(stated["word"] or stated["digit"]).lower() in ("true", "1") for stated in statements}
        if len(said) > 1 or any(stated["negation"] for stated in statements):
            return NameReading("", None)
        success = said.pop()
        task = _TASK_FIELD.search(stem)
        text = task["task"] if task else _STATED_OUTCOME.sub("_", stem)
        return NameReading(_instruction(_words(text)), success)

    words = _words(stem)
    outcomes = set()
    if words and outcome_of(words[-1]) is not None:
        outcomes.add(outcome_of(words.pop()))
        if words and words[-1].lower() in _NEGATIONS:
            return NameReading("", None)
    if words and outcome_of(words[0]) is not None:
        outcomes.add(outcome_of(words.pop(0)))
    outcomes |= {outcome_of(word) for word in words if outcomes} - {None}  # one in the middle may only contradict
    is_clear = len(outcomes) == 1 and not _NOT_AN_OUTCOME.search(stem)
    return NameReading(_instruction(_words("_".join(words))), outcomes.pop() if is_clear else None)


def _words(text: str) -> list[str]:
    """Return the words of a name, without those that only number its episode."""
    words = re.findall(r"[^-_\s]+", _NUMBERING.sub("_", text))
    while words and (words[0].isdigit() or words[0].lower() == "rollout"):
        words.pop(0)
    while len(words) > 1 and words[-1].isdigit() and words[-2].lower() not in _NUMBERED_THINGS:
        words.pop()
    return words


def _instruction(words: list[str]) -> str:
    has_verb = any(_VERBS.fullmatch(word.lower()) for word in words[:-1])
    lists_metrics = any(word in ("True", "False") for word in words)  # as SimplerEnv's names do
    is_sentence = has_verb and not lists_metrics and sum(word.isalpha() for word in words) > 1
    return " ".join(words) if is_sentence else ""
