"""How much of the host's memory is left."""

from pathlib import Path

import psutil


def free_memory() -> float:
    """Return the bytes that this process can still take."""
    free = psutil.virtual_memory().available
    limit_file = Path("/sys/fs/cgroup/memory.max")  # a container's or a batch job's limit, which psutil does not see
    limit = limit_file.read_text().strip() if limit_file.exists() else ""
    return min(free, int(limit)) if limit.isdigit() else free
