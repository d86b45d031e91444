"""Where this process stands in a torchrun job. Alone, it is a job of one."""

import os


def size() -> int:
    """Return the number of ranks."""
    in_a_job = {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["WORLD_SIZE"]) if in_a_job else 1


def rank() -> int:
    """Return this process's number, from 0."""
    return int(os.environ["RANK"]) if size() > 1 else 0


def local_rank() -> int:
    """Return this process's number on its own machine, which is also its GPU's."""
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if size() > 1 else 1


def leads() -> bool:
    """Return whether this is the first rank, which alone speaks, and writes what is not a shard."""
    return rank() == 0
