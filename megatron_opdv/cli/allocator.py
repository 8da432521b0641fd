"""A setting of the C library's allocator, for the commands that train. The Python API leaves it alone."""

import ctypes
from contextlib import suppress

# The parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, which costs a CPU a tenth of its time.

    Blocks of under 32 MiB then come from the heap and not from `mmap`, and the heap keeps up to 1 GiB free.
    """
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
