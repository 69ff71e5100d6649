"""Looking at heaps and processes from outside, and the awkward states that tests put them in."""

import contextlib
import multiprocessing
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import tensorhop

from support import wait_until

KIB, MIB = 1 << 10, 1 << 20


def started(target, *args, method="fork"):
    """A running process. A daemon, so that a program whose assertion fails still ends."""
    process = multiprocessing.get_context(method).Process(target=target, args=args, daemon=True)
    process.start()
    return process


@contextlib.contextmanager
def raises(kind, *phrases):
    """`pytest.raises` for programs, which start sooner without pytest."""
    try:
        yield
    except kind as error:
        assert all(phrase in str(error) for phrase in phrases), f"{phrases} not in {error!r}"
    else:
        raise AssertionError(f"{kind} was not raised")


def used():
    return tensorhop.stats().used_bytes


_READ_IN_PASSING = re.compile(r"/proc/\d+/cgroup$|/sys/fs/cgroup/")


def descriptors(pid="self"):
    """What each open descriptor names, but for the files that the janitor reads now and then."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[int(link.name)] = os.readlink(link)
    return {fd: name for fd, name in found.items() if not _READ_IN_PASSING.match(name)}


def mappings(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().splitlines()


def heap_pages(pid="self"):
    """The bytes that the kernel has given to a process's heaps. It makes no tensorhop call."""
    heaps = [fd for fd, name in descriptors(pid).items() if "tensorhop-heap" in name]
    files = [os.stat(f"/proc/{pid}/fd/{fd}") for fd in heaps]
    return sum({file.st_ino: 512 * file.st_blocks for file in files}.values())


def status(field, pid="self"):
    """The first word of a line of /proc/PID/status."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def until_waiting(pid, operation):
    """Wait until a process is asleep in that operation, as `stats` names it."""

    def is_waiting():
        processes = [process for heap in tensorhop.stats().heaps for process in heap.processes]
        return any(p.pid == pid and p.waiting and p.waiting[1] == operation for p in processes)

    wait_until(is_waiting, f"a wait in {operation}")


def until_blocked(thread):
    """Wait until another thread sleeps, at the same instruction, on several looks in a row."""
    places = []

    def is_blocked():
        frame = sys._current_frames()[thread.ident]
        places.append((frame.f_code, frame.f_lasti, status("State", thread.native_id)))
        is_starting = frame.f_code.co_filename == threading.__file__
        return not is_starting and places[-4:] == [(frame.f_code, frame.f_lasti, "S")] * 4

    wait_until(is_blocked, "a blocked thread")


def when_blocked(action):
    """Run `action` on another thread, once this one is blocked."""
    caller = threading.current_thread()
    thread = threading.Thread(target=lambda: (until_blocked(caller), action()), daemon=True)
    thread.start()
    return thread


def interrupt(call):
    """Press Ctrl-C once `call` is blocked, which must end it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with raises(KeyboardInterrupt):
        when_blocked(lambda: os.kill(os.getpid(), signal.SIGINT))
        call()


def stop(process):
    os.kill(process.pid, signal.SIGSTOP)
    wait_until(lambda: status("State", process.pid) == "T", "a stop")


def _stop_when(is_caught, work):
    def churn():
        while True:
            work()

    child = started(churn)

    def try_once():
        stop(child)
        return is_caught() or os.kill(child.pid, signal.SIGCONT)

    wait_until(try_once, "a stop under the lock")
    return child


def stopped_with_the_lock_of(channel):
    """A child that SIGSTOP has caught while it has a queue's lock. The queue is left unchanged."""

    def is_caught():
        # This waits for a taken lock, for 0.4 s.
        began = time.monotonic()
        channel.qsize()
        first = time.monotonic()
        channel.qsize()
        return min(first - began, time.monotonic() - first) > 0.39

    return _stop_when(is_caught, channel._join)


def stopped_with_the_arena_of(tensor):
    """The same for the lock of the arena that a shared tensor lies in."""
    probe, busy = tensorhop.Queue(), tensorhop.Queue()

    def is_caught():
        try:
            probe.put_nowait(tensor)
        except queue.Full:
            return True
        return False

    held = [tensorhop.empty(1, "u1") for _ in range(200)]
    return _stop_when(is_caught, lambda: (busy.put(held), busy.get()))


def with_a_tiny(folder):
    """The start of a command that alone sees `folder` as an empty file system of 64 KiB."""
    import pytest  # Not at the top, since programs import this file too.

    script = f'mount -t tmpfs -o size=64k tmpfs {folder} && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.call([*prefix, "true"]):
        pytest.skip("this user may not make a mount namespace")
    return prefix


def idle():
    while True:
        time.sleep(1)
