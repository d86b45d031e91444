"""From a client's message to checked observations."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl._support.framing import Framing
from vla_rl._support.pixels import framed
from vla_rl._wire import openpi
from vla_rl._wire.packing import unpack

MAX_IMAGE_SIDE = 2048
MAX_PROMPT_CHARACTERS = 1000
MAX_STATE_SIZE = 256

Key = tuple[int, int]  # an episode's seed and step, from which the policy draws its noise


@dataclass(frozen=True)
class Row:
    """One observation."""

    images: dict[str, np.ndarray]  # uint8 [h, w, 3], as the policy wants them
    state: np.ndarray
    prompt: str
    key: Key


@dataclass(frozen=True, eq=False)
class Request:
    """A message that has been checked, and the place for its answer."""

    rows: list[Row]
    greedy: bool
    is_batch: bool  # whether the reply has an axis for rows
    reply: Future[dict[str, Any]] = field(default_factory=Future)


@dataclass(frozen=True)
class RequestReader:
    """Reads messages for one policy. Entries that it has no use for are ignored, as openpi ignores them."""

    cameras: tuple[str, ...]
    framing: Framing | None  # None leaves frames as they come
    greedy: bool  # for clients that do not say
    max_rows: int

    def read(self, message: str | bytes, keys: Iterator[Key]) -> Request:
        """Return the request in `message`, or raise `UserError`. Observations that bring no key get one of `keys`."""
        entries = _unpack_map(message)
        rows = entries.get(openpi.ROWS, [entries])
        is_list_of_maps = isinstance(rows, list) and all(type(row) is dict for row in rows)
        if not (is_list_of_maps and 0 < len(rows) <= self.max_rows):
            raise UserError(f"{openpi.ROWS} must be a list of 1 to {self.max_rows} observations.")
        greedy = entries.get(openpi.GREEDY, self.greedy)
        if not isinstance(greedy, bool):
            raise UserError(f"{openpi.GREEDY} must be true or false.")
        return Request([self._read_row(row, next(keys)) for row in rows], greedy, is_batch=openpi.ROWS in entries)

    def _read_row(self, row: dict, default_key: Key) -> Row:
        needed = [*map(openpi.image_key, self.cameras), openpi.STATE, openpi.PROMPT]
        for name in needed:
            if name not in row:
                raise UserError(f"The request lacks {name}. This policy reads {', '.join(needed)}.")
        is_framed = row.get(openpi.FRAMED, False)
        if not isinstance(is_framed, bool):
            raise UserError(f"{openpi.FRAMED} must be true or false.")
        return Row(
            prompt=_read_prompt(row[openpi.PROMPT]),
            key=_read_key(row[openpi.KEY]) if openpi.KEY in row else default_key,
            images={name: self._read_frame(name, row[openpi.image_key(name)], is_framed) for name in self.cameras},
            state=_read_state(row[openpi.STATE]),
        )

    def _read_frame(self, camera: str, frame: Any, is_framed: bool) -> np.ndarray:
        """openpi also takes floats from 0 to 1, and channels first."""
        name = openpi.image_key(camera)
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and 3 in (frame.shape[0], frame.shape[2])):
            raise UserError(f"{name} must be an array of shape [height, width, 3].")
        if frame.shape[2] != 3:
            frame = frame.transpose(1, 2, 0)
        if frame.size == 0 or max(frame.shape) > MAX_IMAGE_SIDE:
            raise UserError(f"{name} must have sides of 1 to {MAX_IMAGE_SIDE} px, not {list(frame.shape[:2])}.")
        if frame.dtype.kind == "f" and ((frame >= 0) & (frame <= 1)).all():
            frame = (frame * 255).round().astype(np.uint8)
        if frame.dtype != np.uint8:
            raise UserError(f"{name} must hold uint8, or floats from 0 to 1.")
        frame = openpi.reorient(camera, frame)
        if self.framing is None:
            return frame
        return framed(frame, Framing(self.framing.size) if is_framed else self.framing, camera)


def _unpack_map(message: str | bytes) -> dict:
    if isinstance(message, str):
        raise UserError("A request is a binary frame of msgpack, not text.")
    try:
        entries = unpack(message, openpi.MAX_ITEMS)
    except ValueError as error:
        raise UserError(f"The request cannot be read ({error!s:.100}). Pack it as openpi-client does.") from None
    if not isinstance(entries, dict):
        raise UserError("A request must be a map of frames, a state and a prompt.")
    return entries


def _read_prompt(prompt: Any) -> str:
    if not (isinstance(prompt, str) and len(prompt) <= MAX_PROMPT_CHARACTERS):
        raise UserError(f"{openpi.PROMPT} must be text of {MAX_PROMPT_CHARACTERS} characters at most.")
    return prompt


def _read_key(key: Any) -> Key:
    is_pair = isinstance(key, list) and len(key) == 2
    if not (is_pair and all(type(number) is int and 0 <= number < 2**63 for number in key)):
        raise UserError(f"{openpi.KEY} must be a list of two whole numbers from 0 to 2**63 - 1.")
    return key[0], key[1]


def _read_state(values: Any) -> np.ndarray:
    if isinstance(values, list) and all(isinstance(value, int | float | np.number) for value in values):
        values = np.array(values, np.float64)
    holds_numbers = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
    if not (holds_numbers and values.ndim == 1 and len(values) <= MAX_STATE_SIZE):
        raise UserError(f"{openpi.STATE} must be a flat array of {MAX_STATE_SIZE} numbers at most.")
    with np.errstate(over="ignore", invalid="ignore"):
        state = values.astype(np.float32)
    if not np.isfinite(state).all():
        raise UserError(f"{openpi.STATE} holds NaN or infinity.")
    return state
