"""Processes that a test knows only by their id. Few programs need it, and psutil with it."""

import contextlib

import psutil


def is_running(pid):
    """A zombie has ended, though nobody may ever wait for it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
