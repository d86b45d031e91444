"""Runs in openpi-client's own environment, and does with that client what each line of JSON on its input asks."""

import base64
import json
import sys

import numpy as np
from openpi_client import image_tools, msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy

clients = []


def connect(port, key=None):
    clients.append(WebsocketClientPolicy("127.0.0.1", port, key))
    return clients[-1].get_server_metadata()


def prepared(raw, shape):
    """A frame as LIBERO renders it, turned and resized as openpi's example has it."""
    frame = np.frombuffer(base64.b64decode(raw), np.uint8).reshape(shape)
    return image_tools.resize_with_pad(np.rot90(frame, 2).copy(), 224, 224)


def prepare(raw, shape):
    return base64.b64encode(prepared(raw, shape).tobytes()).decode()


def infer(frames, state, prompt):
    request = {f"observation/{name}": prepared(**frame) for name, frame in frames.items()}
    return clients[-1].infer({**request, "observation/state": np.array(state), "prompt": prompt})


def pack(expression):
    return msgpack_numpy.packb(eval(expression)).hex()


for line in sys.stdin:
    name, arguments = json.loads(line)
    try:
        answer = globals()[name](**arguments)
    except Exception as error:
        answer = {"raised": f"{type(error).__name__}: {error}"}
    print(json.dumps(answer, default=lambda array: array.tolist()), flush=True)
