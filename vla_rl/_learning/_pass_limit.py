"""How sharded ranks go on after running out of memory.

The others wait inside a pass for the rank that ran out, so none can try again. That rank notes a smaller size in the
run's folder and ends, and the ranks that torchrun starts in their place read it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vla_rl._nn.microbatch import PassTooLarge
from vla_rl._support.errors import UserError, check_count
from vla_rl._support.files import read_json, write_json

_FILE = "microbatch.json"


@contextmanager
def limit_noted(out: Path) -> Iterator[None]:
    """Note the size to go on with, if a pass within is too large."""
    try:
        yield
    except PassTooLarge as error:
        write_json(out / _FILE, {"format": 1, "size": error.size})
        raise UserError(
            f"The device ran out of memory. With resume=true, the run goes on with passes of {error.size} rows. "
            "docs/scaling.md says how torchrun can resume it for you."
        ) from None


def microbatch_limit(out: Path) -> int | None:
    """Return the size that this run has noted, if any."""
    if not (out / _FILE).exists():
        return None
    size = read_json(out / _FILE, "Delete it.").get("size")
    check_count(f"The size in {out / _FILE}", size, 1)
    return size
