"""The limits that a container puts on this process. torch and psutil see only the whole machine."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_limit(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> float:
    """In cores; infinite if there is no limit."""
    limits = [math.inf]
    for folder in _folders("cpu", mount, membership):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                limits += [quota / period] if quota > 0 else []
    return min(limits)


def memory_limit(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> float:
    """In bytes; infinite if there is no limit."""
    limits = [math.inf]
    for folder in _folders("memory", mount, membership):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _folders(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    """Yields the process's cgroup and its ancestors, in cgroup v1 or v2. A container may see only the root."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(group.lstrip("/"))
                yield from (mount / (controllers and controller) / each for each in (relative, *relative.parents))
