"""The websocket server: who may connect, and the exchange with each client."""

import asyncio
import hmac
import itertools
import time
from contextlib import suppress
from dataclasses import asdict
from http import HTTPStatus
from typing import Any, NamedTuple

from websockets import http11
from websockets.asyncio import server as websocket
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.protocol import State

from vla_rl._adapters.actor import actor_traits
from vla_rl._support.errors import UserError
from vla_rl._support.framing import Framing
from vla_rl._wire import openpi
from vla_rl._wire.packing import pack
from vla_rl.protocols import Actor
from vla_rl.serve._batching import Batcher, ms_since
from vla_rl.serve._requests import RequestReader

_FIRST_SEED = 2**62  # of clients that send no keys: above any that `eval` draws


class Address(NamedTuple):
    """Where a socket listens."""

    host: str
    port: int


class Server:
    """Hands clients' requests to a batcher, and sends its answers back. Its coroutines run in the network's thread."""

    def __init__(self, policy: Actor, batcher: Batcher, greedy: bool, max_clients: int, key: str) -> None:
        self._reader = RequestReader(policy.cameras, _framing(policy), greedy, batcher.size)
        self._inbox = batcher.inbox
        self._max_clients = max_clients
        self._key = key
        self._metadata = pack({openpi.OURS: _conventions(policy, batcher.size)})
        self._clients: set[asyncio.Task] = set()  # a task lasts until any request of its client is answered
        self._seeds = itertools.count(_FIRST_SEED)

    async def listen(self, host: str, port: int) -> list[Address]:
        """Begin to accept clients, and return where."""
        try:
            self._server = await websocket.serve(
                self._serve_client,
                host,
                port,
                process_request=self._admit,
                create_connection=_Connection,
                compression=None,
                max_size=openpi.MAX_MESSAGE_BYTES,
                max_queue=1,
                logger=openpi.SILENT,
            )
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", None) or error).rpartition(": ")[2]
            raise UserError(f"Cannot listen on {host}, port {port}: {cause}. Choose another host= or port=.") from None
        return [Address(*socket.getsockname()[:2]) for socket in self._server.sockets]

    async def close(self) -> None:
        """Stop listening, and close all connections."""
        self._server.close()
        with suppress(TimeoutError):  # a request that the policy has not answered would wait for ever
            await asyncio.wait_for(self._server.wait_closed(), 1)

    def _admit(self, connection: websocket.ServerConnection, request: http11.Request) -> http11.Response | None:
        """Return the HTTP response that ends this connection, or None to go on to the handshake."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._key and not hmac.compare_digest(given, f"Api-Key {self._key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header Authorization: Api-Key KEY.\n")
        if len(self._clients) >= self._max_clients:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{self._max_clients} clients are connected.\n")
        task = asyncio.current_task()
        assert task
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)
        return None

    async def _serve_client(self, connection: websocket.ServerConnection) -> None:
        seed = next(self._seeds)
        keys = ((seed, step) for step in itertools.count())  # for observations that bring none
        previous_ms = None
        with suppress(ConnectionClosed):
            await connection.send(self._metadata)
            while True:
                began = time.monotonic()
                message = await connection.recv()
                received = time.monotonic()
                try:
                    request = await asyncio.to_thread(self._reader.read, message, keys)
                    self._inbox.put(request)
                    reply = await asyncio.wrap_future(request.reply)
                except UserError as error:
                    await connection.send(str(error))
                    await connection.close(CloseCode.INTERNAL_ERROR, "The frame before this one says why.")
                    return
                timing = {"infer_ms": ms_since(received)}
                if previous_ms is not None:
                    timing["prev_total_ms"] = previous_ms
                await connection.send(pack(reply | {"server_timing": timing}))
                previous_ms = ms_since(began)


class _Connection(websocket.ServerConnection):
    """Gives openpi's error text for an oversized message, which websockets refuses unread and with a bare code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fail = self.protocol.fail

        def explain(code: int, reason: str = "") -> None:
            if code == CloseCode.MESSAGE_TOO_BIG and self.state is State.OPEN:
                limit = openpi.MAX_MESSAGE_BYTES >> 20
                self.protocol.send_text(f"A message may have {limit} MiB at most. Send smaller frames.".encode())
                code = CloseCode.INTERNAL_ERROR
            fail(code, reason)

        self.protocol.fail = explain  # type: ignore[method-assign]


def _framing(policy: Actor) -> Framing | None:
    """A policy that has a size and no framing gets its frames padded, as openpi pads them."""
    traits = actor_traits(policy)
    if traits.framing or not traits.image_size:
        return traits.framing
    # From 224 px, this filter comes closer than openpi's bilinear one to a render at the policy's own size.
    return Framing(traits.image_size, fit="pad", filter="bicubic")


def _conventions(policy: Actor, batch_size: int) -> dict[str, Any]:
    """Return what a client is told of the policy."""
    traits = actor_traits(policy)
    return {
        "format": openpi.FORMAT,
        "cameras": {name: openpi.image_key(name) for name in policy.cameras},
        "mirrored": [name for name in policy.cameras if openpi.is_mirrored(name)],
        "image_size": traits.image_size,
        "framing": traits.framing.to_json() if traits.framing else None,
        "action_spec": asdict(policy.action_spec),
        "horizon": traits.horizon,
        "decoding": traits.decoding,
        "trained_on": traits.trained_on,
        "batch_size": batch_size,
    }
