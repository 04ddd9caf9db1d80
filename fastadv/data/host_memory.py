"""Rejects allocations that exceed host memory, before the kernel kills the process for them."""

import contextlib
import math
import os
import sys
from pathlib import Path

from fastadv.errors import require

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MIN_CHECKED_BYTES = 2**26
"""Smaller allocations are not checked, since every training batch would read the limits."""


def get_memory_limit() -> float:
    """Return the smallest of physical memory, the cgroup limit and the address space limit, in bytes."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):  # The file is absent, or contains "max".
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_host_memory(byte_count: int, description: str, remedy: str) -> None:
    if byte_count < _MIN_CHECKED_BYTES:
        return
    limit = get_memory_limit()
    require(
        byte_count <= limit,
        f"{description} would take {byte_count / 2**30:,.1f} GiB, "
        f"but host memory is {limit / 2**30:,.1f} GiB. {remedy}",
    )
