"""`policy=ws://...`: an actor behind a server that speaks openpi's websocket protocol."""

import asyncio
import json
import os
import re
from collections import deque
from collections.abc import Coroutine
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from vla_rl._support.errors import UserError, check_count, check_number, read_key
from vla_rl._wire import openpi
from vla_rl._wire.packing import pack, unpack
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation, Sample

__all__ = ["RemotePolicy"]

# openpi's LIBERO example: the size that it renders, the size that it sends, and the actions that it runs for a query.
_RENDERED, _SENT, _HORIZON = 256, 224, 5


class RemotePolicy:
    """Takes its conventions from `vla-rl serve`, and follows openpi's LIBERO example with any other server.

    `horizon` is how many of a chunk's actions run, `timeout` the seconds to wait for a connection or an answer, and
    `connections` how many requests may be under way. After an error, the next call connects afresh.
    """

    def __init__(
        self,
        url: str,
        *,
        horizon: int | None = None,
        api_key_env: str | None = None,
        timeout: float = 120.0,
        connections: int = 4,
    ) -> None:
        check_count("policy.horizon", 1 if horizon is None else horizon)
        check_number("policy.timeout", timeout, 0.01, 86400)
        check_count("policy.connections", connections, 1, 64)
        self._client = _Client(_checked(url), read_key(api_key_env, "policy.api_key_env"), timeout, connections)
        self._network: openpi.NetworkThread | None = None
        self.action_spec, self.horizon = LIBERO_ACTIONS, horizon
        self.cameras: tuple[str, ...] = ("agentview", "wrist")
        self.trained_on: dict[str, Any] = {}
        try:
            metadata = self._run(self._client.greet())
            self._ours = openpi.OURS in metadata
            if self._ours:
                self._adopt(metadata[openpi.OURS])
            else:
                self.image_size, self.horizon, self.decoding = _RENDERED, horizon or _HORIZON, "the server's own"
        except BaseException:
            self.close()
            raise

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Only `vla-rl serve` heeds `greedy` and the observation's keys."""
        rows = [self._row(obs, index) for index in range(len(obs.state))]
        if not self._ours:
            replies = self._run(self._client.ask([pack(row) for row in rows]))
            return Sample(np.stack([self._actions(reply, ()) for reply in replies]))
        # A batch stays whole if it can: rounding depends on its size, and a local policy would see all of it at once.
        most = min(self._batch_size, max((openpi.MAX_MESSAGE_BYTES - 64) // max(len(pack(row)) for row in rows), 1))
        parts = [rows[first : first + most] for first in range(0, len(rows), most)]
        replies = self._run(self._client.ask([pack({openpi.ROWS: part, openpi.GREEDY: greedy}) for part in parts]))
        answered = list(zip(replies, map(len, parts), strict=True))
        actions = np.concatenate([self._actions(reply, (count,)) for reply, count in answered])
        done = np.concatenate([self._done(reply, count) for reply, count in answered])
        return Sample(actions, done=done if done.any() else None)

    def close(self) -> None:
        if self._network:
            self._network.run(self._client.hang_up())
            self._network.close()
            self._network = None

    def _run(self, work: Coroutine) -> Any:
        self._network = self._network or openpi.NetworkThread()
        return self._network.run(work)

    def _adopt(self, conventions: Any) -> None:
        try:
            told = json.loads(json.dumps(conventions, allow_nan=False))  # results will record some of it
            check_count("format", told["format"], openpi.FORMAT, openpi.FORMAT)
            for name in ("image_size", "horizon"):
                check_count(name, 1 if told[name] is None else told[name])
            check_count("batch_size", told["batch_size"], 1, openpi.MAX_ROWS)
            self.action_spec, self.cameras = ActionSpec.from_json(told["action_spec"]), tuple(told["cameras"].keys())
            self.trained_on, self._batch_size, decoding = dict(told["trained_on"]), told["batch_size"], told["decoding"]
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
            raise self._client.fault("sent conventions that cannot be read. Run one release on both ends.") from None
        self.horizon = self.horizon or told["horizon"]
        if told["image_size"]:
            self.image_size = told["image_size"]
        if decoding:
            self.decoding = str(decoding)

    def _row(self, obs: Observation, index: int) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for camera in self.cameras:
            frame = openpi.reorient(camera, obs.images[camera][index])
            frame = frame if self._ours else openpi.resize_with_pad(frame, _SENT, Image.Resampling.BILINEAR)
            row[openpi.image_key(camera)] = frame
        row |= {openpi.STATE: obs.state[index], openpi.PROMPT: obs.instruction[index]}
        return row | ({openpi.KEY: obs.keys[index].tolist()} if self._ours else {})

    def _actions(self, reply: dict, rows: tuple[int, ...]) -> np.ndarray:
        """[*rows, horizon, A]."""
        actions, size = reply.get("actions"), self.action_spec.size
        if not (isinstance(actions, np.ndarray) and actions.dtype.kind in "iuf" and actions.size):
            raise self._client.fault("answered without an array of actions. Check that it serves a policy.")
        if actions.ndim != len(rows) + 2 or actions.shape != (*rows, actions.shape[-2], size):
            wanted = ", ".join(map(str, (*rows, "horizon", size)))
            raise self._client.fault(
                f"gave actions of shape {list(actions.shape)}, not [{wanted}]. Serve a policy for this robot."
            )
        length = actions.shape[-2]
        self.horizon = self.horizon or length
        if length < self.horizon:
            raise self._client.fault(
                f"gave {length} actions, and {self.horizon} are to run. Set policy.horizon={length}."
            )
        if not np.isfinite(actions).all():
            raise self._client.fault("gave actions that hold NaN or infinity. Check its checkpoint.")
        return actions[..., : self.horizon, :]

    def _done(self, reply: dict, count: int) -> np.ndarray:
        done = reply.get("done", np.zeros(count, bool))
        if not (isinstance(done, np.ndarray) and done.dtype == bool and done.shape == (count,)):
            raise self._client.fault("gave a `done` that is not one truth value a row. Check its policy.")
        return done


def _checked(url: object) -> str:
    """A refused URL is not quoted, since it may hold a secret."""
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


class _ConnectDirectly(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """The key and the frames go only to the address that the user gave."""
        return exc


class _Client:
    """The connections. Its coroutines run in the network's thread, and fail with a UserError."""

    def __init__(self, url: str, key: str, timeout: float, connections: int) -> None:
        self._url, self._key, self._timeout, self._most = url, key, timeout, connections
        self._open: list[ClientConnection] = []
        self._metadata: dict | None = None

    def fault(self, what: str) -> UserError:
        return UserError(f"The policy server at {self._url} {what}")

    async def greet(self) -> dict:
        """The server's metadata."""
        await self.ask([])
        assert self._metadata is not None
        return self._metadata

    async def ask(self, requests: list[bytes]) -> list[dict]:
        waiting, replies = deque(enumerate(requests)), {}

        async def take_turns(connection: ClientConnection) -> None:
            while waiting:
                index, request = waiting.popleft()
                async with asyncio.timeout(self._timeout):
                    await connection.send(request)
                    replies[index] = self._read(await connection.recv())

        try:
            try:
                # All are opened first, since openpi's server shakes no hands while its policy runs.
                while len(self._open) < min(len(requests) or 1, self._most):
                    await self._connect()
                async with asyncio.TaskGroup() as group:
                    for connection in self._open:
                        group.create_task(take_turns(connection))
            except BaseException:
                self._drop()  # a late answer would be taken for the next request's
                raise
        except* (ValueError, OSError, WebSocketException) as errors:
            failure = self._explain(errors.exceptions[0])
        else:
            return [replies[index] for index in range(len(requests))]
        raise failure

    async def hang_up(self) -> None:
        if self._open:
            await asyncio.wait([asyncio.create_task(connection.close()) for connection in self._open], timeout=1)
        self._drop()

    def _drop(self) -> None:
        while self._open:
            self._open.pop().transport.abort()

    async def _connect(self) -> None:
        local = urlsplit(self._url).hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
        async with asyncio.timeout(self._timeout):
            connection = await _ConnectDirectly(
                self._url,
                additional_headers={"Authorization": f"Api-Key {self._key}"} if self._key else None,
                proxy=None if local else True,  # True: the one that the environment names, if any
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
        """A stranger's words, fit for a terminal."""
        words = str(text).replace(self._key, "***") if self._key else str(text)
        return "".join(letter if letter.isprintable() else " " for letter in words[:300])
