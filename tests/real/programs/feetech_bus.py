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

PING, READ, WRITE, SYNC_READ, SYNC_WRITE = 0x01, 0x02, 0x03, 0x82, 0x83
MODEL, LOWEST, HIGHEST, TORQUE, GOAL, POSITION = 3, 9, 11, 40, 42, 56  # addresses
RANGE = (1024, 3072)
LAG_SECONDS = 0.04


class Servo:
    def __init__(self, position):
        self.memory = bytearray(256)
        self.position = float(position)
        self.blocked_below = 0
        # The goal is one that an earlier program left.
        for address, value in ((MODEL, 777), (LOWEST, RANGE[0]), (HIGHEST, RANGE[1]), (GOAL, position + 300)):
            struct.pack_into("<H", self.memory, address, value)

    @property
    def goal(self):
        return struct.unpack_from("<H", self.memory, GOAL)[0]

    @property
    def has_torque(self):
        return bool(self.memory[TORQUE])

    def advance(self, seconds):
        if self.has_torque:
            pull = (self.goal - self.position) * (1 - math.exp(-seconds / LAG_SECONDS))
            self.position = max(self.position + max(min(pull, 3000 * seconds), -3000 * seconds), self.blocked_below)
        struct.pack_into("<H", self.memory, POSITION, round(self.position))


class Bus:
    """`port` is for the driver. While `is_dead`, nothing answers or is obeyed."""

    def __init__(self):
        self.servos = {number: Servo(2048) for number in range(1, 7)}
        self.is_dead = False
        self._own_end, self._their_end = os.openpty()
        tty.setraw(self._their_end)
        self.port = os.ttyname(self._their_end)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self._closed = True
        self._thread.join()
        os.close(self._own_end)
        os.close(self._their_end)

    def _serve(self):
        received = b""
        moved_at = time.monotonic()
        while not self._closed:
            if select.select([self._own_end], [], [], 0.02)[0]:
                received += os.read(self._own_end, 4096)
            now = time.monotonic()
            for servo in self.servos.values():
                servo.advance(now - moved_at)
            moved_at = now
            while len(received) > 3 and len(received) >= 4 + received[3]:
                packet, received = received[: 4 + received[3]], received[4 + received[3] :]
                assert packet[:2] == b"\xff\xff" and packet[-1] == checksum(packet[2:-1]), packet
                if not self.is_dead:
                    self._obey(packet[2], packet[4], packet[5:-1])

    def _obey(self, number, instruction, parameters):
        if instruction == SYNC_READ:
            for each in parameters[2:]:
                self._obey(each, READ, parameters[:2])
        elif instruction == SYNC_WRITE:
            address, size = parameters[:2]
            for first in range(2, len(parameters), size + 1):
                self.servos[parameters[first]].memory[address : address + size] = parameters[first + 1 :][:size]
        elif instruction == READ:
            self._answer(number, self.servos[number].memory[parameters[0] :][: parameters[1]])
        elif instruction == WRITE:
            self.servos[number].memory[parameters[0] : parameters[0] + len(parameters) - 1] = parameters[1:]
            self._answer(number)
        elif instruction == PING:
            self._answer(number)

    def _answer(self, number, data=b""):
        body = bytes([number, len(data) + 2, 0, *data])
        os.write(self._own_end, b"\xff\xff" + body + bytes([checksum(body)]))


def checksum(body):
    return ~sum(body) & 0xFF
