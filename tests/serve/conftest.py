import http.client
import queue
import threading
import time
from contextlib import ExitStack, closing

import pytest
from websockets.sync.client import connect

from vla_rl._wire.packing import unpack
from vla_rl.remote import RemotePolicy
from vla_rl.serve import serve
from vla_rl.serve._batching import Batcher


class Served:
    """`serve` in a thread, with what it says."""

    def __init__(self, stack, monkeypatch, policy, **settings):
        self._stack, self.said, batchers = stack, [], queue.SimpleQueue()
        run = Batcher.run
        monkeypatch.setattr("vla_rl.serve._serve.say", self.said.append)
        monkeypatch.setattr(Batcher, "run", lambda batcher: batchers.put(batcher) or run(batcher))
        self._thread = threading.Thread(target=serve, args=(policy,), kwargs={"port": 0} | settings, daemon=True)
        self._thread.start()
        self.inbox = batchers.get(timeout=20).inbox
        self.port = int(self.said[-1].rpartition(":")[2])
        self.url = f"ws://127.0.0.1:{self.port}"
        stack.callback(self.stop)

    def connect(self):
        connection = self._stack.enter_context(connect(self.url, compression=None, proxy=None))
        self.metadata = unpack(connection.recv(20))
        return connection

    def remote(self, **settings):
        return self._stack.enter_context(closing(RemotePolicy(self.url, **settings)))

    def await_queued(self, count):
        deadline = time.monotonic() + 20
        while self.inbox.qsize() < count:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def health(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)) as client:
            client.request("GET", "/healthz")
            response = client.getresponse()
            return response.status, response.read()

    def stop(self):
        class CtrlC:
            @property
            def reply(self):
                raise KeyboardInterrupt

        self.inbox.put(CtrlC())
        self._thread.join(20)
        assert self.said[-1] == "Stopped."


@pytest.fixture
def served(monkeypatch):
    with ExitStack() as stack:
        yield lambda policy, **settings: Served(stack, monkeypatch, policy, **settings)
