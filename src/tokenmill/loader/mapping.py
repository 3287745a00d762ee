"""Maps a file into memory without keeping it open.

Before Python 3.13, `mmap` holds a descriptor for each mapping, and a mixture can have more
shards in use than a process may have open files.
"""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]
_FAILED = c_void_p(-1).value


def map_file(handle: int, size: int) -> memoryview:
    """Maps an open file for reading. The mapping ends when the last view of it is dropped."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, handle, 0)
    if address == _FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    array = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(array, _libc.munmap, address, size).atexit = False
    return memoryview(array).cast("B").toreadonly()
