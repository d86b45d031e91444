"""Six STS3215 servos on a pseudo-terminal, speaking Feetech's protocol. They lag, and move in whole encoder steps.

A packet is FF FF, the servo's id, a length, an instruction or an error, its parameters, and an inverted sum.
"""

import math
import os
import select
import struct
import threading
import time
import tty
from collections.abc import Callable, Sequence

PING, READ, WRITE, SYNC_READ, SYNC_WRITE = 0x01, 0x02, 0x03, 0x82, 0x83
MODEL, LOWEST, HIGHEST, TORQUE, GOAL, POSITION = 3, 9, 11, 40, 42, 56  # addresses
CENTRE = 2048
STEPS_A_RADIAN = 4095 / math.tau
_HALF_TURN = (1024, 3072)
_LAG_SECONDS = 0.04
_TOP_SPEED = 3000  # steps a second


class Servo:
    """`position` and `goal` are in encoder steps."""

    def __init__(self, lowest: int, highest: int) -> None:
        self.memory = bytearray(256)
        self.position = float(CENTRE)
        self.blocked_below = 0
        # The goal is one that an earlier program left.
        for address, value in ((MODEL, 777), (LOWEST, lowest), (HIGHEST, highest), (GOAL, CENTRE + 300)):
            struct.pack_into("<H", self.memory, address, value)

    @property
    def goal(self) -> int:
        return struct.unpack_from("<H", self.memory, GOAL)[0]

    @property
    def has_torque(self) -> bool:
        return bool(self.memory[TORQUE])


def turn_freely(servos: Sequence[Servo], seconds: float) -> None:
    """Move servos that carry no load towards their goals."""
    for servo in servos:
        if servo.has_torque:
            pull = (servo.goal - servo.position) * (1 - math.exp(-seconds / _LAG_SECONDS))
            reach = _TOP_SPEED * seconds
            servo.position = max(servo.position + max(min(pull, reach), -reach), servo.blocked_below)


class Bus:
    """`port` is for the driver, and `move` sets the positions. While `is_dead`, nothing answers or is obeyed."""

    def __init__(
        self,
        ranges: Sequence[tuple[int, int]] = (_HALF_TURN,) * 6,
        move: Callable[[Sequence[Servo], float], None] = turn_freely,
    ) -> None:
        self.servos = {number: Servo(*each) for number, each in enumerate(ranges, 1)}
        self.is_dead = False
        self._move = move
        self._own_end, self._their_end = os.openpty()
        tty.setraw(self._their_end)
        self.port = os.ttyname(self._their_end)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._thread.join()
        os.close(self._own_end)
        os.close(self._their_end)

    def _serve(self) -> None:
        received = b""
        moved_at = time.monotonic()
        while not self._closed:
            if select.select([self._own_end], [], [], 0.02)[0]:
                received += os.read(self._own_end, 4096)
            now = time.monotonic()
            self._move(list(self.servos.values()), now - moved_at)
            moved_at = now
            for servo in self.servos.values():
                struct.pack_into("<H", servo.memory, POSITION, round(servo.position))
            while len(received) > 3 and len(received) >= 4 + received[3]:
                packet, received = received[: 4 + received[3]], received[4 + received[3] :]
                assert packet[:2] == b"\xff\xff" and packet[-1] == _checksum(packet[2:-1]), packet
                if not self.is_dead:
                    self._obey(packet[2], packet[4], packet[5:-1])

    def _obey(self, number: int, instruction: int, parameters: bytes) -> None:
        if instruction == SYNC_READ:
            for each in parameters[2:]:
                self._obey(each, READ, parameters[:2])
        elif instruction == SYNC_WRITE:
            address, size = parameters[:2]
            for first in range(2, len(parameters), size + 1):
                self.servos[parameters[first]].memory[address : address + size] = parameters[first + 1 :][:size]
        elif instruction == READ:
            self._answer(number, bytes(self.servos[number].memory[parameters[0] :][: parameters[1]]))
        elif instruction == WRITE:
            self.servos[number].memory[parameters[0] : parameters[0] + len(parameters) - 1] = parameters[1:]
            self._answer(number)
        elif instruction == PING:
            self._answer(number)

    def _answer(self, number: int, data: bytes = b"") -> None:
        body = bytes([number, len(data) + 2, 0, *data])
        os.write(self._own_end, b"\xff\xff" + body + bytes([_checksum(body)]))


def _checksum(body: bytes) -> int:
    return ~sum(body) & 0xFF
