"""GVL (arXiv 2411.04549): a frozen VLM gives a percentage to each of an episode's frames, shown shuffled."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl._support.errors import Unusable, check_count, check_number
from vla_rl.progress._prompts import Prompt, Query, Settings, as_text, builtin, fill, read_template
from vla_rl.progress._vlm import VLMModel, confidence
from vla_rl.types import Clip

_PERCENT = r"([-+]?(?:\d{1,9}(?:\.\d+)?|\.\d+)) ?%"
_ABOUT = r"(?:~ ?|about |around |approximately |roughly )?"
_LABEL = r"(?:task )?(?:completion|progress)(?: percentages?)? ?[:=] ?"
# "Frame 7", "3. Frame: 7", "7:" or "| 7 |" begins an entry. "Frame 7-9" names no single frame.
_HEAD = re.compile(
    r"[-+>|{ ]*(?:(?:\d+[.)] )?frame ?:? ?(\d{1,9})(?![\d%]|\.\d|-\d+(?![\d.]* ?%)| (?:to|and|&) (?:frame )?\d)"
    r"|(\d{1,9}) ?(?=:|\|))"
)
_NEXT_IN_LINE = re.compile(r"(?<=[%,;.]) ?(?=frame \d+ ?:)")
# A value stands after a label, or first in its entry, or as a field of its own. "Moved 5% closer" is prose.
_VALUE = re.compile(
    rf"(?:{_LABEL}|^ ?(?:[:=(,|]|- |->)? ?){_ABOUT}{_PERCENT}"
    rf"|(?:[,:;.] |\| ?| - ){_ABOUT}{_PERCENT}(?=\.? ?(?:$|[|(,;]|- ))"
)
_OR_ANOTHER = re.compile(rf" ?(?:-|to|or|/) ?{_PERCENT}")
_OWN_LINE = re.compile(rf"[-+ ]*{_LABEL}|{_PERCENT}$")
_PLAIN = str.maketrans("\u2212\u2013\u2014\u2022", "----", "*`#\"'")


@dataclass(frozen=True)
class Reading:
    values: np.ndarray  # percentages, in the order asked; NaN for each failure
    failures: dict[int, str]  # by frame number: missing, truncated, conflicting or out_of_range


def parse(text: str, numbers: Sequence[int], truncated: bool = False) -> Reading:
    """The percentage that `text` gives to each of these frame numbers. Other frames, such as examples, are ignored."""
    text = re.sub(r"(?s)<think>.*?(?:</think>|\Z)", "", text).rpartition("</think>")[2]
    if truncated:
        text = text.rpartition("\n")[0]  # the unfinished line may lack its real value
    stated: dict[int, set[float]] = defaultdict(set)
    frame = None  # the entry that still waits for its value
    for raw in text.lower().translate(_PLAIN).replace("_", " ").splitlines():
        for line in _NEXT_IN_LINE.split(" ".join(raw.split())):
            if head := _HEAD.match(line):
                frame, line = int(head[1] or head[2]), line[head.end() :]
            elif not _OWN_LINE.match(line):
                if line and not re.match(r"[-+ ]*(?!frames?\b)[a-z]+ ?: ?\S", line):  # more than "Description: ..."
                    frame = None
                continue
            if frame is not None and (values := _values(line)):
                stated[frame] |= values
                frame = None
    failures = {}
    for number in numbers:
        if not stated[number]:
            failures[number] = "truncated" if truncated else "missing"
        elif len(stated[number]) > 1:
            failures[number] = "conflicting"
        elif not 0 <= min(stated[number]) <= 100:
            failures[number] = "out_of_range"
    return Reading(np.array([math.nan if n in failures else min(stated[n]) for n in numbers]), failures)


def _values(entry: str) -> set[float]:
    values = set()
    for match in _VALUE.finditer(entry):
        values.add(float(match[1] or match[2]))
        if other := _OR_ANOTHER.match(entry, match.end()):
            values.add(float(other[1]))
    return values


@dataclass(kw_only=True, eq=False)
class GVL(VLMModel):
    """One query for each clip. Its first frame is shown as the anchor, at 0, and the others in a seeded order."""

    vlm: str = "Qwen/Qwen3-VL-8B-Instruct"
    max_frames: int = 16
    image_size: int | None = 244
    shots: int = 0
    examples_of_any_task = True
    example_frames: int = 15
    temperature: float = 0.0
    max_tokens: int | None = None
    template: str | None = None

    examples_of_any_task = True  # each is shown with its own instruction

    def __post_init__(self) -> None:
        check_count("max_frames", self.max_frames, low=2)
        check_count("shots", self.shots, low=0)
        check_count("example_frames", self.example_frames, low=2)
        check_number("temperature", self.temperature)
        for name in ("image_size", "max_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        slots = ["task", "frames", *["examples"] * bool(self.shots)]
        self._template = read_template(self.template, "gvl", images=1, slots=slots)
        super().__post_init__()
        if self.endpoint is None:
            self.concurrency = self.batch_size  # only several clips can fill a batch

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        rng = np.random.default_rng(clip.seed)
        order = 1 + rng.permutation(len(clip) - 1)
        examples, first = self._show_examples(clip, rng)
        numbers = range(first, first + len(order))
        frames = [part for n, t in zip(numbers, order, strict=True) for part in (f"Frame {n}: ", clip.frames[t], "\n")]
        prompt = fill(
            self._template,
            [clip.frames[0]],
            task=as_text(instruction),
            examples=examples,
            frames=frames,
            first=str(first),
            last=str(numbers.stop - 1),
        )
        # In process nothing else would stop a model that repeats itself. 48 tokens hold a sentence.
        limit = self.max_tokens or (None if self.endpoint else 128 + 48 * len(order))
        (answer,) = self._ask([Query(prompt, Settings(limit, self.temperature), clip.seed)])
        reading = parse(answer.text, numbers, answer.truncated)
        causes = Counter(f"frames_{cause}" for cause in reading.failures.values())
        self._count(unparsed=int(bool(causes)), **causes)
        if np.isnan(reading.values).all():
            raise Unusable(
                f"The VLM gave no usable percentage for frames {first} to {numbers.stop - 1}: {answer.describe()}"
            )
        values = np.zeros(len(clip))
        values[order] = reading.values / 100
        return values

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Yes for a VOC of 0.5 or more. The anchor is left out, since the model was told its value."""
        from scipy.stats import spearmanr

        times = 1 + np.flatnonzero(np.isfinite(progress[1:]))
        if len(np.unique(progress[times])) < 2:
            return math.nan
        return confidence(spearmanr(times, progress[times]).statistic, low=-1, threshold=0.5)

    def _show_examples(self, clip: Clip, rng: np.random.Generator) -> tuple[Prompt, int]:
        """The examples' labelled frames, and the number that follows their last."""
        parts: list[str | np.ndarray] = []
        number = 1
        for example in self._examples(clip):
            frames: list[str | np.ndarray] = []
            for t in rng.permutation(len(example.clip)):
                frames += [f"Frame {number}: ", example.clip.frames[t], f" {round(100 * example.progress[t])}%\n"]
                number += 1
            parts += fill(builtin("gvl_example"), task=as_text(example.instruction), frames=frames)
        return parts, number
