"""The cores and memory that this process may use."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_bytes() -> int:
    """Free memory. psutil sees the host's, of which a container may have only a part."""
    free = int(psutil.virtual_memory().available)
    for limit in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # absent, or "max"
            free = min(free, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return free
