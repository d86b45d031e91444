"""Connections to a policy server, and what to tell the user when they fail."""

import asyncio
import os
import re
from collections import deque
from http import HTTPStatus
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from vla_rl._support.errors import UserError
from vla_rl._wire import openpi
from vla_rl._wire.packing import unpack

_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def check_url(url: object) -> str:
    """Return a server's URL as text. One that is refused is not quoted, since it may hold a secret."""
    if re.search(r"[@?#]", str(url)):
        raise UserError(
            "A policy's URL must hold no credentials or query, since results record it. "
            "Put the key in an environment variable, and name that in policy.api_key_env."
        )
    try:
        parts = urlsplit(str(url))
        valid = parts.scheme in ("ws", "wss") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", str(url)):
        raise UserError("A policy's URL has the form ws://HOST:PORT or wss://HOST:PORT, as in ws://127.0.0.1:8000.")
    return str(url)


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Refuse the redirect: the key and the frames go only to the address that the user gave."""
        return exc


class Client:
    """The connections to one server. Its coroutines run in the network's thread, and fail with a UserError."""

    def __init__(self, url: str, key: str, timeout: float, connections: int) -> None:
        self._url = url
        self._key = key
        self._timeout = timeout
        self._max_connections = connections
        self._open: list[ClientConnection] = []
        self._metadata: dict | None = None

    def fault(self, what: str) -> UserError:
        """Return the error that says `what` the server did."""
        return UserError(f"The policy server at {self._url} {what}")

    async def metadata(self) -> dict:
        """Connect, and return what the server says of itself."""
        await self.ask([])
        assert self._metadata is not None
        return self._metadata

    async def ask(self, requests: list[bytes]) -> list[dict]:
        """Send the requests, each over whichever connection is free, and return the replies in their order."""
        waiting = deque(enumerate(requests))
        replies = {}

        async def work_off(connection: ClientConnection) -> None:
            while waiting:
                index, request = waiting.popleft()
                async with asyncio.timeout(self._timeout):
                    await connection.send(request)
                    replies[index] = self._read(await connection.recv())

        try:
            try:
                # All are opened first, since openpi's server shakes no hands while its policy runs.
                while len(self._open) < min(len(requests) or 1, self._max_connections):
                    await self._connect()
                async with asyncio.TaskGroup() as group:
                    for connection in self._open:
                        group.create_task(work_off(connection))
            except BaseException:
                self._abort()  # a late answer would be taken for the next request's
                raise
        except* (ValueError, OSError, WebSocketException) as errors:
            failure = self._explain(errors.exceptions[0])
        else:
            return [replies[index] for index in range(len(requests))]
        raise failure

    async def close(self) -> None:
        """Close the connections, politely if that takes under a second."""
        if self._open:
            await asyncio.wait([asyncio.create_task(connection.close()) for connection in self._open], timeout=1)
        self._abort()

    def _abort(self) -> None:
        while self._open:
            self._open.pop().transport.abort()

    async def _connect(self) -> None:
        is_local = urlsplit(self._url).hostname in _LOCAL_HOSTS
        async with asyncio.timeout(self._timeout):
            connection = await _ConnectWithoutRedirects(
                self._url,
                additional_headers={"Authorization": f"Api-Key {self._key}"} if self._key else None,
                proxy=None if is_local else True,  # True: the one that the environment names, if any
                compression=None,
                open_timeout=None,
                ping_interval=None,  # openpi's server answers none while it compiles its policy
                max_size=openpi.MAX_MESSAGE_BYTES,
                logger=openpi.SILENT,
            )
            self._open.append(connection)
            metadata = self._read(await connection.recv())
        if self._metadata is not None and repr(metadata.get(openpi.OURS)) != repr(self._metadata.get(openpi.OURS)):
            raise self.fault("now has other conventions than at first. Run the command again.")
        self._metadata = metadata

    def _read(self, message: str | bytes) -> dict:
        if isinstance(message, str):  # openpi sends a traceback, which ends with the cause
            cause = message.strip().rpartition("\n")[2]
            raise self.fault(f"answered with an error: {self._quote(cause)}")
        try:
            value = unpack(message, openpi.MAX_ITEMS)
        except ValueError:
            value = None
        if not isinstance(value, dict):
            raise self.fault("does not speak openpi's protocol. Check the address and the port.")
        return value

    def _explain(self, error: BaseException) -> UserError:
        if isinstance(error, UserError):
            return error
        if isinstance(error, TimeoutError):
            return self.fault(f"gave no answer in {self._timeout:g} s. Check it, or raise policy.timeout.")
        if isinstance(error, ConnectionClosed):
            return self.fault(f"broke off ({self._quote(error)}). See its log, and start it again.")
        if not isinstance(error, InvalidStatus):
            cause = os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else error
            return self.fault(f"cannot be reached ({self._quote(cause)}). Start it, or check the address.")
        status = error.response.status_code
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            refusal = "refused the key" if self._key else "asks for a key"
            return self.fault(f"{refusal}. Export the right one, and name its variable in policy.api_key_env.")
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            return self.fault("takes no more clients. Wait, or lower policy.connections.")
        return self.fault(f"answered with HTTP status {status}. Check the address.")

    def _quote(self, text: object) -> str:
        """Return the server's words without the key, and fit for a terminal."""
        words = str(text).replace(self._key, "***") if self._key else str(text)
        return "".join(letter if letter.isprintable() else " " for letter in words[:300])
