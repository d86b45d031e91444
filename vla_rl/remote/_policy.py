"""Observations into requests, and replies into actions."""

import json
from collections.abc import Coroutine
from typing import Any

import numpy as np

from vla_rl._settings.fields import checked
from vla_rl._settings.serve import MAX_ROWS, RemoteSettings
from vla_rl._support.errors import check_count, read_key
from vla_rl._support.framing import Framing
from vla_rl._support.pixels import framed
from vla_rl._wire import openpi
from vla_rl._wire.packing import pack
from vla_rl.remote._client import Client, check_url
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation, Sample

# As in openpi's LIBERO example.
_OPENPI_RENDER_SIZE = 256
_OPENPI_FRAMING = Framing(224, fit="pad")
_OPENPI_HORIZON = 5

_ENVELOPE_BYTES = 64  # of a batch's message, around its rows


class RemotePolicy:
    """An actor that asks a server. It takes its conventions from `vla-rl serve`, or else from openpi's LIBERO example.

    `horizon` is how many of a chunk's actions run, `timeout` the seconds to wait for a connection or an answer, and
    `connections` how many requests may be under way. After an error, the next call connects afresh.
    """

    @checked(RemoteSettings)
    def __init__(
        self,
        url: str,
        *,
        horizon: int | None = RemoteSettings.horizon,
        api_key_env: str | None = RemoteSettings.api_key_env,
        timeout: float = RemoteSettings.timeout,
        connections: int = RemoteSettings.connections,
    ) -> None:
        self._client = Client(check_url(url), read_key(api_key_env, "policy.api_key_env"), timeout, connections)
        self._network: openpi.NetworkThread | None = None
        self.action_spec = LIBERO_ACTIONS
        self.cameras: tuple[str, ...] = ("agentview", "wrist")
        self.horizon = horizon
        self.framing: dict[str, Any] | None = None
        self.trained_on: dict[str, Any] = {}
        try:
            metadata = self._run(self._client.metadata())
            self._is_ours = openpi.OURS in metadata
            if self._is_ours:
                self._adopt(metadata[openpi.OURS])
            else:
                self.image_size = _OPENPI_RENDER_SIZE
                self.horizon = horizon or _OPENPI_HORIZON
                self.decoding = "the server's own"
        except BaseException:
            self.close()
            raise

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the server's chunks. Only `vla-rl serve` heeds `greedy` and the observation's keys."""
        rows = [self._row(obs, index) for index in range(len(obs.state))]
        if self._is_ours:
            return self._sample_in_batches(rows, greedy)
        replies = self._run(self._client.ask([pack(row) for row in rows]))
        return Sample(np.stack([self._actions(reply, ()) for reply in replies]))

    def close(self) -> None:
        """Close the connections, and end their thread."""
        if self._network:
            self._network.run(self._client.close())
            self._network.close()
            self._network = None

    def _run(self, work: Coroutine) -> Any:
        if self._network is None:
            self._network = openpi.NetworkThread()
        return self._network.run(work)

    def _adopt(self, conventions: Any) -> None:
        try:
            told = json.loads(json.dumps(conventions, allow_nan=False))  # results will record some of it
            check_count("format", told["format"], openpi.FORMAT, openpi.FORMAT)
            check_count("batch_size", told["batch_size"], 1, MAX_ROWS)
            for name in ("image_size", "horizon"):
                if told[name] is not None:
                    check_count(name, told[name])
            self.action_spec = ActionSpec.from_json(told["action_spec"])
            self.cameras = tuple(told["cameras"].keys())
            self.trained_on = dict(told["trained_on"])
            if told.get("framing"):
                self.framing = Framing.from_json(told["framing"]).to_json()
            self._batch_size = told["batch_size"]
            decoding = told["decoding"]
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
            raise self._client.fault("sent conventions that cannot be read. Run one release on both ends.") from None
        self.horizon = self.horizon or told["horizon"]
        if told["image_size"]:
            self.image_size = told["image_size"]
        if decoding:
            self.decoding = str(decoding)

    def _sample_in_batches(self, rows: list[dict[str, Any]], greedy: bool) -> Sample:
        """A batch stays whole if it can: rounding depends on its size, and a local policy would see it all at once."""
        row_bytes = max(len(pack(row)) for row in rows)
        rows_that_fit = max((openpi.MAX_MESSAGE_BYTES - _ENVELOPE_BYTES) // row_bytes, 1)
        size = min(self._batch_size, rows_that_fit)
        batches = [rows[first : first + size] for first in range(0, len(rows), size)]
        replies = self._run(self._client.ask([pack({openpi.ROWS: batch, openpi.GREEDY: greedy}) for batch in batches]))
        answered = list(zip(replies, batches, strict=True))
        actions = np.concatenate([self._actions(reply, (len(batch),)) for reply, batch in answered])
        done = np.concatenate([self._done(reply, len(batch)) for reply, batch in answered])
        return Sample(actions, done=done if done.any() else None)

    def _row(self, obs: Observation, index: int) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for camera in self.cameras:
            frame = openpi.reorient(camera, obs.images[camera][index])
            if not self._is_ours:
                frame = framed(frame, _OPENPI_FRAMING, camera)
            row[openpi.image_key(camera)] = frame
        row[openpi.STATE] = obs.state[index]
        row[openpi.PROMPT] = obs.instruction[index]
        if self._is_ours:
            row[openpi.KEY] = obs.keys[index].tolist()
        if self.framing:  # whoever made the observation has applied it, as for a local policy
            row[openpi.FRAMED] = True
        return row

    def _actions(self, reply: dict, rows: tuple[int, ...]) -> np.ndarray:
        """Return [*rows, H, A]."""
        fault = self._client.fault
        actions = reply.get("actions")
        if not (isinstance(actions, np.ndarray) and actions.dtype.kind in "iuf" and actions.size):
            raise fault("answered without an array of actions. Check that it serves a policy.")
        size = self.action_spec.size
        if actions.ndim != len(rows) + 2 or actions.shape != (*rows, actions.shape[-2], size):
            wanted = ", ".join(map(str, (*rows, "horizon", size)))
            raise fault(f"gave actions of shape {list(actions.shape)}, not [{wanted}]. Serve a policy for this robot.")
        length = actions.shape[-2]
        self.horizon = self.horizon or length
        if length < self.horizon:
            raise fault(f"gave {length} actions, and {self.horizon} are to run. Set policy.horizon={length}.")
        if not np.isfinite(actions).all():
            raise fault("gave actions that hold NaN or infinity. Check its checkpoint.")
        return actions[..., : self.horizon, :]

    def _done(self, reply: dict, count: int) -> np.ndarray:
        done = reply.get("done", np.zeros(count, bool))
        if not (isinstance(done, np.ndarray) and done.dtype == bool and done.shape == (count,)):
            raise self._client.fault("gave a `done` that is not one truth value a row. Check its policy.")
        return done
