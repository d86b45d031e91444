"""Serve an actor over openpi's websocket protocol. docs/serving.md is its manual."""

import asyncio
import hmac
import ipaddress
import itertools
import queue
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from http import HTTPStatus
from typing import Any

import numpy as np
from PIL import Image
from websockets.asyncio import server as websocket
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.protocol import State

from vla_rl._support.console import say
from vla_rl._support.errors import UserError, check_count, check_flag, read_key
from vla_rl._wire import openpi
from vla_rl._wire.packing import pack, unpack
from vla_rl.protocols import Actor
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import Observation

__all__ = ["serve"]

MAX_IMAGE_SIDE = 2048
MAX_PROMPT_CHARACTERS = 1000
MAX_STATE_SIZE = 256
_FIRST_SEED = 2**62  # of clients that send no keys: above any that `eval` draws


def serve(
    policy: Actor,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    greedy: bool = True,
    batch_size: int = 16,
    max_clients: int = 64,
    api_key_env: str | None = None,
) -> None:
    """Answer requests until Ctrl-C or SIGTERM. The policy runs in the caller's thread, and the network in another."""
    check_count("port", port, 0, 65535)
    check_flag("greedy", greedy)
    check_count("batch_size", batch_size, 1, openpi.MAX_ROWS)
    check_count("max_clients", max_clients, 1, 1000)
    if not (isinstance(host, str) and host):  # asyncio would take nothing to mean every address
        raise UserError("host must be an address of this machine, such as 127.0.0.1, or 0.0.0.0 for all of them.")
    if isinstance(getattr(policy, "_actor", policy), ScriptedExpert):
        raise UserError("The scripted expert reads the simulator's state, which no client sends. Serve a checkpoint.")
    key = read_key(api_key_env, "api_key_env")
    batcher = _Batcher(policy, batch_size)
    server = _Server(policy, batcher, greedy, max_clients, key)
    with closing(openpi.NetworkThread()) as network:
        addresses = network.run(server.listen(host, port))
        with suppress(KeyboardInterrupt), _sigterm_as_ctrl_c():
            try:
                if not (key or all(ipaddress.ip_address(address).is_loopback for address, _ in addresses)):
                    say("Warning: anyone who can reach this port can use the policy. To ask for a key: api_key_env=.")
                for address, number in addresses:
                    say(f"Listening on ws://{f'[{address}]' if ':' in address else address}:{number}")
                batcher.run()
            finally:
                network.run(server.close())
    say("Stopped.")


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # no other gets signals
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@dataclass(frozen=True)
class _Row:
    images: dict[str, np.ndarray]  # uint8 [h, w, 3], as the policy wants them
    state: np.ndarray
    prompt: str
    key: tuple[int, int]


@dataclass(frozen=True, eq=False)
class _Job:
    rows: list[_Row]
    greedy: bool
    batched: bool  # whether the reply has an axis for rows
    reply: Future[dict[str, Any]] = field(default_factory=Future)


