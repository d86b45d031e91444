"""What is asked of a VLM, and what comes back. The fields' names are part of the cache's format."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from vla_rl._nn.vlms import Prompt

# A chat template may open the block itself, and an answer that was cut off never closes it.
_REASONING = re.compile(r"\A.*</(?:think|thought)>|<(?:think|thought)>.*\Z", re.DOTALL)


@dataclass(frozen=True)
class Decoding:
    """How the VLM is to answer. Only prompts with equal decoding share a batch."""

    max_tokens: int | None = 1  # None leaves the limit to the server
    temperature: float = 0.0
    system: str | None = None
    open_ended: bool = False  # the answer continues the user's own text, instead of opening a new turn
    alternatives: int = 0  # how many of the likeliest tokens to report at each position
    word: str | None = None  # in process, report this token too, however unlikely it is


@dataclass(frozen=True)
class Query:
    """One question to a VLM."""

    prompt: Prompt
    decoding: Decoding
    seed: int = 0  # for sampling


@dataclass(frozen=True)
class Answer:
    """A VLM's reply to one query, or the reason why there is none."""

    text: str = ""
    truncated: bool = False  # it stopped at the token limit
    tokens: list[str] = field(default_factory=list)  # if alternatives were asked for
    alternatives: list[list[tuple[str, float]]] = field(default_factory=list)  # (token, log-probability), by position
    prompt_tokens: int = 0
    completion_tokens: int = 0
    rejected: str | None = None  # why this one request got no answer
    reasoned: bool = False  # the VLM spent tokens on reasoning before it answered

    def without_reasoning(self) -> "Answer":
        """Return the answer with only the text and tokens that follow its <think> block, if it has one."""
        text = strip_reasoning(self.text)
        ends = [position for position, token in enumerate(self.tokens) if "</think>" in token]
        first = ends[-1] + 1 if ends else 0
        reasoned = self.reasoned or text != self.text
        return replace(
            self, text=text, tokens=self.tokens[first:], alternatives=self.alternatives[first:], reasoned=reasoned
        )

    def describe(self) -> str:
        """Return what went wrong or was said, for the end of an error message."""
        if self.rejected:
            return self.rejected
        ending = ", and ran out of tokens" if self.truncated else ""
        return f"it answered {shorten(self.text)!r}{ending}"


AnswerCallback = Callable[[Answer], None]


class Backend(Protocol):
    """A way to reach a VLM: in this process, or on an endpoint."""

    identity: list[Any]
    """Tells this VLM from others in the cache."""

    def answer(self, queries: Sequence[Query], callbacks: Sequence[AnswerCallback]) -> list[Answer]:
        """Return an answer for each query. Each is also passed to its callback as soon as it is known."""


def strip_reasoning(text: str) -> str:
    """Return the text without a reasoning model's <think> block."""
    return _REASONING.sub("", text)


def shorten(text: str, limit: int = 120) -> str:
    """Return the text on one line, cut after `limit` characters."""
    text = " ".join(text.split())
    return text if len(text) <= limit else text[:limit] + "..."
