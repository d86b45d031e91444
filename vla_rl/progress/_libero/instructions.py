"""From an instruction to the goals that it states, by a small grammar over the names of LIBERO's things."""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable
from vla_rl.progress._libero.landmarks import CLASSES, LIDS, OBJECTS

JOINT_ACTIONS = ("open", "close", "turnon", "turnoff")
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "front": (1, 0), "back": (-1, 0)}  # x and y, as the camera sees them
MAX_WORDS = 100

_SIDE = "left|right|front|back|middle"
_COMPARTMENTS = tuple(name for name in CLASSES if name.endswith("compartment"))
_OTHER_NAMES = {
    "soup": ("alphabet soup",),
    "barbecue sauce": ("bbq sauce",),
    "bowl": ("black bowl", "white bowl"),
    "pudding": ("chocolate pudding",),
    "cookie|cookies box|box of cookie": ("cookie box",),
    "cheese|cream cheese box": ("cream cheese",),
    "pan|frypan|skillet": ("frying pan",),
    "pot|coffee pot": ("moka pot",),
    "juice": ("orange juice",),
    "dish": ("plate",),
    "dressing": ("salad dressing",),
    "wine": ("wine bottle",),
    "mug|cup": ("red mug", "white mug", "yellow and white mug"),
    "yellow mug|white and yellow mug|yellow white mug": ("yellow and white mug",),
    "burner|stovetop|cooktop": ("stove",),
    "wine rack": ("rack",),
    "cabinet shelf": ("shelf",),
    "upper drawer|top layer": ("top drawer",),
    "middle layer|center drawer": ("middle drawer",),
    "lower drawer|bottom layer": ("bottom drawer",),
    "rear compartment": ("back compartment",),
}
# A pattern for each phrase, and its part of speech and meaning. Where several match, the longest counts.
_PHRASES: dict[str, tuple[str, str | tuple[str, ...]]] = {
    **{f"{name}s?": ("thing", (name,)) for name in CLASSES[1:]},
    **{f"(?:{names})s?": ("thing", classes) for names, classes in _OTHER_NAMES.items()},
    "pick(?: up)?|grab|grasp|lift(?: up)?|take|get|fetch|retrieve": ("verb", "take"),
    "put|place|set|stack|move|push|slide|drop|bring|transfer|position|lay|insert|deposit": ("verb", "put"),
    "(?:pull |slide )?open|pull(?: out)?": ("verb", "open"),
    "close|shut": ("verb", "close"),
    "(?:turn|switch|power) on|activate|ignite|light": ("verb", "turnon"),
    "(?:turn|switch|power|shut) off": ("verb", "turnoff"),
    "it|drawer|door": ("pronoun", "it"),
    "them": ("pronoun", "them"),
    "on|onto|upon": ("relation", "on"),
    "to|from|in|into|inside(?: of)?|within": ("relation", "in"),
    "(?:on|onto|to) top of|atop": ("relation", "on top"),
    "under|underneath|below|beneath": ("relation", "under"),
    "next to|beside|near|close to|adjacent to": ("relation", "next to"),
    "(?:in )?between": ("relation", "between"),
    "behind": ("relation", "back"),
    **{f"(?:(?:to|on|in|at) )?{side}(?: side)? of": ("relation", side) for side in DIRECTIONS},
    **{side: ("side", side) for side in _SIDE.split("|")},
    "(?:(?:from|at|in|on) )?(?:table cent(?:er|re)|(?:cent(?:er|re)|middle) of table)": ("side", "centre"),
    "both": ("side", "both"),
    "and(?: then)?|then": ("and", ""),
    "not|don t|never|without|except|or": ("refused", ""),
}
_PATTERNS = {re.compile(rf"(?:{pattern})\b"): word for pattern, word in _PHRASES.items()}
# Words that change no goal, and those that say where a drawer or a compartment is.
_FILLERS = re.compile(
    r"\b(?:the|a|an|please|could|can|would|you|your|i|need|task|is|that|which|down|wooden|akita|carefully|gently)\b"
    r"|(?<=drawer )of (?:the )?(?:\w+ )?cabinet|(?<=layer )of (?:the )?(?:\w+ )?(?:cabinet|drawer)"
    r"|(?<=compartment )of (?:the )?(?:\w+ )?caddy"
)
_THING = "|".join(pattern for pattern, (part, _) in _PHRASES.items() if part == "thing")
_POSSESSIVE = re.compile(rf"\b({_THING}) s (\w+ (?:drawer|layer|compartment)|(?:{_SIDE}|top)(?: side)?)\b")
_SIDE_AFTER_THING = re.compile(rf"\b(?:at|on|in) ({_SIDE})(?= (?:and|then|on|onto|in|into|inside|to)\b|$)")
_PARTICLE_AFTER_THING = re.compile(r"\b(turn|switch) (\w+) (on|off)\b")