class _Batcher:
    """Requests that arrive while the policy is busy make up its next batch, so none waits for company."""

    def __init__(self, policy: Actor, size: int) -> None:
        self._policy, self.size = policy, size
        self.inbox: queue.SimpleQueue[_Job] = queue.SimpleQueue()

    def run(self) -> None:
        waiting: list[_Job] = []
        while True:
            with suppress(queue.Empty):
                while True:  # the timeout lets in a signal that reached another thread
                    job = self.inbox.get(block=not waiting, timeout=0.5)
                    if job.reply.set_running_or_notify_cancel():
                        waiting.append(job)
            if waiting:
                batch = self._fill(waiting)
                waiting = [job for job in waiting if job not in batch]
                self._answer(batch)

    def _fill(self, waiting: list[_Job]) -> list[_Job]:
        """The oldest request, and those that fit with it. None is split."""
        batch, room = [], self.size
        for job in waiting:
            if len(job.rows) <= room and job.greedy == waiting[0].greedy:
                batch.append(job)
                room -= len(job.rows)
        return batch

    def _answer(self, batch: list[_Job]) -> None:
        try:
            replies = self._infer(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].reply.set_exception(_for_client(error))
                return
        else:
            for job, reply in zip(batch, replies, strict=True):
                job.reply.set_result(reply)
            return
        for job in batch:  # outside the handler, whose traceback would hold the failed batch's memory
            self._answer([job])

    def _infer(self, batch: list[_Job]) -> list[dict[str, Any]]:
        rows = [row for job in batch for row in job.rows]
        obs = Observation(
            {camera: np.stack([row.images[camera] for row in rows]) for camera in self._policy.cameras},
            np.stack([row.state for row in rows]),
            [row.prompt for row in rows],
            np.array([row.key for row in rows], np.int64),
        )
        started = time.monotonic()
        sample = self._policy.sample(obs, batch[0].greedy)
        timing = {"infer_ms": _ms_since(started), "batch_size": len(rows)}
        actions = np.asarray(sample.actions)
        if not np.isfinite(actions).all():
            raise UserError("The policy's actions hold NaN or infinity. Check the state's units, and the checkpoint.")
        replies, first = [], 0
        for job in batch:
            own = slice(first, first + len(job.rows)) if job.batched else first
            done = {} if sample.done is None else {"done": sample.done[own]}
            replies.append({"actions": actions[own], "policy_timing": timing} | done)
            first += len(job.rows)
        return replies


def _for_client(error: Exception) -> UserError:
    if isinstance(error, UserError):
        return error
    say(f"The policy failed on a request: {error!r:.500}")
    return UserError(f"The policy failed on this request ({type(error).__name__}). See the server's log.")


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


