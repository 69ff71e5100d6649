"""Calls that `os` may lack. conda-forge's Python is built for a C library older than ours."""

import ctypes
import os

_MFD_CLOEXEC = 1


def call(name: str, *arguments: object) -> int:
    result: int = ctypes.CDLL(None, use_errno=True)[name](*arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def memfd_create(name: str) -> int:
    return call("memfd_create", name.encode(), _MFD_CLOEXEC)
