"""PyTorch's private wrappers of `prctl`, which its own code and other libraries call."""

import ctypes

from .. import _libc, _native

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_GET_NAME = 1, 15, 16
_NAME_BYTES = 16


def _prctl(option: int, argument: object) -> None:
    _libc.call("prctl", option, argument, *[ctypes.c_ulong(0)] * 3)


def _prctl_pr_set_pdeathsig(signal: int) -> None:
    """Choose the signal that this process gets when its parent ends; 0 is none."""
    if not _native.change_parent_death_signal(signal):
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal))


def _set_thread_name(name: str) -> None:
    """Name the calling thread for the kernel, which keeps 15 bytes."""
    _prctl(_PR_SET_NAME, name.encode())


def _get_thread_name() -> str:
    """Return the kernel's name for the calling thread."""
    name = ctypes.create_string_buffer(_NAME_BYTES)
    _prctl(_PR_GET_NAME, name)
    return name.value.decode(errors="replace")
