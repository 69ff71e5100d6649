"""Having system calls fail as they do on another kernel, in this process and its descendants."""

import ctypes
import errno
import platform
import struct
from typing import NamedTuple

_NUMBERS = {
    "x86_64": {"madvise": 28, "fallocate": 285, "fcntl": 72, "prctl": 157, "clone": 56},
    "aarch64": {"madvise": 233, "fallocate": 47, "fcntl": 25, "prctl": 167, "clone": 220},
}
_LOAD, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x15, 0x25, 0x06
_FAIL, _ALLOW = 0x0005_0000, 0x7FFF_0000
_SET_SECCOMP, _NO_NEW_PRIVS, _FILTER = 22, 38, 2


class Rule(NamedTuple):
    """`call` fails with `error` if the low half of an argument passes a test."""

    call: str
    argument: int
    test: int
    value: int
    error: int


def _advice(number, error):
    return Rule("madvise", 2, _IF_EQUAL, number, error)


# PR_GET_AUXV.
BEFORE_6_4 = [Rule("prctl", 0, _IF_EQUAL, 0x41555856, errno.EINVAL)]
# MADV_POPULATE_READ, MADV_POPULATE_WRITE and MADV_COLLAPSE.
BEFORE_5_14 = [_advice(number, errno.EINVAL) for number in (22, 23, 25)]
# A timer that ticks before 64 KiB can be allocated. The kernel then undoes the whole call.
FAST_TIMER = [Rule("fallocate", 3, _IF_ABOVE, 64 << 10, errno.EINTR)]
# It has no MADV_REMOVE either.
GVISOR = [*BEFORE_5_14, _advice(9, errno.ENOSYS)]
# The flags with which the C library forks.
NO_MORE_PROCESSES = [Rule("clone", 0, _IF_EQUAL, 0x0120_0011, errno.EAGAIN)]
# gVisor as of 2022 refuses F_OFD_SETLK.
NO_OFD_LOCKS = [Rule("fcntl", 1, _IF_EQUAL, 37, errno.EINVAL)]


def impose(rules):
    """Call it before any thread starts, since it reaches only this one and later ones."""
    code = []
    for rule in rules:
        code += [
            (_LOAD, 0, 0, 0),
            (_IF_EQUAL, 0, 3, _NUMBERS[platform.machine()][rule.call]),
            (_LOAD, 0, 0, 16 + 8 * rule.argument),
            (rule.test, 0, 1, rule.value),
            (_RETURN, 0, 0, _FAIL | rule.error),
        ]
    code.append((_RETURN, 0, 0, _ALLOW))
    text = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(code), ctypes.addressof(text))) == 0
