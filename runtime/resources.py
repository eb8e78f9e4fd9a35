"""How much memory and how many cores this process may use, control groups included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

ROOT = Path("/")
# Limit, usage, and the line of memory.stat for file cache that can be dropped: versions 2 and 1.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory(device: torch.device, root: Path = ROOT) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    for group in _control_groups("memory", root):
        for limit_file, usage_file, droppable in MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit != ["max"]:
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                cache = sum(int(stat.get(name, 0)) for name in droppable)
                free = min(free, int(limit[0]) - int(usage[0]) + cache)
    return max(free, 0)


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores only: two threads on one core share its vector units."""
    cores: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _control_groups("cpu", root):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [word for name in names for word in _words(group / name)]:
            case [quota, period] if quota not in ("max", "-1"):
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and its ancestors, any of which may hold the limit."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
