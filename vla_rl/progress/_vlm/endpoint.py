"""A VLM behind an OpenAI-compatible chat endpoint: concurrency, retries, and what each failure costs."""

import random
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any

from vla_rl._support.cancellation import POLL_SECONDS, await_results, check_cancelled
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.progress._vlm import cache, image_order
from vla_rl.progress._vlm.client import Client, user_message
from vla_rl.progress._vlm.queries import Answer, AnswerCallback, Query, shorten
from vla_rl.progress._vlm.replies import Cause, Failure

_FIRST_DELAY = 0.5
_MAX_DELAY = 8.0
_MAX_RETRY_AFTER = 120.0  # a server that asks for longer has a limit that waiting will not mend
_NEW_LIMIT_NAME = re.compile(r"use.{1,3}max_completion_tokens", re.IGNORECASE)
_FIXED_TEMPERATURE = re.compile(
    r"unsupported.{0,20}temperature|temperature.{0,40}(not support|deprecated|only)", re.IGNORECASE
)
_CANNOT_CONTINUE = re.compile("continue_final_message|add_generation_prompt")
_REMEDIES = {
    Cause.RATE_LIMIT: "Lower model.concurrency, or raise model.retries. Answers so far are kept.",
    Cause.SERVER: "See the server's log, and run again. Answers so far are kept.",
    Cause.CREDIT: "The account is out of credit. Add some, and run again. Answers so far are kept.",
    Cause.SETUP: "Check model.endpoint (it usually ends in /v1), model.vlm and what the server supports.",
}


