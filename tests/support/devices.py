"""Stand-ins for a device that uses this process's pages directly."""

import ctypes
import mmap
import os
import struct
import subprocess

_SETUP, _ENTER, _REGISTER = 425, 426, 427
_WRITE_FIXED, _GET_EVENTS, _SUBMISSIONS = 5, 1, 0x1000_0000
_libc = ctypes.CDLL(None, use_errno=True)


def _call(number, *arguments):
    wide = [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]
    if (result := _libc.syscall(number, *wide)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class FixedBuffer:
    """An array's pages, pinned by io_uring as a network card would pin them."""

    def __init__(self, array):
        self.address, self.size = array.ctypes.data, array.nbytes
        parameters = ctypes.create_string_buffer(120)
        self.ring = _call(_SETUP, 1, parameters)
        _call(_REGISTER, self.ring, 0, struct.pack("PN", self.address, self.size), 1)
        _, self.tail, *_, indices = struct.unpack_from("7I", parameters, 40)
        self.queue = mmap.mmap(self.ring, indices + 4)
        self.entry = mmap.mmap(self.ring, 64, offset=_SUBMISSIONS)

    def read(self):
        """The bytes that the kernel finds in those pages. The ring has room for two reads."""
        with open(_libc.memfd_create(b"seen", 0), "rb") as seen:
            request = (_WRITE_FIXED, 0, 0, seen.fileno(), 0, self.address, self.size)
            self.entry[:] = struct.pack("BBHiQQI", *request).ljust(64, b"\0")
            (tail,) = struct.unpack_from("I", self.queue, self.tail)
            struct.pack_into("I", self.queue, self.tail, tail + 1)
            _call(_ENTER, self.ring, 1, tail + 1, _GET_EVENTS, 0, 0)
            return seen.read()


def has_io_uring():
    try:
        os.close(_call(_SETUP, 1, ctypes.create_string_buffer(120)))
    except OSError:
        return False
    return True


_CACHE = """
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

uintptr_t cached;

static void forget(void *start, size_t len) {
    if (cached - (uintptr_t) start < len) cached = 0;
}

int madvise(void *start, size_t len, int advice) {
    if (advice == MADV_DONTNEED) forget(start, len);
    return syscall(SYS_madvise, start, len, advice);
}

int munmap(void *start, size_t len) {
    forget(start, len);
    return syscall(SYS_munmap, start, len);
}
"""


def with_a_registration_cache(folder):
    """The environment of a program that remembers one address until the C library's calls say that
    its page has gone, as UCX does. `cached_address` is that variable."""
    library = folder / "cache.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=_CACHE, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def cached_address():
    return ctypes.c_size_t.in_dll(_libc, "cached")
