"""A VLM behind an OpenAI-compatible chat endpoint."""

import base64
import io
import json
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from vla_rl._support.errors import UserError, read_key, require
from vla_rl.progress._vlm.queries import Answer, Query, shorten

# Servers give status 400 both for one bad request and for a set-up under which every request fails.
BAD_SETUP = re.compile(
    r"log.?prob|api.?key|unsupported (parameter|value)|unexpected field|unrecognized|unknown (name|parameter)"
    r"|pinned|model.{0,80}(not found|not exist)|(invalid|unknown) model",
    re.IGNORECASE,
)


class Endpoint:
    """At most `concurrency` requests are in flight, however many threads ask."""

    def __init__(
        self, url: str, name: str, api_key_env: str | None, concurrency: int, timeout: float, retries: int
    ) -> None:
        self._url, self._name, self._key = _checked(url), name, read_key(api_key_env, "model.api_key_env")
        self.identity = [self._url, name]
        require("openai", "vlm")
        import openai

        # Left alone, the library sends any host the key, organisation and headers of the OPENAI_* variables.
        lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
        ambient = ["OpenAI-Organization", "OpenAI-Project", *(line.partition(":")[0].strip() for line in lines)]
        self._headers: dict[str, Any] = dict.fromkeys(ambient, openai.Omit())
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.Omit()
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "unused",
            timeout=timeout,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),  # frames go only where the user said
        )
        self._pool = ThreadPoolExecutor(concurrency, thread_name_prefix="endpoint")
        self._limit_field = "max_tokens"

    def answer(self, queries: Sequence[Query], keep: Sequence[Callable[[Answer], None]]) -> list[Answer]:
        """Each answer is passed to its `keep` as soon as it is known."""
        stopped = threading.Event()

        def work(query: Query, store: Callable[[Answer], None]) -> Answer:
            if stopped.is_set():
                return Answer(rejected="not sent")  # never seen: the failure that stopped it is raised instead
            try:
                answer = self._request(query)
                store(answer)
            except BaseException:
                stopped.set()
                raise
            return answer

        try:
            return list(self._pool.map(work, queries, keep))
        finally:
            stopped.set()

    def _request(self, query: Query) -> Answer:
        import openai

        settings, limit_field = query.decoding, self._limit_field
        messages: list[Any] = [{"role": "system", "content": settings.system}] if settings.system else []
        messages.append({"role": "user", "content": [_content(part) for part in query.prompt]})
        options: dict[str, Any] = {"temperature": settings.temperature}
        if settings.max_tokens:
            options[limit_field] = settings.max_tokens
        if settings.alternatives:
            options |= {"logprobs": True, "top_logprobs": settings.alternatives}
        if settings.open_ended:
            options["extra_body"] = {"continue_final_message": True, "add_generation_prompt": False}
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._name, messages=messages, extra_headers=self._headers, **options
            )
        except openai.APITimeoutError:
            raise UserError(
                f"{self._url} timed out on every try. Raise model.timeout, or lower model.concurrency."
            ) from None
        except openai.APIConnectionError:
            raise UserError(f"{self._url} cannot be reached. Start the server, or check model.endpoint.") from None
        except openai.APIStatusError as error:
            status, body = error.status_code, error.response.text
        else:
            return self._read(response.text, bool(settings.alternatives))
        if status == 400 and limit_field == "max_tokens" and re.search("use.{1,3}max_completion_tokens", body, re.I):
            self._limit_field = "max_completion_tokens"  # some of OpenAI's models know only this name
            return self._request(query)
        if status in (400, 422) and re.search("continue_final_message|add_generation_prompt", body):
            raise UserError(f"{self._url} cannot continue the user's text, as vLLM can. Set model.new_turn=true.")
        return self._refusal(status, body)

    def _refusal(self, status: int, body: str) -> Answer:
        if status in (401, 403):  # not quoted, since servers echo part of the key
            sent = "the key" if self._key else "a request without a key"
            raise UserError(f"{self._url} refused {sent} (status {status}). Check model.api_key_env and its variable.")
        said = f"status {status}: {shorten(self._hide(body), 240)}"
        if status in (400, 413, 422) and not BAD_SETUP.search(body):
            return Answer(rejected=f"the server rejected the request ({said})")
        if status == 429:
            remedy = "Lower model.concurrency, or raise model.retries. Answers so far are kept."
        elif status >= 500:
            remedy = "See the server's log, and run again. Answers so far are kept."
        else:
            remedy = "Check model.endpoint (it usually ends in /v1), model.vlm and what the server supports."
        raise UserError(f"{self._url} failed ({said}). {remedy}")

    def _read(self, body: str, logprobs: bool) -> Answer:
        try:
            reply = json.loads(body)
            usage = reply.get("usage") or {}
            counts: dict[str, Any] = {key: int(usage.get(key) or 0) for key in ("prompt_tokens", "completion_tokens")}
            if not reply["choices"] or reply["choices"][0].get("finish_reason") == "content_filter":
                return Answer(rejected="the server withheld its answer", **counts)
            choice = reply["choices"][0]
            text = choice["message"].get("content") or ""
            if isinstance(text, list):
                text = "".join(part.get("text", "") for part in text)
            text = self._hide(text)
            steps = (choice.get("logprobs") or {}).get("content") or []
            tokens = [str(step["token"]) for step in steps]
            tops = [[(str(x["token"]), float(x["logprob"])) for x in step.get("top_logprobs") or []] for step in steps]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"{self._url} did not answer as a chat endpoint does ({shorten(self._hide(body))!r}). "
                "Check model.endpoint; it usually ends in /v1."
            ) from None
        if logprobs and not any(tops) and (text or not choice.get("logprobs")):
            raise UserError(
                f"{self._url} gives no log-probabilities, which this model needs. "
                "Use a server that does, such as vLLM, or leave out model.endpoint to run in process."
            )
        return Answer(text, choice.get("finish_reason") == "length", tokens, tops, **counts)

    def _hide(self, text: str) -> str:
        # A stand-in key such as "0" is no secret, and hiding it would spoil the answers.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _content(part: str | np.ndarray) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    file = io.BytesIO()
    Image.fromarray(part).save(file, "PNG", compress_level=1)  # lossless: the server sees what a local VLM would
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
    }


def _checked(url: object) -> str:
    """A refused URL is not quoted, since it may hold a secret."""
    try:
        parts = urlsplit(str(url))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", str(url)):
        raise UserError("model.endpoint must be a base URL, such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(
            "model.endpoint must hold no credentials or query, since results record it. "
            "Put the key in an environment variable, and name that in model.api_key_env."
        )
    return str(url).rstrip("/").removesuffix("/chat/completions")