class Endpoint:
    """A `Backend` with at most `concurrency` requests in flight, however many threads ask.

    A failure that concerns one request gives a rejected answer. One that would meet every request raises `UserError`.
    """

    def __init__(
        self, url: str, name: str, api_key_env: str | None, concurrency: int, timeout: float, retries: int
    ) -> None:
        self._client = Client(url, api_key_env, timeout)
        self._url = self._client.url
        self._name = name
        self.identity = [self._url, name]
        self._retries = retries
        self._slots = threading.Semaphore(concurrency)
        self._jitter = random.Random()  # its own, so that a seeded run's draws do not depend on the server
        # What the server has shown of itself so far.
        self._lock = threading.Lock()
        self._answers = 0
        self._gives_log_probs = False
        self._takes_temperature = True
        self._limit_name = "max_tokens"
        self._moves_images: bool | None = None  # not yet known

    def answer(self, queries: Sequence[Query], callbacks: Sequence[AnswerCallback]) -> list[Answer]:
        """Return an answer for each query. Each is also passed to its callback as soon as it is known."""
        stop = threading.Event()
        futures: list[Future[Answer]] = []
        try:
            for query, callback in zip(queries, callbacks, strict=True):
                if not self._take_slot(stop):
                    break  # a request has failed, and its error is raised below
                futures.append(Future())
                # A daemon, so that a request in flight cannot hold up the program's end.
                threading.Thread(target=self._work, args=(query, callback, futures[-1], stop), daemon=True).start()
            return await_results(futures)
        finally:
            stop.set()

    def _take_slot(self, stop: threading.Event) -> bool:
        check_cancelled()
        while not self._slots.acquire(timeout=POLL_SECONDS):
            check_cancelled()
            if stop.is_set():
                return False
        if stop.is_set():
            self._slots.release()
            return False
        return True

    def _work(self, query: Query, callback: AnswerCallback, future: Future[Answer], stop: threading.Event) -> None:
        try:
            answer = self._ask(query, stop)
            callback(answer)
            future.set_result(answer)
        except Exception as error:
            future.set_exception(error)
            stop.set()
        finally:
            self._slots.release()

    def _ask(self, query: Query, stop: threading.Event) -> Answer:
        answers_before = self._answers
        retries = 0
        while not stop.is_set():
            request = self._request(query)
            outcome = self._client.complete(request)
            if isinstance(outcome, Answer):
                return self._accept(query, outcome)
            if self._adapt(request, outcome):
                continue
            delay = self._delay(outcome, retries)
            if not outcome.is_transient or retries == self._retries or delay > _MAX_RETRY_AFTER:
                return self._give_up(outcome, others_were_answered=self._answers > answers_before)
            retries += 1
            stop.wait(delay)
        return Answer(rejected="it was given up")  # nobody waits for it

    def _request(self, query: Query) -> dict[str, Any]:
        decoding = query.decoding
        messages = [user_message(query.prompt)]
        if decoding.system:
            messages.insert(0, {"role": "system", "content": decoding.system})
        request: dict[str, Any] = {"model": self._name, "messages": messages}
        if self._takes_temperature:
            request["temperature"] = decoding.temperature
        if decoding.max_tokens:
            request[self._limit_name] = decoding.max_tokens
        if decoding.alternatives:
            request["logprobs"] = True
            request["top_logprobs"] = decoding.alternatives
        if decoding.open_ended:
            request["extra_body"] = {"continue_final_message": True, "add_generation_prompt": False}
        return request

    def _accept(self, query: Query, answer: Answer) -> Answer:
        with self._lock:
            self._answers += 1
        if image_order.needs_order(query.prompt):
            self._check_image_order()
        if any(answer.alternatives):
            self._gives_log_probs = True
        elif query.decoding.alternatives and answer.text:
            if not self._gives_log_probs:
                raise UserError(
                    f"{self._url} gives no log-probabilities, which this model needs. "
                    "Use a server that does, such as vLLM, or leave out model.endpoint to run in process."
                )
            return replace(answer, rejected="the answer came without log-probabilities")
        return answer

    def _check_image_order(self) -> None:
        """Once the server has answered, and so is known to be up, but before any such answer is used."""
        with self._lock:
            if self._moves_images is None:
                self._moves_images = image_order.moves_images(self._client, self._name)
        if self._moves_images:
            raise UserError(
                f"{self._url} moves a prompt's images before its text, so the VLM cannot tell which is which. "
                f"{image_order.REMEDY}, or serve a VLM whose chat template keeps their order. "
                f"If earlier runs used this server, delete {cache.folder()} too."
            )

    def _adapt(self, request: dict[str, Any], failure: Failure) -> bool:
        """Reasoning models refuse two usual parameters. Return whether requests now do without the refused one."""
        if failure.status not in (400, 422):
            return False
        if "max_tokens" in request and _NEW_LIMIT_NAME.search(failure.body):
            self._limit_name = "max_completion_tokens"
            return True
        if "temperature" in request and _FIXED_TEMPERATURE.search(failure.body):
            with self._lock:
                if self._takes_temperature:
                    say(f"Warning: {self._name} refuses a temperature, so it samples at its own. Answers may vary.")
                self._takes_temperature = False
            return True
        return False

    def _delay(self, failure: Failure, retries: int) -> float:
        """Seconds until the next try: as many as the server asks for, or else twice as many each time."""
        asked = _retry_after(failure.retry_after)
        if asked > 0:
            return asked
        doubled = _FIRST_DELAY * 2 ** min(retries, 10)
        return min(doubled, _MAX_DELAY) * self._jitter.uniform(0.75, 1)

    def _give_up(self, failure: Failure, others_were_answered: bool) -> Answer:
        """Return a rejected answer if the failure concerns only this request, and otherwise stop the run."""
        cause = failure.cause
        said = f"status {failure.status}: {shorten(failure.body, 240)}"
        if failure.status in (400, 422) and _CANNOT_CONTINUE.search(failure.body):
            raise UserError(f"{self._url} cannot continue the user's text, as vLLM can. Set model.new_turn=true.")
        if cause is Cause.REQUEST:
            return Answer(rejected=f"the server rejected the request ({said})")
        if cause is Cause.GENERATION or (cause is Cause.SERVER and others_were_answered):
            return Answer(rejected=f"the server failed on the request ({said})")
        if cause is Cause.TIMEOUT and others_were_answered:
            return Answer(rejected="the request timed out on every try")
        if cause is Cause.NOT_CHAT and self._answers:
            return Answer(rejected=f"the reply was garbled ({shorten(failure.body)!r})")

        if cause is Cause.TIMEOUT:
            raise UserError(f"{self._url} timed out on every try. Raise model.timeout, or lower model.concurrency.")
        if cause is Cause.UNREACHABLE:
            raise UserError(f"{self._url} cannot be reached. Start the server, or check model.endpoint.")
        if cause is Cause.KEY:  # the reply is not quoted, since servers echo part of the key
            sent = "the key" if self._client.has_key else "a request without a key"
            raise UserError(
                f"{self._url} refused {sent} (status {failure.status}). Check model.api_key_env and its variable."
            )
        if cause is Cause.NOT_CHAT:
            raise UserError(
                f"{self._url} did not answer as a chat endpoint does ({shorten(failure.body)!r}). "
                "Check model.endpoint; it usually ends in /v1."
            )
        raise UserError(f"{self._url} failed ({said}). {_REMEDIES[cause]}")


def _retry_after(header: str | None) -> float:
    """The header gives seconds or a date. 0 if it is absent or unreadable."""
    if header is None:
        return 0
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0