@dataclass(frozen=True)
class Reference:
    """A thing of one of these classes. Where the scene has several, the rest says which."""

    classes: tuple[str, ...]
    side: str | None = None  # one of DIRECTIONS, "middle", "centre" of the table, or "both"
    relation: str | None = None  # to the `anchors`, at the start
    anchors: tuple["Reference", ...] = ()


class Goal(NamedTuple):
    """Put `subject` at `place`, or to one side of it; or work the joint that both refer to."""

    action: str  # "put", one of DIRECTIONS, or one of JOINT_ACTIONS
    subject: Reference
    place: Reference


class _Word(NamedTuple):
    part: str  # of speech
    meaning: str | tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def parse(instruction: str) -> tuple[Goal, ...]:
    """Return the instruction's goals, or raise `Unusable`. Words outside the grammar are skipped, with one warning."""
    try:
        words, skipped = _words(instruction)
        goals = _Parser().goals(words)
    except ValueError as error:
        raise Unusable(
            f'model=libero cannot read "{instruction[:200]}": {error}. Word it as LIBERO does, as in '
            '"put the bowl on the plate", or use another model.'
        ) from None
    if skipped:
        say(
            f'Warning: model=libero reads "{instruction}" without the words that it does not know: {" ".join(skipped)}.'
        )
    return goals


def _words(instruction: str) -> tuple[list[_Word], list[str]]:
    spelled = re.findall(r"[^\W_]+", instruction.casefold())
    if len(spelled) > MAX_WORDS:
        raise ValueError(f"it has more than {MAX_WORDS} words")
    text = _POSSESSIVE.sub(r"\2 of \1", " ".join(spelled))
    text = " ".join(_FILLERS.sub("", text).split())
    text = _SIDE_AFTER_THING.sub(r"\1", text)
    text = _PARTICLE_AFTER_THING.sub(r"\1 \3 \2", text)
    words = []
    skipped = []
    while text:
        ends = {match.end(): word for pattern, word in _PATTERNS.items() for match in [pattern.match(text)] if match}
        if ends:
            words.append(_Word(*ends[max(ends)]))
            text = text[max(ends) + 1 :]
        else:
            unknown, _, text = text.partition(" ")
            skipped.append(unknown)
    if any(word.part == "refused" for word in words):
        raise ValueError("it knows no negations or alternatives")
    return words, skipped


