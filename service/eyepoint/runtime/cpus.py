"""The number of CPUs that this process can use."""

import math
import os
from pathlib import Path

# For each cgroup version, the files whose contents together are "<quota> <period>".
_QUOTA_FILE_NAMES = (
    ("cpu.max",),  # Version 2.
    ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"),  # Version 1.
)


def count_usable_cpus(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the process's CPU count, limited by the container's CPU quota rounded up."""
    cpu_count = os.process_cpu_count() or 1
    for file_names in _QUOTA_FILE_NAMES:
        try:
            text = " ".join((cgroup_directory / name).read_text() for name in file_names)
            quota, period = map(int, text.split())
        except OSError, ValueError:  # The host has the other cgroup version, or the quota is "max".
            continue
        if quota > 0:  # Version 1 writes -1 for no quota.
            return min(math.ceil(quota / period), cpu_count)
    return cpu_count
