"""An object in a child process. LIBERO and robosuite are only ever imported there: they change global state."""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl._support.files import explain
from vla_rl.sim._tier import exact_python

STAND_IN = Path(__file__).parent / "libero" / "_stand_in"  # on a script's path, it answers `import libero`


class WorkerDied(UserError):
    """The child process ended in the middle of a call."""


class Worker:
    """Builds `target(*args)`, given as "module:Class", in a new interpreter, and forwards calls to it.

    The interpreter is of the exact tier if `exact`, and otherwise this process's own.
    """

    def __init__(self, target: str, *args: Any, exact: bool = True) -> None:
        python = exact_python() if exact else sys.executable
        paths = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(entry) != STAND_IN]
        self._pipe, child_end = Pipe()  # an unnamed socket pair: only parent and child can write to it
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the child
        self._process = subprocess.Popen(
            [python, "-P", "-c", f"from {__name__} import serve; serve({child_end.fileno()})"],
            pass_fds=[child_end.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=os.environ
            | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)},
        )
        child_end.close()
        try:
            self.call(target, *args)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        """The child's process id."""
        return self._process.pid

    def call(self, method: str, *args: Any) -> Any:
        """Return what the object's method returns, or raise what it raises."""
        try:
            self._pipe.send((method, args))
            succeeded, value = self._pipe.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise WorkerDied(f"The LIBERO process ended with code {code} ({last_line}). Run `vla-rl doctor`.") from None
        if not succeeded:
            raise value
        return value

    def close(self) -> None:
        """End the child."""
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self._log.close()


def serve(descriptor: int) -> None:
    """Answer calls in the child until the pipe closes. The first call names the class, and builds the object."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    pipe = Connection(descriptor)
    served = None
    while True:
        try:
            method, args = pipe.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            if served is None:
                module, _, name = method.partition(":")
                served = getattr(importlib.import_module(module), name)(*args)
                value = None
            else:
                value = getattr(served, method)(*args)
            pipe.send((True, value))
        except UserError as error:
            pipe.send((False, error))
        except OSError as error:
            pipe.send((False, explain(error)))
        except Exception:
            pipe.send((False, RuntimeError(f"In the LIBERO process:\n{traceback.format_exc()}")))
