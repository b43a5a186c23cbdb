"""Process-wide settings for eyepoint's commands and workers.

Library code must not call these functions, because the host program owns those settings.
"""

import ctypes
import os
import platform

# `mallopt` parameter numbers, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def limit_native_threads() -> None:
    """Limit OpenCV and OpenBLAS to one thread each, and silence OpenCV's log.

    eyepoint runs its own threads, with which the libraries' host-sized pools would only compete.
    Call this before OpenCV and NumPy are imported. Worker processes inherit the settings.
    """
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # OpenCV would otherwise describe each damaged file on standard error.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")


def configure_malloc(trim_threshold_mib: int = 16, mmap_threshold_mib: int = 8) -> None:
    """Make glibc reuse freed image buffers, so that the next image causes no page faults.

    Each arena keeps up to `trim_threshold_mib` of free memory. Only blocks smaller than
    `mmap_threshold_mib`, which glibc limits to 32, are allocated from an arena.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, trim_threshold_mib * 2**20)
        mallopt(_M_MMAP_THRESHOLD, mmap_threshold_mib * 2**20)
