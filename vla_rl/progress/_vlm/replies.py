"""Read what an OpenAI-compatible server sends back: an answer, or a failure and its cause."""

import json
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from vla_rl.progress._vlm.queries import Answer, shorten

# Servers give status 400 both for one bad request and for a set-up under which every request fails.
_BAD_SETUP = re.compile(
    r"log.?prob|api.?key|unsupported (parameter|value)|unexpected field|unrecognized|unknown (name|parameter)"
    r"|pinned|model.{0,80}(not found|not exist)|(invalid|unknown) model|at most \d+ image",
    re.IGNORECASE,
)
# OpenRouter gives status 403 both for a key that lacks a right and for one input that was flagged.
_FLAGGED = re.compile(r"moderation|flagged|guardrail", re.IGNORECASE)
_BAD_GATEWAY = 502


class Cause(Enum):
    """Why a request got no answer."""

    TIMEOUT = auto()
    UNREACHABLE = auto()
    RATE_LIMIT = auto()
    SERVER = auto()  # an HTTP status of 5xx
    GENERATION = auto()  # the server took the request, and then failed on it
    REQUEST = auto()  # something in this one request, such as its length or an image
    KEY = auto()
    CREDIT = auto()
    SETUP = auto()  # the address, the model or a parameter
    NOT_CHAT = auto()  # the reply has no known form


_TRANSIENT = (Cause.TIMEOUT, Cause.UNREACHABLE, Cause.RATE_LIMIT, Cause.SERVER, Cause.GENERATION)


@dataclass(frozen=True)
class Failure:
    """A try that gave no answer."""

    cause: Cause
    status: int | None = None
    body: str = ""
    retry_after: str | None = None  # the header

    @property
    def is_transient(self) -> bool:
        """Return whether the same request may work later."""
        return self.cause in _TRANSIENT


def read_error(status: int, body: str, retry_after: str | None = None) -> Failure:
    """Return the failure that a reply with an error status stands for."""
    if status == 402 or "insufficient_quota" in body:  # OpenAI says the latter with status 429
        cause = Cause.CREDIT
    elif status == 403 and _FLAGGED.search(body):
        cause = Cause.REQUEST
    elif status in (401, 403):
        cause = Cause.KEY
    elif status == 429:
        cause = Cause.RATE_LIMIT
    elif status in (408, 409) or status >= 500:
        cause = Cause.SERVER
    elif status in (400, 413, 422) and not _BAD_SETUP.search(body):
        cause = Cause.REQUEST
    else:
        cause = Cause.SETUP
    return Failure(cause, status, body, retry_after)


def read_reply(body: str) -> Answer | Failure:
    """Return what a reply with status 200 holds. That may be an error too."""
    if not body.strip():  # a gateway sent its headers early, and then lost the model
        return Failure(Cause.GENERATION, 200, "an empty reply")
    try:
        return _read_completion(json.loads(body))
    except (ValueError, LookupError, TypeError, AttributeError):
        return Failure(Cause.NOT_CHAT, 200, body)


def _read_completion(reply: dict[str, Any]) -> Answer | Failure:
    choice = (reply.get("choices") or [{}])[0]
    error = reply.get("error") or choice.get("error")
    if error or choice.get("finish_reason") == "error":
        return _read_error_in_reply(error or "the generation failed")
    if "choices" not in reply and reply.get("object") != "chat.completion":
        raise ValueError("not a chat completion")

    usage = reply.get("usage") or {}
    prompt_tokens = int(usage.get("prompt_tokens") or 0)
    completion_tokens = int(usage.get("completion_tokens") or 0)
    withheld = _why_withheld(choice)
    if withheld:
        rejected = f"the server withheld its answer ({shorten(withheld)})"
        return Answer(rejected=rejected, prompt_tokens=prompt_tokens, completion_tokens=completion_tokens)

    message = choice.get("message") or {}  # Gemini leaves it out when it has no text
    text = _text(message.get("content"))
    truncated = choice.get("finish_reason") == "length"
    reasoning_tokens = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    reports_reasoning = reasoning_tokens or message.get("reasoning") or message.get("reasoning_content")
    spent_unseen = truncated and not text
    positions = (choice.get("logprobs") or {}).get("content") or []
    answer = Answer(
        text=text,
        truncated=truncated,
        tokens=[str(position["token"]) for position in positions],
        alternatives=[_alternatives(position) for position in positions],
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        reasoned=bool(reports_reasoning or spent_unseen),
    )
    return answer.without_reasoning()


def _read_error_in_reply(error: object) -> Failure:
    """A gateway that has already sent status 200 reports the real one as the error's `code`."""
    code = error.get("code") if isinstance(error, dict) else None
    status = int(str(code)) if str(code).isdecimal() else _BAD_GATEWAY
    failure = read_error(status, json.dumps(error))
    if failure.cause is Cause.SERVER or not 400 <= status < 600:
        return Failure(Cause.GENERATION, status, failure.body)
    return failure


def _why_withheld(choice: dict[str, Any]) -> str | None:
    if not choice:
        return "no choices"
    reason = str(choice.get("finish_reason"))
    if reason.startswith("content_filter"):  # Gemini adds its own reason after a colon
        return reason
    refusal = (choice.get("message") or {}).get("refusal")
    return str(refusal) if refusal else None


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content or [])


def _alternatives(position: dict[str, Any]) -> list[tuple[str, float]]:
    return [(str(entry["token"]), float(entry["logprob"])) for entry in position.get("top_logprobs") or []]
