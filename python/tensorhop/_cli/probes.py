"""The doctor's checks of the host. Each runs in a new process, and says what it found or raises."""

import contextlib
import fcntl
import importlib
import importlib.util
import mmap
import os
import resource
import signal
import struct
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from .. import Queue, _libc, _native, get_context, stats
from .._frameworks import GENERIC, TORCH, for_number
from .._frameworks.unserved import Unserved
from .._start import starter
from .._waiting import attempts
from .isolation import Call, Failure
from .sizes import size

# How long a check waits for its second process.
SECONDS = 40
BYTE = (1, 8, 1)
PATTERN = bytes(range(1, 256)) * 257
_FEW_FILES = 256


# A status and a detail.
Outcome = tuple[str, str]


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def shared_bytes(count: int, device: int = -1, pinning: int = 0) -> Any:
    """A shared tensor that needs no framework."""
    return _native.empty([count], BYTE, device, pinning, GENERIC)


def _written_memfd() -> tuple[int, mmap.mmap]:
    fd = _libc.memfd_create("doctor")
    os.posix_fallocate(fd, 0, len(PATTERN))
    mapping = mmap.mmap(fd, len(PATTERN))
    mapping.write(PATTERN)
    return fd, mapping


def memfd() -> Outcome:
    fd, _ = _written_memfd()
    expect(os.pread(fd, len(PATTERN), 0) == PATTERN, "a mapping is not shared with its file")
    other = os.open(f"/proc/self/fd/{fd}", os.O_RDWR)
    lock = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0)
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, lock)
    except OSError as error:
        raise Failure(f"an OFD lock was refused: {error.strerror}") from None
    (seen,) = struct.unpack_from("h", fcntl.fcntl(other, fcntl.F_OFD_GETLK, lock))
    expect(seen == fcntl.F_WRLCK, "a lock on an open file description is not seen by another")
    return "ok", "created, mapped and locked"


def giving_back() -> Outcome:
    fd, mapping = _written_memfd()
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_REMOVE)
    if any(os.pread(fd, len(PATTERN), 0)):
        return "warning", (
            "pages cannot be given back, as under gVisor. A heap uses its freed memory again, and "
            "keeps it until its last process ends"
        )
    return "ok", "freed pages go back to the system"


def limits() -> Outcome:
    def limit(kind: int) -> str:
        soft, _ = resource.getrlimit(kind)
        return "unlimited" if soft == resource.RLIM_INFINITY else size(soft)

    _native.home()
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    overcommit = Path("/proc/sys/vm/overcommit_memory").read_text().strip()
    return "warning" if 0 <= files < _FEW_FILES else "ok", (
        f"a heap opens with {files} files, address space {limit(resource.RLIMIT_AS)}, "
        f"file size {limit(resource.RLIMIT_FSIZE)}, overcommit mode {overcommit}"
    )


def _granted() -> int:
    _native.home()
    return stats().heaps[0].budget_bytes


