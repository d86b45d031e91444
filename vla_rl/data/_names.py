"""What the names of files and cameras say, and instructions as people's tools leave them."""

import codecs
import re
from collections.abc import Iterable
from contextlib import suppress

_WRAPPED = re.compile(r"""(?:tf\.Tensor\(\s*)?b(['"])(.*)\1(?:\s*,\s*shape=.*\))?""", re.DOTALL)
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\ud800-\udfff]")  # with colour codes, and bytes that are not text
_OPENVLA = re.compile(r"--success=(true|false)--task=(.*)", re.IGNORECASE)
_OUTCOMES = {"success": True, "successes": True, "succeeded": True, "successful": True}
_OUTCOMES |= dict.fromkeys(("failure", "failures", "fail", "failed", "unsuccessful"), False)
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


def clean(text: object) -> str:
    """An instruction on one line, out of any printed tensor or bytes. "" if it holds no word."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    if not isinstance(text, str):
        return ""
    if wrapped := _WRAPPED.fullmatch(text.strip()):
        text = wrapped[2]
        with suppress(UnicodeError):
            text = codecs.decode(text.encode(), "unicode_escape").encode("latin-1").decode()
    text = _CONTROL.sub(" ", text)
    return " ".join(text.split()) if any(map(str.isalnum, text)) else ""


def natural(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts 9 before 10."""
    parts = re.split("([0-9]+)", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def order_cameras(names: Iterable[str]) -> tuple[str, ...]:
    def rank(name: str) -> tuple:
        return bool(_WRIST.search(name.lower())), not _MAIN.search(name.lower()), natural(name)

    return tuple(sorted(names, key=rank))


def is_camera(stem: str) -> bool:
    """Whether a file is named after a camera, as cam_high is, and not after an episode, as front_001 is."""
    return len(stem) <= 48 and bool(_CAMERA.fullmatch(stem.lower()))


def outcome_of(word: str) -> bool | None:
    return _OUTCOMES.get(word.lower())


def read_name(stem: str) -> tuple[str, bool | None]:
    """The instruction and the outcome in a file's name. Words without a verb, as in my_first_video, are no task."""
    if found := _OPENVLA.search(stem):
        return clean(found[2].replace("_", " ")), found[1].lower() == "true"
    words = re.findall(r"[^-_\s]+", stem)
    success = outcome_of(words[-1]) if words else None
    if success is not None:
        words.pop()
        if words and words[-1].lower() in ("no", "not", "non", "partial"):
            return "", None
    if words and words[0].lower() == "rollout":
        words.pop(0)
    is_task = len(words) > 1 and any(_VERBS.fullmatch(word.lower()) for word in words[:-1])
    return " ".join(words) if is_task and sum(map(str.isalpha, words)) > 1 else "", success
