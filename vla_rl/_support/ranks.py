"""Where this process stands in a torchrun job. Alone, it is a job of one."""

import os


def size() -> int:
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys() else 1


def rank() -> int:
    return int(os.environ["RANK"]) if size() > 1 else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if size() > 1 else 1


def leads() -> bool:
    """Only the first rank speaks, and writes what is not a shard."""
    return rank() == 0
