"""Single HTTP requests to an OpenAI-compatible server. They go only where the user said, with only the user's key."""

import base64
import io
import os
import re
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from vla_rl._nn.vlms import Prompt
from vla_rl._support.errors import UserError, read_key, require
from vla_rl.progress._vlm.queries import Answer
from vla_rl.progress._vlm.replies import Cause, Failure, read_error, read_reply

_MAX_INQUIRY_SECONDS = 30.0
_MIN_SECRET_LENGTH = 8  # a stand-in key such as "0" is no secret, and hiding it would spoil the answers


class Client:
    """Sends each request once. It may be used from several threads."""

    def __init__(self, url: str, api_key_env: str | None, timeout: float) -> None:
        self.url = _base_url(url)
        self._key = read_key(api_key_env, "model.api_key_env")
        self.has_key = bool(self._key)
        self._inquiry_timeout = min(timeout, _MAX_INQUIRY_SECONDS)
        require("openai", "vlm")
        import openai

        # Left alone, the library sends any host the key, organisation and headers of the OPENAI_* variables.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        self._headers: dict[str, Any] = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom], openai.Omit())
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.Omit()
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "unused",
            timeout=timeout,
            max_retries=0,  # the library's own retries cannot be interrupted, and miss errors in a reply's body
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def complete(self, request: dict[str, Any]) -> Answer | Failure:
        """Return the outcome of one chat completion. `request` holds the arguments of the library's `create`."""
        import openai

        try:
            response = self._client.chat.completions.with_raw_response.create(**request, extra_headers=self._headers)
        except openai.APITimeoutError:
            return Failure(Cause.TIMEOUT)
        except openai.APIConnectionError:
            return Failure(Cause.UNREACHABLE)
        except openai.APIStatusError as error:
            retry_after = error.response.headers.get("Retry-After")
            return read_error(error.status_code, self._hide_key(error.response.text), retry_after)
        return read_reply(self._hide_key(response.text))

    def inquire(self, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the JSON object from a route that the server need not have, or an empty one. A `body` is posted."""
        import openai

        options: Any = {"headers": self._headers, "timeout": self._inquiry_timeout}
        try:
            if body is None:
                reply = self._client.get(url, cast_to=object, options=options)
            else:
                reply = self._client.post(url, cast_to=object, body=body, options=options)
        except (openai.APIError, ValueError):
            return {}
        return reply if isinstance(reply, dict) else {}

    def _hide_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= _MIN_SECRET_LENGTH else text


def user_message(prompt: Prompt) -> dict[str, Any]:
    """Return a prompt as a user's turn."""
    return {"role": "user", "content": [_content(part) for part in prompt]}


def _content(part: str | np.ndarray) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    file = io.BytesIO()
    Image.fromarray(part).save(file, "PNG", compress_level=1)  # lossless: the server sees what a local VLM would
    encoded = base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}


def _base_url(url: str) -> str:
    """A refused URL is not quoted, since it may hold a secret."""
    url = str(url)
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url):
        raise UserError("model.endpoint must be a base URL, such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(
            "model.endpoint must hold no credentials or query, since results record it. "
            "Put the key in an environment variable, and name that in model.api_key_env."
        )
    return url.rstrip("/").removesuffix("/chat/completions")
