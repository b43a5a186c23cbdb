"""Control of the libvips operation cache, which eyepoint shares with the host program."""

import contextlib
import threading
from collections.abc import Iterator

import pyvips

_cache_size_lock = threading.Lock()


@contextlib.contextmanager
def clear_vips_cache_on_exit() -> Iterator[None]:
    """Empty the libvips cache after the block, since it would retain the last 50 input files.

    The cache's size limit is the host program's setting, so it is restored.
    """
    try:
        yield
    finally:
        with _cache_size_lock:
            max_size = pyvips.cache_get_max()
            pyvips.cache_set_max(0)
            pyvips.cache_set_max(max_size)
