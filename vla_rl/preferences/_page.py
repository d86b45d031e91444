"""The local page on which a person compares clips.

Its address holds a secret, and it answers only requests that name it as their host and origin. So neither another
site in the same browser nor another user of the machine can read clips or give labels.
"""

import json
import re
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

from vla_rl._output.media import encode_clip
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.preferences._store import Label, Store

_PREFERENCES = {"left": 1.0, "right": 0.0, "same": 0.5, "skip": None}
_MAX_BODY = 4096
_FPS = 5
_POLICY = (
    "default-src 'none'; script-src 'nonce-{secret}'; style-src 'nonce-{secret}'; media-src 'self'; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def ask_a_person(store: Store, port: int) -> None:
    """Serve the page until every pair has been answered."""
    with Page(store, port) as page:
        say(f"Open {page.address} to compare the clips. Each answer is saved; after Ctrl-C, resume=true goes on.")
        page.serve_until_done()


class Page(ThreadingHTTPServer):
    """Shows a store's next pair, and takes the answer."""

    timeout = 0.1

    def __init__(self, store: Store, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UserError(f"Port {port} cannot be used ({error.strerror}). Give another, or port=0.") from None
        self.store = store
        self.secret = secrets.token_urlsafe(16)
        self.host = f"127.0.0.1:{self.server_port}"
        self.address = f"http://{self.host}/{self.secret}/"
        self.lock = threading.Lock()

    def serve_until_done(self) -> None:
        """Answer requests until no pair is left."""
        while True:
            with self.lock:
                if self.question()["clips"] is None:
                    return
            self.handle_request()

    def question(self) -> dict:
        """Return the next pair, as the page takes it."""
        clips = self.store.clips
        number = len(self.store.labels)
        pair = clips.pairs[number].tolist() if number < len(clips.pairs) else None
        task = str(clips.instructions[pair[0]]) if pair else ""
        return {"number": number, "of": len(clips.pairs), "clips": pair, "instruction": task}


class _Handler(BaseHTTPRequestHandler):
    server: Page
    timeout = 30

    def do_GET(self) -> None:
        page = self.server
        route = self._route()
        clip = re.fullmatch(r"clips/(\d{1,6})\.mp4", route or "")
        if route == "":
            text = (files("vla_rl.assets") / "labelling.html").read_text(encoding="utf-8")
            self._reply("text/html; charset=utf-8", text.replace("{secret}", page.secret).encode())
        elif route == "question":
            self._reply("application/json", json.dumps(page.question()).encode())
        elif clip and int(clip[1]) < len(page.store.clips.frames):
            self._reply("video/mp4", encode_clip(page.store.clips.frames[int(clip[1])], _FPS))
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        page = self.server
        if self._route() != "answer" or self.headers["Origin"] != f"http://{page.host}":
            return self.send_error(HTTPStatus.FORBIDDEN)
        try:
            answer = json.loads(self.rfile.read(min(abs(int(self.headers["Content-Length"])), _MAX_BODY)))
            preference = _PREFERENCES[answer["choice"]]
            number = answer["number"]
            comment = " ".join(answer["comment"].split())
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return self.send_error(HTTPStatus.BAD_REQUEST)
        with page.lock:
            asked = page.question()
            if asked["clips"] and number == asked["number"]:  # a second tab, or a key held down, may be behind
                first, second = asked["clips"]
                page.store.add(Label(first, second, preference, "person", comment=comment))
            return self._reply("application/json", json.dumps(page.question()).encode())

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not logged: their paths hold the secret."""

    def _route(self) -> str | None:
        secret, _, route = self.path.removeprefix("/").partition("/")
        is_ours = secrets.compare_digest(secret.encode(), self.server.secret.encode())
        return route if is_ours and self.headers["Host"] == self.server.host else None

    def _reply(self, kind: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", _POLICY.format(secret=self.server.secret))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)