class _Parser:
    """Reads clause after clause, and remembers what pronouns may mean."""

    def __init__(self) -> None:
        self._subjects: list[Reference] = []
        self._place: Reference | None = None

    def goals(self, words: list[_Word]) -> tuple[Goal, ...]:
        starts = [index for index, word in enumerate(words) if word.part == "verb"]
        if not starts:
            raise ValueError("it knows none of its verbs")
        goals: list[Goal] = []
        for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
            verb = str(words[start].meaning)
            clause = words[start + 1 : end]
            if clause and clause[-1].part == "and":
                clause.pop()
            if verb in JOINT_ACTIONS:
                goals += [self._working(verb, phrase) for phrase in _split_at_and(clause)]
            elif verb == "take" and end < len(words):
                self._subjects = self._read_subjects(clause)
            else:
                goals += self._putting(clause)
        # Opening a drawer is part of putting something into it.
        lids = {LIDS.get(goal.place.classes[0]) for goal in goals if goal.action == "put"}
        return tuple(goal for goal in goals if not (goal.action == "open" and goal.place.classes[0] in lids))

    def _working(self, action: str, phrase: list[_Word]) -> Goal:
        self._place = self._read_place(phrase)
        name = self._place.classes[0]
        parts = {"stove": "knob", "knob": "knob"} if action.startswith("turn") else LIDS | {"microwave door": name}
        if name not in parts:
            raise ValueError(f"the {name} cannot be {'turned' if action.startswith('turn') else 'opened or closed'}")
        part = Reference((parts[name],))
        return Goal(action, part, part)

    def _putting(self, clause: list[_Word]) -> list[Goal]:
        """Its last relation leads to the place. "A on B and C on D" is two clauses."""
        phrases = _split_at_and(clause)
        if len(phrases) > 1 and all(any(word.part == "relation" for word in phrase) for phrase in phrases):
            return [goal for phrase in phrases for goal in self._putting(phrase)]
        relations = [index for index, word in enumerate(clause) if word.part == "relation"]
        if not relations:
            raise ValueError("it does not say where to put anything")
        relation = str(clause[relations[-1]].meaning)
        if relation in ("next to", "between"):
            raise ValueError(f"it cannot judge a goal of being {relation} things")
        self._subjects = self._read_subjects(clause[: relations[-1]])
        self._place = self._read_place(clause[relations[-1] + 1 :])
        action = relation if relation in DIRECTIONS else "put"
        return [Goal(action, subject, _part_of(self._place, relation)) for subject in self._subjects]

    def _read_subjects(self, words: list[_Word]) -> list[Reference]:
        if words == [("pronoun", "them")] and len(self._subjects) == 1 and self._place:
            subjects = [self._place]  # a stack goes where its foot does
        elif self._subjects and all(word.part == "pronoun" for word in words):
            subjects = self._subjects
        else:
            phrases = _split_at_and(words)
            if len(phrases) > 1:  # "both A and B" is one of each
                phrases[0] = [word for word in phrases[0] if word.meaning != "both"]
            subjects = [_reference(phrase) for phrase in phrases]
        for subject in subjects:
            if subject.classes[0] not in OBJECTS:
                raise ValueError(f"it cannot follow the {subject.classes[0]} as it is moved")
        return subjects

    def _read_place(self, words: list[_Word]) -> Reference:
        if self._place and all(word.part == "pronoun" for word in words):
            return self._place
        return _reference(words)


def _split_at_and(words: list[_Word]) -> list[list[_Word]]:
    phrases: list[list[_Word]] = [[]]
    for word in words:
        belongs_to_between = ("relation", "between") in phrases[-1] and word not in phrases[-1]
        if word.part == "and" and not belongs_to_between:
            phrases.append([])
        else:
            phrases[-1].append(word)
    return phrases


def _reference(words: list[_Word]) -> Reference:
    """Read one thing, with a side, or with a relation to others."""
    split = next((index for index, word in enumerate(words) if word.part == "relation"), len(words))
    things = [word.meaning for word in words[:split] if word.part == "thing"]
    if len(things) != 1:
        raise ValueError("it cannot tell what is meant" if things else "it does not know one of the things")
    side = next((str(word.meaning) for word in words[:split] if word.part == "side"), None)
    reference = Reference(tuple(things[0]), side)
    if split == len(words):
        return reference
    relation = str(words[split].meaning)
    anchors = tuple(_part_of(_reference(phrase), relation) for phrase in _split_at_and(words[split + 1 :]))
    return replace(reference, relation=relation, anchors=anchors)


def _part_of(place: Reference, relation: str) -> Reference:
    """Return the part of a piece of furniture that a relation leads to."""
    name = place.classes[0]
    if relation == "on top" and name.endswith(("drawer", "shelf")):
        return Reference(("cabinet",))
    if relation in ("on", "on top") and name == "microwave":
        return Reference(("microwave top",))
    if relation == "under":
        if name not in ("shelf", "cabinet"):
            raise ValueError(f"nothing goes under the {name}")
        return Reference(("bottom shelf",))
    if relation == "in" and name == "caddy":
        return Reference(_COMPARTMENTS)
    return place