class _Server:
    """All of it runs in the network's thread."""

    def __init__(self, policy: Actor, batcher: _Batcher, greedy: bool, max_clients: int, key: str) -> None:
        self._reader = _Reader(policy.cameras, getattr(policy, "image_size", None), greedy, batcher.size)
        self._inbox, self._max_clients, self._key = batcher.inbox, max_clients, key
        self._metadata = pack({openpi.OURS: _conventions(policy) | {"batch_size": batcher.size}})
        self._clients: set[Any] = set()  # their tasks, which last until any request of theirs is answered
        self._seeds = itertools.count(_FIRST_SEED)

    async def listen(self, host: str, port: int) -> list[tuple[str, int]]:
        try:
            self._server = await websocket.serve(
                self._talk,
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
        return [socket.getsockname()[:2] for socket in self._server.sockets]

    async def close(self) -> None:
        self._server.close()
        with suppress(TimeoutError):  # a request that the policy has not answered would wait for ever
            await asyncio.wait_for(self._server.wait_closed(), 1)

    def _admit(self, connection: websocket.ServerConnection, request: Request) -> Response | None:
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

    async def _talk(self, connection: websocket.ServerConnection) -> None:
        keys = zip(itertools.repeat(next(self._seeds)), itertools.count())  # for observations that bring none
        previous: dict[str, float] = {}
        with suppress(ConnectionClosed):
            await connection.send(self._metadata)
            while True:
                began = time.monotonic()
                message = await connection.recv()
                received = time.monotonic()
                try:
                    job = await asyncio.to_thread(self._reader.read, message, keys)
                    self._inbox.put(job)
                    reply = await asyncio.wrap_future(job.reply)
                except UserError as error:
                    await connection.send(str(error))
                    await connection.close(CloseCode.INTERNAL_ERROR, "The frame before this one says why.")
                    return
                await connection.send(pack(reply | {"server_timing": {"infer_ms": _ms_since(received)} | previous}))
                previous = {"prev_total_ms": _ms_since(began)}


def _conventions(policy: Actor) -> dict[str, Any]:
    return {
        "format": openpi.FORMAT,
        "cameras": {name: openpi.image_key(name) for name in policy.cameras},
        "mirrored": [name for name in policy.cameras if openpi.is_mirrored(name)],
        "image_size": getattr(policy, "image_size", None),
        "action_spec": asdict(policy.action_spec),
        "horizon": getattr(getattr(policy, "_actor", policy), "horizon", None),
        "decoding": getattr(policy, "decoding", None),
        "trained_on": getattr(policy, "trained_on", {}),
    }


@dataclass(frozen=True)
class _Reader:
    """From a client's message to a job. Entries that the policy has no use for are ignored, as openpi ignores them."""

    cameras: tuple[str, ...]
    image_size: int | None
    greedy: bool
    max_rows: int

    def read(self, message: str | bytes, keys: Iterator[tuple[int, int]]) -> _Job:
        if isinstance(message, str):
            raise UserError("A request is a binary frame of msgpack, not text.")
        try:
            request = unpack(message, openpi.MAX_ITEMS)
        except ValueError as error:
            raise UserError(f"The request cannot be read ({error!s:.100}). Pack it as openpi-client does.") from None
        if not isinstance(request, dict):
            raise UserError("A request must be a map of frames, a state and a prompt.")
        rows, greedy = request.get(openpi.ROWS, [request]), request.get(openpi.GREEDY, self.greedy)
        if not (isinstance(rows, list) and 0 < len(rows) <= self.max_rows and all(type(row) is dict for row in rows)):
            raise UserError(f"{openpi.ROWS} must be a list of 1 to {self.max_rows} observations.")
        if not isinstance(greedy, bool):
            raise UserError(f"{openpi.GREEDY} must be true or false.")
        return _Job([self._row(row, next(keys)) for row in rows], greedy, openpi.ROWS in request)

    def _row(self, row: dict, default_key: tuple[int, int]) -> _Row:
        needed = [*map(openpi.image_key, self.cameras), openpi.STATE, openpi.PROMPT]
        if missing := [name for name in needed if name not in row]:
            raise UserError(f"The request lacks {missing[0]}. This policy reads {', '.join(needed)}.")
        prompt, key = row[openpi.PROMPT], row.get(openpi.KEY, list(default_key))
        if not (isinstance(prompt, str) and len(prompt) <= MAX_PROMPT_CHARACTERS):
            raise UserError(f"{openpi.PROMPT} must be text of {MAX_PROMPT_CHARACTERS} characters at most.")
        if not (isinstance(key, list) and len(key) == 2 and all(type(n) is int and 0 <= n < 2**63 for n in key)):
            raise UserError(f"{openpi.KEY} must be a list of two whole numbers from 0 to 2**63 - 1.")
        images = {camera: self._frame(camera, row[openpi.image_key(camera)]) for camera in self.cameras}
        return _Row(images, _state(row[openpi.STATE]), prompt, (key[0], key[1]))

    def _frame(self, camera: str, frame: Any) -> np.ndarray:
        """openpi also takes floats from 0 to 1, and channels first."""
        name = openpi.image_key(camera)
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and 3 in (frame.shape[0], frame.shape[2])):
            raise UserError(f"{name} must be an array of shape [height, width, 3].")
        frame = frame if frame.shape[2] == 3 else frame.transpose(1, 2, 0)
        if not (frame.size and max(frame.shape) <= MAX_IMAGE_SIDE):
            raise UserError(f"{name} must have sides of 1 to {MAX_IMAGE_SIDE} px, not {list(frame.shape[:2])}.")
        if frame.dtype.kind == "f" and ((frame >= 0) & (frame <= 1)).all():
            frame = (frame * 255).round().astype(np.uint8)
        if frame.dtype != np.uint8:
            raise UserError(f"{name} must hold uint8, or floats from 0 to 1.")
        frame = openpi.reorient(camera, frame)
        # From 224 px, this filter comes closer than openpi's bilinear one to a render at the policy's own size.
        return openpi.resize_with_pad(frame, self.image_size, Image.Resampling.BICUBIC) if self.image_size else frame


def _state(values: Any) -> np.ndarray:
    if isinstance(values, list) and all(isinstance(value, int | float | np.number) for value in values):
        values = np.array(values, np.float64)
    numbers = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
    if not (numbers and values.ndim == 1 and len(values) <= MAX_STATE_SIZE):
        raise UserError(f"{openpi.STATE} must be a flat array of {MAX_STATE_SIZE} numbers at most.")
    with np.errstate(over="ignore", invalid="ignore"):
        state = values.astype(np.float32)
    if not np.isfinite(state).all():
        raise UserError(f"{openpi.STATE} holds NaN or infinity.")
    return state


def _ms_since(moment: float) -> float:
    return 1000 * (time.monotonic() - moment)