def budget() -> Outcome:
    granted = _granted()
    trial = min(granted // 2, 16 << 20)
    memoryview(shared_bytes(trial))[:] = b"\1" * trial
    detail = f"{size(granted)} for each heap, of which {size(trial)} were tried"
    if not os.environ.pop("TENSORHOP_BUDGET", "").strip():
        return "ok", f"{detail}; it follows the memory of the cgroup or the machine"
    default = _native.budget()
    detail += f"; set by TENSORHOP_BUDGET, and the cgroup or the machine suggests {size(default)}"
    return "warning" if granted > default else "ok", detail


def _reverse(inbox: Queue | str) -> None:
    queue = Queue.open(inbox, SECONDS) if isinstance(inbox, str) else inbox
    view = memoryview(queue.get(timeout=SECONDS))
    view[:] = bytes(view)[::-1]


def _there_and_back(queue: Queue, queue_or_name: Queue | str) -> None:
    tensor = shared_bytes(len(PATTERN))
    memoryview(tensor)[:] = PATTERN
    queue.put(tensor)
    with Call("spawn", _reverse, queue_or_name) as receiver:
        receiver.result(SECONDS)
    expect(bytes(memoryview(tensor)) == PATTERN[::-1], "the receiver's writes were not seen")


def queues() -> Outcome:
    queue = Queue()
    _there_and_back(queue, queue)
    return "ok", "a tensor went to a child, whose writes came back"


def names() -> Outcome:
    name = f"doctor-{uuid.uuid4().hex}"
    _there_and_back(Queue(name=name), name)
    return "ok", "another program opened a queue by its name"


def _hold(ready: Queue, count: int) -> None:
    tensor = shared_bytes(count)
    ready.put(tensor.shape)
    signal.pause()


def recovery() -> Outcome:
    ready = Queue()
    count = min(_granted() // 4, 4 << 20)
    with Call("fork", _hold, ready, count):
        ready.get(timeout=SECONDS)
        held = stats().used_bytes
    is_back = any(stats().used_bytes <= held - count for _ in attempts(5, 0.01))
    expect(is_back, "a killed process's memory did not come back")
    return "ok", f"a killed process's {size(count)} came back"


def framework(name: str, arrays: str) -> Outcome:
    """`arrays` is the module that has the framework's `arange`."""
    if importlib.util.find_spec(name) is None:
        return "skipped", "not installed"
    # JAX would otherwise take most of a GPU from whatever runs there.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    version = str(importlib.import_module(name).__version__)
    if name == "cupy" and not _native.device_count():
        return "skipped", f"{version}, with no GPU to use"
    if name == "torch" and isinstance(adapter := for_number(TORCH), Unserved):
        return "warning", f"{version}: its tensors are left to PyTorch, because {adapter.why}"
    sent = [importlib.import_module(arrays).arange(100)]
    if name == "torch" and importlib.import_module(name).cuda.is_available():
        sent.append(sent[0].cuda())
    queue = Queue()
    for tensor in sent:
        queue.put(tensor)
        got = queue.get(timeout=SECONDS)
        expect(type(got) is type(tensor), f"a {type(tensor)} arrived as a {type(got)}")
        expect(got.tolist() == list(range(100)), "a tensor arrived with other values")
    detail = f"{version}: a tensor went through a queue{', on the GPU too' * (len(sent) - 1)}"
    if name == "torch" and (limits := _torch_limits()):
        return "warning", f"{detail}, but {limits}"
    return "ok", detail


def _torch_limits() -> str | None:
    from .._torch import private

    if private.OFFSETS is not None:
        is_nvidias = "cuda" in private.DEVICE_TYPES
        return None if is_nvidias else "tensors on AMD GPUs are left to PyTorch, or copied"
    limits = (
        "tensorhop has not been tested with this version, and so reads and moves tensors only "
        "through PyTorch's own calls, which are slower"
    )
    if not private.can_swap_data():
        limits += (
            ". None moves a tensor, so `share` raises and the drop-in leaves tensors to PyTorch"
        )
    return limits


def _time_to_start(context: Any, target: Any) -> float:
    began, child = time.perf_counter(), context.Process(target=target)
    child.start()
    child.join(SECONDS)
    expect(child.exitcode == 0, f"a spawned child ended with {child.exitcode}")
    return time.perf_counter() - began


def warm_starts() -> Outcome:
    if not importlib.util.find_spec("numpy"):
        return "skipped", "NumPy is not installed"
    # A child imports the module of its target as it starts.
    target = importlib.import_module("numpy").get_include
    first, _, third = (_time_to_start(get_context("spawn"), target) for _ in range(3))
    if not (verdict := starter.describe()).startswith("warm"):
        return "warning", f"children start {verdict}"
    return (
        "ok",
        f"a child with NumPy took {third * 1000:.0f} ms, and the first {first * 1000:.0f} ms",
    )


def variable() -> Outcome:
    if sys.flags.no_site:
        return "skipped", "Python was started with -S"
    # With -E, no `sitecustomize` on PYTHONPATH can do it instead.
    program = "import multiprocessing; print(type(multiprocessing.Lock()).__module__)"
    command, env = [sys.executable, "-E", "-c", program], os.environ | {"TENSORHOP": "1"}
    if "tensorhop" not in subprocess.check_output(command, env=env, text=True, timeout=SECONDS):
        return "warning", "it does nothing: this Python does not read tensorhop_startup.pth"
    return "ok", "it turns tensorhop on in this environment"
